"""The device plugin of huawei.com/npu.shared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from a5_operator.agent.deviceplugin.plugin import Device, Servicer
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.prepare.edits import ContainerEdits
from a5_operator.agent.sharing import choice
from a5_operator.agent.sharing.manager import ShareManager
from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.fabric.ids import Share
from a5_operator.kube.notifier import Notifier

Shares = tuple[Share, ...]


@dataclass
class SharePlugin(Servicer[Share]):
    inventory: Inventory
    manager: ShareManager
    changed: Notifier
    on_allocate: Callable[[], None]

    def parse(self, names: Iterable[str]) -> Shares:
        return tuple(map(Share.parse, names))

    def devices(self) -> Iterable[Device]:
        return (Device(str(share), share.npu, usable) for share, usable in self.manager.shares().items())

    def preferred(self, count: int, available: Shares, required: Shares) -> Iterable[str]:
        return map(str, choice.preferred(count, available, required))

    def allocate(self, ids: Shares) -> ContainerEdits:
        return self.manager.allocate(_only(ids))

    async def before_start(self, ids: Shares) -> None:
        await self.manager.before_start(_only(ids))


def _only(shares: Shares) -> Share:
    if len(shares) != 1:
        raise UserError(
            f"a container may ask for only 1 of {keys.SHARED_RESOURCE}, because several shares could lie on different "
            f"NPUs; this one asks for {len(shares)}. For more, ask for a whole {keys.RESOURCE}"
        )
    return shares[0]
