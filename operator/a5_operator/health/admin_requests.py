"""An administrator's quarantines and releases, which are annotations on the Node. Each NPU has keys of its own."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from a5_operator.api import keys
from a5_operator.fabric.ids import PhysicalId

QUARANTINE = f"{keys.GROUP}/quarantine-npu-"
"""The prefix of the annotation that quarantines an NPU. Its value is the reason."""
RELEASE = f"{keys.GROUP}/release-npu-"
"""The prefix of the annotation that releases an NPU. Each new value ends an automatic quarantine once."""


@dataclass(frozen=True)
class AdminRequests:
    quarantines: Mapping[PhysicalId, str] = field(default_factory=dict)
    releases: Mapping[PhysicalId, str] = field(default_factory=dict)
    validation_until: float = 0
    """Until this Unix time, `a5ctl validate` has reserved the node and may use its quarantined NPUs."""


def parse(annotations: Mapping[str, str], validation_until: float = 0) -> AdminRequests:
    def under(prefix: str) -> dict[PhysicalId, str]:
        found = ((re.fullmatch(f"{re.escape(prefix)}([0-9]{{1,2}})", key), text) for key, text in annotations.items())
        return {PhysicalId(int(match[1])): text.strip() for match, text in found if match}

    return AdminRequests(under(QUARANTINE), under(RELEASE), validation_until)


def quarantine(npus: Iterable[PhysicalId], reason: str) -> dict[str, str | None]:
    return {f"{QUARANTINE}{npu}": reason for npu in npus}


def release(npus: Iterable[PhysicalId], token: str) -> dict[str, str | None]:
    return {f"{prefix}{npu}": value for npu in npus for prefix, value in ((QUARANTINE, None), (RELEASE, token))}
