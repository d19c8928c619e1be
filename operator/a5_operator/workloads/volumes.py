"""Finds the nodes from which a pod can use its claims, by the rules of the scheduler's volume plugins."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from a5_operator.api.meta import Json
from a5_operator.errors import quoted
from a5_operator.workloads import needs, selectors
from a5_operator.workloads.needs import Needs, VolumeAffinity
from a5_operator.workloads.pods import Pod
from a5_operator.workloads.selectors import HOSTNAME, NodeTerm, Requirement, Selector, matches

_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology", "failure-domain.beta")
    for level in ("zone", "region")
}
"""Each label of a volume's place, and its present name."""


class Demand(NamedTuple):
    """What a volume must be like to serve a claim."""

    storage_class: str
    size: int
    access_modes: frozenset[str]
    mode: str
    selector: Selector


class Claim(NamedTuple):
    demand: Demand
    volume: str
    bound: bool
    deleting: bool
    selected_node: str
    """The node for which a volume is being provisioned."""


class Volume(NamedTuple):
    offer: Demand
    labels: Mapping[str, str]
    claimed_by: tuple[str, str] | None
    """The namespace and name of its claim."""
    available: bool
    node_terms: tuple[NodeTerm, ...] | None

    def serves(self, demand: Demand) -> bool:
        offer = self.offer
        is_alike = (offer.storage_class, offer.mode) == (demand.storage_class, demand.mode)
        is_enough = offer.size >= demand.size and offer.access_modes >= demand.access_modes
        return is_alike and is_enough and matches(demand.selector, self.labels)


class StorageClass(NamedTuple):
    waits_for_pod: bool
    provisions: bool
    node_terms: tuple[NodeTerm, ...] | None


class Storage(NamedTuple):
    """Each mapping is by namespace and name. Only claims have a namespace."""

    claims: Mapping[tuple[str | None, str], Claim] = {}
    volumes: Mapping[tuple[str | None, str], Volume] = {}
    classes: Mapping[tuple[str | None, str], StorageClass] = {}


Resolved = Mapping[str, tuple[VolumeAffinity, ...] | str]
"""For each claim's name, where it can be used, or why no pod can use it yet."""


def parse_claim(body: Json) -> Claim:
    metadata, spec = body["metadata"], body.get("spec") or {}
    annotations = metadata.get("annotations") or {}
    size = ((spec.get("resources") or {}).get("requests") or {}).get("storage", 0)
    volume = spec.get("volumeName") or ""
    # A claim in a manifest has no status yet, and will be bound to the volume that it names.
    bound = bool(volume) and (_BIND_COMPLETED in annotations or not body.get("status"))
    return Claim(
        _demand(body, size), volume, bound, "deletionTimestamp" in metadata, annotations.get(_SELECTED_NODE, "")
    )


def parse_volume(body: Json) -> Volume:
    metadata, spec = body["metadata"], body.get("spec") or {}
    claim, required = spec.get("claimRef"), (spec.get("nodeAffinity") or {}).get("required")
    return Volume(
        _demand(body, (spec.get("capacity") or {}).get("storage", 0)),
        metadata.get("labels") or {},
        (claim.get("namespace", ""), claim.get("name", "")) if claim else None,
        (body.get("status") or {}).get("phase", "Available") == "Available" and "deletionTimestamp" not in metadata,
        selectors.node_terms(required.get("nodeSelectorTerms") or ()) if required else None,
    )


def parse_class(body: Json) -> StorageClass:
    terms = tuple(
        NodeTerm(tuple(Requirement(each["key"], "In", tuple(each["values"])) for each in expressions), ())
        for topology in body.get("allowedTopologies") or ()
        if (expressions := topology.get("matchLabelExpressions"))
    )
    waits = body.get("volumeBindingMode") == "WaitForFirstConsumer"
    return StorageClass(waits, body.get("provisioner") != _NO_PROVISIONER, terms or None)


def _demand(body: Json, size: object) -> Demand:
    spec = body.get("spec") or {}
    return Demand(
        (body["metadata"].get("annotations") or {}).get(_BETA_CLASS) or spec.get("storageClassName") or "",
        needs.amount("storage", size),
        frozenset(spec.get("accessModes") or ()),
        spec.get("volumeMode") or "Filesystem",
        selectors.label_selector(spec.get("selector")) or (),
    )


def resolve(pods: Sequence[Pod], storage: Storage) -> Resolved:
    """The pods are of one namespace."""
    users = Counter(name for pod in pods if not pod.deleting and not pod.finished for name in pod.volume_claims)
    resolver = _Resolver(storage, pods[0].namespace if pods else "")
    return {
        name: resolver.claim(name, users[name] > 1) for name in {name for pod in pods for name in pod.volume_claims}
    }


def problem(pods: Iterable[Pod], resolved: Resolved) -> str | None:
    """Returns why one of the pods could not be bound to any node."""
    found = ((pod, name, resolved.get(name)) for pod in pods for name in pod.volume_claims)
    return next(
        (
            f"Pod {pod.name or 'template'} needs the PersistentVolumeClaim {quoted(name)}, which {answer}"
            for pod, name, answer in found
            if isinstance(answer, str)
        ),
        None,
    )


def named_in(spec: Json) -> list[str]:
    """Returns the claims that a pod template names. Those that are made for each pod are not among them."""
    sources = (volume.get("persistentVolumeClaim") or {} for volume in spec.get("volumes") or ())
    return [name for source in sources if (name := source.get("claimName"))]


def problem_of_claims(names: Iterable[str], namespace: str, storage: Storage) -> str | None:
    """Returns why no pod could use one of these claims."""
    resolver = _Resolver(storage, namespace)
    for name in names:
        if isinstance(answer := resolver.claim(name, is_shared=True), str):
            return f"It needs the PersistentVolumeClaim {quoted(name)}, which {answer}"
    return None


def needs_of(pod: Pod, resolved: Resolved) -> Needs:
    answers = (resolved.get(name, ()) for name in dict.fromkeys(pod.volume_claims))
    found = tuple(each for answer in answers if not isinstance(answer, str) for each in answer)
    return dataclasses.replace(pod.needs, volumes=found) if found else pod.needs


class _Resolver:
    """The claims of a StatefulSet's pods are alike, so the free volumes are searched once for all of them."""

    def __init__(self, storage: Storage, namespace: str) -> None:
        self._storage, self._namespace = storage, namespace
        self._free: dict[Demand, tuple[VolumeAffinity, ...] | None] = {}
        self._promised: dict[tuple[str, str], Volume] | None = None

    def claim(self, name: str, is_shared: bool) -> tuple[VolumeAffinity, ...] | str:
        claim = self._storage.claims.get((self._namespace, name))
        if claim is None:
            return "does not exist. Create it, or correct its name."
        if claim.deleting:
            return "is being deleted."
        if not claim.bound:
            found = self._unbound(name, claim)
        elif volume := self._storage.volumes.get((None, claim.volume)):
            found = (*_affinity({None: volume.node_terms}), *_zones(volume))
        else:
            return f"has lost its PersistentVolume {quoted(claim.volume)}."
        if isinstance(found, str):
            return found
        return tuple(
            dataclasses.replace(each, claim=name, one_host=is_shared and any(each.hosts.values()) and not each.terms)
            for each in found
        )

    def _unbound(self, name: str, claim: Claim) -> tuple[VolumeAffinity, ...] | str:
        demand = claim.demand
        storage_class = self._storage.classes.get((None, demand.storage_class))
        if claim.volume or storage_class is None or not storage_class.waits_for_pod:
            return "is not bound yet. If this lasts, see the claim's events."
        if claim.selected_node:
            return _affinity({None: (NodeTerm((), (Requirement("metadata.name", "In", (claim.selected_node,)),)),)})
        if self._promised is None:
            self._promised = {each.claimed_by: each for each in self._storage.volumes.values() if each.claimed_by}
        if promised := self._promised.get((self._namespace, name)):
            return _affinity({None: promised.node_terms})
        if demand not in self._free:
            choices: dict[str | None, tuple[NodeTerm, ...] | None] = {
                volume: each.node_terms
                for (_, volume), each in self._storage.volumes.items()
                if each.available and not each.claimed_by and each.serves(demand)
            }
            if storage_class.provisions:
                choices[None] = storage_class.node_terms
            self._free[demand] = _affinity(choices) if choices else None
        found = self._free[demand]
        return (
            f"no free PersistentVolume of class {quoted(demand.storage_class)} can serve." if found is None else found
        )


def _affinity(choices: Mapping[str | None, tuple[NodeTerm, ...] | None]) -> tuple[VolumeAffinity, ...]:
    """Takes the node affinity of each free volume by its name, and under None one that uses up no free volume.

    The result is empty if any node will do.
    """
    if None in choices.values():
        return ()
    hosts, others = defaultdict[str, set[str | None]](set), dict[NodeTerm, None]()
    for volume, terms in choices.items():
        for term in terms or ():
            if not term.fields and [requirement[:2] for requirement in term.labels] == [(HOSTNAME, "In")]:
                for host in term.labels[0].values:
                    hosts[host].add(volume)
            else:
                others[term] = None
    free = {host: frozenset(() if None in names else filter(None, names)) for host, names in hosts.items()}
    return (VolumeAffinity(free, tuple(others)),)


def _zones(volume: Volume) -> Iterator[VolumeAffinity]:
    """A node that has no zone or region label at all can use a volume of any zone."""
    unzoned = tuple(Requirement(key, "DoesNotExist", ()) for key in _ZONE_LABELS)
    for key, present in _ZONE_LABELS.items():
        if written := volume.labels.get(key):
            values = tuple(written.split("__"))
            renamed = (Requirement(key, "DoesNotExist", ()), Requirement(present, "In", values))
            options = (unzoned, (Requirement(key, "In", values),), renamed)
            yield VolumeAffinity({}, tuple(NodeTerm(option, ()) for option in options))
