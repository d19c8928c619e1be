"""Checks of what the chart installs."""

import base64
import datetime
import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from cryptography import x509

from a5_operator import __version__, documents
from a5_operator.api import crds, keys, meta
from a5_operator.api.meta import Json
from a5_operator.doctor.facts import (
    AGENT,
    AGENT_NAME,
    NAME,
    OPERATOR,
    Facts,
    Source,
    condition_of,
    is_injected,
    labels_of,
    name_of,
)
from a5_operator.doctor.findings import Severity, Symptom
from a5_operator.errors import counted, listed

OLDEST_KUBERNETES = (1, 30)
POLICIES = tuple(
    f"{NAME}-{name}"
    for name in (
        "own-node",
        "own-lease",
        "agent-down",
        "node-keys",
        "ca-bundle",
        "pod-writes",
        "pod-status",
        "wakeups",
        "images",
        "stamps",
        "leader",
        "new-pods",
        "owners",
        "kueue-evictions",
    )
)
_POD_SECURITY = "pod-security.kubernetes.io/enforce"
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_OVERDUE = 1 / 4
"""Renewal is overdue when this share of a certificate's life is left. It is renewed at a third."""
_LOOP_RESTARTS, _LOOP_SECONDS = 5, 600
_RESTORE = "Run `helm upgrade` with your values, or apply the manifests again."


def kubernetes(facts: Facts) -> Iterator[Symptom]:
    if _numbers(facts.kubernetes) < OLDEST_KUBERNETES:
        fix = "Upgrade the cluster to {}.{} or newer.".format(*OLDEST_KUBERNETES)
        yield Symptom(Severity.ERROR, f"Kubernetes {facts.kubernetes} is too old.", fix)


def installed(facts: Facts) -> Iterator[Symptom]:
    if facts.absent:
        fix = f"helm install {NAME} charts/{NAME} -n {facts.namespace} --create-namespace"
        yield Symptom(Severity.ERROR, f"{NAME} is not installed in this cluster.", fix)
        return
    parts = {
        f"Deployment {NAME}": facts.named(Source.DEPLOYMENTS, NAME),
        f"DaemonSet {AGENT_NAME}": facts.named(Source.DAEMON_SETS, AGENT_NAME),
        "MutatingWebhookConfiguration": facts[Source.MUTATING],
        "ValidatingWebhookConfiguration": facts[Source.VALIDATING],
    }
    for part in (part for part, found in parts.items() if not found):
        yield Symptom(Severity.ERROR, "A part of the install is missing.", _RESTORE, part)


@functools.cache
def wanted_definitions() -> list[Json]:
    return documents.load(crds.render())


def definitions(facts: Facts) -> Iterator[Symptom]:
    for wanted in wanted_definitions():
        name = name_of(wanted)
        if (found := facts.named(Source.DEFINITIONS, name)) is None:
            yield Symptom(Severity.ERROR, "A CRD is missing.", _RESTORE, name)
        elif lacking := sorted(fields_of(wanted) - fields_of(found)):
            problem = "A CRD is older than this a5ctl, and the API server drops the fields that it lacks."
            yield Symptom(Severity.ERROR, problem, f"Upgrade the chart to {__version__}.", name, listed(lacking, 3))


def fields_of(definition: Json) -> set[str]:
    """Lists a CRD's fields. A CRD has no release number, but later releases only add fields."""
    versions = definition["spec"]["versions"]
    return {path for found in versions for path in _paths(found["schema"]["openAPIV3Schema"], found["name"])}


def _paths(schema: Json, path: str) -> Iterator[str]:
    yield path
    for name, part in schema.get("properties", {}).items():
        yield from _paths(part, f"{path}.{name}")
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from _paths(schema[key], path)


def versions(facts: Facts) -> Iterator[Symptom]:
    if facts.version and _numbers(facts.version) != _numbers(__version__):
        problem = f"This a5ctl is {__version__} and the install is {facts.version}, so other findings may be wrong."
        yield Symptom(Severity.WARNING, problem, f"Use a5ctl {facts.version}, or upgrade the older of the two.")
    by_image = defaultdict(list)
    for component in (OPERATOR, AGENT):
        for pod in facts.pods(component):
            for image in (found["image"] for found in pod["spec"]["containers"] if found["name"] == component):
                by_image[image].append(name_of(pod))
    fix = f"Let the upgrade finish: kubectl -n {facts.namespace} rollout status daemonset/{AGENT_NAME}"
    for image, names in by_image.items() if len(by_image) > 1 else ():
        yield Symptom(
            Severity.WARNING, "a5-operator's pods run different images.", fix, image, listed(sorted(names), 3)
        )


def operator(facts: Facts) -> Iterator[Symptom]:
    if (deployment := facts.named(Source.DEPLOYMENTS, NAME)) is None:
        yield Symptom(Severity.ERROR, "The operator has no Deployment.", _RESTORE)
        return
    kubectl = f"kubectl -n {facts.namespace}"
    wanted, ready = deployment["spec"]["replicas"], deployment.get("status", {}).get("readyReplicas", 0)
    if not wanted:
        problem = "The operator is scaled to 0, so labelled pods are refused."
        yield Symptom(Severity.ERROR, problem, f"{kubectl} scale deployment {NAME} --replicas=2")
    elif ready < wanted:
        refusal = condition_of(deployment, "ReplicaFailure").get("message")
        yield Symptom(
            Severity.WARNING if ready else Severity.ERROR,
            f"The operator has {ready} of {counted(wanted, 'replica')} ready.",
            "Remove the quota or policy that refuses its pods."
            if refusal
            else f"Check its pods: {kubectl} get pods -o wide",
            f"Deployment {NAME}" if refusal else "",
            refusal or "",
        )
    for pod in facts.pods(OPERATOR):
        yield from pod_problems(facts, pod, OPERATOR)


def pod_problems(facts: Facts, pod: Json, component: str) -> Iterator[Symptom]:
    """What is wrong with one of our own pods, if anything."""
    statuses = pod.get("status", {}).get("containerStatuses") or ()
    status: Json = next((found for found in statuses if found["name"] == component), {})
    waiting, scheduled = status.get("state", {}).get("waiting", {}), condition_of(pod, "PodScheduled")
    ended = _crash(status, facts.now)
    if not ended and condition_of(pod, "Ready").get("status") == "True":
        return
    kubectl = f"kubectl -n {facts.namespace}"
    if waiting.get("reason") in _PULL_FAILURES:
        problem, detail = "image cannot be pulled", waiting.get("message", "")
        fix = "Push the image where the nodes can reach it, and set the chart values image and imagePullSecrets."
    elif ended.get("reason") == "OOMKilled":
        problem, detail = "pod runs out of memory", ""
        fix = f"Raise the memory in the chart value {component}.resources."
    elif ended:
        problem, detail = "pod keeps crashing", f"exit code {ended.get('exitCode')}"
        fix = f"The end of its log names the cause: {kubectl} logs --previous POD"
    elif scheduled.get("status") == "False":
        problem, detail = "pod fits on no node", scheduled.get("message", "")
        fix = f"Make room, or change nodeSelector, tolerations or resources under the chart value {component}."
    else:
        problem, detail = "pod is not ready", waiting.get("message") or facts.last_warning(pod)
        fix = f"If it has only just started, wait. Otherwise: {kubectl} describe pod POD"
        if "hostPath type check failed" in detail:
            fix = "If kubelet keeps its files elsewhere, set the chart value agent.kubeletRoot."
    yield Symptom(Severity.ERROR, f"The {component}'s {problem}.", fix, name_of(pod), detail)


def _crash(status: Json, now: int) -> Json:
    """Returns the container's last termination, unless it has recovered.

    A container in a slow crash loop is ready between its crashes, and does not count as recovered.
    """
    state = status.get("state", {})
    ended: Json = state.get("terminated") or status.get("lastState", {}).get("terminated", {})
    recent = now - meta.unix_time(ended.get("finishedAt")) < _LOOP_SECONDS
    return ended if "running" not in state or (recent and status["restartCount"] >= _LOOP_RESTARTS) else {}


def pod_security(facts: Facts) -> Iterator[Symptom]:
    for namespace in facts[Source.NAMESPACE]:
        if (level := labels_of(namespace).get(_POD_SECURITY, "privileged")) != "privileged":
            problem = f"Namespace {facts.namespace} enforces Pod Security level {level}, which refuses the agent."
            yield Symptom(Severity.ERROR, problem, allow_privileged(facts))


def allow_privileged(facts: Facts) -> str:
    return f"kubectl label namespace {facts.namespace} {_POD_SECURITY}=privileged --overwrite"


def leader(facts: Facts) -> Iterator[Symptom]:
    lease = (facts.named(Source.LEASES, NAME) or {}).get("spec", {})
    holder = lease.get("holderIdentity", "").partition("_")[0]
    silence = facts.now - meta.unix_time(lease.get("renewTime"))
    if not holder:
        detail = "nobody holds it"
    elif silence > lease.get("leaseDurationSeconds", 0):
        detail = f"pod {holder} last renewed it {silence:,} s ago"
    elif holder not in map(name_of, facts[Source.OWN_PODS]):
        detail = f"it is held by {holder}, which is no pod of this install"
    else:
        return
    fix = f"A ready replica takes over within a minute. If none does: kubectl -n {facts.namespace} logs deploy/{NAME}"
    yield Symptom(
        Severity.ERROR, "No operator replica is the leader, so no job is placed.", fix, f"Lease {NAME}", detail
    )


def webhook(facts: Facts) -> Iterator[Symptom]:
    fix = "Fix the operator's other problems. If there are none, open operator.webhookPort to the API server."
    for failure in facts[Source.PING]:
        yield Symptom(Severity.ERROR, "The webhook does not answer.", fix, "A dry run", failure["error"])


def certificates(facts: Facts) -> Iterator[Symptom]:
    configurations = (*facts[Source.MUTATING], *facts[Source.VALIDATING])
    fix = f"The operator should write and renew it. Check its log: kubectl -n {facts.namespace} logs deploy/{NAME}"
    if any(map(is_injected, configurations)):
        fix = "cert-manager should issue and inject it. Check that its controller and cainjector run, and that the "
        fix += f"issuer supplies ca.crt: kubectl -n {facts.namespace} describe certificates"
        yield from _issued(facts, fix)
    for configuration in configurations:
        for hook in configuration.get("webhooks", ()):
            if (newest := _newest(hook["clientConfig"].get("caBundle", ""))) is None:
                yield Symptom(Severity.ERROR, "A webhook has no usable CA bundle.", fix, hook["name"])
                continue
            start, end = newest.not_valid_before_utc.timestamp(), newest.not_valid_after_utc.timestamp()
            # An administrator's CA may be renewed as late as they like.
            due = end if is_injected(configuration) else end - (end - start) * _OVERDUE
            yield from _expiry(facts.now, due, end, fix, hook["name"])


def _issued(facts: Facts, fix: str) -> Iterator[Symptom]:
    """With cert-manager the caBundle has only the CA, so the certificate's dates come from its Certificate."""
    if Source.CERTIFICATES in facts.objects and not facts.named(Source.CERTIFICATES, keys.WEBHOOK):
        problem = f"Certificate {keys.WEBHOOK} is gone, so cert-manager does not renew the webhook's certificate."
        yield Symptom(Severity.ERROR, problem, _RESTORE)
    for certificate in facts[Source.CERTIFICATES]:
        status, name = certificate.get("status", {}), f"Certificate {name_of(certificate)}"
        if "notAfter" not in status:
            detail = condition_of(certificate, "Ready").get("message", "")
            yield Symptom(Severity.ERROR, "cert-manager has not issued a certificate.", fix, name, detail)
            continue
        start, end = meta.unix_time(status.get("notBefore")), meta.unix_time(status["notAfter"])
        yield from _expiry(facts.now, end - (end - start) * _OVERDUE, end, fix, name)


def _expiry(now: float, due: float, end: float, fix: str, subject: str) -> Iterator[Symptom]:
    date = datetime.datetime.fromtimestamp(end, datetime.UTC).date()
    if now >= end:
        yield Symptom(Severity.ERROR, f"The certificate expired on {date}.", fix, subject)
    elif now > due:
        yield Symptom(Severity.WARNING, f"Renewal is overdue, and is needed by {date}.", fix, subject)


def _newest(bundle: str) -> x509.Certificate | None:
    """Returns the certificate that expires last. After a renewal the bundle also holds the previous one."""
    try:
        found = x509.load_pem_x509_certificates(base64.b64decode(bundle))
    except ValueError:
        return None
    return max(found, key=lambda certificate: certificate.not_valid_after_utc)


def policies(facts: Facts) -> Iterator[Symptom]:
    if not facts[Source.POLICIES] and not facts[Source.BINDINGS]:
        problem = "There are no admission policies, so a pod can forge its rank and an agent write to any node."
        yield Symptom(Severity.WARNING, problem, "Run `helm upgrade` with admissionPolicies.enabled=true.")
        return
    bindings = [binding["spec"] for binding in facts[Source.BINDINGS]]
    enforced = {binding["policyName"] for binding in bindings if "Deny" in binding.get("validationActions", ())}
    problem = "An admission policy is not in force, so the writes that it forbids are allowed."
    for name in POLICIES:
        if facts.named(Source.POLICIES, name) is None:
            yield Symptom(Severity.ERROR, problem, _RESTORE, name, "the policy is missing")
        elif name not in enforced:
            yield Symptom(Severity.ERROR, problem, _RESTORE, name, "it has no binding that denies")


def _numbers(version: str) -> tuple[int, ...]:
    """Returns the major and minor version."""
    return tuple(map(int, re.findall("[0-9]+", version)[:2]))
