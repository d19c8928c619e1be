"""The invariants of docs/concepts/architecture.md, on raw JSON and bytes. It imports nothing of the product."""

import hashlib
import itertools
import json
from collections import Counter, defaultdict
from dataclasses import dataclass

MANAGED = "a5-operator.io/managed"
NODE_NPUS = 8


@dataclass(frozen=True)
class Wiring:
    """The truth about a node, from its simulated hardware."""

    super_pod: int
    addresses: dict[int, frozenset[str]]


@dataclass(frozen=True)
class Started:
    """What a labelled container found as it started."""

    name: str
    uid: str
    node: str
    npus: tuple[int, ...]
    env: dict[str, str]
    table: bytes | None
    in_gap: bool = False
    """Kubelet had restarted, and did not ask the plugin."""

    @property
    def digest(self):
        return self.table and "sha256:" + hashlib.sha256(self.table).hexdigest()


def condition(body, kind):
    """Returns the reason and the message."""
    conditions = (body or {}).get("status", {}).get("conditions", ())
    found = next((each for each in conditions if each["type"] == kind), {})
    return found.get("reason"), found.get("message", "")


def allocations_of(status):
    return [
        (allocation["uid"], allocation["node"], tuple(map(int, allocation["npus"].split(","))))
        for allocation in status.get("pods", ())
    ]


def promised(table):
    """NPUs by node."""
    plan = table.get("status", {}).get("plan")
    if not plan or plan.get("lapsed") or table["metadata"].get("deletionTimestamp"):
        return Counter()
    return Counter({node: pods * plan["npusPerPod"] for node, pods in Counter(plan["nodes"]).items() if node})


def overpromised(tables):
    """Invariant 4. An abandoned plan only keeps a place in the queue: no pod is released by it."""
    claims = defaultdict(dict)
    for table in tables:
        for node, npus in promised(table).items():
            if not table["status"]["plan"].get("abandoned"):
                claims[node][table["metadata"]["name"]] = npus
    for node, jobs in claims.items():
        if sum(jobs.values()) > NODE_NPUS:
            yield f"the {NODE_NPUS} NPUs of {node} are promised as {jobs}"


class History:
    """Every generation that was ever published."""

    def __init__(self, wiring):
        self._wiring = wiring
        self._generations = {}
        self._digests = {}
        self._listing = defaultdict(list)

    def __len__(self):
        return len(self._generations)

    def add(self, table):
        """Invariant 3. Returns what is wrong."""
        status, name = table.get("status", {}), table["metadata"]["name"]
        if not status.get("digest"):
            return []
        key, allocations, digest = (
            (table["metadata"]["uid"], status["generation"]),
            allocations_of(status),
            status["digest"],
        )
        if key in self._generations:
            changed = self._generations[key] != (allocations, digest)
            return [f"generation {key[1]} of {name} has changed its pods or its bytes"] * changed
        self._generations[key] = (allocations, digest)
        for uid, _, _ in allocations:
            self._listing[uid].append((allocations, digest))
        unequal = self._digests.setdefault(tuple(allocation[1:] for allocation in allocations), digest) != digest
        return [f"{name} has the NPUs of an earlier table, and other bytes"] * unequal

    def changed_under(self, pods):
        """`pods` has the names, by UID, of pods that read a table only once. Yields those that were given another."""
        for uid, name in pods.items():
            if len({digest for _, digest in self._listing[uid]}) > 1:
                yield f"pod {name} ({uid}) was kept while its table's bytes changed"

    def has_generation(self, uids, digest):
        """Whether one generation with these bytes lists all these pods."""
        listing = self._listing[min(uids)]
        return any(found == digest and uids <= {uid for uid, _, _ in pods} for pods, found in listing)

    def judge(self, started):
        """Invariants 1 and 2. Yields what is wrong with a start."""
        who = f"pod {started.name} ({started.uid}) started on {started.node}"
        if started.table is None:
            yield f"{who} without a table"
            return
        allocations = next(
            (allocations for allocations, digest in self._listing[started.uid] if digest == started.digest), None
        )
        if allocations is None:
            yield f"{who} with bytes that no generation which lists it has"
            return
        place = [uid for uid, _, _ in allocations].index(started.uid)
        if allocations[place][1:] != (started.node, started.npus):
            yield f"{who} with NPUs {started.npus}, and its table says {allocations[place][1:]}"
        wanted = [(node, npu) for _, node, npus in allocations for npu in npus]
        first = sum(len(npus) for _, _, npus in allocations[:place])
        told = [started.env.get(name) for name in ("A5_POD_RANK", "A5_FIRST_RANK", "A5_RANK_COUNT")]
        if told != [str(place), str(first), str(len(wanted))]:
            yield f"{who} as pod, first rank and count {told}, and its table says {place, first, len(wanted)}"
        for flaw in flaws(started.table, wanted, self._wiring):
            yield f"{who} with a table in which {flaw}"


def flaws(data, wanted, wiring):
    """`wanted` has each rank's node and NPU."""
    try:
        table = json.loads(data)
    except ValueError:
        yield "the JSON is not whole"
        return
    ranks = table["rank_list"]
    if (table["version"], table["status"], table["rank_count"]) != ("2.0", "completed", len(wanted)):
        yield "the head is wrong"
    if [(rank["rank_id"], (rank["server_id"], rank["device_id"])) for rank in ranks] != list(enumerate(wanted)):
        yield "the ranks are not the pods' NPUs in order"
        return
    if len(set(wanted)) < len(wanted):
        yield "an NPU has two ranks"
    for rank, (node, npu) in zip(ranks, wanted, strict=True):
        found = {entry["addr"] for level in rank["level_list"] for entry in level["rank_addr_list"]}
        if not found or not found <= wiring[node].addresses[npu]:
            yield f"rank {rank['rank_id']} has addresses that are not its NPU's"
    for one, other in itertools.combinations(ranks, 2):
        if not _linked(one, other, wiring):
            yield f"ranks {one['rank_id']} and {other['rank_id']} have no link"
            return


def _linked(one, other, wiring):
    """On an Atlas 950, a node is a full mesh, UB spans a super pod, and the scale-out network spans everything."""
    layers = {layer for layer, _, _ in _planes(one) & _planes(other)}
    nodes = one["server_id"], other["server_id"]
    same_super_pod = wiring[nodes[0]].super_pod == wiring[nodes[1]].super_pod
    return (0 in layers and nodes[0] == nodes[1]) or (1 in layers and same_super_pod) or max(layers, default=0) > 1


def _planes(rank):
    return {
        (level["net_layer"], level["net_instance_id"], entry["plane_id"] if level["net_layer"] else "")
        for level in rank["level_list"]
        for entry in level["rank_addr_list"]
    }


def trespass(process, method, written):
    """Invariant 6, for one write of ours."""
    if written.get("kind") == "Pod" and MANAGED not in written["metadata"].get("labels", {}):
        ours = written["metadata"]["namespace"] == "a5-operator"
        return [f"{process} sent {method} to the unlabelled pod {written['metadata']['name']}"] * (not ours)
    return []
