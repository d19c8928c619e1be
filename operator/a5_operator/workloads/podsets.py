"""Groups a gang's pods into the pod sets that its RankTable stores, and reads their needs back."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

from a5_operator.api import needs as stored
from a5_operator.api.ranktable import MAX_POD_SETS, MAX_PODS, PodSetSpec
from a5_operator.workloads import blocks, needs, ranks, settings
from a5_operator.workloads.blocks import BlockSizes
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.pods import Pod
from a5_operator.workloads.selectors import NodeTerm, Requirement, Selector
from a5_operator.workloads.terms import PodAffinityTerm

_DEFAULT_NAME = "main"
_MAX_AMOUNT = 2**62
"""The API server stores 64-bit integers, and no node has this much of anything."""


def of(gang: Gang, pods: Sequence[Pod], known: tuple[PodSetSpec, ...] = ()) -> tuple[PodSetSpec, ...]:
    """`known` are the stored pod sets. They stay while pods are missing, so that a restart costs no write.

    Real pods count where they exist, because webhooks and Kueue change what the template asks for.
    """
    if gang.size > MAX_PODS:
        return ()
    by_rank = ranks.assign_ranks(gang, pods).ranked
    if len(by_rank) < gang.size == sum(each.count for each in known):
        return known
    counts = Counter[tuple[str, Needs]]()
    samples: dict[str, Needs] = {}
    # While a wrong edit is ignored, the roles keep the block sizes that they had.
    by_role = {each.name: BlockSizes(each.super_pod_block, each.rack_block) for each in known if gang.ignored_edit}
    for role, span in ranks.spans(gang):
        name = role.set_name or role.name or _DEFAULT_NAME
        by_role[name] = gang.role_blocks.get(role.name) or by_role.get(name, BlockSizes())
        present = [by_rank[rank].needs for rank in span if rank in by_rank]
        if name not in samples:
            samples[name] = present[0] if present else needs.of(role.template["spec"], gang.namespace)
        counts.update((name, each) for each in present)
        if len(present) < role.pods:
            counts[name, samples[name]] += role.pods - len(present)
    if len(counts) > MAX_POD_SETS:
        by_name = {name: [each for other, each in counts if other == name] for name in samples}
        counts = Counter(
            {
                (name, needs.covering(alike)): sum(counts[name, each] for each in alike)
                for name, alike in by_name.items()
            }
        )
    if len(counts) > MAX_POD_SETS:
        counts = Counter({(_DEFAULT_NAME, needs.covering(each for _, each in counts)): gang.size})
    return tuple(
        PodSetSpec(
            name=name, count=count, needs=to_stored(each), super_pod_block=sizes.super_pod, rack_block=sizes.rack
        )
        for (name, each), count in counts.items()
        for sizes in [by_role.get(name, BlockSizes())]
    )


def roles_by_rank(gang: Gang, pods: Sequence[Pod]) -> list[blocks.Role]:
    """One for each of the whole gang's pods. Raises UserError if those of a group state sizes that cannot be had."""
    is_group = gang.kind == "PodGroup"
    # A group has no template, so each of its pods may state its own sizes.
    if is_group and any(pod.settings != pods[0].settings for pod in pods):
        stated = [blocks.Role(pod.name, 1, pod.npus, BlockSizes(*settings.block_sizes([pod.settings]))) for pod in pods]
        return blocks.resolve(stated, gang.settings)
    by_rank = zip(pods, blocks_by_rank(gang), strict=True)
    return [blocks.Role(pod.name if is_group else name, 1, pod.npus, sizes) for pod, (name, sizes) in by_rank]


def blocks_by_rank(gang: Gang) -> list[tuple[str, BlockSizes]]:
    """Returns the name of each pod rank's role, and its block sizes."""
    common = BlockSizes.of(gang.settings)
    kept = {each.name: BlockSizes(each.super_pod_block, each.rack_block) for each in gang.pod_sets}
    found = []
    for role in gang.roles:
        name = role.set_name or role.name or _DEFAULT_NAME
        sizes = common if any(common) else gang.role_blocks.get(role.name) or kept.get(name, common)
        found += [(name, sizes)] * role.pods
    return found


@functools.lru_cache(maxsize=1024)
def to_stored(each: Needs) -> stored.PodNeeds:
    terms = (
        stored.NodeSelectorTerm(match_expressions=_stored(term.labels), match_fields=_stored(term.fields))
        for term in each.node_terms or ()
    )
    return stored.PodNeeds(
        npus=min(each.npus, _MAX_AMOUNT),
        resources={name: min(amount, _MAX_AMOUNT) for name, amount in each.resources},
        host_ports=tuple(sorted(each.host_ports)),
        node_selector=_stored(each.node_selector),
        node_affinity=None if each.node_terms is None else tuple(terms),
        tolerations=tuple(stored.Toleration(**toleration._asdict()) for toleration in each.tolerations),
        anti_affinity=tuple(
            stored.AntiAffinityTerm(
                selector=_stored(term.selector),
                namespaces=term.namespaces,
                topology_key=term.topology_key,
                namespace_selector=_stored(term.namespace_selector),
            )
            for term in each.anti_affinity
        ),
        privileged=each.privileged,
        job_ports=tuple(stored.PortRange(first=first, last=last) for first, last in each.job_ports),
        claim=tuple(stored.ClaimRequest(count=npus, mesh_group=group) for npus, group in each.claim) or None,
    )


def needs_of(each: stored.PodNeeds) -> Needs:
    terms = (NodeTerm(_selector(t.match_expressions), _selector(t.match_fields)) for t in each.node_affinity or ())
    return Needs(
        npus=each.npus,
        resources=tuple(sorted(each.resources.items())),
        host_ports=frozenset(each.host_ports),
        node_selector=_selector(each.node_selector),
        node_terms=None if each.node_affinity is None else tuple(terms),
        tolerations=tuple(needs.Toleration(found.key, found.value, found.effect) for found in each.tolerations),
        anti_affinity=tuple(
            PodAffinityTerm(_selector(t.selector), t.namespaces, t.topology_key, _selector(t.namespace_selector))
            for t in each.anti_affinity
        ),
        privileged=each.privileged,
        job_ports=tuple((found.first, found.last) for found in each.job_ports),
        claim=tuple(needs.ClaimRequest(found.count, found.mesh_group) for found in each.claim or ()),
    )


def _stored(selector: Selector) -> tuple[stored.Requirement, ...]:
    return tuple(stored.Requirement(**requirement._asdict()) for requirement in selector)


def _selector(requirements: Iterable[stored.Requirement]) -> Selector:
    return tuple(Requirement(found.key, found.operator, found.values) for found in requirements)
