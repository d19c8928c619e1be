"""Decides which parts of an object go into a support bundle. Of what users write, only the listed fields do."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import orjson

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.reasons import Reason
from a5_operator.doctor import install
from a5_operator.doctor.facts import AGENT, NAME, OPERATOR, Facts, Source
from a5_operator.workloads import settings

OMITTED = "<omitted>"

FieldFilter = Mapping[str, Any]
"""The fields to keep. Each value is None to keep the field whole, a function to apply, or a nested filter."""


def _whole(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


def _kept(value: Any, allowed: FieldFilter | Callable[[Any], Any] | None) -> Any:
    if allowed is None or value is None:
        return value
    if isinstance(value, list):
        return [_kept(item, allowed) for item in value]
    if callable(allowed):
        return allowed(value)
    return {key: _kept(value[key], inner) for key, inner in allowed.items() if key in value}


_KNOWN_LABEL = re.compile(r"([^/]+\.)?(a5-operator\.io|kubernetes\.io|k8s\.io|x-k8s\.io|huawei\.com|kubeflow\.org)/")
_PLAIN_KEYS = {keys.PRODUCT, keys.ACCELERATOR, keys.HOST_ARCH, keys.SERVER_TYPE, keys.CHIP_MEMORY, "workerselector"}
_PLAIN_KEYS |= {"controller-revision-hash", "pod-template-generation", "pod-template-hash"}
_PLAIN_KEYS |= {keys.SUPER_POD_ID, keys.SERVER_INDEX, keys.RACK_ID, keys.MINDCLUSTER_POD_RANK}


def _metadata(metadata: Json) -> Json:
    fields = "name namespace uid generation creationTimestamp deletionTimestamp ownerReferences finalizers"
    kept: Json = _kept(metadata, _whole(fields))
    written = settings.written(metadata)
    kept["labels"] = {
        key: value if _KNOWN_LABEL.match(key) or key in _PLAIN_KEYS or key in written["labels"] else OMITTED
        for key, value in (metadata.get("labels") or {}).items()
    }
    kept["annotations"] = written["annotations"] | {
        key: value
        for key, value in (metadata.get("annotations") or {}).items()
        if key.startswith(f"{keys.GROUP}/") or key in _PLAIN_KEYS
    }
    return kept


def _container(container: Json) -> Json:
    allowed = _whole("name image imagePullPolicy resources ports restartPolicy")
    allowed |= {"env": _whole("name"), "volumeMounts": _whole("name mountPath readOnly")}
    kept: Json = _kept(container, allowed | {"securityContext": _whole("privileged runAsUser runAsNonRoot")})
    return kept


def _own_container(container: Json) -> Json:
    """Keeps our containers' args, which are the install's configuration. Containers that others added lose theirs."""
    return _container(container) | (_kept(container, _whole("args")) if container["name"] in (OPERATOR, AGENT) else {})


def _volume(volume: Json) -> Json:
    """Keeps only the volume's name, type and host path, since a storage driver's options may hold a password."""
    return {key: value if key in ("name", "hostPath") else {} for key, value in volume.items()}


def _waiting(state: Json) -> Json:
    """Keeps the message only when the agent is holding the container. Other messages may quote the command."""
    return state if state.get("reason") == "CreateContainerConfigError" else {"reason": state.get("reason")}


def _pod_condition(condition: Json) -> Json:
    return {key: value for key, value in condition.items() if key != "message" or condition["type"] == "PodScheduled"}


_OBJECT = {"metadata": _metadata}
_OPEN = _OBJECT | _whole("spec status")
_POD_SPEC = _whole("nodeName nodeSelector affinity tolerations schedulerName schedulingGates priority restartPolicy")
_POD_SPEC |= _whole(
    "priorityClassName serviceAccountName hostNetwork runtimeClassName overhead resources resourceClaims"
)
_POD_SPEC |= {"containers": _container, "initContainers": _container, "volumes": _volume}
# A terminated container's message is what it wrote, or the end of its log.
_STATE = {"running": None, "waiting": _waiting, "terminated": _whole("exitCode signal reason startedAt finishedAt")}
_CONTAINER_STATUS = _whole("name ready restartCount imageID") | {"state": _STATE, "lastState": _STATE}
_POD_STATUS = _whole("phase reason startTime hostIP podIP resourceClaimStatuses") | {"conditions": _pod_condition}
_POD_STATUS |= {"containerStatuses": _CONTAINER_STATUS, "initContainerStatuses": _CONTAINER_STATUS}
_POD = _OBJECT | {"spec": _POD_SPEC, "status": _POD_STATUS}
_TEMPLATE = _OBJECT | {"spec": _POD_SPEC | {"containers": _own_container}}
_WORKLOAD = _OPEN | {"spec": _whole("replicas selector strategy updateStrategy") | {"template": _TEMPLATE}}
_HOOK = _whole("name rules failurePolicy timeoutSeconds namespaceSelector objectSelector matchConditions")
_WEBHOOKS = _OBJECT | {"webhooks": _HOOK | {"clientConfig": _whole("service")}}
_NODE = _OBJECT | {"spec": _whole("taints unschedulable"), "status": _whole("capacity allocatable conditions nodeInfo")}
_EVENT = _whole("involvedObject type reason count source firstTimestamp lastTimestamp eventTime")
_PLAIN_POD_REASONS = ("FailedScheduling", "FailedPrepareDynamicResources")
_OWN_REASONS = {*Reason, "Suspected", "Recovered", "Superseded", "Withdrawn"} - {Reason.DIAGNOSED}


def _table(table: Json) -> Json:
    kept: Json = _kept(table, _OPEN)
    status = kept["status"] = dict(kept.get("status") or {})
    if "diagnosis" in status:  # The rest of it is text from the job's log.
        fields = "code class pod node rack npu rank peer remoteRank advice generation restarts failedAt repeats final"
        status["diagnosis"] = _kept(status["diagnosis"], _whole(fields))
    if "plan" in status:
        status["plan"] = {key: value for key, value in status["plan"].items() if key != "labels"}
    return kept


def _event(event: Json, with_message: bool) -> Json:
    kept: Json = _kept(event, _EVENT | (_whole("message") if with_message else {}))
    return kept


def _definition(definition: Json) -> Json:
    return {"metadata": _metadata(definition["metadata"]), "fields": sorted(install.fields_of(definition))}


_FILTERS: Mapping[Source, FieldFilter | Callable[[Json], Json]] = {
    Source.NAMESPACE: _OBJECT,
    Source.DEFINITIONS: _definition,
    Source.DEPLOYMENTS: _WORKLOAD,
    Source.DAEMON_SETS: _WORKLOAD,
    Source.OWN_PODS: _POD,
    Source.LEASES: _OPEN,
    Source.CONFIG_MAPS: _OBJECT | _whole("data"),
    Source.SERVICES: _OPEN,
    Source.MUTATING: _WEBHOOKS,
    Source.VALIDATING: _WEBHOOKS,
    Source.CERTIFICATES: _OPEN,
    Source.POLICIES: _OPEN,
    Source.BINDINGS: _OPEN,
    Source.NODES: _NODE,
    Source.NPU_NODES: _OPEN,
    Source.NETWORK_FAULTS: _OPEN,
    Source.DEVICE_CLASSES: _OBJECT | {"spec": _whole("selectors extendedResourceName")},
    Source.RESOURCE_SLICES: _OPEN,
    Source.RANK_TABLES: _table,
    Source.JOB_PODS: _POD,
    Source.OWN_EVENTS: lambda event: _event(event, True),
    Source.JOB_EVENTS: lambda event: _event(event, event.get("reason") in _OWN_REASONS),
    # Kubelet's Events quote commands, and what probes print.
    Source.POD_EVENTS: lambda event: _event(event, event.get("reason") in _PLAIN_POD_REASONS),
}


def objects(facts: Facts) -> Iterable[tuple[Source, list[Json]]]:
    labelled = {pod["metadata"]["uid"] for pod in facts[Source.JOB_PODS]}
    concerns_us: dict[Source, Callable[[Json], bool]] = {
        Source.OWN_EVENTS: lambda event: _is_ours(event["involvedObject"], labelled),
        Source.POD_EVENTS: lambda event: event["involvedObject"].get("uid") in labelled,
    }
    for source, allowed in _FILTERS.items():
        if source in facts.objects:
            yield source, _kept(list(filter(concerns_us.get(source), facts[source])), allowed)


def _is_ours(about: Json, labelled: set[str]) -> bool:
    """Whether an Event is about one of our objects. Other workloads may share the install's namespace."""
    ours = about.get("kind") in ("Pod", "ReplicaSet", "Deployment", "DaemonSet", "Lease")
    return ours and about.get("name", "").startswith(NAME) and about.get("uid") not in labelled


# Our own messages may quote a job's log, or an API error that quotes a pod. Only a pattern's group is kept.
_QUOTES = re.compile(
    r"""(?x)
    ((?:Pod\ [a-z0-9.-]+|The\ log)\ says:\ | (?:Invalid|Unsupported|Duplicate)\ value:\ | denied\ the\ request:\ ) .+
""",
    re.DOTALL,
)
_CREDENTIALS = re.compile(r"""(?xi)
    (://) [^\s/@]+ (?=@)
    | ((?:bearer|basic)\ ) [\w.~+/=-]{12,}
    | ((?:password|passwd|secret|token|api[_-]?key|access[_-]?key)(?:=|["']:\ ?)) \S+
    | () eyJ[\w-]+\.[\w-]+\.[\w-]*
""")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]*")


@functools.lru_cache(maxsize=2**16)  # A job's pods repeat most of their strings.
def scrubbed(text: str) -> str:
    for pattern in (_QUOTES, _CREDENTIALS):
        text = pattern.sub(lambda found: found[found.lastindex or 0] + OMITTED, text)
    return _PRIVATE_KEY.sub(OMITTED, text)


def scrubbed_json(value: Any) -> Any:
    if isinstance(value, dict):
        # NPUs' levels are most of a bundle, and hold only addresses and ports.
        return {key: inner if key == "levels" else scrubbed_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed_json(inner) for inner in value]
    return scrubbed(value) if isinstance(value, str) else value


def scrubbed_log(text: str) -> str:
    """Removes quotes and credentials from a log. A line of JSON is still valid JSON afterwards."""
    lines = _PRIVATE_KEY.sub(OMITTED, text).split("\n")
    return "".join(f"{_scrubbed_line(line)}\n" for line in lines if line)


def _scrubbed_line(line: str) -> str:
    try:
        return orjson.dumps(scrubbed_json(orjson.loads(line))).decode()
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return scrubbed(line)
