"""What the webhook adds to a new pod of a RayCluster."""

import contextlib
import re

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.workloads import needs, settings
from a5_operator.workloads.adapters import ray
from a5_operator.workloads.info import Owner

_RESOURCES = "RAY_OVERRIDE_RESOURCES"
"""`ray start` merges this into its --resources, so the command need not be changed."""
_VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
_NO_INDEX = (
    "The pod has no replica index, so its gang is not known. Turn on KubeRay's feature gate RayMultiHostIndexing"
)
_EACH_ALONE = (
    f"With {keys.RESTART}: in-place, each host of a replica is a gang of its own. To start them together, remove it "
    f'and set {keys.REPAIR}: "true"'
)
_NO_GANG_TO_FOLLOW = (
    f"Annotation {keys.VARIABLES} asks for a gang's variables, but a Ray pod without NPUs gets only those of the "
    f"cluster's minimum size. Set {keys.RAY_GANG}: cluster and a minReplicas above 0, or remove the annotation"
)
_OWN_COUNT = re.compile(r"""["']NPU\\*["']\s*:""")


def prepared(pod: Json, workload: Json | None) -> tuple[Json, list[str]]:
    """Also returns warnings. Any other pod stays as it is. Raises UserError."""
    if not ray.is_cluster(Owner.of(pod["metadata"])):
        return pod, []
    metadata = pod["metadata"]
    annotations = {key: value for key, value in metadata["annotations"].items() if key != keys.RAY_MEMBER}
    stamp, warnings = _stamp(metadata, workload)
    if workload and stamp and ray.Replica.of(metadata["labels"]):
        # Plain pods get no default, since their group may have pods of an earlier release, with RANK_TABLE_FILE.
        annotations = ray.with_default_table(metadata, workload["metadata"])["annotations"] | stamp.annotation()
    elif stamp and stamp.scope is ray.Scope.CLUSTER:
        raise UserError(f"{_NO_INDEX}, or remove the annotation {keys.RAY_GANG}")
    elif stamp and stamp.hosts > 1:
        warnings.append(_NO_INDEX)
    first, *others = pod["spec"]["containers"]
    spec = pod["spec"] | {"containers": [_with_npu_resource(first), *others]}
    return pod | {"metadata": metadata | {"annotations": annotations}, "spec": spec}, warnings


def as_follower(pod: Json, workload: Json | None) -> Json | None:
    """Puts a pod without NPUs that asks for variables into the cluster's gang. Raises UserError.

    None if there is no such gang, and the pod has only inherited the annotation.
    """
    with contextlib.suppress(UserError):  # A wrong edit must not keep the head from being replaced.
        if workload and ray.read(workload).minimum():
            annotations = pod["metadata"]["annotations"] | ray.Stamp(ray.Scope.CLUSTER, 1).annotation()
            return pod | {"metadata": pod["metadata"] | {"annotations": annotations}}
    if settings.shares_variables([pod["metadata"]]):
        raise UserError(_NO_GANG_TO_FOLLOW)
    return None


def _stamp(metadata: Json, workload: Json | None) -> tuple[ray.Stamp | None, list[str]]:
    """None for a pod that is a plain pod, or in a plain group. Also returns warnings."""
    if workload is None or workload["kind"] != ray.RAY_CLUSTER.kind:
        return None, []
    cluster = ray.read(workload)
    if (group := cluster.groups.get(metadata["labels"].get(ray.GROUP, ""))) is None or cluster.stated_size(group):
        return None, []
    if cluster.restarts_in_place(group):
        return None, [_EACH_ALONE] * (group.role.pods > 1)
    return ray.Stamp(cluster.scope(group, metadata), group.role.pods), []


def _with_npu_resource(container: Json) -> Json:
    """KubeRay runs Ray in the first container, and does not tell it of huawei.com/npu."""
    env, npus = container.get("env") or [], needs.npus_of(container)
    # KubeRay puts a group's resources into the arguments, or into a variable for a command of the user's own.
    texts = (*(container.get("command") or ()), *(container.get("args") or ()), *(v.get("value", "") for v in env))
    has_chosen = any(v.get("name") in (_RESOURCES, _VISIBLE_DEVICES) for v in env) or any(map(_OWN_COUNT.search, texts))
    if has_chosen or not npus:
        return container
    return container | {"env": [*env, {"name": _RESOURCES, "value": f'{{"NPU": {npus}}}'}]}
