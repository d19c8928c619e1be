"""Builds an AscendJob's pods and its Service."""

import copy

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.ascendjob import names, variables
from a5_operator.ascendjob.model import Job, Role, Slot
from a5_operator.ascendjob.variables import Address
from a5_operator.workloads import mindcluster, needs, pod_claims


def service(job: Job, leader: Role) -> Json:
    ports: dict[tuple[int, str], Json] = {}
    for port in (_main_port(leader), *leader.container.get("ports", ())):
        number, protocol = port["containerPort"], port.get("protocol") or "TCP"
        name = port.get("name") or f"{protocol.lower()}-{number}"
        ports.setdefault((number, protocol), {"name": name, "port": number, "protocol": protocol})
    identity = _identity(job, leader, 0)
    return {
        "metadata": _metadata(job, job.pod_name(leader.name, 0)) | {"labels": identity},
        # A leader is often not ready until its workers have reached it.
        "spec": {"selector": identity, "ports": list(ports.values()), "publishNotReadyAddresses": True},
    }


def address_of(stored: Json) -> Address:
    ports = stored["spec"]["ports"]
    port = next((found for found in ports if found.get("name") == names.PORT_NAME), ports[0])
    return Address(stored["spec"]["clusterIP"], port["port"])


def pod(job: Job, slot: Slot, attempt: int, leader: Address | None) -> Json:
    role, own = slot.role, slot.role.template.get("metadata", {})
    identity = _identity(job, role, slot.replica)
    bare = {key.removeprefix(names.PREFIX): value for key, value in identity.items() if key != names.OPERATOR}
    labels = identity | bare | {"group-name": names.API_VERSION.partition("/")[0], names.ATTEMPT: str(attempt)}
    annotations = {names.SHAPE: job.shape, "volcano.sh/task-spec": role.name.lower()}
    if role.leads:
        labels[f"{names.PREFIX}job-role"] = "master"
    if role.npus:
        labels[keys.MANAGED] = "true"
    else:
        annotations["hccl/rankIndex"] = str(slot.rank)  # Pods with NPUs get this annotation when they are placed.
    metadata = {"labels": own.get("labels", {}) | labels, "annotations": own.get("annotations", {}) | annotations}
    spec = mindcluster.with_table_volume(_pod_spec(job, slot, leader), job.name)
    body = {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(job, slot.name) | metadata, "spec": spec}
    return pod_claims.unresolved(body)


def _pod_spec(job: Job, slot: Slot, leader: Address | None) -> Json:
    role = slot.role._replace(template=copy.deepcopy(slot.role.template))
    spec: Json = role.template["spec"]
    spec["restartPolicy"] = "Never" if role.restart_policy == "ExitCode" else role.restart_policy
    any_named = any(found.template["spec"].get("schedulerName") for found in job.roles)
    scheduler = spec.pop("schedulerName", "") if any_named else job.spec.scheduler_name
    if scheduler not in ("", "volcano"):
        spec["schedulerName"] = scheduler
    if (priority := job.spec.run_policy.scheduling_policy.priority_class) and not spec.get("priorityClassName"):
        spec["priorityClassName"] = priority

    main = role.container
    if role.leads and all(port["containerPort"] != _main_port(role)["containerPort"] for port in main.get("ports", ())):
        main["ports"] = [*main.get("ports", ()), _main_port(role)]
    # Ours go first, so that the container's own variables can refer to them.
    ours = variables.of(job, slot, leader)
    main["env"] = ours + _besides(main.get("env", []), ours)
    for container in needs.npu_containers(spec):
        env = container.get("env", [])
        container["env"] = _besides(variables.for_torchrun(job, leader), env) + env
    return spec


def _besides(env: list[Json], others: list[Json]) -> list[Json]:
    taken = {variable["name"] for variable in others}
    return [variable for variable in env if variable["name"] not in taken]


def _main_port(leader: Role) -> Json:
    named = (port for port in leader.container.get("ports", ()) if port.get("name") == names.PORT_NAME)
    return next(named, {"name": names.PORT_NAME, "containerPort": names.DEFAULT_PORT})


def _identity(job: Job, role: Role, replica: int) -> dict[str, str]:
    return {
        names.OPERATOR: names.OPERATOR_NAME,
        names.JOB_NAME: job.name,
        names.ROLE: role.name.lower(),
        f"{names.PREFIX}replica-index": str(replica),
    }


def _metadata(job: Job, name: str) -> Json:
    owner = meta.owner_reference(job.body) | {"blockOwnerDeletion": True}
    return {"namespace": job.body["metadata"]["namespace"], "name": name, "ownerReferences": [owner]}
