"""Small versions of a5-run and of the agent's part in it. They check that no two attempts run at once."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from a5_operator import documents
from a5_operator.agent.supervision import messages
from a5_operator.api import keys
from a5_operator.api.ranktable import RankTable
from a5_operator.kube import kinds
from a5_operator.workloads import commands, pod_claims
from a5_operator.workloads.pods import parse
from tests.controller.harness.nodes import is_ready


@dataclass
class Supervisor:
    node: str
    job: str
    attempt: int | None = None
    state: str = "Waiting"
    extra: dict = field(default_factory=dict)
    """Further fields of its report."""
    stacks: list = field(default_factory=list)
    is_stubborn: bool = False
    """Its processes do not end."""
    heard: list = field(default_factory=list)

    @property
    def has_processes(self):
        return self.state in ("Running", "Frozen", "Stopping")


class Supervisors:
    def __init__(self, api):
        self.by_uid = {}
        self.silent_agents = set()
        self.starts = []
        """The attempt, the pod's UID and the generation of its table, for each start of a command."""
        self._api = api

    def of(self, pod):
        return self.by_uid[pod["metadata"]["uid"]]

    def end(self, pod, code):
        """The command ends of its own accord."""
        self.of(pod).state = "Stopped"
        self.of(pod).extra = {"exitCode": code, "endedAtMillis": round(time.time() * 1000)}

    async def run(self):
        """Always asks to be repeated, because tests change supervisors without the API server."""
        pods = {
            pod["metadata"]["uid"]: pod
            for pod in self._api.items(kinds.POD)
            if pod["status"]["phase"] == "Running" and commands.is_supervised(pod_claims.as_recorded(pod)["spec"])
        }
        reachable = {node["metadata"]["name"] for node in self._api.items(kinds.NODE) if is_ready(node)}
        for uid in self.by_uid.keys() - pods.keys():
            if not self.by_uid[uid].is_stubborn:
                del self.by_uid[uid]
        for uid, pod in pods.items():
            job = pod["metadata"]["annotations"][keys.TABLE]
            supervisor = self.by_uid.setdefault(uid, Supervisor(pod["spec"]["nodeName"], job))
            body = self._api.get(kinds.RANK_TABLE, job, pod["metadata"]["namespace"])
            if body and supervisor.node in reachable - self.silent_agents:
                self._follow(pod, supervisor, documents.validate(RankTable, body), reachable)
        self._report(reachable - self.silent_agents)
        return bool(self.by_uid)

    def _follow(self, pod, own, table, reachable):
        directive = messages.directive(table, parse(pod))
        if (directive.attempt, directive.action) not in [heard[:2] for heard in own.heard]:
            own.heard.append((directive.attempt, directive.action, time.monotonic()))
        if directive.action == "finish":
            self._api.change(pod, {"status": {"phase": "Succeeded"}}, "status")
        if own.attempt is None:
            own.attempt = directive.attempt
        if directive.attempt < own.attempt or (own.state == "Waiting" and directive.attempt == own.attempt):
            return
        if directive.attempt > own.attempt:
            own.attempt, own.extra, own.state = directive.attempt, {}, "Stopped"
            if directive.action == "run":
                self._start(pod, own, table, reachable)
        if directive.action == "freeze" and own.has_processes:
            own.state = "Frozen"
        elif directive.action == "stop" and own.has_processes:
            own.extra = {"stacks": own.stacks} if own.state == "Frozen" else {}
            own.state = "Stopping" if own.is_stubborn else "Stopped"
        elif directive.action == "exit":
            self._api.change(pod, {"status": {"phase": "Failed" if directive.exit_code else "Succeeded"}}, "status")

    def _start(self, pod, own, table, reachable):
        others = (each for each in self.by_uid.values() if each.job == own.job and each.node in reachable)
        earlier = [each for each in others if each.has_processes and each.attempt != own.attempt]
        assert all(each.is_stubborn for each in earlier), f"attempt {own.attempt} starts beside {earlier}"
        own.state = "Running"
        self.starts.append((own.attempt, pod["metadata"]["uid"], table.status.generation))

    def _report(self, nodes):
        by_node = defaultdict(list)
        for uid, own in sorted(self.by_uid.items()):
            if own.attempt is not None:
                by_node[own.node].append({"uid": uid, "state": own.state, "attempt": own.attempt, **own.extra})
        for node in nodes:
            if stored := self._api.get(kinds.SUPERVISOR_REPORT, node):
                self._api.update(kinds.SUPERVISOR_REPORT, stored | {"pods": by_node[node]})
            elif by_node[node]:
                self._api.create(kinds.SUPERVISOR_REPORT, {"metadata": {"name": node}, "pods": by_node[node]})
