"""Works out what deleting pods would take from their PodDisruptionBudgets."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from a5_operator.api.meta import Json
from a5_operator.workloads import selectors
from a5_operator.workloads.pods import Pod


class Budget(NamedTuple):
    namespace: str
    name: str
    selector: selectors.Selector | None
    """None selects no pod, and an empty one selects all."""
    allowed: int
    ignores_unready: bool

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}"

    def counts(self, pod: Pod) -> bool:
        """As for an eviction, a pod that has not started or has ended is free."""
        if self.selector is None or pod.phase != "Running" or (pod.unready and self.ignores_unready):
            return False
        return selectors.matches(self.selector, pod.labels)


def parse(body: Json) -> Budget:
    metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
    selector = selectors.label_selector(spec.get("selector"))
    # The API server also refuses evictions while the status is that of an earlier spec.
    is_current = status.get("observedGeneration", 0) >= metadata.get("generation", 0)
    allowed = status.get("disruptionsAllowed", 0) if is_current else 0
    ignores_unready = spec.get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
    return Budget(metadata["namespace"], metadata["name"], selector, allowed, ignores_unready)


def charges(by_namespace: Mapping[str, Sequence[Budget]], pods: Iterable[Pod]) -> Counter[str]:
    """Returns how many of the pods each budget counts, by its id."""
    return Counter(budget.id for pod in pods for budget in by_namespace.get(pod.namespace, ()) if budget.counts(pod))
