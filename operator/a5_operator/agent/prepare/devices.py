"""Gives a set of NPUs to a container, and checks them again each time the container starts."""

from a5_operator.agent.config import Config
from a5_operator.agent.hardware.inventory import Facts, Inventory
from a5_operator.agent.prepare import edits
from a5_operator.agent.prepare.store import Npus, Store
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError


def allocate(npus: Npus, inventory: Inventory, store: Store, config: Config, host: Host) -> edits.ContainerEdits:
    """Creates a new allocation on disk, and returns what the runtime must add. Raises UserError or OSError."""
    facts = _known_facts(inventory)
    if shared := inventory.shared.intersection(npus):
        raise UserError(f"npu-{min(shared)} is shared now, and is not given out whole; delete the pod")
    numbers = inventory.device_numbers(npus)
    container_edits = edits.for_container(npus, numbers, facts, config, host)
    store.start_allocation(npus, numbers)
    if inventory.under_validation.intersection(npus):
        store.set_validation_only(npus)
    store.write_files(npus, facts.root_info_file, facts.topology_file)
    return container_edits


def restore(npus: Npus, inventory: Inventory, store: Store) -> None:
    """Writes the allocation's files again where needed. Raises UserError if its device nodes are out of date."""
    facts = _known_facts(inventory)
    store.write_files(npus, facts.root_info_file, facts.topology_file)
    # After a reboot, kubelet reuses the device nodes that it was first given, even if they are now other NPUs.
    if store.device_numbers(npus) not in ([], inventory.device_numbers(npus)):
        raise UserError("the driver has renumbered the NPUs since this pod got them; delete the pod")


def _known_facts(inventory: Inventory) -> Facts:
    if inventory.facts is None:
        raise UserError(f"the NPUs are not known yet; see `kubectl describe npunode {inventory.node}`")
    return inventory.facts
