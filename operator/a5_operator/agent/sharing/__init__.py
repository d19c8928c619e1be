"""Divides NPUs into shares, and offers them as huawei.com/npu.shared. Only a node that shares loads these modules."""

from pathlib import Path

from a5_operator.agent.config import Config

STATE_FILE = "sharing.json"


def is_needed(config: Config, state: Path) -> bool:
    """After sharing is turned off, the NPUs in the state file must still be made whole."""
    return config.sharing is not None or (state / STATE_FILE).exists()
