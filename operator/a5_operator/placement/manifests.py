"""Turns each NPU workload in the file of `a5ctl plan -f` into a request to the planner."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import MAX_PODS
from a5_operator.api.settings import Placement, Settings
from a5_operator.errors import UserError, listed, quoted
from a5_operator.placement import request
from a5_operator.placement.request import PodSetRequest, Request
from a5_operator.workloads import (
    adapters,
    admission,
    affinity,
    blocks,
    claim_rules,
    gang,
    mindcluster,
    outline,
    pod_claims,
    podgroups,
    pods,
    runtimes,
    settings,
    shares,
    spelling,
    volumes,
)
from a5_operator.workloads.adapters import apps, group, job
from a5_operator.workloads.blocks import BlockSizes
from a5_operator.workloads.claims import Known
from a5_operator.workloads.info import Adapter, Owner, PodSet, WorkloadInfo, group_of, number
from a5_operator.workloads.manifest import Metadata, Part
from a5_operator.workloads.needs import Needs

_MAX_OWNERS = 8  # The longest real chain, from a LeaderWorkerSet's worker, has four.
_NO_CLAIMED_NPUS = (
    "none of its claims asks for NPUs. Each needs an entry in spec.resourceClaims whose resourceClaimTemplateName "
    f"names a template with deviceClassName: {keys.DRA_DRIVER}"
)


class Name(NamedTuple):
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {quoted(self.name)}"


@dataclass(frozen=True)
class Workload:
    name: Name
    request: Request
    """The request of one gang. Its blocks are not yet checked, since flags may still change its size."""
    gangs: int = 1
    unplaced: str | None = None
    """Why the operator would not place this workload."""
    samples: tuple[pods.Pod, ...] = ()
    """A pod of each role."""
    has_claim_templates: bool = False
    unplaced_without_volcano: str | None = None
    """Like `unplaced`, where the operator replaces Volcano."""

    def with_volumes(self, storage: volumes.Storage) -> tuple["Workload", str | None]:
        """Returns the workload with its volumes' node affinity, and why its pods would wait for a claim."""
        # Each sample counts twice, since a claim that a template names is shared by all its pods.
        resolved = volumes.resolve(self.samples * min(self.request.pods, 2), storage)
        found = {pod.needs: volumes.needs_of(pod, resolved).volumes for pod in self.samples}
        of_any = tuple(dict.fromkeys(volume for each in found.values() for volume in each))
        with_volumes = self.request.with_needs(lambda each: replace(each, volumes=found.get(each, of_any)))
        unread = "Its volumeClaimTemplates are not read, though the operator honours their claims."
        problem = volumes.problem(self.samples, resolved) or (unread if self.has_claim_templates else None)
        return replace(self, request=with_volumes), problem


class SharingWorkload(NamedTuple):
    """A workload whose pods ask for shares, and none for whole NPUs."""

    name: Name
    roles: tuple[tuple[int, Needs], ...]
    """The number of pods of each role that has shares, and what each of them needs."""

    @property
    def pods(self) -> int:
        return sum(count for count, _ in self.roles)


class Unanswered(NamedTuple):
    """A workload that asks for NPUs, and that cannot be planned."""

    name: Name
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Manifest(NamedTuple):
    workloads: list[Workload | Unanswered]
    """The workloads in the file's order. There is at least one, here or in `sharing`."""
    warnings: list[str]
    sharing: Sequence[SharingWorkload] = ()


class _Named(Part):
    metadata: Metadata = Metadata()


class _JobTemplate(Part):
    metadata: Metadata = Metadata()
    spec: job.Spec


class _CronSpec(Part):
    job_template: _JobTemplate


class _CronJob(Part):
    """This model is only used for validation, so that an error has the field's whole path."""

    spec: _CronSpec


@dataclass(frozen=True)
class _Read:
    name: Name
    adapter: Adapter
    metadata: Json
    info: WorkloadInfo
    has_claim_templates: bool = False
    pod_group: str = ""
    """The Volcano PodGroup whose gang its pods join."""
    problem_in_group: str | None = None
    """Why its replicas could not be in one gang."""

    @property
    def roles(self) -> list[PodSet]:
        return [role for role in self.info.roles if role.npus and role.pods]


def read(items: Iterable[Json], namespace: str, templates: Mapping[str, Known] | None = None) -> Manifest:
    """Raises UserError if the file has no workload. Services, helpers without NPUs and the like are skipped.

    `templates` has the claim templates that the workloads name, by namespace.
    """
    known = defaultdict[str, Known](dict, templates or {})
    objects = [(_name(item, namespace), item) for item in opened(items)]
    chosen = _outermost(
        objects, [(name, item) for name, item in objects if _may_ask_for_npus(item, known[name.namespace])]
    )
    with_shares = _outermost(
        objects, [(name, item) for name, item in objects if _asks_only_for_shares(item, known[name.namespace])]
    )
    asking = {name for name, _ in (*chosen, *with_shares)}
    warnings = [
        f"{name} is left out: {_NO_CLAIMED_NPUS}"
        for name, item in _outermost(objects, objects)
        if asking and name not in asking and _is_readable(item) and _has_labelled_claims(item)
    ]
    of_shares = [
        _sharing(name, _read(name, item, known[name.namespace])) for name, item in _applied(with_shares, warnings)
    ]
    sharing = [each for each in of_shares if isinstance(each, SharingWorkload)]
    unanswered = [each for each in of_shares if isinstance(each, Unanswered)]
    if not chosen and with_shares:
        return Manifest([*unanswered], warnings, sharing)
    # With no NPUs anywhere, the first workload is read so that its error can be shown.
    chosen = chosen or [(name, item) for name, item in objects if _is_readable(item)][:1]
    if not chosen:
        kinds = listed([quoted(item.get("kind")) for _, item in objects]) or "nothing"
        raise UserError(f"should hold a workload that asks for {keys.RESOURCE}, such as a Job, found {kinds}")

    applied = [_read(name, item, known[name.namespace]) for name, item in _applied(chosen, warnings)]
    for each in applied:
        if isinstance(each, _Read):
            warnings += _unplanned_parts_of_claims(each, known[each.name.namespace])
    found = [part for each in applied for part in _parts(each)]
    if active := [each for each in found if not _has_no_replicas(each)]:
        warnings += [f"{each.name} has no replicas, and is left out" for each in found if _has_no_replicas(each)]
        found = active
    minimums = {
        name: podgroups.min_member(item) or 0 for name, item in objects if documents.kind_of(item) == "podgroup"
    }
    found = [each if isinstance(each, Unanswered) else _with_pod_group(each, minimums) for each in found]
    gangs = [each if isinstance(each, Unanswered) else _workload(each) for each in _grouped(found)]
    return Manifest([*gangs, *unanswered], warnings, sharing)


def _applied(objects: list[tuple[Name, Json]], warnings: list[str]) -> list[tuple[Name, Json]]:
    """Returns the objects that the cluster would have, and adds a warning for each that replaces an earlier one."""
    applied: dict[object, tuple[Name, Json]] = {}
    for position, (name, item) in enumerate(objects):
        # Volcano's Job and the batch Job may share a name. Each object with a generateName is a new one.
        key = (name, adapters.of_manifest(item)) if name.name and "name" in item["metadata"] else position
        if key in applied:
            warnings.append(f"{name} is in the file more than once. The last one counts, as with `kubectl apply`")
        applied[key] = name, item
    return list(applied.values())


def _sharing(name: Name, found: _Read | Unanswered) -> SharingWorkload | Unanswered:
    if isinstance(found, Unanswered):
        return found
    infos = [info for _, info in found.info.parts] or [found.info]
    samples = (
        (role.pods * info.gangs, _sample(role, name.namespace, found.metadata)) for info in infos for role in info.roles
    )
    return SharingWorkload(name, tuple((count, pod.needs) for count, pod in samples if pod.shares or pod.init_shares))


def _has_labelled_claims(item: Json) -> bool:
    return any(each.is_labelled and _mentions_claims(each.spec) for each in outline.Outline(item).templates)


def _mentions_claims(spec: Json) -> bool:
    in_containers = (outline.mapping(each, "resources").get("claims") for each in outline.containers_of(spec))
    return bool(spec.get("resourceClaims")) or any(in_containers)


def _may_ask_for_npus(item: Json, known: Known) -> bool:
    if runtimes.is_runtime(item):
        return False
    has_claim = any(
        pod_claims.asks_for_npus(each["spec"], known)
        or (pod_claims.is_labelled(each) and pod_claims.missing(each, known))
        for each in pod_claims.templates(item)
    )
    return runtimes.lacks_runtime(item) or any(_npu_resources(item)) or has_claim


def _asks_only_for_shares(item: Json, known: Known) -> bool:
    has_shares = any(each.has_shares for each in outline.Outline(item).templates) or bool(_misspelt_share(item))
    return has_shares and not _may_ask_for_npus(item, known)


def _misspelt_share(item: Json) -> str | None:
    asked = (resource for each in outline.Outline(item).templates for resource in each.resources)
    return next(filter(spelling.is_like_share, asked), None)


def _problem_of_shares(item: Json) -> str | None:
    found = (shares.problem(each.spec, each.has_npus) for each in outline.Outline(item).templates)
    return next((" ".join(problem).rstrip(".") for problem in found if problem), None)


def opened(items: Iterable[Json]) -> Iterator[Json]:
    """A List may hold Lists."""
    for item in items:
        if documents.kind_of(item).endswith("list") and isinstance(item.get("items"), list):
            yield from opened(inner for inner in item["items"] if isinstance(inner, dict))
        else:
            yield item


def _name(item: Json, namespace: str) -> Name:
    """Takes whatever the object has, since a malformed one must be named too."""
    metadata = item["metadata"] if isinstance(item.get("metadata"), dict) else {}
    adapter = adapters.of_manifest(item)
    kind = adapter.kind if adapter else "CronJob" if _is_cron_job(item) else item.get("kind") or "Object"
    name = metadata.get("name") or metadata.get("generateName") or ""
    texts = (kind, metadata.get("namespace") or namespace, name)
    return Name(*(str(text).strip()[:253].encode(errors="replace").decode() for text in texts))


def _is_cron_job(item: Json) -> bool:
    api_group = group_of(str(item.get("apiVersion", "")).strip().casefold())
    return documents.kind_of(item) == "cronjob" and api_group in ("", "batch")


def _is_readable(item: Json) -> bool:
    return adapters.of_manifest(item) is not None or _is_cron_job(item) or runtimes.has_runtime(item)


def _npu_resources(value: object, parent: str = "", in_resources: bool = False) -> Iterator[str]:
    """The NPUs, of any chip and in any spelling, that an object of any kind asks for. A quota or a Node has none."""
    if isinstance(value, list):
        for item in value:
            yield from _npu_resources(item, "", in_resources)
    for written, item in value.items() if isinstance(value, dict) else ():
        key = str(written).strip().casefold()
        if key == keys.RESOURCE or mindcluster.is_older_chip(key):
            if (in_resources or parent in ("limits", "requests")) and str(item).strip() != "0":
                yield str(written).strip()
        else:
            yield from _npu_resources(item, key, in_resources or key.startswith("resources"))


def _outermost(objects: list[tuple[Name, Json]], asking: list[tuple[Name, Json]]) -> list[tuple[Name, Json]]:
    """`kubectl get all` prints a Job and its pods, which must count once. For an unknown kind, the pods count."""
    owners = {name: owner for name, item in objects if (owner := _owner(name, item))}

    def ancestors(name: Name) -> set[Name]:
        found: set[Name] = set()
        while name in owners and len(found) < _MAX_OWNERS and owners[name] not in found:
            found.add(name := owners[name])
        return found

    readable = {name for name, item in asking if _is_readable(item)}
    with_readable_parts = {ancestor for name in readable for ancestor in ancestors(name)}
    return [
        (name, item)
        for name, item in asking
        if ancestors(name).isdisjoint(readable) and (name in readable or name not in with_readable_parts)
    ]


def _owner(name: Name, item: Json) -> Name | None:
    try:
        metadata = documents.validate(_Named, item).metadata.json_object()
    except UserError:
        return None
    # A pod names its workload even where the ReplicaSet or StatefulSet between them is not in the file.
    if name.kind == "Pod" and not (ref := adapters.membership(pods.metadata_of(metadata)).ref).is_pods:
        return Name(ref.kind, name.namespace, ref.name)
    owner = Owner.of(metadata)
    return owner and Name(owner.kind, name.namespace, owner.name)


def _read(name: Name, item: Json, known: Known) -> _Read | Unanswered:
    if problem := _problem_of_shares(item):
        return Unanswered(name, problem)
    resources = set(_npu_resources(item))
    if older := sorted(filter(mindcluster.is_older_chip, resources)):
        reason = f"it asks for an older chip ({quoted(older[0])}), and a5-operator places only {keys.RESOURCE}"
        return Unanswered(name, reason)
    if misspelt := sorted(resources - {keys.RESOURCE}):
        return Unanswered(name, f"the resource {quoted(misspelt[0])} should be spelt {keys.RESOURCE}")
    if share := _misspelt_share(item):
        return Unanswered(name, f"the resource {quoted(share)} should be spelt {keys.SHARED_RESOURCE}")
    if not item.get("kind"):
        return Unanswered(name, "it asks for NPUs, but its kind is missing")
    try:
        body = (
            _job_of(item) if _is_cron_job(item) else runtimes.job_set_of(item) if runtimes.is_train_job(item) else item
        )
        if (adapter := adapters.of_manifest(body)) is None:
            raise UserError("it asks for NPUs, but a5ctl cannot read this kind. Ask for it with --pods in place of -f")
        metadata = documents.validate(_Named, body).metadata.json_object()
        info = adapter.info(body := pod_claims.resolved(body, known), None)
        if source := next(filter(None, (pod_claims.missing(role.template, known) for role in info.roles)), None):
            raise UserError(
                f"{source} is not in the files, the snapshot or the cluster, in namespace {quoted(name.namespace)}. "
                "Add its file with another -f"
            )
        opted_in = mindcluster.opts_in(adapter.kind, metadata, info.roles)
        for role in info.roles:
            _check_claims(role.template, metadata, known, opted_in)
        in_group = adapter.info(body, "").problem if adapter is apps.STATEFUL_SET else None
        return _Read(name, adapter, metadata, info, bool(body["spec"].get("volumeClaimTemplates")), "", in_group)
    except UserError as error:
        return Unanswered(name, str(error))


def _check_claims(template: Json, workload_metadata: Json, known: Known, opted_in: bool) -> None:
    if not pod_claims.asks_for_npus(template["spec"], known):
        return
    placement = settings.of([template["metadata"], workload_metadata]).placement
    try:
        claim_rules.check(template["spec"], known, placement)
    except UserError as error:
        if opted_in or pod_claims.is_labelled(template):
            raise
        raise UserError(
            f"it lacks the label {keys.MANAGED}, so it may run as it is, but a5ctl can plan only the claims that a "
            f"labelled pod may have. With the label it would be refused: {error}"
        ) from None


def _unplanned_parts_of_claims(found: _Read, known: Known) -> list[str]:
    """Only a job with placement off can have these, and the planner knows just the counts and meshes of its claim."""
    sources = (each for role in found.roles for each in pod_claims.for_npus(role.template["spec"], known).values())
    return [
        f"{found.name}: {source} has {part}, which the answer leaves out. There may be less room than it says"
        for source in dict.fromkeys(sources)
        if (part := known[source].unpredictable)
    ]


def _parts(found: _Read | Unanswered) -> list[_Read | Unanswered]:
    """The worker groups of a RayCluster differ, so each is answered for as NAME/GROUP."""
    if isinstance(found, Unanswered) or not found.info.parts[1:]:
        return [found]
    names = (found.name._replace(name=f"{found.name.name}/{part}".rstrip("/")) for part, _ in found.info.parts)
    return [replace(found, name=name, info=info) for name, (_, info) in zip(names, found.info.parts, strict=True)]


def _job_of(cron_job: Json) -> Json:
    """Returns the Job of one run. Its labels and annotations come from the template alone, and not from the CronJob."""
    documents.validate(_CronJob, cron_job)
    template: Json = cron_job["spec"]["jobTemplate"]
    metadata = (template.get("metadata") or {}) | {"name": _name(cron_job, "").name}
    return template | {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata}


def _has_no_replicas(found: _Read | Unanswered) -> bool:
    if isinstance(found, Unanswered):
        return False
    return any(role.npus for role in found.info.roles) and not (found.roles and found.info.gangs)


def _with_pod_group(found: _Read, minimums: Mapping[Name, int]) -> _Read:
    """Groups the pods as the operator does when it replaces Volcano. `minimums` has the file's PodGroups."""
    if found.adapter not in (*admission.SHARING_KINDS, group.POD) or not found.roles or _group_name(found):
        return found
    role = found.roles[0]
    name = podgroups.group_of(role.template["metadata"], found.metadata)
    stated = (
        (each.get("annotations") or {}).get(keys.PODS, "") for each in (role.template["metadata"], found.metadata)
    )
    is_alone = number(next(filter(None, stated), "").strip()) == 1
    if not name or is_alone or role.template["spec"].get("schedulerName") != mindcluster.VOLCANO:
        return found
    is_gang = found.adapter is job.JOB or (found.adapter is not group.POD and role.pods > 1)
    minimum = minimums.get(Name("PodGroup", found.name.namespace, name))
    if minimum in (0, 1) or (is_gang and (minimum or 0) <= role.pods):
        return found
    info = replace(found.info, roles=(replace(role, pods=role.pods * found.info.gangs),), gangs=1)
    return replace(found, info=info, pod_group=name)


def _grouped(found: list[_Read | Unanswered]) -> list[list[_Read] | Unanswered]:
    """Workloads whose pods name the same group are one gang."""
    groups: dict[object, list[_Read]] = {}
    result: list[list[_Read] | Unanswered] = []
    for position, each in enumerate(found):
        if isinstance(each, Unanswered):
            result.append(each)
            continue
        key = (each.name.namespace, name) if (name := _group_name(each)) else position
        if key not in groups:
            result.append(groups.setdefault(key, []))
        groups[key].append(each)
    return result


def _group_name(found: _Read) -> str | None:
    for role in found.roles:
        marks = pods.metadata_of(role.template["metadata"])
        ref = adapters.membership(marks).ref
        # Kueue's group label joins only bare pods: a workload claims its own pods first.
        if ref.kind == group.POD_GROUP.kind and (found.adapter is group.POD or marks.text(keys.POD_GROUP)):
            return ref.name
    return found.pod_group or None


def _workload(members: Sequence[_Read]) -> Workload | Unanswered:
    first, roles = members[0], [role for member in members for role in member.roles]
    name, size, gangs = first.name, sum(role.pods for role in roles), first.info.gangs
    metadatas = [*(role.template["metadata"] for role in roles), *(member.metadata for member in members)]
    try:
        if not roles and any(_mentions_claims(each.template["spec"]) and not each.npus for each in first.info.roles):
            raise UserError(_NO_CLAIMED_NPUS)
        if not roles:
            raise UserError(f"no container has {keys.RESOURCE} in resources.limits, or there are no replicas")
        if roles[1:] and size > MAX_PODS:
            raise UserError(f"it has {size:,} pods with NPUs, and a gang can have at most {MAX_PODS:,} pods")
        if members[1:]:
            name, gangs = Name("Group", name.namespace, _group_name(first) or ""), 1
            # Each bare pod of a group already stands for all of it.
            size = settings.pod_count(metadatas) or (
                roles[0].pods if first.adapter is group.POD and not first.pod_group else size
            )
            if all(member.adapter in (apps.DEPLOYMENT, apps.STATEFUL_SET) for member in members):
                size = max(size, sum(role.pods for role in roles))
        job_settings = settings.of(metadatas)
    except UserError as error:
        return Unanswered(name, str(error))
    samples = [_sample(role, name.namespace, member.metadata) for member in members for role in member.roles]
    unplaced = _why_unplaced(members, samples, job_settings, replace_volcano=False)
    without_volcano = _why_unplaced(members, samples, job_settings, replace_volcano=True)
    counts = [role.pods for role in roles]
    if sum(counts) != size:
        # The file has only some of a group's pods. Those that are missing are taken to be like the last.
        counts = [1] * min(len(roles), size)
        counts[-1] += size - len(counts)
    owners = [member.metadata for member in members for _ in member.roles]
    try:
        sizes = [
            BlockSizes(*settings.block_sizes([role.template["metadata"], owner]))
            for role, owner in zip(roles, owners, strict=True)
        ]
        parts = [
            PodSetRequest(count, pod.needs, own, role.set_name or role.name or name.name, pod.labels)
            for count, role, pod, own in zip(counts, roles, samples, sizes, strict=False)
        ]
        asked = request.of(parts, name.namespace, job_settings)
        # The blocks of pods that are alike are checked later, since flags may still change their count.
        if asked.pod_sets:
            resolved = blocks.resolve([part.role for part in parts], job_settings)
            parts = [replace(part, blocks=role.blocks) for part, role in zip(parts, resolved, strict=True)]
            asked = request.of(parts, name.namespace, job_settings)
    except UserError as error:
        return Unanswered(name, str(error))
    has_claim_templates = any(each.has_claim_templates for each in members)
    return Workload(name, asked, gangs, unplaced, tuple(samples), has_claim_templates, without_volcano)


def _why_unplaced(
    members: Sequence[_Read], samples: Sequence[pods.Pod], job_settings: Settings, replace_volcano: bool
) -> str | None:
    schedulers = {role.template["spec"].get("schedulerName") for member in members for role in member.roles}
    is_replaced = replace_volcano and schedulers == {mindcluster.VOLCANO}
    opted_in = all(mindcluster.opts_in(each.adapter.kind, each.metadata, each.info.roles) for each in members)
    if not (opted_in or is_replaced or all(pod.managed for pod in samples)):
        return f'Its pod template lacks the label {keys.MANAGED}: "true".'
    for member in members:
        in_group = member.problem_in_group if _group_name(member) else None
        if problem := gang.obstacle(member.info, member.metadata) or in_group:
            return problem
    if job_settings.placement is Placement.OFF or (not is_replaced and any(pod.placed_by_another for pod in samples)):
        hint = " The answer holds where mindcluster.replaceVolcano is set." * (mindcluster.VOLCANO in schedulers)
        return f"It has placement off, or another scheduler.{hint}"
    return None


def _sample(role: PodSet, namespace: str, workload: Json) -> pods.Pod:
    """Returns a pod as its controller and the webhook would create it."""
    metadata = role.template["metadata"]
    labels = {**settings.written(workload)["labels"], **role.labels, **metadata.get("labels", {})}
    identity = metadata | {"namespace": namespace, "labels": labels}
    return pods.parse({"metadata": identity, "spec": affinity.without_node_name(role.template["spec"])})
