"""The parts of a RankTable's status that tell of preemption."""

from enum import StrEnum

from pydantic import Field

from a5_operator.api.meta import Model, Name, Uid
from a5_operator.api.restarts import MAX_MESSAGE

MAX_VICTIMS = 128


class Holding(StrEnum):
    """How a job holds its nodes. The later the value, the more the job loses with them."""

    RESERVED = "Reserved"
    STOPPED = "Stopped"
    RUNNING = "Running"

    def covers(self, other: "Holding") -> bool:
        order = list(Holding)
        return order.index(other) <= order.index(self)


class Victim(Model):
    """A job of lower priority that is to give up its nodes."""

    uid: Uid
    """The UID of its RankTable."""
    name: Name | None = None
    """The name of its RankTable, if that is in this namespace."""
    npus: int
    """How many NPUs it held."""
    holding: Holding
    """Reserved: it had stopped, and had no pods on its nodes. Stopped: it restarts in place, and its pods waited for a
    repair. Running: it ran, or was starting. A job that has got further since then does not give way."""
    preemptions: int = 0
    """Its status.preemptions when it was chosen. It has given way once that has risen."""


class Preempting(Model):
    """The jobs that this job waits to replace. What they free goes to no job of the same or a lower priority."""

    priority: int
    """This job's priority."""
    victims: tuple[Victim, ...] = Field(max_length=MAX_VICTIMS)
    """If there are more than fit here, they are listed in turn."""


class Preempted(Model):
    """The job has given way to one of higher priority, and has not had nodes since."""

    at: int
    """The Unix time at which it did."""
    by: Uid
    """The UID of that job's RankTable."""
    message: str = Field(max_length=MAX_MESSAGE)
    """The same in words."""
