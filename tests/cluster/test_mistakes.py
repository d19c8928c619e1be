"""Warnings from the real API server. These tests run alone, since a busy operator is skipped and calls are counted."""

import json
import re
import signal

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import ignoring
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import outline
from tests.support import examples
from tests.support.kinds import LABEL, controlled, template, workload

TYPO = {"a5-operator.io/repiar": "on"}
ALONE = {keys.PODS: "1"}
DEFINITIONS = Kind("apiextensions.k8s.io/v1", "customresourcedefinitions")


async def apply(lab, tmp_path, *bodies, dry_run="server"):
    """Returns the warnings."""
    (path := tmp_path / "applied.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": bodies}))
    printed = await lab.kubectl("apply", "--validate=false", f"--dry-run={dry_run}", "-f", path)
    return re.findall("^Warning: (.*)$", printed, re.MULTILINE)


async def counts(lab):
    """How often the API server has called the webhook, and how often its condition has erred."""
    lines = [line for line in (await lab.client.text("/metrics")).splitlines() if '"mistakes.a5-operator.io"' in line]
    names = ("webhook_admission_duration_seconds_count", "match_condition_evaluation_errors_total")
    return [sum(int(line.split()[-1]) for line in lines if name in line) for name in names]


async def define(lab, kind):
    """A CRD that takes any fields."""
    group, version = kind.api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind.kind, "plural": kind.plural}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    with ignoring(409):
        await lab.client.create(DEFINITIONS, {"metadata": {"name": f"{kind.plural}.{group}"}, "spec": spec})

    async def is_served():
        with ignoring(404):
            return await lab.client.request("GET", Kind(kind.api_version, kind.plural).path(lab.namespace))

    await lab.until(is_served, f"the CRD of {kind.plural}")


async def test_apply_plan_and_doctor_say_the_same(lab, tmp_path):
    elsewhere = {"nodeSelector": {"none": "such"}}
    bodies = [
        workload("Job", template({}, **elsewhere), LABEL, name="outside"),
        workload("Deployment", template({keys.MANAGED: "True"}, **elsewhere), name="capital"),
        workload("CronJob", template(annotations=TYPO), name="typo"),
        workload("CronJob", template(schedulerName="nobody"), name="lost"),
        workload(
            "CronJob", template({}, annotations={"huawei.com/scheduler.softShareDev.aicoreQuota": "8"}), name="soft"
        ),
        workload("CronJob", template(schedulerName="volcano"), name="replaced"),
        workload("CronJob", template(schedulerName="second"), name="leased"),
    ]
    lease = {"holderIdentity": "x", "renewTime": "2999-01-01T00:00:00.000000Z"}
    await lab.client.create(
        kinds.LEASE, {"metadata": {"namespace": lab.namespace, "name": "second-scheduler"}, "spec": lease}
    )
    try:
        warnings = await apply(lab, tmp_path, *bodies, dry_run="none")
        assert [warning.split("'")[1] for warning in warnings] == ["outside", "capital", "typo", "lost", "soft"], (
            warnings
        )
        planned = await lab.a5ctl("plan", "-f", tmp_path / "applied.json")
        assert planned.stderr.splitlines()[:5] == [f"warning: {warning}" for warning in warnings]
        report = json.loads((await lab.a5ctl("doctor", "-o", "json")).stdout)
        assert set(warnings) == {
            f"{each['name'].replace(f'{lab.namespace}/', chr(39))}': {found['problem']} {found['fix']}"
            for found in report["findings"]
            for each in found["objects"]
            if found["check"] == "workloads" and f" {lab.namespace}/" in each["name"]
        }
        assert await apply(lab, tmp_path, workload("CronJob", name="typo"), dry_run="none") == []
        (again,) = await apply(lab, tmp_path, workload("CronJob", annotations={keys.REPAIR: "on"}, name="typo"))
        assert "Move it to spec.jobTemplate.spec.template.metadata.annotations" in again
    finally:
        await lab.kubectl("delete", "cronjobs", "--all")


async def test_only_what_users_write_with_our_keys_calls_the_operator(lab, tmp_path):
    unknown = outline.WorkloadKind("example.com/v1", "Fleet", "fleets")
    await define(lab, unknown)

    def fleet(name, spec):
        return workload(unknown, name=name) | {"spec": spec}

    # Each kind's layout is sent under one CRD, since the condition searches any spec alike.
    def layouts(pod):
        nested = (kind for kind in outline.KINDS if kind is not outline.POD)
        return [fleet(f"k{number}", workload(kind, pod)["spec"]) for number, kind in enumerate(nested)]

    before, errors = await counts(lab)
    plain = template({}, nodeSelector={keys.SOC: "x"})
    built_in = [workload(kind, plain) for kind in outline.KINDS if "." not in kind.api_version]
    made = controlled(workload("Pod", template({keys.MANAGED: "yes"})), "ray.io/v1", "RayCluster")
    made["metadata"]["name"] = "made"
    odd = [fleet("odd", {"a": [None, 1, [{}], "b"], "template": 5}), fleet("text", "x")]
    assert await apply(lab, tmp_path, *built_in, *layouts(plain), *odd, made) == []
    await lab.submit("copied", pods=3, managed=False, annotations=TYPO, pod_spec={"nodeSelector": {"none": "such"}})

    async def has_pods():
        return len(await lab.pods("copied")) == 3

    await lab.until(has_pods, "the Job's pods")
    assert await counts(lab) == [before + 1, errors]

    wrong = layouts(template({"a5operator.io/managed": "true"}))
    await apply(lab, tmp_path, *wrong)
    assert await counts(lab) == [before + 1 + len(wrong), errors]
    stray = controlled(workload("Pod"), "example.com/v1", "Fleet")
    warnings = await apply(lab, tmp_path, workload(unknown), stray, workload("DaemonSet", template(annotations=ALONE)))
    assert ["does not know the kind 'Fleet'" in warning for warning in warnings] == [True, True]
    right = [body for path in examples.DIRECTORY.glob("*.yaml") for body in examples.load_all(path)]
    right = [body for body in right if "." not in body["apiVersion"] and "namespace" not in body["metadata"]]
    assert await apply(lab, tmp_path, *{(b["kind"], b["metadata"]["name"]): b for b in right}.values()) == []

    operator = lab.process("control", "operator")
    operator.send(signal.SIGSTOP)
    try:
        assert await apply(lab, tmp_path, workload("Job", template({}), LABEL)) == []
    finally:
        operator.send(signal.SIGCONT)
