"""Judges the operator's answer to a seed by kube-scheduler's, and counts what the seeds have exercised."""

import re
from collections import Counter
from dataclasses import dataclass, field

from a5_operator.errors import UserError
from tests.differential import scenario as scenarios

_PATIENCE_SECONDS = 3
FILTERS = {
    "cordon": "were unschedulable",
    "taint": "had untolerated taint",
    "node selector or affinity": r"didn't match Pod's node affinity|didn't satisfy plugin\(s\) \[NodeAffinity",
    "host port": "didn't have free ports",
    "cpu": "Insufficient cpu",
    "memory": "Insufficient memory",
    "NPUs": "Insufficient huawei.com/npu",
    "volume's node affinity": r"volume node affinity|PersistentVolume's node affinity|plugin\(s\) \[VolumeBinding",
    "volume's zone": "had no available volume zone",
    "no volume to bind": "didn't find available persistent volumes",
    "topology spread": r"didn't match pod topology spread constraints(?! \()",
    "spread's key missing": r"didn't match pod topology spread constraints \(missing",
    "pod affinity": "didn't match pod affinity rules",
    "pod anti-affinity": "didn't match pod anti-affinity rules",
    "others' anti-affinity": "didn't satisfy existing pods anti-affinity",
}
_ALSO_WITHOUT_NPUS = ("taint", "node selector or affinity", "NPUs")
"""Nodes without NPUs fail these filters too. All of them are taken off, so these three counts are lower bounds."""


@dataclass(frozen=True)
class Disagreement:
    seed: int
    kind: str
    detail: str

    def __str__(self):
        return f"Seed {self.seed}: {self.kind}. {self.detail}"


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    """By `pod` or `gang`, and `placed` or `refused`."""
    decided: Counter = field(default_factory=Counter)
    """By filter and outcome: the seeds in which it kept a pod from a node with NPUs."""
    late: list = field(default_factory=list)
    """The seeds that the operator refused at first, and then placed."""
    under_min_domains: list = field(default_factory=list)
    """The seeds that only the scheduler places, since a pinned pod under minDomains shares its node with fewer."""
    disagreements: list = field(default_factory=list)

    def count(self, outcome):
        return self.outcomes["pod", outcome] + self.outcomes["gang", outcome]

    def __str__(self):
        rows = [(f"{kind}s", self.outcomes, kind) for kind in ("pod", "gang")]
        rows += [(f"  {name}", self.decided, name) for name in FILTERS]
        lines = [f"{name:30}{of[key, 'placed']:8}{of[key, 'refused']:9}" for name, of, key in rows]
        lines.insert(2, "Of these, nodes ruled out by")
        late = f"Refused at first, then placed: {self.late or 'none'}"
        known = f"Refused under minDomains, though the twins bind: {self.under_min_domains or 'none'}"
        ending = f"{self.outcomes.total()} seeds, {len(self.disagreements)} with another disagreement"
        return "\n".join([f"{'':30}  placed  refused", *lines, late, known, ending, *map(str, self.disagreements)])


async def run(stage, seed, report):
    scenario = scenarios.of(seed)
    try:
        problem = await _compare(stage, scenario, report)
    except (AssertionError, UserError) as error:
        problem = "no answer", str(error)
    if problem:
        report.disagreements.append(found := Disagreement(seed, *problem))
        print(f"{found}\n{scenario.manifest()}", flush=True)


async def _compare(stage, scenario, report):
    """Returns the kind of disagreement and its details, or None."""
    problem = None
    async with stage.showing(scenario):
        messages = [await stage.survey(scenario)]
        answer = await stage.submit(scenario)
        if answer.pins:
            problem = await _check_placed(stage, scenario, answer)
        else:
            nodes, refusal = await _schedule_twins(stage, scenario)
            messages.append(refusal or "")
    if not answer.pins and not refusal:
        # The operator's first word may be from before its watches had brought everything.
        again = scenarios.of(scenario.seed, attempt=1)
        async with stage.showing(again):
            await stage.survey(again)
            answer = await stage.submit(again, _PATIENCE_SECONDS)
            if answer.pins:
                report.late.append(scenario.seed)
                problem = await _check_placed(stage, again, answer)
            elif "the most for one node under minDomains" in answer.message:
                report.under_min_domains.append(scenario.seed)
            else:
                problem = "refused, but the twins bind", f"They went to {nodes}. {answer.message}"

    outcome = "placed" if answer.pins else "refused"
    report.outcomes["gang" if len(scenario.twins) > 1 else "pod", outcome] += 1
    report.decided.update((name, outcome) for name in _filters(messages, stage.nodes_without_npus(scenario)))
    return problem


async def _schedule_twins(stage, scenario):
    """Leaves the choice to the scheduler. Returns the nodes of those that bind, and the first refusal."""
    nodes = []
    for twin in scenario.twins:
        pod, refusal = await stage.schedule(twin)
        if refusal:
            return nodes, refusal
        nodes.append(pod["spec"]["nodeName"])
    return nodes, None


async def _check_placed(stage, scenario, answer):
    if not all(answer.pins):
        return "released without a pin", answer.message
    wanted = list(zip(scenario.twins, answer.pins, strict=True))
    # The scheduler may see the first twin a moment before it sees the labelled pods go, so it is asked twice.
    if await _replay(stage, wanted) and (refusal := await _replay(stage, wanted)):
        return "the scheduler rejects our nodes for the twins", f"We chose {answer.pins}. {_short(refusal)}"
    if answer.unbound:
        return "a pinned pod did not bind", f"We chose {answer.pins}. {_short(answer.unbound[0])}"
    return None


async def _replay(stage, wanted):
    """Searches for an order in which the scheduler binds each twin to its node. Returns a refusal if there is none."""
    refusal = None
    for index, (twin, node) in enumerate(wanted):
        pod, refusal = await stage.schedule(twin, node)
        if refusal:
            continue
        if not (refusal := await _replay(stage, wanted[:index] + wanted[index + 1 :])):
            return None
        await stage.remove(pod)
    return refusal


def _short(message):
    return re.split(r"\. (?:no new claims|still not|preemption)", message)[0]


def _filters(messages, without_npus):
    for name, pattern in FILTERS.items():
        counts = (
            re.findall(rf"(\d+) (?:node\(s\) )?[^,]*?(?:{pattern})", _short(text).partition(": ")[2])
            for text in messages
        )
        if any(sum(map(int, found)) > without_npus * (name in _ALSO_WITHOUT_NPUS) for found in counts):
            yield name
