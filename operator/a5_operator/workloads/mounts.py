"""A pod's own mounts could hide the device plugin's checked files."""

import posixpath

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import quoted
from a5_operator.fabric import rootinfo
from a5_operator.workloads import needs


def hides(container: Json, mount: Json) -> bool:
    path = posixpath.normpath("/" + mount.get("mountPath", "").lstrip("/"))
    ours = path in (keys.TABLE_DIRECTORY, rootinfo.PATH) or path.startswith(keys.TABLE_DIRECTORY + "/")
    return ours and needs.npus_of(container) > 0


def of(spec: Json) -> list[tuple[Json, Json]]:
    """Each container with each of its mounts."""
    return [(container, mount) for container in needs.containers(spec) for mount in container.get("volumeMounts") or ()]


def drop_hiding(spec: Json) -> list[str]:
    """Also drops the volumes that then serve nobody, since their source may not exist. Returns warnings."""
    warnings, dropped = [], set()
    for container, mount in of(spec):
        if hides(container, mount):
            container["volumeMounts"].remove(mount)
            dropped.add(mount.get("name"))
            place = quoted(mount["mountPath"])
            warnings.append(
                f"container {quoted(container.get('name'))}: dropped the mount at {place}, which a5-operator provides"
            )
    if (unused := dropped - {mount.get("name") for _, mount in of(spec)}) and spec.get("volumes"):
        spec["volumes"] = [volume for volume in spec["volumes"] if volume.get("name") not in unused]
    return warnings
