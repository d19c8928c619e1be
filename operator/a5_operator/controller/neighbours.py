"""Lists the unlabelled pods that waiting jobs' affinity and topology spread look at. Those are not watched."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from a5_operator.api import keys
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import Client, Query, ignoring
from a5_operator.placement.occupancy import UnlabelledPod
from a5_operator.placement.request import Request
from a5_operator.workloads import selectors
from a5_operator.workloads.terms import NOTHING, SpreadConstraint

UNLABELLED = Query(kinds.POD, labels=f"{keys.MANAGED}!=true", fields="spec.nodeName!=")
_MAX_QUERIES = 16
"""Past this many, one list of all unlabelled pods is cheaper."""


def queries(requests: Iterable[Request]) -> set[Query]:
    found = {query for request in requests for query in _queries(request)}
    return {UNLABELLED} if UNLABELLED in found or len(found) > _MAX_QUERIES else found


def _queries(request: Request) -> Iterator[Query]:
    # The scheduler has refused one of its pods. The cause may be the anti-affinity of any pod on any node.
    if request.avoid:
        yield UNLABELLED
    for term in {term for each in request.sets for term in each.needs.pod_selectors if term.selector != NOTHING}:
        namespace: str | None = request.namespace
        if not isinstance(term, SpreadConstraint):
            is_one = term.namespaces and not term.namespaces[1:] and not term.namespace_selector
            namespace = term.namespaces[0] if term.namespaces and is_one else None
        labels = ",".join(filter(None, (UNLABELLED.labels, selectors.as_query(term.selector))))
        yield UNLABELLED._replace(namespace=namespace, labels=labels)


class Neighbours:
    def __init__(self, client: Client, seconds: float, on_change: Callable[[Iterable[str]], None]) -> None:
        """A list is believed for `seconds`. `on_change` gets the nodes whose pods have changed."""
        self._client, self._seconds, self._on_change = client, seconds, on_change
        self._found: dict[Query, Mapping[str, list[UnlabelledPod]]] = {}
        self._listed_at: dict[Query, float] = {}

    def on(self, node: str) -> Iterator[UnlabelledPod]:
        return (pod for by_node in self._found.values() for pod in by_node.get(node, ()))

    def seconds_to_expiry(self) -> float | None:
        oldest = min(self._listed_at.values(), default=None)
        return oldest and oldest + self._seconds - time.monotonic()

    async def update(self, wanted: set[Query], since: float | None = None) -> bool:
        """Lists what has expired, or is older than `since`, and forgets what is not wanted. True if any pod changed."""
        cutoff = time.monotonic() - self._seconds if since is None else since
        stale = [query for query in wanted if self._listed_at.get(query, cutoff - 1) < cutoff]
        before = dict(self._found)
        for query in self._found.keys() - wanted if since is None else ():
            del self._listed_at[query]
            self._on_change(self._found.pop(query))
        await parallel.run(map(self._list, stale))
        return any(self._found[query] != before.get(query, {}) for query in stale)

    async def _list(self, query: Query) -> None:
        found = defaultdict(list)
        # Older API servers let pods have selectors that a list refuses. One such job must not stop all planning.
        with ignoring(400):
            async for page in self._client.pages(query):
                for body in page["items"]:
                    found[body["spec"]["nodeName"]].append(UnlabelledPod.parse(body))
        old, self._found[query], self._listed_at[query] = self._found.get(query, {}), dict(found), time.monotonic()
        self._on_change(name for name in old.keys() | found.keys() if old.get(name) != found.get(name))
