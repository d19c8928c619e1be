"""A driver for hardware that is not there. A file on the node says what to simulate."""

from a5_operator import documents
from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import DriverError, Reading
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric import wiring
from a5_operator.fabric.simulation import SimulatedNode

PATH = "/etc/a5-operator/simulated.json"


class SimulatedDriver:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def read(self) -> Reading:
        try:
            data = self._host.read(PATH)
            node = None if data is None else documents.load_one(SimulatedNode, data)
        except UserError as error:
            raise DriverError(Reason.DRIVER_ERROR, f"{PATH}: {error}") from None
        if node is None:
            raise DriverError(Reason.NO_DRIVER, f"There is no {PATH} to say what this node simulates.")
        return Reading("simulated", node.hardware(), wiring.topology_file(node.family))

    async def close(self) -> None:
        pass
