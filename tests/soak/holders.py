"""No NPU has two holders as a container starts. Like the checker, this imports nothing of the product."""

from dataclasses import dataclass

PLUGIN, CLAIM, SHARE = "the device plugin", "a claim", "a share"
SHARES_PER_NPU = 4


@dataclass(frozen=True)
class Holder:
    """A container, labelled or not, and the NPUs that it was really given."""

    name: str
    uid: str
    node: str
    through: str
    npus: tuple[int, ...]
    slot: int | None = None
    memory_mib: int = 0
    """What a share was told that it may use."""
    is_gone: bool = False
    """The API server no longer has its pod, as after a forced deletion."""


def clashes(new, running, memory_mib):
    """Yields what is wrong with the start of `new`. `running` are the containers whose processes are alive."""
    who = f"pod {new.name} ({new.uid}) started on {new.node} with NPUs {new.npus} through {new.through}"
    beside = [old for old in running if old.node == new.node and old.uid != new.uid and set(old.npus) & set(new.npus)]
    if not new.npus:
        yield f"{who}, which is none"
    for old in beside:
        if old.through == new.through:
            # Kubelet itself gives a force-deleted pod's devices out again at once. With claims, the agent decides.
            is_kubelets_doing = new.through != CLAIM and (old.is_gone or new.is_gone)
            if is_kubelets_doing or old.slot != new.slot:
                continue
        yield f"{who}, while pod {old.name} ({old.uid}) ran with {old.npus} through {old.through}"
    if new.through == SHARE:
        told = {each.slot: each.memory_mib for each in (*beside, new) if each.through == SHARE}
        if new.slot >= SHARES_PER_NPU:
            yield f"{who}, as number {new.slot + 1} of {SHARES_PER_NPU}"
        if not new.memory_mib or sum(told.values()) > memory_mib:
            yield f"{who}, and the NPU's {memory_mib} MiB are promised as {told}"


def wrong_mode(new, in_share_mode):
    """Without the share mode a second container cannot open the NPU. With it, a whole NPU is open to any other."""
    for npu in new.npus:
        if (npu in in_share_mode) != (new.through == SHARE):
            mode = "on" if npu in in_share_mode else "off"
            yield f"pod {new.name} started on {new.node} through {new.through}, with the share mode of NPU {npu} {mode}"
