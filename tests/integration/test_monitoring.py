"""The chart's monitoring objects, as Helm renders them and promtool judges them."""

import json

import pytest
import yaml

from a5_operator.sandbox import programs
from tests.integration.test_chart import render
from tests.support import prometheus

ALL = [f"metrics.{part}.enabled=true" for part in ("serviceMonitor", "alerts", "dashboard")]
NODE, NPU = {"node": "a"}, {"node": "a", "id": "3"}
AGENT = 'job="a5-operator-agent",node="a"'
SICK = {f'npu_chip_info_health_status{{{AGENT},id="3"}}': "0+0x60"}
NO_DRIVER = {'a5_agent_serving{node="a",reason="NoDriver"}': "0+0x60"}
EXPIRY, FAILED = "a5_operator_certificate_expiry_timestamp_seconds", 'a5_reconcile_seconds_count{result="failed"}'
ECC = f'npu_chip_info_hbm_ecc_total_double_bit_error_cnt{{{AGENT},id="3"}}'
JOB = {"namespace": "team", "job_name": "train"}
POD = 'namespace="team",job_name="train",uid="1"'
HOLDING, USE = {f'a5_pod_npus{{{POD},state="holding"}}': "8+0x60"}, f"a5_pod_npu_utilization_ratio{{{POD}}}"
HANG = f"a5_ranktable_last_hang_timestamp_seconds{{{POD}}}"
# An alert, an hour of series, and its labels if it then fires.
CASES = [
    ("A5OperatorHasNoLeader", {}, {}),
    ("A5OperatorHasNoLeader", {"a5_operator_leader": "0+0x60"}, {}),
    ("A5OperatorHasNoLeader", {'a5_operator_leader{pod="a"}': "0+0x60", 'a5_operator_leader{pod="b"}': "1+0x60"}, None),
    ("A5CertificateExpiring", {EXPIRY: "7200+0x60"}, {}),
    ("A5CertificateExpiring", {EXPIRY: "864000+0x60"}, None),
    ("A5ReconcileFailing", {FAILED: "0+2x60"}, {}),
    ("A5ReconcileFailing", {FAILED: "0+0x55 9+0x5"}, None),
    ("A5JobsBlocked", {'a5_jobs{phase="Blocked",reason="UnlinkedRanks"}': "1+0x60"}, {"reason": "UnlinkedRanks"}),
    ("A5JobsBlocked", {'a5_jobs{phase="Waiting",reason="WaitingForCapacity"}': "1+0x60"}, None),
    ("A5RepairsPaused", {'a5_jobs_degraded{reason="RepairPaused"}': "1+0x60"}, {}),
    ("A5RepairsPaused", {'a5_jobs_degraded{reason="TableWarning"}': "1+0x60"}, None),
    ("A5NetworkFault", {"a5_network_faults": "1+0x60"}, {}),
    ("A5NetworkFault", {"a5_network_faults": "0+0x60"}, None),
    ("A5NodesWithoutAgent", {'a5_agents_down{reason="AgentGone"}': "8+0x60"}, {"reason": "AgentGone"}),
    ("A5NodesWithoutAgent", {'a5_agents_down{reason="AgentPaused"}': "8+0x60"}, None),
    ("A5AgentDown", {f"up{{{AGENT}}}": "0+0x60"}, NODE),
    ("A5AgentDown", {f"up{{{AGENT}}}": "1+0x57 0+0x3"}, None),
    ("A5NodeNotServing", {'a5_agent_serving{node="a",reason="DriverError"}': "0+0x60"}, NODE),
    ("A5NodeNotServing", NO_DRIVER | {'a5_npu_fault{node="a",code="DriverError"}': "1+0x60"}, NODE),
    ("A5NodeNotServing", NO_DRIVER, None),
    ("A5NPUUnhealthy", SICK | {'a5_agent_serving{node="a"}': "1+0x60"}, NPU),
    ("A5NPUUnhealthy", SICK | {'a5_npu_fault{node="a",id="3",code="Quarantined"}': "1+0x60"}, None),
    ("A5NPUUnhealthy", SICK | NO_DRIVER, None),
    ("A5NPUMemoryErrors", {ECC: "4+0x30 5+0x30"}, NPU),
    ("A5NPUMemoryErrors", {ECC: "4+0x60"}, None),
    ("A5ContainersHeld", {'a5_agent_hold_seconds_count{node="a",result="held"}': "0+2x60"}, NODE),
    ("A5ContainersHeld", {'a5_agent_hold_seconds_count{node="a",result="started"}': "0+2x60"}, None),
    ("A5NPUsHeldIdle", HOLDING | {USE: "0.8+0x20 0.01+0x40"}, JOB),
    ("A5NPUsHeldIdle", HOLDING | {USE: "0+0x40 0.8 0+0x19"}, None),
    ("A5NPUsHeldIdle", HOLDING, None),
    ("A5NPUsHeldIdle", {f'a5_pod_npus{{{POD},state="ended"}}': "8+0x60", USE: "0+0x60"}, None),
    ("A5JobHung", {HANG: "_x55 3300+0x5"}, JOB),
    ("A5JobHung", {HANG: "_x50 3000 stale"}, JOB),
    ("A5JobHung", {HANG: "_x10 600+0x50"}, None),
]


@pytest.fixture(scope="module")
async def helm():
    return await programs.ensure(print) / "helm"


@pytest.fixture(scope="module")
def objects(helm):
    return render(helm, *ALL, "metrics.serviceMonitor.labels.release=stack", "metrics.alerts.labels.team=npu")


@pytest.mark.slow
def test_each_alert_fires_when_it_should_and_only_then(objects, tmp_path):
    spec = objects["PrometheusRule", "a5-operator"]["spec"]
    rules = {rule["alert"]: rule for group in spec["groups"] for rule in group["rules"] if "alert" in rule}
    assert {(alert, labels is None) for alert, _, labels in CASES} == {(a, b) for a in rules for b in (True, False)}

    def case(alert, series, labels):
        summary = rules[alert]["annotations"]["summary"]
        for name, value in (labels or {}).items():
            summary = summary.replace(f"{{{{ $labels.{name} }}}}", value)
        fired = {"exp_labels": (labels or {}) | rules[alert]["labels"], "exp_annotations": {"summary": summary}}
        expected = {"alertname": alert, "eval_time": "1h", "exp_alerts": [] if labels is None else [fired]}
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        return {"interval": "1m", "input_series": inputs, "alert_rule_test": [expected]}

    (tmp_path / "rules.yaml").write_text(yaml.dump(spec))
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": [case(*c) for c in CASES]}))
    prometheus.promtool("check", "rules", tmp_path / "rules.yaml")
    prometheus.promtool("test", "rules", tmp_path / "test.yaml")


def test_each_recording_rule_adds_up_by_namespace(objects, tmp_path):
    spec = objects["PrometheusRule", "a5-operator"]["spec"]
    idle, unmeasured = POD.replace('"1"', '"2"'), POD.replace('"1"', '"3"')
    counter = 'a5_job_npu_seconds_total{namespace="team",activity="running",pod="%s"}'
    series = HOLDING | {
        USE: "0.5+0x60",
        f'a5_pod_npus{{{idle},state="holding"}}': "2+0x60",
        f"a5_pod_npu_utilization_ratio{{{idle}}}": "0+0x60",
        f'a5_pod_npus{{{unmeasured},state="holding"}}': "1+0x60",
        'a5_pod_npus{namespace="team",uid="4",state="ended"}': "8+0x60",
        counter % "former-leader": "9000+0x60",
        counter % "leader": "0+600x60",
    }
    expected = {
        'namespace_activity:a5_job_npu_seconds:rate5m{namespace="team",activity="running"}': 10,
        'namespace:a5_npus_held:sum{namespace="team"}': 11,
        'namespace:a5_npus_busy:sum{namespace="team"}': 4,
        'namespace_job_name:a5_npus_idle:sum{namespace="team",job_name="train"}': 2,
    }
    names = [name.partition("{")[0] for name in expected]
    assert names == [rule["record"] for group in spec["groups"] for rule in group["rules"] if "record" in rule]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": name, "eval_time": "1h", "exp_samples": [{"labels": labels, "value": value}]}
            for name, (labels, value) in zip(names, expected.items(), strict=True)
        ],
    }
    (tmp_path / "rules.yaml").write_text(yaml.dump(spec))
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    prometheus.promtool("test", "rules", tmp_path / "test.yaml")


def test_neither_monitor_replaces_a_jobs_namespace_with_ours(objects):
    (operator,), (agent,) = (
        objects["ServiceMonitor", f"a5-operator{end}"]["spec"]["endpoints"] for end in ("", "-agent")
    )
    assert operator["honorLabels"] is True
    assert {"action": "labeldrop", "regex": "namespace|pod|container"} in agent["relabelings"]


def test_each_panels_query_parses(objects, tmp_path):
    stored = objects["ConfigMap", "a5-operator-dashboard"]
    dashboard = json.loads(stored["data"]["a5-operator.json"])
    assert stored["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert all(panel["gridPos"].keys() == set("xywh") for panel in dashboard["panels"])
    rules = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(prometheus.panel_queries(dashboard))]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    prometheus.promtool("check", "rules", tmp_path / "rules.yaml")


@pytest.mark.parametrize(
    ("kind", "name", "port"), [("Deployment", "a5-operator", 8080), ("DaemonSet", "a5-operator-agent", 9882)]
)
def test_a_monitor_leads_through_its_service_to_the_pods(objects, kind, name, port):
    monitor, service = objects["ServiceMonitor", name], objects["Service", f"{name}-metrics"]
    assert monitor["metadata"]["labels"]["release"] == "stack"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"] == objects[kind, name]["spec"]["selector"]["matchLabels"]
    assert service["spec"]["ports"] == [{"name": monitor["spec"]["endpoints"][0]["port"], "port": port}]


def test_an_agent_without_a_port_has_no_monitor(helm):
    found = render(helm, *ALL, "agent.metricsPort=0")
    assert [name for kind, name in found if kind == "ServiceMonitor"] == ["a5-operator"]
