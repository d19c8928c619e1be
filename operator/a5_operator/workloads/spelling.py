"""Says which of our names a misspelt key, resource or class was meant to be."""

import difflib
import functools
import re

from a5_operator.api import keys
from a5_operator.workloads import mindcluster

TRACE = "(?i)^(a-?5[-_.]?(op|[a-z.]*/)|(a.?|.?5|5a)-operator|huawei.com/scheduler.softshare)"
"""A key that may be meant as ours, or one of MindCluster's soft sharing.

The chart has the same pattern, and calls the webhook only for such keys.
"""
_PREFIX = f"{keys.GROUP}/"
_KNOWN = frozenset(key for key in vars(keys).values() if isinstance(key, str) and key.startswith(_PREFIX))
_MAX_LENGTH = 317
"""Of a key that the API server accepts."""


def has_trace(key: object) -> bool:
    return isinstance(key, str) and re.match(TRACE, key) is not None


def meant(key: object, among: frozenset[str] = keys.FOR_USERS) -> str | None:
    """The key itself if we know it, or else the nearest among these: "" if none is near, None if it is not ours."""
    if not isinstance(key, str) or not has_trace(key) or key.lower().startswith("huawei"):
        return None
    return key if key in _KNOWN else _nearest(key[:_MAX_LENGTH].strip().lower(), among)


@functools.lru_cache(1024)
def _nearest(key: str, among: frozenset[str]) -> str | None:
    prefix, slash, name = key.partition("/")
    if not slash:
        prefix, name = keys.GROUP, re.sub("^.*?operator([-_.]io)?[-_.]?", "", key)
    is_ours = bool(slash) and prefix == keys.GROUP
    if prefix not in ("a5", "a5.io") and not _is_like(prefix, keys.GROUP):
        return None
    # Under another prefix the key may be another program's, so its name must be close.
    close = difflib.get_close_matches(name, [each.removeprefix(_PREFIX) for each in among], 1, 0.6 if is_ours else 0.8)
    return _PREFIX + close[0] if close else "" if is_ours else None


def is_like_npu(resource: str) -> bool:
    """Whether this is a Huawei chip's resource or a misspelling of ours, as against a NIC's."""
    vendor, _, name = resource[:_MAX_LENGTH].strip().lower().rpartition("/")
    is_huawei = not vendor or _is_like(vendor, "huawei.com") or vendor.startswith(("huawei.", "ascend."))
    is_chip = "npu" in name or name.startswith("ascend") or sorted(name) == sorted("npu")
    is_ours = resource in (keys.RESOURCE, keys.SHARED_RESOURCE)
    return not is_ours and (mindcluster.is_older_chip(resource) or (is_huawei and is_chip))


def is_like_share(resource: str) -> bool:
    """Whether this is a misspelling of the resource for shares."""
    return is_like_npu(resource) and "shar" in resource.lower()


def is_like_npu_class(device_class: str) -> bool:
    """Whether this other DeviceClass is a misspelling of ours, or may be an admin's own class of NPUs."""
    words = re.split("[-_./]", device_class[:_MAX_LENGTH].strip().lower())
    is_huawei = "." not in device_class or any(_is_like(word, "huawei") for word in words)
    return is_huawei and any(word.startswith(("npu", "ascend")) or sorted(word) == sorted("npu") for word in words)


def _is_like(text: str, right: str) -> bool:
    return difflib.SequenceMatcher(None, text, right).ratio() >= 0.75
