"""The environment that MindCluster's launch scripts expect."""

from typing import NamedTuple

from a5_operator.api.meta import Json
from a5_operator.ascendjob.model import Job, Slot
from a5_operator.workloads import torchrun

_CLUSTERD = "clusterd-grpc-svc.mindx-dl.svc.cluster.local"
_OWN_IP = {"fieldRef": {"fieldPath": "status.podIP"}}


class Address(NamedTuple):
    """The address of the leader's Service."""

    ip: str
    port: int


def of(job: Job, slot: Slot, leader: Address | None) -> list[Json]:
    """Returns MindCluster's variables for one pod. They replace the container's own variables of the same names."""
    values: Json = {"MINDX_TASK_ID": job.uid, "MINDX_SERVER_IP": _CLUSTERD, "MINDX_SERVER_DOMAIN": _CLUSTERD}
    if "jobID" in job.labels and "app" in job.labels:  # MindIE inference
        return _listed(values | {"MINDX_TASK_ID": job.labels["jobID"], "APP_TYPE": job.labels["app"]})
    if leader is None:
        return []
    values |= {"HostNetwork": slot.role.template["spec"].get("hostNetwork", False), "REPLICA_TYPE": slot.role.name}
    return _listed(values | _of_framework(job, slot, leader))


def for_torchrun(job: Job, leader: Address | None) -> list[Json]:
    """Returns torchrun's variables, which the container's own override.

    They are set only if the leader has NPUs, since only then is it torchrun's node 0.
    """
    if leader is None or not job.roles[0].npus:
        return []
    return _listed({torchrun.ADDRESS: leader.ip, torchrun.PORT: leader.port})


def _of_framework(job: Job, slot: Slot, leader: Address) -> Json:
    role = slot.role
    total = sum(found.replicas * found.npus for found in job.roles)
    local = role.npus or (job.roles[-1].npus if role.leads else 0)
    if not local:
        return {}
    # MindSpore's and TensorFlow's leaders listen on this address, so they need their own IP and not the Service's.
    host = _OWN_IP if role.leads else leader.ip
    if job.framework == "mindspore":
        return {
            "MS_SCHED_HOST": host,
            "MS_SCHED_PORT": leader.port,
            "MS_ROLE": "MS_SCHED" if role.leads else "MS_WORKER",
            "MS_WORKER_NUM": total,
            "MS_LOCAL_WORKER": local,
            "MS_NODE_RANK": slot.rank,
            "MS_SERVER_NUM": 0,
            "NPU_POD": role.npus > 0,
        }
    if job.framework == "tensorflow":
        return {
            "CM_CHIEF_IP": host,
            "CM_CHIEF_PORT": leader.port,
            "CM_CHIEF_DEVICE": 0,
            "CM_WORKER_SIZE": total,
            "CM_LOCAL_WORKER": local,
            "CM_RANK": slot.rank,
            "CM_WORKER_IP": _OWN_IP,
        }
    return {
        "MASTER_ADDR": leader.ip,
        "MASTER_PORT": leader.port,
        "WORLD_SIZE": total,
        "RANK": slot.rank,
        "LOCAL_WORLD_SIZE": local,
        "LOCAL_RANK": ",".join(map(str, range(local))),
    }


def _listed(values: Json) -> list[Json]:
    return [{"name": name} | _source(value) for name, value in values.items()]


def _source(value: object) -> Json:
    if isinstance(value, dict):
        return {"valueFrom": value}
    return {"value": str(value).lower() if isinstance(value, bool) else str(value)}
