"""Divides NPUs into shares, and offers them as huawei.com/npu.shared. Only a node that shares loads these modules."""

from pathlib import Path

from a5_operator.agent.config import Config
from a5_operator.api import keys, meta, npunode
from a5_operator.api.meta import Condition, Json
from a5_operator.api.reasons import Reason

STATE_FILE = "sharing.json"


def is_needed(config: Config, state: Path) -> bool:
    """After sharing is turned off, the NPUs in the state file must still be made whole."""
    return config.sharing is not None or (state / STATE_FILE).exists()


def written_choice(metadata: Json) -> tuple[str, str] | None:
    """Returns the word annotation or label, and the text with which the Node names NPUs to share there."""
    for kind in ("annotation", "label"):
        if (text := (metadata.get(f"{kind}s") or {}).get(keys.SHARED_NPUS)) is not None:
            return None if text.strip().lower() in ("", "none") else (kind, text)
    return None


def ignored_choice(config: Config, metadata: Json) -> Condition | None:
    """Returns None unless the Node names NPUs to share while sharing is off."""
    if config.sharing is not None or (written := written_choice(metadata)) is None:
        return None
    message = f"The Node's {written[0]} {keys.SHARED_NPUS} has no effect without the chart value sharing.enabled."
    return meta.condition(npunode.SHARING_READY, False, Reason.BAD_SETTING, message)
