"""The operator's picture of the cluster. A change queues the jobs that it concerns."""

from collections import Counter, defaultdict

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.controller import nodes
from a5_operator.controller.nodes import NodeView
from a5_operator.controller.queue import Queue
from a5_operator.kube import book, kinds
from a5_operator.kube.book import Book, Key
from a5_operator.kube.client import Query
from a5_operator.workloads import job, pods
from a5_operator.workloads.pods import Pod


class Books:
    """A job's key is its workload's namespace and name, which are also its RankTable's."""

    def __init__(self, queue: Queue[Key]) -> None:
        self.pods = Book(Query(kinds.POD, labels=keys.MANAGED_SELECTOR), pods.parse, self._on_pod)
        self.npu_nodes = Book(Query(kinds.NPU_NODE), nodes.parse, self._on_node)
        self.tables = Book(Query(kinds.RANK_TABLE), book.raw, self._on_table)
        self._queue = queue
        self._pods_of: dict[Key, dict[str, Pod]] = defaultdict(dict)
        self._jobs_on: dict[str, Counter[Key]] = defaultdict(Counter)

    def pods_of(self, key: Key, workload_uid: str) -> list[Pod]:
        """By UID, since a workload may be made again under its name while its old pods linger."""
        return [pod for pod in self._pods_of.get(key, {}).values() if pod.owner and pod.owner.uid == workload_uid]

    def nodes_named(self, names: set[str]) -> dict[str, NodeView]:
        return {name: view for name in names if (view := self.npu_nodes.get(Key(None, name)))}

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old is not None and (key := _job_of(old)):
            del self._pods_of[key][old.uid]
            if not self._pods_of[key]:
                del self._pods_of[key]
            if old.node:
                self._jobs_on[old.node] -= Counter([key])
            self._queue.add(key)
        if new is not None and (key := _job_of(new)):
            self._pods_of[key][new.uid] = new
            if new.node:
                self._jobs_on[new.node][key] += 1
            self._queue.add(key)

    def _on_node(self, old: NodeView | None, new: NodeView | None) -> None:
        for view in filter(None, (old, new)):
            for key in self._jobs_on.get(view.fabric.name, ()):
                self._queue.add(key)

    def _on_table(self, old: Json | None, new: Json | None) -> None:
        for table in filter(None, (old, new)):
            self._queue.add(Key.of(table))


def _job_of(pod: Pod) -> Key | None:
    return Key(pod.namespace, pod.owner.name) if pod.owner and pod.npus and job.owns(pod) else None
