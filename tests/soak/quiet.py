"""What must hold once the faults have stopped. Like the checker, it imports nothing of the product."""

from collections import Counter
from dataclasses import dataclass, field

from tests.soak import offers
from tests.soak.checker import MANAGED, allocations_of, condition, overpromised, promised
from tests.soak.holders import CLAIM, PLUGIN
from tests.soak.recovery import is_in_place, submission_of

_TABLE_SUFFIXES = {"Job": "", "StatefulSet": ".statefulset", "Deployment": ".deployment"}


class Untrue(Exception):
    pass


@dataclass(frozen=True)
class Scene:
    workloads: list
    pods: list
    tables: list
    nodes: dict[str, offers.Node]
    running: dict[str, str | None]
    """By pod UID, the digest of the table that its live process started with."""
    now: float
    commands: list = field(default_factory=list)
    """Those that still hold their lock."""
    shown: dict[str, offers.Shown] = field(default_factory=dict)
    claims: dict[str, str] = field(default_factory=dict)
    """The UID of each allocated claim, by the UID of its pod."""
    last_pods: dict[str, dict[str, str]] = field(default_factory=dict)
    """When each Job's newest pod was created, by the Job's name and then its UID. Deleted Jobs are in it too."""

    @property
    def granted(self):
        """The node and the whole NPUs, by pod UID."""
        return {uid: (name, npus) for name, node in self.nodes.items() for uid, npus in node.whole.items()}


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
            problems.append(f"{workload['kind']} {name} {untrue}; its RankTable says {condition(table, 'Ready')}")
    problems += [f"RankTable {name} has outlived its workload" for name in tables]
    for pod in filter(_is_live, scene.pods):
        metadata = pod["metadata"]
        if metadata.get("deletionTimestamp"):
            problems.append(f"pod {metadata['name']} is still terminating")
        elif MANAGED not in metadata["labels"] and pod["spec"].get("nodeName") and metadata["uid"] not in scene.running:
            problems.append(f"the unlabelled pod {metadata['name']} is held")
    return states, problems


def _false_reports(scene):
    unlabelled = {pod["metadata"]["uid"] for pod in scene.pods if MANAGED not in pod["metadata"]["labels"]}
    ready = (table["status"] for table in scene.tables if table.get("status", {}).get("phase") == "Ready")
    may_restart = unlabelled | {uid for status in ready for uid, _, _ in allocations_of(status)}
    for name, shown in scene.shown.items():
        yield from offers.falsehoods(name, scene.nodes[name], shown, scene.claims, may_restart)


def _state(scene, workload, table):
    reason, message = condition(table, "Ready")
    pods = [pod for pod in scene.pods if pod["metadata"]["labels"].get("soak") == workload["metadata"]["name"]]
    live = list(filter(_is_live, pods))
    succeeded = workload.get("status", {}).get("succeeded", 0)
    size = workload["spec"].get("replicas", workload["spec"].get("completions"))
    template = workload["spec"]["template"]
    commands = [command for command in scene.commands if command.job == submission_of(template)]
    if is_in_place(template) and reason != "Published":
        _require(not commands, "still runs a command")
    if condition(workload, "Failed")[0]:
        # Whether it deserved to is for its account to say. If no operator saw its pods, it never got a RankTable.
        _require(table is None or (reason == "Finished" and not promised(table)), "has failed")
        return "failed by itself"
    if condition(workload, "Complete")[0]:
        _require(reason == "Finished" and not promised(table), "is complete")
        return "finished"
    if table is None and _is_stuck_behind_namesake(scene, workload):
        return "without pods, through a bug of the Job controller"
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
            # A job avoids a node for five minutes with all its pods, so one that is already there needs a place too.
            to_move = [pod for pod in live if pod["spec"].get("nodeName") in _avoided(scene, table)]
            _require(_has_no_room(scene, table, unbound + to_move, message), "would fit")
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


def _is_stuck_behind_namesake(scene, workload):
    """The Job controller waits in vain for a deleted Job's last pods if their name has a new Job by then.

    That Job gets no pod: https://github.com/kubernetes/kubernetes/issues/131917
    """
    metadata = workload["metadata"]
    last_pods = scene.last_pods.get(metadata["name"], {})
    is_overtaken = any(created >= metadata["creationTimestamp"] for created in last_pods.values())
    return is_overtaken and metadata["uid"] not in last_pods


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
    on_broken = any(scene.nodes[node].broken & set(npus) for node, npus in held)
    _require(on_broken == (condition(table, "Degraded")[0] == "HardwareFault"), "is not told the truth of its NPUs")
    consents = workload["spec"]["template"]["metadata"]["annotations"].get("a5-operator.io/repair") == "true"
    _require(not (on_broken and consents and len(pods) == len(allocations)), "has not been repaired")
    return "running, and told of a fault" if on_broken else "running"


def _avoided(scene, table):
    return {node for node, until in table["status"].get("avoided", {}).items() if until > scene.now}


def _has_no_room(scene, table, pods, message):
    others = [other for other in scene.tables if other is not table]
    through, each = _request(pods[0]["spec"])
    if "ahead in the queue" in message and any(_waits_ahead(scene, other, table, through) for other in others):
        return True
    free, granted = {name: node.free(through) for name, node in scene.nodes.items()}, scene.granted
    for other in others:
        arrived = Counter()
        for pod in scene.pods:
            uid, rank_annotations = pod["metadata"]["uid"], pod["metadata"].get("annotations", {})
            if rank_annotations.get("a5-operator.io/table-uid") == other["metadata"]["uid"] and uid in granted:
                arrived[granted[uid][0]] += len(granted[uid][1])
        for node, npus in (promised(other) - arrived).items():
            free[node] -= npus
    avoided = _avoided(scene, table)
    return sum(max(npus, 0) // each for node, npus in free.items() if node not in avoided) < len(pods)


def _request(pod_spec):
    """Returns the interface, and the number of NPUs. The name of each of the soak's templates ends with that."""
    if claims := pod_spec.get("resourceClaims"):
        return CLAIM, int(claims[0]["resourceClaimTemplateName"].rpartition("-")[2])
    return PLUGIN, int(pod_spec["containers"][0]["resources"]["limits"]["huawei.com/npu"])


def _waits_ahead(scene, other, table, through):
    """A job on the other interface wants other nodes, and so is no reason to wait."""
    workloads = {workload["metadata"]["name"]: workload for workload in scene.workloads}
    theirs, ours = (workloads.get(found["spec"]["workload"]["name"]) for found in (other, table))
    if not theirs or condition(other, "Ready")[0] != "WaitingForCapacity":
        return False
    is_ahead = theirs["metadata"]["creationTimestamp"] <= ours["metadata"]["creationTimestamp"] or promised(other)
    return bool(is_ahead) and _request(theirs["spec"]["template"]["spec"])[0] == through


def _is_live(pod):
    return pod["status"]["phase"] not in ("Succeeded", "Failed")


def _require(holds, otherwise):
    if not holds:
        raise Untrue(otherwise)
