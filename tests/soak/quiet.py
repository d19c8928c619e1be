"""What must hold once the faults have stopped. Like the checker, it imports nothing of the product."""

from collections import Counter
from dataclasses import dataclass, field

from tests.soak.checker import MANAGED, NODE_NPUS, allocations_of, overpromised, promised
from tests.soak.recovery import is_in_place, submission_of

_TABLE_SUFFIXES = {"Job": "", "StatefulSet": ".statefulset", "Deployment": ".deployment"}


class Untrue(Exception):
    pass


@dataclass(frozen=True)
class Scene:
    workloads: list
    pods: list
    tables: list
    npu_nodes: list
    broken: dict[str, set[int]]
    """By node, from the simulated hardware."""
    granted: dict[str, tuple[str, tuple[int, ...]]]
    """The node and NPUs by pod UID, from the kubelets."""
    running: dict[str, str | None]
    """By pod UID, the digest of the table that its live process started with."""
    now: float
    commands: list = field(default_factory=list)
    """Those that still hold their lock."""


def review(scene):
    """Returns how many jobs are in each state, and what is not yet as it should be."""
    states, problems = Counter(), [*overpromised(scene.tables), *_false_reports(scene)]
    tables = {table["metadata"]["name"]: table for table in scene.tables}
    for workload in scene.workloads:
        name = workload["metadata"]["name"]
        table = tables.pop(name + _TABLE_SUFFIXES[workload["kind"]], None)
        try:
            states[_state(scene, workload, table)] += 1
        except Untrue as untrue:
            problems.append(f"{workload['kind']} {name} {untrue}; its RankTable says {_condition(table, 'Ready')}")
    problems += [f"RankTable {name} has outlived its workload" for name in tables]
    for pod in filter(_is_live, scene.pods):
        metadata = pod["metadata"]
        if metadata.get("deletionTimestamp"):
            problems.append(f"pod {metadata['name']} is still terminating")
        elif MANAGED not in metadata["labels"] and pod["spec"].get("nodeName") and metadata["uid"] not in scene.running:
            problems.append(f"the unlabelled pod {metadata['name']} is held")
    return states, problems


def _false_reports(scene):
    for npu_node in scene.npu_nodes:
        node, status = npu_node["metadata"]["name"], npu_node["status"]
        said = {found["podUid"]: tuple(found["npus"]) for found in status.get("allocations", ())}
        if said != (true := {uid: npus for uid, (where, npus) in scene.granted.items() if where == node}):
            yield f"NPUNode {node} has the allocations {said}, and kubelet {true}"
        if ((reason := _condition(npu_node, "Ready")[0]) or "").startswith("Agent"):
            yield f"NPUNode {node} says {reason}, and its agent runs"
        healthy = {npu["physicalId"] for npu in status.get("npus", ()) if npu["health"] == "Healthy"}
        if healthy != set(range(NODE_NPUS)) - scene.broken[node]:
            yield f"NPUNode {node} calls {healthy} healthy, and {scene.broken[node] or 'none'} are broken"


def _state(scene, workload, table):
    reason, message = _condition(table, "Ready")
    pods = [pod for pod in scene.pods if pod["metadata"]["labels"].get("soak") == workload["metadata"]["name"]]
    live = list(filter(_is_live, pods))
    succeeded = workload.get("status", {}).get("succeeded", 0)
    size = workload["spec"].get("replicas", workload["spec"].get("completions"))
    template = workload["spec"]["template"]
    commands = [command for command in scene.commands if command.job == submission_of(template)]
    if is_in_place(template) and reason != "Published":
        _require(not commands, "still runs a command")
    if _condition(workload, "Failed")[0]:
        # Whether it deserved to is for its account to say. If no operator saw its pods, it never got a RankTable.
        _require(table is None or (reason == "Finished" and not promised(table)), "has failed")
        return "failed by itself"
    if _condition(workload, "Complete")[0]:
        _require(reason == "Finished" and not promised(table), "is complete")
        return "finished"
    match reason:
        case "Published":
            _require(len(live) + succeeded == size, f"has {len(live)} of {size} pods")
            if is_in_place(template):
                return _running(scene, workload, table, live, _one_attempt(commands, live)) + ", in place"
            return _running(scene, workload, table, live, scene.running)
        case "WaitingForCapacity":
            _require(len(live) == size, f"has {len(live)} of {size} pods")
            unbound = [pod for pod in live if not pod["spec"].get("nodeName")]
            keeps_pods = is_in_place(template) and table["status"].get("pods")
            _require(unbound and (unbound == live or keeps_pods), "waits while it holds a node")
            _require(_has_no_room(scene, table, unbound, message), "would fit")
        case "WaitingForPods":
            # Kubernetes' controllers back off for minutes after rejected pods.
            _require(len(live) < size, "has all its pods")
        case "InvalidWorkload":
            _require(succeeded and "has succeeded" in message, "is valid")
        case "Replanning":
            _require(table["status"].get("pausedUntil", 0) > scene.now, "is not being planned")
        case _:
            raise Untrue("has not come to rest")
    return reason


def _one_attempt(commands, pods):
    """Returns, by pod UID, the digest of the table that the command read."""
    uids = sorted(command.process.uid for command in commands)
    _require(uids == sorted(pod["metadata"]["uid"] for pod in pods), "does not run one command in each pod")
    _require(len({command.process.attempt for command in commands}) == 1, "does not run one attempt")
    _require(not any("hung" in command.marks for command in commands), "still hangs")
    return {command.process.uid: command.as_start(()).digest for command in commands}


def _running(scene, workload, table, pods, digests):
    status = table["status"]
    allocations = {uid: (node, npus) for uid, node, npus in allocations_of(status)}
    for pod in pods:
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        _require(uid in scene.running, f"has pod {name}, which does not run")
        _require(digests[uid] == status["digest"], f"has pod {name}, which runs with other bytes than the rest")
        _require(allocations.get(uid) == scene.granted.get(uid), f"has pod {name}, whose NPUs are not the table's")
    held = [allocations[pod["metadata"]["uid"]] for pod in pods]
    on_broken = any(scene.broken[node] & set(npus) for node, npus in held)
    _require(on_broken == (_condition(table, "Degraded")[0] == "HardwareFault"), "is not told the truth of its NPUs")
    consents = workload["spec"]["template"]["metadata"]["annotations"].get("a5-operator.io/repair") == "true"
    _require(not (on_broken and consents and len(pods) == len(allocations)), "has not been repaired")
    return "running, and told of a fault" if on_broken else "running"


def _has_no_room(scene, table, pods, message):
    others = [other for other in scene.tables if other is not table]
    if "ahead in the queue" in message:
        return any(
            _condition(other, "Ready")[0] == "WaitingForCapacity" and _is_ahead(scene, other, table) for other in others
        )
    free = {node: NODE_NPUS - len(broken) for node, broken in scene.broken.items()}
    for node, npus in scene.granted.values():
        free[node] -= len(npus)  # A broken one counts twice, as it does for the scheduler.
    for other in others:
        arrived = Counter()
        for pod in scene.pods:
            uid, rank_annotations = pod["metadata"]["uid"], pod["metadata"].get("annotations", {})
            if rank_annotations.get("a5-operator.io/table-uid") == other["metadata"]["uid"] and uid in scene.granted:
                arrived[scene.granted[uid][0]] += len(scene.granted[uid][1])
        for node, npus in (promised(other) - arrived).items():
            free[node] -= npus
    avoided = {node for node, until in table["status"].get("avoided", {}).items() if until > scene.now}
    each = int(pods[0]["spec"]["containers"][0]["resources"]["limits"]["huawei.com/npu"])
    return sum(max(npus, 0) // each for node, npus in free.items() if node not in avoided) < len(pods)


def _is_ahead(scene, other, table):
    created = {workload["metadata"]["name"]: workload["metadata"]["creationTimestamp"] for workload in scene.workloads}
    theirs, ours = (created.get(found["spec"]["workload"]["name"], "") for found in (other, table))
    return theirs <= ours or bool(promised(other))


def _is_live(pod):
    return pod["status"]["phase"] not in ("Succeeded", "Failed")


def _condition(body, kind):
    conditions = (body or {}).get("status", {}).get("conditions", ())
    found = next((condition for condition in conditions if condition["type"] == kind), {})
    return found.get("reason"), found.get("message", "")


def _require(holds, otherwise):
    if not holds:
        raise Untrue(otherwise)
