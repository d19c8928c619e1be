"""What the webhook adds to a new pod of a RayCluster."""

import re

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.workloads import needs
from a5_operator.workloads.adapters import ray
from a5_operator.workloads.info import Owner

_RESOURCES = "RAY_OVERRIDE_RESOURCES"
"""`ray start` merges this into its --resources, so the command need not be changed."""
_VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
_NO_INDEX = (
    "The pod has no replica index, so its gang is not known. Turn on KubeRay's feature gate RayMultiHostIndexing"
)
_OWN_COUNT = re.compile(r"""["']NPU\\*["']\s*:""")


def prepared(pod: Json, workload: Json | None) -> tuple[Json, list[str]]:
    """Also returns warnings. Any other pod stays as it is. Raises UserError."""
    if not ray.is_cluster(Owner.of(pod["metadata"])):
        return pod, []
    metadata = ray.with_default_table(pod["metadata"], workload["metadata"] if workload else {})
    annotations = {key: value for key, value in metadata["annotations"].items() if key != keys.RAY_MEMBER}
    stamp, warnings = _stamp(metadata, workload), []
    if stamp and ray.Replica.of(metadata["labels"]):
        annotations |= stamp.annotation()
    elif stamp and stamp.scope is ray.Scope.CLUSTER:
        raise UserError(f"{_NO_INDEX}, or remove the annotation {keys.RAY_GANG}")
    elif stamp and stamp.hosts > 1:
        warnings.append(_NO_INDEX)
    first, *others = pod["spec"]["containers"]
    spec = pod["spec"] | {"containers": [_with_npu_resource(first), *others]}
    return pod | {"metadata": metadata | {"annotations": annotations}, "spec": spec}, warnings


def _stamp(metadata: Json, workload: Json | None) -> ray.Stamp | None:
    """None for a pod that is a plain pod, or in a plain group."""
    if workload is None or workload["kind"] != ray.RAY_CLUSTER.kind:
        return None
    cluster = ray.read(workload)
    if (group := cluster.groups.get(metadata["labels"].get(ray.GROUP, ""))) is None or cluster.stated_size(group):
        return None
    return ray.Stamp(cluster.scope(group, metadata), group.role.pods)


def _with_npu_resource(container: Json) -> Json:
    """KubeRay runs Ray in the first container, and does not tell it of huawei.com/npu."""
    env, npus = container.get("env") or [], needs.npus_of(container)
    # KubeRay puts a group's resources into the arguments, or into a variable for a command of the user's own.
    texts = (*(container.get("command") or ()), *(container.get("args") or ()), *(v.get("value", "") for v in env))
    has_chosen = any(v.get("name") in (_RESOURCES, _VISIBLE_DEVICES) for v in env) or any(map(_OWN_COUNT.search, texts))
    if has_chosen or not npus:
        return container
    return container | {"env": [*env, {"name": _RESOURCES, "value": f'{{"NPU": {npus}}}'}]}
