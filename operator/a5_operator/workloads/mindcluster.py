"""The habits of manifests that were written for MindCluster."""

from collections.abc import Iterable, Mapping, Sequence

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import quoted
from a5_operator.workloads import mounts, needs
from a5_operator.workloads.info import PodSet, number

VOLCANO = "volcano"
_TABLE_VOLUME = "ranktable"
_POLICY = "huawei.com/schedule_policy"
_SOFT_SHARE = "huawei.com/scheduler.softShareDev."
_SOFT_SHARE_POLICIES = ("fixed-share", "elastic", "best-effort")
_MOST_SHARES = 32
_OLDER_CHIPS = ("huawei.com/ascend", "huawei.com/npu-core")


def config_map_name(job: str) -> str:
    return f"rings-config-{job}"


def is_older_chip(resource: str) -> bool:
    """MindCluster writes huawei.com/Ascend910, and Huawei Cloud huawei.com/ascend-1980. The chart has this rule too."""
    return resource.lower().startswith(_OLDER_CHIPS)


def older_chip(spec: Json) -> str | None:
    """The resource by which the pod asks for one."""
    asked = (resource for container in needs.containers(spec) for resource in +needs.requests_of(container))
    return next(filter(is_older_chip, asked), None)


def opts_in(kind: str, metadata: Json, roles: Iterable[PodSet]) -> bool:
    """MindCluster takes a sign anywhere in a workload for all of its pods."""
    templates = [role.template for role in roles]
    return kind == "AscendJob" or any(map(has_sign, [{"metadata": metadata, "spec": {}}, *templates]))


def has_sign(pod: Json) -> bool:
    volumes = {volume.get("name") for volume in pod["spec"].get("volumes") or ()}
    return keys.MINDCLUSTER_OPT_IN in (pod["metadata"].get("labels") or {}) or _TABLE_VOLUME in volumes


def needs_table_volume(spec: Json) -> bool:
    """Whether the `ranktable` volume is mounted where the device plugin does not deliver the table."""
    return any(
        mount.get("name") == _TABLE_VOLUME and not mounts.hides(found, mount) for found, mount in mounts.of(spec)
    )


def with_table_volume(spec: Json, job: str) -> Json:
    """Nobody writes to MindCluster's shared directory, so there the volume becomes the job's ConfigMap."""
    if not needs_table_volume(spec):
        return spec
    ours = {"name": _TABLE_VOLUME, "configMap": {"name": config_map_name(job), "optional": True}}
    return spec | {"volumes": [ours if own.get("name") == _TABLE_VOLUME else own for own in spec.get("volumes") or ()]}


def unsupported(pods: Sequence[Json], workload_metadata: Json) -> str | None:
    """Names a feature of MindCluster that these pods or templates ask for, and that we do not have."""
    asked: dict[str, str] = {}
    for metadata in (workload_metadata, *(pod["metadata"] for pod in pods)):
        asked |= (metadata.get("labels") or {}) | (metadata.get("annotations") or {})
    if problem := soft_sharing(asked):
        return problem
    # Whoever sets our label has read what we do, and may have these keys for another tool.
    if all((pod["metadata"].get("labels") or {}).get(keys.MANAGED) == "true" for pod in pods):
        return None
    if asked.get(_POLICY, "").strip().lower() == "multilevel":
        return f"{_POLICY}: multilevel is not supported. Use sp-block and ra-block."
    if asked.get("tor-affinity", "").strip().lower() not in ("", "null"):
        return f"Switch affinity (tor-affinity: {quoted(asked['tor-affinity'])}) is not supported. Use ra-block."
    if asked.get("recover-strategy", "").strip():
        return (
            "Recovery within a process (recover-strategy) is not supported: it needs ClusterD. To restart the job in "
            f"its pods, replace the key with the annotation {keys.RESTART}: in-place."
        )
    if asked.get("subHealthyStrategy", "").strip().lower() == "hotswitch":
        return "subHealthyStrategy: hotSwitch is not supported. Remove the label."
    volumes = (volume for pod in pods for volume in pod["spec"].get("volumes") or ())
    if any((volume.get("configMap") or {}).get("name") == "global-ranktable" for volume in volumes):
        return "MindIE's table across jobs (ConfigMap global-ranktable) is not supported: it needs ClusterD."
    return None


def soft_sharing(asked: Mapping[str, str]) -> str | None:
    """Says what to ask for instead, if these labels and annotations have keys of MindCluster's soft sharing."""
    policy = asked.get(_POLICY, "").lower()
    if shared := [key for key in sorted(asked) if key.startswith(_SOFT_SHARE)] + [_POLICY] * ("softshare" in policy):
        return f"Soft sharing of an NPU ({shared[0]}) is not supported in MindCluster's form. {_as_share(asked)}"
    return None


def _as_share(asked: Mapping[str, str]) -> str:
    """Says which request gives at least what the keys of soft sharing ask for."""
    cores, memory, policy = (
        asked.get(_SOFT_SHARE + name, "").strip() for name in ("aicoreQuota", "hbmQuota", "policy")
    )
    percent, mib = number(cores), number(memory)
    if percent and percent > 50:
        return (
            f"No share is as large as {percent}% of an NPU, since the largest is half. Remove those keys, and ask for "
            f"{keys.RESOURCE}: 1."
        )
    terms = []
    if percent:
        count = min(100 // percent, _MOST_SHARES)
        terms.append(f"sharing.sharesPerNpu is {count}" + (" or less" if count > 2 else ""))
    if policy.lower() in _SOFT_SHARE_POLICIES:
        terms.append(f"sharing.policy is {policy.lower()}")
    if mib:
        terms.append(f"a share has at least {mib:,} MiB")
    where = f" That gives as much where {', and '.join(terms)}." if terms else ""
    return (
        f"Remove those keys and the mounts of libvruntime.so and ld.so.preload, and ask for {keys.SHARED_RESOURCE}: 1 "
        f"in place of {keys.RESOURCE}, in a Deployment or a Job.{where}"
    )
