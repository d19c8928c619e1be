"""Checks of the jobs that are in the cluster now."""

import dataclasses
from collections.abc import Iterator

from a5_operator.api import meta, ranktable
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import Phase
from a5_operator.api.reasons import Reason
from a5_operator.doctor.facts import Facts, Source, full_name
from a5_operator.doctor.findings import Severity, Symptom
from a5_operator.placement import occupancy
from a5_operator.workloads import adapters, mistakes, outline, pods
from a5_operator.workloads.schedulers import Presence

LONG_WAIT_MINUTES = 15
_TABLE_SECONDS = 60
_DESCRIBE = "Do what its message says: kubectl -n NAMESPACE describe ranktable NAME"


def tables(facts: Facts) -> Iterator[Symptom]:
    for body in facts[Source.RANK_TABLES]:
        status, name = occupancy.parse_table(body).status, full_name(body)
        ready = meta.find(status.conditions, ranktable.READY)
        since = meta.unix_time((ready and ready.last_transition_time) or body["metadata"]["creationTimestamp"])
        overdue = facts.now - since > LONG_WAIT_MINUTES * 60 and not (ready and ready.reason == Reason.SUSPENDED)
        if status.phase is Phase.BLOCKED:
            yield Symptom(Severity.ERROR, "A job is blocked.", _DESCRIBE, name, status.ready_message)
        elif status.phase is Phase.WAITING and overdue:
            problem = f"A job has waited for over {LONG_WAIT_MINUTES} minutes."
            yield Symptom(Severity.WARNING, problem, _DESCRIBE, name, status.ready_message)
        elif status.phase is Phase.READY and (degraded := meta.find(status.conditions, ranktable.DEGRADED)):
            severity = Severity.NOTE if degraded.reason == Reason.TABLE_WARNING else Severity.WARNING
            if degraded.holds:
                yield Symptom(severity, "A job is degraded.", _DESCRIBE, name, f"{degraded.reason}: {degraded.message}")


def gates(facts: Facts) -> Iterator[Symptom]:
    known = set(map(full_name, facts[Source.RANK_TABLES]))
    fix = "If the operator has a leader, the pod's workload is gone or is not its owner. Delete the pod."
    for pod in (pods.parse(body) for body in facts[Source.JOB_PODS] if body["spec"].get("schedulingGates")):
        overdue = pod.gated and not pod.deleting and facts.now - meta.unix_time(pod.created) > _TABLE_SECONDS
        if overdue and f"{pod.namespace}/{adapters.table_name(pod.member.ref)}" not in known:
            problem = "A gated pod has no RankTable, so nothing will release it."
            yield Symptom(Severity.ERROR, problem, fix, f"{pod.namespace}/{pod.name}")


def workloads(facts: Facts) -> Iterator[Symptom]:
    evidence = dataclasses.replace(
        mistakes.of_install(facts[Source.DEPLOYMENTS]),
        schedulers={each["name"]: Presence(each["presence"]) for each in facts[Source.SCHEDULERS]},
        runtimes=mistakes.runtimes_among(facts[Source.WORKLOADS]),
    )
    for body in facts[Source.WORKLOADS]:
        # The mistake in a pod is in its controller's template.
        metadata = body["metadata"]
        owner = outline.controller_of(body) if body["kind"] == outline.POD.kind else {}
        name = "/".join(filter(None, (metadata.get("namespace"), owner.get("name") or metadata["name"])))
        severity = Severity.NOTE if _has_ended(body) else Severity.WARNING
        for problem, fix in mistakes.find(body, evidence):
            yield Symptom(severity, problem, fix, f"{owner.get('kind') or body['kind']} {name}")


def _has_ended(body: Json) -> bool:
    conditions = outline.maps(outline.mapping(body, "status").get("conditions"))
    ends = ("Complete", "Completed", "Succeeded", "Failed")
    has_end = any(each.get("type") in ends and each.get("status") == "True" for each in conditions)
    return has_end or outline.mapping(body, "status").get("phase") in ends
