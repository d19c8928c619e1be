"""The usual mistakes in a manifest, each with its fix. The webhook, `a5ctl doctor` and `a5ctl plan` all ask here.

None of them is a reason to refuse the object. A user's text enters a message only through `quoted`.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import counted, listed, quoted
from a5_operator.workloads import (
    kueue,
    mindcluster,
    outline,
    pod_claims,
    podgroups,
    settings,
    shares,
    spelling,
)
from a5_operator.workloads.claims import Known
from a5_operator.workloads.outline import ANNOTATIONS, FIELDS, LABELS, Outline, Place, mapping
from a5_operator.workloads.pods import STOCK_SCHEDULER
from a5_operator.workloads.schedulers import STALL_SECONDS, Presence
from a5_operator.workloads.trainjob import RuntimeRef

MAX_MISTAKES = 100
"""The search ends here, so that no object can keep the webhook busy."""
MAX_CHARACTERS = 4000
"""Past 4,096 in all, the API server cuts each warning of a request to 256 characters and drops the last ones."""
_OPT_IN = f'{keys.MANAGED}: "true"'
_OFF = ("false", "no", "off", "0", "disabled")
_LABELS = (keys.MANAGED, keys.SERVICE)
_EITHER_FIELD = (keys.POD_GROUP, keys.INDEX)
_OF_ONE_POD = (keys.MANAGED, *_EITHER_FIELD)
"""These count only on a pod. All other keys count on its workload too."""
_SHARED = (*_EITHER_FIELD, keys.SERVICE, keys.PODS)
_NAMES_A_GANG = (keys.POD_GROUP, keys.PODS, kueue.GROUP, *podgroups.GROUP_NAMES)


class Mistake(NamedTuple):
    """Neither sentence names the object, so that `a5ctl doctor` can group equal ones."""

    problem: str
    fix: str


@dataclass(frozen=True)
class Evidence:
    """What is known of the cluster. Nothing is said about a scheduler or a runtime that is not in here."""

    mindcluster: bool = True
    """MindCluster's signs opt a pod in."""
    replace_volcano: bool = True
    schedulers: Mapping[str, Presence] = field(default_factory=dict)
    runtimes: Mapping[RuntimeRef, bool] = field(default_factory=dict)
    """Whether each has a labelled pod template."""
    dra: bool = True
    claim_templates: Known | None = None
    """Those that the object names and that exist, if they have been read."""


def find(body: Json, evidence: Evidence) -> list[Mistake]:
    if outline.is_copy(body):
        return []
    review = _Review(Outline(pod_claims.resolved(body, evidence.claim_templates or {})), evidence)
    return list(dict.fromkeys(itertools.islice(review.mistakes(), MAX_MISTAKES)))


def warnings(body: Json, evidence: Evidence) -> list[str]:
    """As `kubectl apply` and `a5ctl plan -f` print them."""
    if not (found := find(body, evidence)):
        return []
    name = Outline(body).name
    texts = [f"{name}: {problem} {fix}" for problem, fix in found]
    fitting = sum(total <= MAX_CHARACTERS - 200 for total in itertools.accumulate(map(len, texts)))
    rest = counted(len(texts) - fitting, "more mistake")
    return texts[:fitting] + ([f"{name} has at least {rest}. Fix these, and try again."] if texts[fitting:] else [])


def flags_of(deployment: Json) -> set[str]:
    """The operator's flags tell which of the chart's features are on."""
    return {flag for each in deployment["spec"]["template"]["spec"]["containers"] for flag in each.get("args", ())}


def of_install(deployments: Iterable[Json]) -> Evidence:
    """From the chart's Deployments. Without the operator's, anything that a chart value could make right is right."""
    for body in deployments:
        if body["metadata"]["name"] == keys.OPERATOR:
            flags = flags_of(body)
            return Evidence("--mindcluster" in flags, "--replace-volcano" in flags, dra="--dra" in flags)
    return Evidence()


def has_keys(body: Json) -> bool:
    """Whether the object has a key like ours. Without one it has no mistake."""
    return any(any(map(spelling.has_trace, place[each])) for place in Outline(body).places for each in FIELDS)


def depends_on_cluster(body: Json) -> bool:
    return bool(
        schedulers_of([body])
        or runtime_of(body)
        or find(body, Evidence()) != find(body, Evidence(False, False, dra=False))
    )


def schedulers_of(bodies: Iterable[Json]) -> list[str]:
    """The schedulers that `find` needs evidence of."""
    return sorted({name for body in bodies if not outline.is_copy(body) for _, name in _schedulers(Outline(body))})


def runtime_of(body: Json) -> RuntimeRef | None:
    """The runtime that `find` needs evidence of."""
    if outline.kind_of(body) is not outline.TRAIN_JOB:
        return None
    written = mapping(body, "spec", "runtimeRef")
    return _ref(written.get("kind"), body, written.get("name")) if has_keys(body) and written.get("name") else None


def runtimes_among(bodies: Iterable[Json]) -> dict[RuntimeRef, bool]:
    found = (Outline(body) for body in bodies if outline.kind_of(body) in (outline.RUNTIME, outline.CLUSTER_RUNTIME))
    return {
        _ref(each.body["kind"], each.body, mapping(each.body, "metadata").get("name")): any(
            template.is_labelled
            or keys.MINDCLUSTER_OPT_IN in template.labels
            or template.spec.get("schedulerName") == mindcluster.VOLCANO
            for template in each.templates
        )
        for each in found
    }


def _ref(kind: object, beside: Json, name: object) -> RuntimeRef:
    if kind != outline.RUNTIME.kind:
        return RuntimeRef(outline.CLUSTER_RUNTIME.kind, None, str(name))
    return RuntimeRef(outline.RUNTIME.kind, str(mapping(beside, "metadata").get("namespace") or ""), str(name))


def _schedulers(found: Outline) -> Iterator[tuple[str, str]]:
    """The field and the value, for each labelled pod template that is not for the stock scheduler."""
    is_custom = found.kind in (outline.VOLCANO_JOB, outline.ASCEND_JOB)
    inherited = mapping(found.body, "spec").get("schedulerName") if is_custom else None
    # A Volcano Job proves that Volcano is installed, and our controller of AscendJobs drops that name.
    fine = (STOCK_SCHEDULER, mindcluster.VOLCANO) if is_custom else (STOCK_SCHEDULER,)
    for template in found.templates:
        own = template.spec.get("schedulerName")
        if template.is_labelled and isinstance(name := own or inherited, str) and name and name not in fine:
            yield f"{template.path if own else ''}spec.schedulerName", name


def _is_off(value: object) -> bool:
    return str(value).strip().lower() in _OFF


class _Entry(NamedTuple):
    """A label or annotation that is meant as one of ours."""

    place: Place
    field: str
    written: str
    key: str
    """What was meant. It is empty if no key is near."""
    value: object

    @property
    def right_field(self) -> str:
        return self.field if self.key in _EITHER_FIELD else LABELS if self.key in _LABELS else ANNOTATIONS

    @property
    def is_well_written(self) -> bool:
        return self.written == self.key and self.field == self.right_field

    def __str__(self) -> str:
        return f"{self.key} in {self.place.field(self.field)}"


class _Review:
    def __init__(self, found: Outline, evidence: Evidence) -> None:
        self._found, self._evidence, self._templates = found, evidence, found.templates
        self._with_npus = [template for template in found.templates if template.has_npus]
        self._runtime = runtime_of(found.body)

    def mistakes(self) -> Iterator[Mistake]:
        for entry in self._entries:
            if entry.written != entry.key:
                yield self._misspelt(entry)
        yield from self._of_the_label()
        yield from self._of_settings()
        yield from self._of_values()
        yield from self._of_roles()
        yield from self._of_resources()
        yield from self._of_claims()
        yield from self._of_shares()
        yield from self._of_schedulers()
        yield from self._of_the_controller()

    @functools.cached_property
    def _entries(self) -> list[_Entry]:
        entries: list[_Entry] = []
        misspelt = 0
        for place, name in itertools.product(self._found.places, FIELDS):
            for written, value in place[name].items():
                if misspelt < MAX_MISTAKES and (key := spelling.meant(written)) is not None:
                    misspelt += key != written
                    if key in keys.FOR_USERS or not key:
                        entries.append(_Entry(place, name, written, key, value))
        # The API server gives a Job without labels those of its template, and charts write theirs everywhere.
        on_pods = {(each.field, each.written) for each in entries if each.place.is_pod and not each.is_well_written}
        return [each for each in entries if each.place.is_pod or (each.field, each.written) not in on_pods]

    @functools.cached_property
    def _opt_ins(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.key == keys.MANAGED]

    @functools.cached_property
    def _managed(self) -> set[Place]:
        """The templates whose pods the operator manages, or will once the label is right."""
        tried = {entry.place for entry in self._opt_ins if not _is_off(entry.value)}
        is_adopted = self._evidence.mindcluster and any(map(self._has_mindcluster_sign, self._found.places))
        is_meant = any(not place.is_pod for place in tried) and tried.isdisjoint(self._templates)
        if is_adopted or is_meant or self._found.kind in (outline.ASCEND_JOB, outline.TRAIN_JOB):
            tried.update(each for each in self._with_npus or self._templates if keys.MANAGED not in each.labels)
        managed = tried.intersection(self._templates)
        if managed or not self._with_npus:
            # The webhook labels a pod without NPUs that asks for its gang's variables.
            managed.update(each for each in self._templates if keys.VARIABLES in each.annotations and not each.has_npus)
        return managed

    def _has_mindcluster_sign(self, place: Place) -> bool:
        spec = {"volumes": [{"name": str(each.get("name"))} for each in outline.maps(place.spec.get("volumes"))]}
        schedulers = (place.spec.get("schedulerName"), place.labels.get("ray.io/scheduler-name"))
        is_for_volcano = mindcluster.VOLCANO in schedulers or self._found.kind is outline.VOLCANO_JOB
        return mindcluster.has_sign({"metadata": {LABELS: place.labels}, "spec": spec}) or (
            is_for_volcano and self._evidence.replace_volcano
        )

    def _misspelt(self, entry: _Entry) -> Mistake:
        problem = (
            f"{quoted(entry.written)} in {entry.place.field(entry.field)} is no key of a5-operator, and is ignored."
        )
        if not entry.key:
            return Mistake(problem, "Remove it, or use a key from a5-operator's documentation.")
        return Mistake(problem, f"Did you mean the {entry.right_field[:-1]} {entry.key}?")

    def _label_fix(self, templates: list[Place]) -> str:
        if self._found.kind is outline.TRAIN_JOB:
            return f"Put {_OPT_IN} in the labels of its runtime's pod template."
        return f"Put {_OPT_IN} in {listed([each.field(LABELS) for each in templates], 2)}."

    def _of_the_label(self) -> Iterator[Mistake]:
        lacking = [each for each in self._with_npus or self._templates if keys.MANAGED not in each.labels]
        others_have_it = len(lacking) < len(self._with_npus or self._templates)
        # A JobSet's Job stays out of the gang by having no label.
        is_choice = self._found.kind is outline.JOB_SET or self._found.group == outline.TRAINER or not self._with_npus
        if self._found.kind is outline.TRAIN_JOB:
            is_missing = not self._is_labelled_train_job(unknown=False)
        else:
            is_missing = bool(lacking) and not (others_have_it and is_choice)
        for entry in self._opt_ins:
            place = entry.place
            if entry.written != entry.key or _is_off(entry.value):
                continue
            if not place.is_pod:
                if is_missing:
                    yield Mistake(f"{entry} has no effect: only a pod's own label counts.", self._label_fix(lacking))
            elif entry.field == LABELS and not place.is_labelled:
                problem = f"{entry} is {quoted(entry.value)}, so a5-operator ignores these pods."
                yield Mistake(problem, 'Write "true", in lower case and in quotes.')
            elif keys.MANAGED not in place.labels:
                yield Mistake(f"{entry} has no effect: it must be a label.", f"Put {_OPT_IN} in {place.field(LABELS)}.")

    def _is_labelled_train_job(self, unknown: bool) -> bool:
        by_runtime = self._evidence.runtimes.get(self._runtime, unknown) if self._runtime else unknown
        return by_runtime or any(template.is_labelled for template in self._templates)

    def _of_settings(self) -> Iterator[Mistake]:
        found = self._found
        entries = [entry for entry in self._entries if entry.written == entry.key != keys.MANAGED]
        if found.group != outline.TRAINER and not self._with_npus:
            # A router or a launcher may share these with the pods that have NPUs, and the label would change nothing.
            entries = [entry for entry in entries if entry.key not in _SHARED or not entry.is_well_written]
        if not self._templates and found.kind is not outline.TRAIN_JOB:
            return
        # A job's settings are those of the pods that take ranks. A runtime's pods get their NPUs from the TrainJob.
        ranked = [each for each in self._templates if each in self._managed and (each.has_npus or not self._with_npus)]
        readers = self._managed if found.group == outline.TRAINER else set(ranked)
        in_force = {
            entry.key for entry in entries if self._is_read(entry, readers) and entry.field == entry.right_field
        }
        is_labelled = self._is_labelled_train_job(unknown=True) if found.kind is outline.TRAIN_JOB else self._managed
        if entries and not is_labelled and not self._opt_ins:
            names = listed(list(dict.fromkeys(entry.key for entry in entries)), 2)
            whose = f" of its runtime {quoted(self._runtime.name)}" if self._runtime else ""
            problem = f"No pod template{whose} has a5-operator's label, so it ignores {names}."
            yield Mistake(problem, self._label_fix(self._with_npus or self._templates))
        if not is_labelled and self._opt_ins:
            return
        readers = readers if is_labelled else set(self._templates)
        home = next(iter(ranked or self._with_npus or self._templates), None)
        for entry in entries:
            if entry.key == keys.RAY_GANG and found.kind and found.group != outline.RAY:
                yield Mistake(f"{entry} counts only on a RayCluster, RayJob or RayService.", "Remove it.")
            if entry.key in in_force:
                continue
            if not self._is_read(entry, readers):
                yield from self._unread(entry, home)
            elif entry.field != entry.right_field and entry.key not in entry.place[entry.right_field]:
                yield _in_wrong_field(entry.place, entry.key, entry.field)
        if any(template.is_labelled for template in self._templates):
            yield from self._of_mindcluster_settings(readers)

    def _is_read(self, entry: _Entry, readers: set[Place]) -> bool:
        if not entry.place.is_pod:
            # A TrainJob's patch of the JobSet's metadata counts as that metadata does.
            is_workload = entry.place is self._found.workload or entry.place.path.endswith("RuntimeSpec.template.")
            return is_workload and entry.key not in _OF_ONE_POD
        is_for_helpers = entry.key in (keys.VARIABLES, *_EITHER_FIELD, keys.SERVICE)
        return entry.place in readers or (is_for_helpers and (entry.place in self._managed or not entry.place.has_npus))

    def _unread(self, entry: _Entry, home: Place | None) -> Iterator[Mistake]:
        place = entry.place
        if place.is_pod and _is_off(place.labels.get(keys.MANAGED)):
            return
        if place.is_pod and place not in self._managed and place.has_npus:
            problem = f"{entry} has no effect: that pod template lacks a5-operator's label."
            yield Mistake(problem, f"Put {_OPT_IN} in {place.field(LABELS)}.")
            return
        if self._found.kind is outline.TRAIN_JOB and entry.key not in _OF_ONE_POD:
            home = self._found.workload
        where = home.field(entry.right_field) if home else "the pod template"
        why = ": those pods have no NPUs" if place.is_pod else ""
        yield Mistake(f"{entry} is not read there{why}.", f"Move it to {where}.")

    def _of_mindcluster_settings(self, readers: set[Place]) -> Iterator[Mistake]:
        places = [place for place in self._found.places if place in readers or place is self._found.workload]
        in_force = {key for place in places for each in settings.written(vars(place)).values() for key in each}
        for place in places:
            swapped = settings.written({LABELS: place.annotations, ANNOTATIONS: place.labels})
            for right, wrong in (FIELDS, FIELDS[::-1]):
                for key in swapped[right]:
                    if key not in in_force and key not in keys.FOR_USERS:
                        in_force.add(key)
                        yield _in_wrong_field(place, key, wrong)

    def _of_values(self) -> Iterator[Mistake]:
        """Kubernetes' own kinds are refused for a wrong value. Those of a custom kind only get no pods."""
        for entry in self._entries if "." in self._found.group else ():
            is_setting = entry.is_well_written and entry.field == ANNOTATIONS and isinstance(entry.value, str)
            if is_setting and (problem := settings.problem_of_value(entry.key, str(entry.value))):
                yield Mistake(problem, f"Correct it in {entry.place.field(ANNOTATIONS)}, or its pods are refused.")

    def _of_roles(self) -> Iterator[Mistake]:
        """In a JobSet or a RayCluster, a role stays out of the gang by having no label."""
        found = self._found
        is_choice = found.kind is outline.JOB_SET or found.group in (outline.RAY, outline.TRAINER)
        said_above = any(not entry.place.is_pod for entry in self._opt_ins)
        if is_choice or said_above or not found.has_adapter or not any(each.is_labelled for each in self._with_npus):
            return
        for each in self._with_npus:
            # A setting on such a template gets the same advice already.
            if each not in self._managed and all(entry.place is not each for entry in self._entries):
                problem = f"{each.path}spec asks for NPUs but has no label, so the gang waits for its pods in vain."
                yield Mistake(problem, self._label_fix([each]))

    def _of_resources(self) -> Iterator[Mistake]:
        asked = [(f"{each.path}spec", each.resources) for each in self._templates if each.is_labelled]
        if self._found.kind is outline.TRAIN_JOB and self._is_labelled_train_job(unknown=False):
            resources = mapping(self._found.body, "spec", "trainer", "resourcesPerNode")
            asked.append(("spec.trainer.resourcesPerNode", list(dict.fromkeys(outline.asked_for(resources)))))
        has_npus = any(keys.RESOURCE in names or keys.SHARED_RESOURCE in names for _, names in asked)
        has_npus |= any(each.is_labelled and bool(each.spec.get("resourceClaims")) for each in self._templates)
        for path, names in asked:
            for name in names[:MAX_MISTAKES]:
                if spelling.is_like_share(name):
                    problem = f"{path} asks for {quoted(name)}, which no node offers."
                    yield Mistake(problem, f"Did you mean {keys.SHARED_RESOURCE}?")
                # Beside NPUs, another of Huawei's resources may be a NIC.
                elif spelling.is_like_npu(name) or (not has_npus and name.lower().startswith("huawei.com/")):
                    problem = f"{path} asks for {quoted(name)}, and a5-operator manages only {keys.RESOURCE}."
                    yield Mistake(
                        problem,
                        f"Ask for {keys.RESOURCE}, or remove the label {keys.MANAGED} if another chip is meant.",
                    )

    def _of_claims(self) -> Iterator[Mistake]:
        known = self._evidence.claim_templates
        for each in self._templates:
            if not each.is_labelled or not each.spec.get("resourceClaims"):
                continue
            if not self._evidence.dra and not self._with_npus:
                yield Mistake(f"{each.path}spec {pod_claims.IGNORED}", pod_claims.TURN_ON)
            elif known is not None and (source := pod_claims.missing({"spec": each.spec}, known)):
                problem = f"{each.path}spec names {source}, which does not exist, so its pods are refused for now."
                yield Mistake(problem, "Create it in the same namespace, or correct the name.")
            elif known is not None and not each.has_npus:
                yield from _of_device_classes(each, known)

    def _of_shares(self) -> Iterator[Mistake]:
        for each in self._with_npus:
            # A labelled one is refused with the same words.
            if not each.is_labelled and (fix := mindcluster.soft_sharing(self._text_keys(each))):
                yield Mistake(f"{each.path}spec gets one whole NPU for each {keys.RESOURCE} that it asks for.", fix)
        for each in self._templates:
            if not (each.is_labelled and each.has_shares):
                continue
            if found := shares.problem(each.spec, each.has_npus):
                yield Mistake(*found)
            elif keys.VARIABLES not in each.annotations:
                yield Mistake(
                    f"{each.path}spec asks for {keys.SHARED_RESOURCE}, and a pod with a share joins no gang and gets "
                    "no rank table.",
                    f"Remove the label {keys.MANAGED}, or ask for {keys.RESOURCE} if it needs a table.",
                )

    def _text_keys(self, template: Place) -> dict[str, str]:
        """The labels and annotations of the object and of one pod template. A file may hold numbers for text."""
        places = (self._found.places[0], template)
        return {str(key): str(value) for place in places for each in FIELDS for key, value in place[each].items()}

    def _of_schedulers(self) -> Iterator[Mistake]:
        for path, name in _schedulers(self._found):
            presence = self._evidence.schedulers.get(name, Presence.RUNS)
            if presence is Presence.RUNS or (name == mindcluster.VOLCANO and self._evidence.replace_volcano):
                continue
            if presence is Presence.STALLED:
                sign = f"which does not seem to run: it has ignored a pod for over {STALL_SECONDS // 60} minutes"
            else:
                sign = "which may not exist: no pod, Lease or Deployment shows that it runs"
            other = "set the chart value mindcluster.replaceVolcano" if name == mindcluster.VOLCANO else "start it"
            yield Mistake(
                f"{path} is {quoted(name)}, {sign}.", f"If the pods stay Pending, remove the field or {other}."
            )

    def _of_the_controller(self) -> Iterator[Mistake]:
        found = self._found
        is_pod = found.kind is outline.POD
        maker = outline.controller_of(found.body) if is_pod else {} if found.has_adapter else found.body
        for template in self._with_npus if maker else ():
            is_grouped = any(key in template[each] for key in _NAMES_A_GANG for each in FIELDS)
            if template.is_labelled and not is_grouped:
                pods = "each pod that it controls" if is_pod or found.kind else "each pod that it controls directly"
                where = "in its pod template" if is_pod else f"in {template.field(ANNOTATIONS)}"
                yield Mistake(
                    f"a5-operator does not know the kind {quoted(maker.get('kind'))}, so {pods} is a job of its own.",
                    f'Set {keys.PODS} {where} to the size of the gang, or to "1" if that is meant.',
                )


def _of_device_classes(template: Place, known: Known) -> Iterator[Mistake]:
    for source in sorted(pod_claims.sources({"spec": template.spec}) & known.keys()):
        for name in filter(spelling.is_like_npu_class, known[source].other_classes):
            yield Mistake(
                f"{template.path}spec names {source}, which asks for the DeviceClass {quoted(name)}, so its pods get "
                "no gang or rank table.",
                f"For NPUs, write deviceClassName: {keys.DRA_DRIVER}. Then delete the {source.kind} and the workload, "
                "and create both again.",
            )


def _in_wrong_field(place: Place, key: str, wrong: str) -> Mistake:
    right, noun = (ANNOTATIONS, "an annotation") if wrong == LABELS else (LABELS, "a label")
    return Mistake(
        f"{key} in {place.field(wrong)} has no effect: it must be {noun}.", f"Move it to {place.field(right)}."
    )
