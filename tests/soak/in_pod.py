"""Runs a5ctl with the service account's files where the soak keeps them, since the sandbox mounts nothing."""

import os
from pathlib import Path

from kubernetes.aio.config import incluster_config

from a5_operator.cli.main import main


def _keep_share_mode_in(directory):
    """Like a real driver's, the mode then outlives the agent. The soak can also see it, and clear it."""
    from a5_operator.drivers.simulated import SimulatedDriver

    async def share_mode(_, device):
        return (directory / str(device)).exists()

    async def set_share_mode(_, device, on):
        if on:
            (directory / str(device)).touch()
        else:
            (directory / str(device)).unlink(missing_ok=True)

    SimulatedDriver.share_mode, SimulatedDriver.set_share_mode = share_mode, set_share_mode


if __name__ == "__main__":
    incluster_config.SERVICE_TOKEN_FILENAME = os.environ["SOAK_TOKEN_FILE"]
    incluster_config.SERVICE_CERT_FILENAME = os.environ["SOAK_CA_FILE"]
    if "SOAK_SHARE_MODE" in os.environ:
        _keep_share_mode_in(Path(os.environ["SOAK_SHARE_MODE"]))
    main()
