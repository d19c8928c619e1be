"""Counts the pods for which a node has free local volumes. Claims of different sizes may compete for the same ones."""

from a5_operator.placement.nodeinfo import Node, NodeInfo
from a5_operator.workloads.needs import Needs


def most_pods(info: NodeInfo, needs: Needs, limit: int) -> int:
    """Returns how many such pods, up to `limit`, get their volumes beside the pods that are planned on the node."""
    if not any(volume.choices(info.node.name, info.node.labels) for volume in needs.volumes):
        return limit
    matching = _Matching(info.node)
    for pod in info.pods:
        matching.add(pod.needs)
    return next((count for count in range(limit) if not matching.add(needs)), limit)


class _Matching:
    """Gives each claim a volume of its own, and moves earlier claims to other volumes where that makes room."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._shared_claims: set[str] = set()
        self._taken: dict[str, frozenset[str]] = {}
        """Each volume that is taken, with the choices of the claim that has it."""

    def add(self, needs: Needs) -> bool:
        for volume in needs.volumes:
            choices = volume.choices(self._node.name, self._node.labels)
            if choices and volume.claim not in self._shared_claims and not self._take(choices, set()):
                return False
            if volume.one_host:
                self._shared_claims.add(volume.claim)
        return True

    def _take(self, choices: frozenset[str], seen: set[str]) -> bool:
        volume = min(choices.difference(self._taken), default=None) or self._clear_one(sorted(choices - seen), seen)
        if volume:
            self._taken[volume] = choices
        return bool(volume)

    def _clear_one(self, volumes: list[str], seen: set[str]) -> str | None:
        seen.update(volumes)
        return next((volume for volume in volumes if self._take(self._taken[volume], seen)), None)
