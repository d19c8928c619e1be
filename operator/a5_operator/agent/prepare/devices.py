"""Gives a set of NPUs to a container, and checks them again each time the container starts."""

from collections.abc import Container

from a5_operator.agent.config import Config
from a5_operator.agent.hardware.inventory import Facts, Inventory
from a5_operator.agent.prepare import edits
from a5_operator.agent.prepare.delivery import Held
from a5_operator.agent.prepare.store import Npus, Store
from a5_operator.api import keys
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric.ids import device_name


def allocate(npus: Npus, inventory: Inventory, store: Store, config: Config, host: Host) -> edits.ContainerEdits:
    """Creates a new allocation on disk, and returns what the runtime must add. Raises UserError or OSError."""
    facts = _known_facts(inventory)
    claims = store.claims_by_npu()
    if taken := claims.keys() & npus:
        claim = claims[npu := min(taken)]
        raise UserError(f"{device_name(npu)} is still prepared for ResourceClaim {claim.key} of pod {claim.pod.name}")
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


def renew(npus: Npus, inventory: Inventory, store: Store, config: Config, host: Host) -> edits.ContainerEdits:
    """Like `restore`, for an interface that can tell the runtime the NPUs' present device nodes."""
    facts = _known_facts(inventory)
    store.write_files(npus, facts.root_info_file, facts.topology_file)
    return edits.for_container(npus, inventory.device_numbers(npus), facts, config, host)


def for_admin(npus: Npus, inventory: Inventory, config: Config, host: Host) -> edits.ContainerEdits:
    """Returns the devices and the driver alone, for a container that looks at NPUs that others may hold."""
    facts = _known_facts(inventory)
    return edits.with_driver({}, inventory.device_numbers(npus), facts, config, host)


def check_quarantine(npus: Npus, inventory: Inventory, pod_labels: Container[str]) -> None:
    """Only a validation pod may start on quarantined NPUs. Others get past the taint if they tolerate all."""
    if (quarantined := inventory.quarantined.intersection(npus)) and keys.VALIDATION not in pod_labels:
        raise Held(
            f"{device_name(min(quarantined))} is quarantined, and was offered only to `a5ctl validate`; "
            "delete this pod, so that it gets other NPUs"
        )


def _known_facts(inventory: Inventory) -> Facts:
    if inventory.facts is None:
        raise UserError(f"the NPUs are not known yet; see `kubectl describe npunode {inventory.node}`")
    return inventory.facts
