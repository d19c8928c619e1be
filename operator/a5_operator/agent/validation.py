"""Removes the taint of `a5ctl validate` once it has expired, so that a killed command leaves nothing behind."""

import time
from collections.abc import Callable

from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.validation import ValidationTaint, taint_patch
from a5_operator.kube import kinds
from a5_operator.kube.client import Client
from a5_operator.kube.informer import Informer, Key
from a5_operator.workloads import needs


async def remove_expired_taint(
    client: Client, nodes: Informer[Json], inventory: Inventory, in_slices: Callable[[], int]
) -> None:
    """`in_slices` counts the NPUs that the node offers through DRA."""
    node = nodes.get(Key(None, inventory.node)) or {}
    taint = ValidationTaint.of(node)
    if taint is None or time.time() < taint.until or inventory.under_validation:
        return
    # Until kubelet stops offering the quarantined NPUs, only the taint keeps the scheduler from counting on them.
    offered = needs.amount(keys.RESOURCE, node["status"]["allocatable"].get(keys.RESOURCE, "0"))
    healthy = sum(device.healthy for device in inventory.facts.hardware.devices) if inventory.facts else 0
    if max(offered, in_slices()) <= healthy:
        nodes.put(await client.patch(kinds.NODE.path(name=inventory.node), taint_patch(node, None)))
