"""What one job and the scheduler tell each other about preemption."""

from typing import NamedTuple

from a5_operator.api.preemption import Holding, Preempting, Victim
from a5_operator.placement.preemption import Obstacle


class Order(NamedTuple):
    """Another job's status names this job as a victim."""

    uid: str
    name: str | None
    """Those of the preemptor's RankTable. The name is given only within one namespace."""
    priority: int
    holding: Holding
    """The most that it may interrupt."""


class Standing(NamedTuple):
    """What only the job's own run can know, since it depends on the workload."""

    priority: int
    holding: Holding | None
    protected: bool = False
    """Its pods must not be deleted for another job."""
    barred: Obstacle | None = None
    """Why no running job is preempted for it."""

    def obeys(self, order: Order) -> bool:
        return order.priority > self.priority and self.gives_way(order.holding)

    def gives_way(self, permitted: Holding) -> bool:
        """The job may have got further since it was chosen."""
        if self.holding is None or not permitted.covers(self.holding):
            return False
        return self.holding is Holding.RESERVED or not self.protected


class Outlook(NamedTuple):
    """What preemption does for a waiting job."""

    victims: tuple[Victim, ...] = ()
    preempting: Preempting | None = None
    """The part of them that its status is to list."""
    obstacle: Obstacle | None = None


class PreemptionState(NamedTuple):
    orders: tuple[Order, ...] = ()
    outlook: Outlook = Outlook()
    is_kueues: bool = False
