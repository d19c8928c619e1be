"""What the webhooks do to pods, and say of workloads. Doing it twice changes nothing."""

import contextlib
import copy
from typing import NamedTuple

import orjson

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.settings import Settings
from a5_operator.errors import UserError, counted, quoted
from a5_operator.fabric.ids import MAX_DEVICE_ID
from a5_operator.workloads import (
    adapters,
    affinity,
    claim_rules,
    commands,
    environment,
    gang,
    kueue,
    launchers,
    mindcluster,
    mounts,
    needs,
    pod_claims,
    podgroups,
    pods,
    processes,
    ray_admission,
    settings,
    shares,
)
from a5_operator.workloads.adapters import apps, job, ray
from a5_operator.workloads.claims import Known
from a5_operator.workloads.info import Adapter, Owner, PodMetadata, PodSet
from a5_operator.workloads.podgroups import Sharing

_OPERATORS_OWN = (keys.PINNED_TO, keys.PINNED_AT, keys.POD_COUNT, keys.LEADER_ADDRESS)
SHARING_KINDS = (job.JOB, apps.STATEFUL_SET, apps.DEPLOYMENT)
"""Their pods can join the gang of a Volcano PodGroup. Other kinds' controllers make a PodGroup for their own gang."""


class Admitted(NamedTuple):
    pod: Json
    warnings: list[str]


def admit(
    original: Json, workload: Json | None = None, last_good: Settings | None = None, known: Known | None = None
) -> Admitted:
    """Gives a labelled pod its gate and variables. Raises UserError for one that could never get a table.

    `last_good` are the settings that a running job goes on with, although its workload now has wrong ones.
    `known` has the templates and claims that the pod names, and `workload` is resolved already.
    """
    original = pod_claims.without_record(original)
    if not known:
        return _admit(original, workload, last_good)
    if pod_claims.is_labelled(original) and pod_claims.asks_for_npus(original["spec"], known):
        above = workload["metadata"] if workload else {}
        job_settings = last_good or settings.of([original["metadata"], above])
        claim_rules.check(original["spec"], known, job_settings.placement)
    pod, warnings = _admit(pod_claims.resolved(original, known), workload, last_good)
    return Admitted(
        pod_claims.with_record(pod, known) if pod_claims.is_labelled(pod) else pod_claims.unresolved(pod), warnings
    )


def _admit(original: Json, workload: Json | None, last_good: Settings | None) -> Admitted:
    shares.check(original["spec"])
    if not pod_claims.is_labelled(original) or not needs.npu_containers(original["spec"]):
        return Admitted(launchers.admit_without_npus(original, workload), [])
    original, ray_warnings = ray_admission.prepared(pods.with_made_by(original), workload)
    facts = pods.parse(original)
    above = workload["metadata"] if workload else {}
    _refuse(mindcluster.unsupported([original], above))
    _check_npus(original["spec"])
    if last_good:
        above = _without_wrong_settings(above)
    job_settings = settings.of([original["metadata"], above])
    settings.pod_count([original["metadata"], above])
    if facts.member.ref.is_pods and (adapter := adapters.of(facts.member.ref)):
        _refuse(_problem_of_group(adapter, original))

    pod = orjson.loads(orjson.dumps(original))  # A deep copy, in a tenth of the time.
    metadata = pod["metadata"]
    metadata["labels"].pop(keys.LEADER, None)
    own = metadata.get("annotations") or {}
    metadata["annotations"] = {key: own[key] for key in own if key not in (*facts.rank_annotations, *_OPERATORS_OWN)}
    # The pod alone must say which gang it is in and what it asked for, however its workload changes.
    for field, inherited in settings.written(above).items():
        metadata[field] |= inherited | settings.written(metadata)[field]
    # Kueue may lift its gate before we look.
    if kueue.has_topology(facts.other_gates):
        metadata["annotations"][keys.PLACED_BY] = kueue.PLACER
    spec = pod["spec"] = affinity.without_node_name(pod["spec"])
    if not facts.gated:
        spec["schedulingGates"] = [*(spec.get("schedulingGates") or ()), {"name": keys.GATE}]
    warnings = ray_warnings + mounts.drop_hiding(spec)
    host_network, leads = bool(spec.get("hostNetwork")), launchers.leads(facts, workload)
    for container in needs.npu_containers(spec):
        warnings += environment.add_variables(container, last_good or job_settings, host_network, leads)
    warnings += processes.adjust(pod, workload)
    if settings.shares_variables([metadata]):
        warnings += environment.share_variables(spec)
    commands.wrap(spec, last_good or job_settings)
    return Admitted(pod, warnings)


def _problem_of_group(adapter: Adapter, pod: Json) -> str | None:
    if podgroups.names(pod["metadata"]).group and not settings.pod_count([pod["metadata"]]):
        return None  # The size that its blocks must divide is not known yet.
    found = gang.of(adapter, pod)
    has_blocks = any(settings.block_sizes([pod["metadata"]]))
    if found.problem and has_blocks and kueue.counts_all_pods(pods.metadata_of(pod["metadata"])):
        return f"{found.problem} If some of the group's pods have no NPUs, set {keys.PODS} to the number that do."
    return found.problem


def _without_wrong_settings(metadata: Json) -> Json:
    kept: Json = {"labels": {}, "annotations": {}}
    for field, values in settings.written(metadata).items():
        for key, value in values.items():
            with contextlib.suppress(UserError):
                settings.of([{field: {key: value}}])
                kept[field][key] = value
    return kept


def adopt(original: Json, workload: Json | None, replace_volcano: bool, sharing: Sharing = Sharing.REPLICAS) -> Json:
    """Labels a pod that asks for a table in MindCluster's way. Raises UserError for a feature that we lack."""
    facts, spec = pods.parse(pods.with_made_by(original)), original["spec"]
    ref, above = facts.member.ref, workload["metadata"] if workload else {}
    roles: tuple[PodSet, ...] = ()
    if workload and (adapter := adapters.of(ref)):
        with contextlib.suppress(UserError):  # The RankTable will say what is wrong with it.
            roles = adapter.info(workload, None).roles
    if any(map(mindcluster.older_chip, [spec, *(role.template["spec"] for role in roles)])):
        return original
    rewritten = replace_volcano and spec.get("schedulerName") == mindcluster.VOLCANO
    if rewritten:
        spec = spec | {"schedulerName": pods.STOCK_SCHEDULER}
        original = original | {"metadata": _in_pod_group(facts, original["metadata"], above, sharing)}
        facts = pods.parse(original)
    # A job that was Volcano's expects to start whole or not at all.
    opted_in = rewritten or mindcluster.has_sign(original) or mindcluster.opts_in(ref.kind, above, roles)
    if not opted_in or not (facts.npus or any(role.npus for role in roles)):
        return original | {"spec": spec}
    metadata = original["metadata"]
    if facts.npus:
        _refuse(mindcluster.unsupported([original], above))
        metadata = metadata | {"labels": {keys.MANAGED: "true", **facts.labels}}
    return original | {"metadata": metadata, "spec": mindcluster.with_table_volume(spec, facts.member.ref.name)}


def _in_pod_group(pod: pods.Pod, metadata: Json, above: Json, sharing: Sharing) -> Json:
    """Returns the metadata of a pod that was Volcano's, with the gang that its PodGroup stands for."""
    ref, own = pod.member.ref, pods.metadata_of(metadata)
    if sharing is Sharing.NONE or not (group := podgroups.group_of(metadata, above)):
        return metadata
    if not pod.npus:
        counted_in = metadata | {"labels": {**pod.labels, keys.IN_POD_GROUP: "true"}}
        # A pod that asks for the gang's variables must name the gang, unless its own workload has the NPUs.
        follows = (ref.is_pods or adapters.of(ref) in SHARING_KINDS) and settings.shares_variables([metadata])
        return podgroups.as_member(counted_in, group, above) if follows and ref.kind != "PodGroup" else counted_in
    count = settings.pod_count([metadata, above])
    if ref.kind == "PodGroup" or own.text(kueue.GROUP) or count == 1:
        return metadata
    if own.owner_of_kind("ray.io", "RayCluster"):
        if ray.Replica.of(own.labels) is None:
            return metadata
        scope = (above.get("annotations") or {}).get(keys.RAY_GANG) or "cluster"
        return metadata if count else podgroups.with_settings(metadata, {"annotations": {keys.RAY_GANG: scope}})
    is_replica = adapters.of(ref) in SHARING_KINDS and ref.part and not count
    joins = ref.is_pods or is_replica or sharing is Sharing.GANGS
    return podgroups.as_member(metadata, group, above) if joins else metadata


def size_if_it_could_share(pod: Json, workload: Json) -> int | None:
    """The size of a Job, or of another gang of replicas. Such a workload may be only a part of its PodGroup."""
    ref = pods.parse(pod).member.ref
    adapter = adapters.of(ref)
    return gang.of(adapter, workload).size if adapter and adapter in SHARING_KINDS and not ref.part else None


def check_workload(workload: Json, known: Known | None = None) -> None:
    """Raises UserError for a new workload that could never run, so that `kubectl apply` says so."""
    adapter = adapters.of_manifest(workload)
    if adapter is None:
        return
    found = gang.of(adapter, pod_claims.resolved(workload, known or {}))
    for role in found.info.roles:
        shares.check(role.template["spec"])
    roles = [role for role in found.roles if role.npus]
    for role in found.roles if known and not found.problem else ():
        if not _belongs_to_another(role, workload):
            claim_rules.check(role.template["spec"], known or {}, found.settings.placement)
    if (found.roles and not roles) or any(_belongs_to_another(role, workload) for role in roles):
        return
    _refuse(found.problem)
    for role in roles:
        _check_npus(role.template["spec"])
        if commands.needs_wrapping(found.settings):
            commands.wrap(copy.deepcopy(role.template["spec"]), found.settings)
    count = settings.pod_count([*(role.template["metadata"] for role in roles), workload["metadata"]])
    if count and found.size and count != found.size:
        raise UserError(
            f"Annotation {keys.PODS} is {count:,}, but the {found.kind} has {counted(found.size, 'pod')} with NPUs, "
            "and a gang is all of them. Make the two equal, or use a LeaderWorkerSet for several gangs"
        )
    if roles:
        kueue.check_new(found.kind, workload, found.size, roles[0].npus, found.settings)


def _belongs_to_another(role: PodSet, workload: Json) -> bool:
    """A JobSet's Job is only a part of a gang, and so is any workload whose pods name a group."""
    own = role.template["metadata"]
    named = PodMetadata("", "", None, own.get("labels", {}), own.get("annotations", {})).text(keys.POD_GROUP)
    if role.template["spec"].get("schedulerName") == mindcluster.VOLCANO:
        named = named or podgroups.group_of(own, workload["metadata"])
    owner = Owner.of(workload["metadata"])
    return bool(named or (owner and owner.kind in ("JobSet", "LeaderWorkerSet", "MPIJob", "Pod")))


def _refuse(problem: str | None) -> None:
    if problem:
        raise UserError(problem.rstrip("."))


def _check_npus(spec: Json) -> None:
    npus = needs.lasting_npus(spec)
    if npus > MAX_DEVICE_ID:
        raise UserError(f"The pod asks for {npus:,} of {keys.RESOURCE}, and no node has that many. Use more pods")
    main = [container for container in spec.get("containers") or () if needs.npus_of(container)]
    if npus and (len(main) != 1 or needs.npus_of(main[0]) != npus):
        raise UserError(
            f"Only one of spec.containers, and no sidecar, may ask for {keys.RESOURCE}: each container numbers its "
            "NPUs from 0, so two would claim the same ranks. Move the NPUs into one container"
        )
    for container in needs.npu_containers(spec):
        if needs.npus_of(container) > npus:
            raise UserError(
                f"Init container {quoted(container.get('name'))} asks for more {keys.RESOURCE} than the pod keeps, "
                "and the rest would have no rank. Lower its resources.limits"
            )
