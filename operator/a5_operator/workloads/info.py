"""What an adapter reads from a pod, and from its workload."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.workloads import needs


class Owner(NamedTuple):
    api_version: str
    kind: str
    name: str
    uid: str

    @classmethod
    def of(cls, metadata: Json) -> "Owner | None":
        """An object's controller."""
        owners = (owner for owner in metadata.get("ownerReferences") or () if owner.get("controller"))
        return next((cls(*(o.get(key, "") for key in ("apiVersion", "kind", "name", "uid"))) for o in owners), None)


class PodMetadata(NamedTuple):
    """What a pod says about itself."""

    name: str
    uid: str
    owner: Owner | None
    labels: Mapping[str, str]
    annotations: Mapping[str, str]

    def text(self, key: str) -> str:
        return (self.labels.get(key) or self.annotations.get(key) or "").strip()

    def number(self, key: str) -> int | None:
        return number(self.text(key))

    def owner_of_kind(self, group: str, kind: str) -> Owner | None:
        matches = self.owner is not None and (group_of(self.owner.api_version), self.owner.kind) == (group, kind)
        return self.owner if matches else None


class Ref(NamedTuple):
    """One gang."""

    api_version: str
    kind: str
    name: str
    part: str = ""
    """Which replica or group, if the workload has several gangs."""

    @property
    def is_pods(self) -> bool:
        """There is no workload, only pods."""
        return self.api_version == "v1"


@dataclass(frozen=True, slots=True)
class Membership:
    ref: Ref
    role: str = ""
    index: int | None = None
    attempt: int = 0
    revision: str = ""
    """Of the pod template."""
    leader: str = ""
    """The UID of the pod that this one ends with."""
    size: int | None = None
    """Of the pod's gang, where the workload's may be newer."""
    order: tuple[int, str, int] = (0, "", 0)
    """In a group, free ranks are handed out by this, and then by age."""
    superseded: bool = False
    """In a group, its workload has given its place to a newer pod, or has been scaled down."""

    @property
    def run(self) -> tuple[int, str, str]:
        """Pods of different runs never share a table."""
        return self.attempt, self.revision, self.leader


@dataclass(frozen=True)
class PodSet:
    name: str
    pods: int
    template: Json
    index_key: str | None = None
    """Where a pod has its index. Without one, the operator hands out the ranks."""
    first_index: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    """Those that the controller adds, and that anti-affinity may name."""
    set_name: str = ""
    """The name that it shares with its copies, as the Jobs of one of a JobSet's replicatedJobs do."""

    @functools.cached_property
    def npus(self) -> int:
        return needs.lasting_npus(self.template["spec"])

    def renamed(self, name: str) -> "PodSet":
        """Shares the template and its count of NPUs, since there may be thousands."""
        twin = replace(self, name=name, set_name=self.name)
        vars(twin)["npus"] = self.npus
        return twin

    @property
    def labelled(self) -> bool:
        return bool(self.template["metadata"].get("labels", {}).get(keys.MANAGED) == "true")


@dataclass(frozen=True)
class Shield:
    """What hides a pod's end from its controller."""

    labels_off: tuple[str, ...] = ()
    annotations: tuple[tuple[str, str], ...] = ()
    deletion_annotations: tuple[tuple[str, str], ...] = ()
    """With these the controller itself deletes the pod, so they wait until all pods are hidden."""


class Launcher(NamedTuple):
    """The Job of a pod without NPUs that fails when a pod of the gang goes, as mpirun does."""

    name: str
    uid: str = ""
    stopped: bool = False
    """We have stopped it. An adapter knows only the name, and the operator reads the rest from the Job."""


@dataclass(frozen=True)
class SafeRestart:
    """How a workload's pods are deleted so that it neither succeeds, nor fails, nor counts a retry."""

    problem: str | None = None
    """Why there is no such way, and the fix."""
    can_disown: bool = False
    """The controller can be made to replace a pod that still exists, because its pods' names are random."""
    must_disown: bool = False
    """A Job's podFailurePolicy could fail it over any pod that it still owns, whatever the pod's finalizers."""
    selector_labels: tuple[str, ...] = ()
    """Without these labels a pod no longer belongs to its Job."""
    launcher: Launcher | None = None


class Deadline(NamedTuple):
    """A workload's activeDeadlineSeconds, after which its controller deletes its pods for good."""

    seconds: int
    since: int | None = None
    """The Unix time from which they count, if the workload's status has it."""

    @classmethod
    def of(cls, seconds: int | None, start_time: str | None = None) -> "Deadline | None":
        return cls(seconds, meta.unix_time(start_time) or None) if seconds and seconds > 0 else None


@dataclass(frozen=True)
class WorkloadInfo:
    roles: tuple[PodSet, ...]
    """The leader's first."""
    suspended: bool = False
    outcome: str | None = None
    """How the workload ended, once it has."""
    done: frozenset[int] = frozenset()
    """The pod ranks that have succeeded and will not run again."""
    problem: str | None = None
    """Why this workload can never form a gang, and the fix."""
    ignored_settings: str | None = None
    """Why some of the settings that its user may have written do not count, and the fix."""
    rollout_advice: str | None = None
    """What to do when pods of two revisions wait for each other."""
    retries_can_stop: bool = False
    """True for a Job that would retry, and has no policy of its own on when."""
    excuses_disruptions: bool = False
    restart: SafeRestart = SafeRestart()
    ends_with_leader: bool = False
    """The other pods' commands never end, as the sshd of an MPIJob's workers does not."""
    in_place_problem: str | None = None
    """Why its pods cannot be restarted in place, and the fix."""
    lasting: bool = True
    """False for a gang that ends with its pods, though the workload goes on."""
    is_loose: bool = False
    """Its pods come and go without restarting the others. `done` has the pod ranks that have left."""
    endless: bool | None = None
    """Whether it runs until someone removes it, where its pods' restartPolicy does not tell."""
    parent: str | None = None
    """The kind and name of what has made the workload, by which commands find it too."""
    parts: "tuple[tuple[str, WorkloadInfo], ...]" = ()
    """Where no part was asked for and a workload's gangs may differ: each sort of gang, with a name."""
    gangs: int = 1
    """How many gangs like this one the workload has: its replicas, where each is a gang of its own."""
    deadline: Deadline | None = None
    fails_with_pod: bool = False
    """The workload fails with its first failed pod, and makes no other."""


class OwnerKind(NamedTuple):
    """A kind of object that stands between a workload and its pods."""

    api_version: str
    kind: str
    plural: str
    labels: str = ""
    """Selects the objects of this kind that can be such an owner."""


JOB_OWNER = OwnerKind("batch/v1", "Job", "jobs")


class Adapter(NamedTuple):
    group: str
    kind: str
    plural: str
    noun: str
    """Ends its RankTables' names."""
    claim: Callable[[PodMetadata], Membership | None]
    info: Callable[[Json, str | None], WorkloadInfo]
    """Takes the workload and a part, or None for the part that a new pod would join. Raises UserError."""
    owners: tuple[OwnerKind, ...] = ()
    pod_label: str = ""
    """A label that all its pods have, where another adapter has the same kind."""
    shield: Shield = Shield()
    """For the pods that this kind controls itself."""


def number(text: str, most_digits: int = 18) -> int | None:
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= most_digits else None


def group_of(api_version: str) -> str:
    return api_version.rpartition("/")[0]
