"""The list of all checks, with the objects that each one reads."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from a5_operator import __version__
from a5_operator.doctor import dra, findings, install, jobs, node_keys, nodes
from a5_operator.doctor.facts import NAME, NEEDS, Facts, Source, has_dra
from a5_operator.doctor.findings import CheckResult, Report, Severity, Symptom


class Check(NamedTuple):
    name: str
    rule: Callable[[Facts], Iterable[Symptom]]
    needs: tuple[Source, ...] = ()
    wants: tuple[Source, ...] = ()
    """The check still runs if these could not be read, but it is then reported as skipped and not as passed."""
    of_install: bool = True
    of_dra: bool = False
    """The check is left out unless the install has DRA."""


_WEBHOOKS = (Source.MUTATING, Source.VALIDATING)
_NODES = (Source.NODES, Source.NPU_NODES)
_MINDCLUSTER = (Source.MINDCLUSTER_PLUGINS, Source.MINDCLUSTER_OPERATORS)
CHECKS = (
    Check("kubernetes", install.kubernetes, of_install=False),
    Check("install", install.installed, (Source.DEPLOYMENTS, Source.DAEMON_SETS, *_WEBHOOKS), of_install=False),
    Check("crds", install.definitions, (Source.DEFINITIONS,)),
    Check("versions", install.versions, wants=(Source.DEPLOYMENTS, Source.OWN_PODS)),
    Check("operator", install.operator, (Source.DEPLOYMENTS,), (Source.OWN_PODS,)),
    Check("leader", install.leader, (Source.LEASES, Source.OWN_PODS)),
    Check("webhook", install.webhook, (Source.PING,)),
    Check("certificates", install.certificates, wants=(*_WEBHOOKS, Source.CERTIFICATES)),
    Check("policies", install.policies, (Source.POLICIES, Source.BINDINGS)),
    Check("pod-security", install.pod_security, (Source.NAMESPACE,)),
    Check("agents", nodes.agents, (Source.DAEMON_SETS, Source.OWN_PODS, Source.NODES), (*_NODES, Source.OWN_EVENTS)),
    Check("npunodes", nodes.conditions, _NODES, (Source.OWN_PODS,)),
    Check("node-keys", node_keys.ignored, (Source.NODES,)),
    Check("faults", nodes.faults, _NODES),
    Check("allocatable", nodes.allocatable, _NODES),
    Check("device-class", dra.device_class, wants=(Source.DEVICE_CLASSES, *_NODES), of_dra=True),
    Check("slices", dra.slices, _NODES, (Source.RESOURCE_SLICES,), of_dra=True),
    Check("super-pods", nodes.super_pods, _NODES),
    Check("places", nodes.places, _NODES),
    Check("scale-out", nodes.scale_out, _NODES),
    Check("simulation", nodes.simulation, _NODES),
    Check("network", nodes.network, (Source.NETWORK_FAULTS,)),
    Check("mindcluster", nodes.mindcluster, wants=_MINDCLUSTER, of_install=False),
    Check("jobs", jobs.tables, (Source.RANK_TABLES,)),
    Check("gates", jobs.gates, (Source.RANK_TABLES, Source.JOB_PODS), of_install=False),
    Check("workloads", jobs.workloads, wants=(Source.WORKLOADS, Source.SCHEDULERS, Source.DEPLOYMENTS)),
)


def examine(facts: Facts) -> Report:
    found: list[CheckResult] = []
    passed, skipped = [], {}
    uses_dra = any(map(has_dra, facts[Source.DEPLOYMENTS]))
    for check in (each for each in CHECKS if uses_dra or not each.of_dra):
        if check.of_install and facts.absent:
            skipped[check.name] = "there is no install"
            continue
        can_run = all(source in facts.objects for source in check.needs)
        own = findings.grouped(check.name, check.rule(facts)) if can_run else []
        found += own
        if gaps := [facts.gaps[source] for source in (*check.needs, *check.wants) if source in facts.gaps]:
            skipped[check.name] = "; ".join(dict.fromkeys(gaps)).replace(f"; {NEEDS}", ", to ")
        elif not own:
            passed.append(check.name)
    found.sort(key=lambda finding: list(Severity).index(finding.severity))
    versions = {"a5ctl": __version__, "kubernetes": facts.kubernetes, NAME: facts.version}
    seen = any(facts[source] for source in (Source.DEPLOYMENTS, Source.DAEMON_SETS, Source.MUTATING))
    return Report(facts.namespace if seen else None, versions, tuple(found), tuple(passed), skipped)
