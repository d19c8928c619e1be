"""Keeps a socket open for each supervised pod of the node, and a watch on each of their RankTables."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from a5_operator import documents
from a5_operator.agent.prepare import delivery
from a5_operator.agent.prepare.delivery import TableDelivery
from a5_operator.agent.prepare.store import Npus, PodRef
from a5_operator.agent.supervision.activity import Activity
from a5_operator.agent.supervision.pod import SupervisedPod
from a5_operator.agent.supervision.reporter import Reporter
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import RankTable
from a5_operator.errors import UserError
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import named
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.notifier import Notifier

_GATHER_SECONDS = 0.03
_GATHER_ROUNDS = 15
"""The pods of one node stop at about the same time, and one write should answer for all."""
_LOOK_AGAIN_SECONDS = 0.2


@dataclass
class Supervision:
    node: str
    allocations: Callable[[], Mapping[PodRef, Npus] | None]
    delivery: TableDelivery
    activity: Activity
    reporter: Reporter
    directives_due: Notifier
    """Fires when a pod, an allocation or a watched RankTable has changed."""
    report_due: Notifier
    _pods: dict[str, SupervisedPod] = field(default_factory=dict)
    _watches: dict[Key, tuple[Informer[RankTable | None], asyncio.Task[None]]] = field(default_factory=dict)
    _has_synced: bool = False
    _timer: asyncio.TimerHandle | None = None

    async def direct(self) -> None:
        """Raises the first UserError or OSError, after the other pods have been served."""
        if (allocations := self.allocations()) is None or not self.delivery.local_pods.has_synced.is_set():
            return None
        outcomes = await asyncio.gather(*(self._open(*each) for each in allocations.items()), return_exceptions=True)
        self._has_synced = True
        self._update_watches()
        self.report_due.notify()
        tables = [(pod, self._watches[pod.table][0].get(pod.table)) for pod in self._pods.values()]
        # Fetching one job's table must not hold up another job, so a fetch that takes long goes on in the background.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                following = (pod.follow(table) for pod, table in tables if table)
                outcomes += await asyncio.gather(*following, return_exceptions=True)
                return parallel.raise_first(outcomes)
        self.directives_due.notify()

    async def report(self) -> None:
        if not self._has_synced or not self.reporter.informer.has_synced.is_set():
            return
        for _ in range(_GATHER_ROUNDS if self._pods else 0):
            await asyncio.sleep(_GATHER_SECONDS)
            if not any(pod.is_stopping for pod in self._pods.values()):
                break
        for uid, pod in list(self._pods.items()):
            # After a forced deletion the processes outlive their pod, and the next attempt must wait for them.
            if not pod.look_for_supervisor() and not self._is_live(pod.owner):
                self._pods.pop(uid).channel.close()
                self.directives_due.notify()
        self._look_again_if_unsure()
        await self.reporter.write({uid: pod.report for uid, pod in self._pods.items()})

    def close(self) -> None:
        for pod in self._pods.values():
            pod.channel.close()
        self._pods.clear()
        self._update_watches()

    def _look_again_if_unsure(self) -> None:
        """The end of a supervisor that is not connected makes no event."""
        if self._timer is not None:
            self._timer.cancel()
        if any(not pod.channel.is_connected and pod.channel.has_supervisor() for pod in self._pods.values()):
            self._timer = asyncio.get_running_loop().call_later(_LOOK_AGAIN_SECONDS, self.report_due.notify)

    def _is_live(self, owner: PodRef) -> bool:
        pod = self.delivery.local_pods.get(Key(owner.namespace, owner.name))
        return pod is not None and pod.uid == owner.uid and pod.supervised and not pod.finished

    async def _open(self, owner: PodRef, npus: Npus) -> None:
        known = self._pods.get(owner.uid)
        if known and not known.channel.is_connected and known.has_lost_its_directory:
            self._pods.pop(owner.uid).channel.close()
        if owner.uid in self._pods or not (owner.managed and self._is_live(owner)):
            return
        if self.delivery.store.owner(npus) != owner:
            return
        found = self.delivery.local_pods[Key(owner.namespace, owner.name)]
        pod = SupervisedPod(owner, npus, found, self.delivery, self.activity, self.report_due.notify)
        try:
            await pod.channel.listen()
        except BaseException:
            pod.channel.close()
            raise
        self._pods[owner.uid] = pod

    def _update_watches(self) -> None:
        wanted = {pod.table for pod in self._pods.values()}
        for key in self._watches.keys() - wanted:
            self._watches.pop(key)[1].cancel()
        for key in wanted - self._watches.keys():
            query = named(kinds.RANK_TABLE, key.name, key.namespace)
            watch = Informer(query, functools.partial(_parse, self.node), self.directives_due.notify)
            self._watches[key] = watch, asyncio.create_task(watch.run(self.delivery.client))


def _parse(node: str, body: Json) -> RankTable | None:
    with contextlib.suppress(UserError):
        return documents.validate(RankTable, delivery.trim("node", node, body))
    return None
