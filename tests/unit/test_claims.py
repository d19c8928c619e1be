"""A pod with a claim is read, admitted and refused as one that asks for huawei.com/npu is."""

import dataclasses
import random

import orjson
import pytest

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.workloads import adapters, admission, claims, gang, kueue, mistakes, pod_claims, pods
from a5_operator.workloads.mistakes import Evidence
from tests.support import examples, manifests, trainjobs
from tests.support.claim_templates import in_one_mesh, job, known, on_claims, rdma, request, template
from tests.support.manifests import container, pod_of
from tests.support.snapshots import Snapshot
from tests.unit.test_plan_files import ask  # noqa: F401

# ruff: noqa: F811

SIZES = [template(request(count), name=f"npu-{count}") for count in (1, 2, 4, 8)]
KNOWN = known(*SIZES, rdma())
USE = {"claims": [{"name": "npus"}]}
RDMA = {"name": "nic", "resourceClaimTemplateName": "rdma"}
OFF = {keys.PLACEMENT: "off"}
SELECTORS = [{"cel": {"expression": 'device.attributes["npu.huawei.com"].physicId < 4'}}]
WORKLOADS = [
    pytest.param(examples.load_all(path)[-1], id=path.stem)
    for path in (*sorted(examples.DIRECTORY.glob("*.yaml")), *sorted(examples.DIRECTORY.glob("ray/*.yaml")))
]


def admitted(pod, templates=KNOWN):
    return admission.admit(pod, known=templates).pod


def alternatives(*counts):
    choices = [request(count)["exactly"] | {"name": name} for name, count in zip(("mesh", "any"), counts, strict=True)]
    return {"name": "npus", "firstAvailable": choices}


@pytest.mark.parametrize(
    ("constraints", "groups"),
    [
        ([], [None, None, None]),
        ([in_one_mesh()], [0, 0, 0]),
        ([in_one_mesh("b"), in_one_mesh("a")], [0, 1, None]),
        ([in_one_mesh("c"), in_one_mesh("a", "b"), in_one_mesh("b", "c")], [0, 0, 0]),
    ],
)
def test_requests_that_constraints_tie_together_share_a_mesh_group(constraints, groups):
    found = claims.parse_template(template(*(request(2, name) for name in "abc"), constraints=constraints))
    assert found.requests == tuple((2, group) for group in groups)
    assert (found.problem, found.unpredictable) == (None, None)


def test_mesh_groups_are_the_connected_parts_of_the_constraints():
    generator = random.Random(0)
    for _ in range(200):
        ties = [generator.sample("abcdef", generator.randint(1, 3)) for _ in range(generator.randint(0, 4))]
        body = template(*(request(1, name) for name in "abcdef"), constraints=[in_one_mesh(*tie) for tie in ties])
        for name, found in zip("abcdef", claims.parse_template(body).requests, strict=True):
            reached = {name}
            for tie in ties * len(ties):
                reached |= set(tie) if reached & set(tie) else set()
            assert found.mesh_group == ("abcdef".index(min(reached)) if any(name in tie for tie in ties) else None)


@pytest.mark.parametrize("settings", [{}, {keys.RESTART: "in-place", keys.PREFLIGHT: "true"}])
def test_a_pod_gets_the_gate_variables_and_command_of_one_with_the_resource(settings):
    plain, claimed = (admitted(pod_of(make(annotations=settings))) for make in (manifests.job, job))
    assert admitted(claimed) == claimed
    record = orjson.loads(claimed["metadata"]["annotations"].pop(keys.CLAIM))
    assert record == {"template": "npu-8", "names": ["npus"], "requests": [{"count": 8}]}
    assert claimed == on_claims(plain)


def test_a_stored_pod_is_read_from_its_annotation_alone():
    two = template(request(4, "a"), request(4, "b"), constraints=[in_one_mesh("a"), in_one_mesh("b")])
    body = pod_of(job())
    body["spec"]["containers"][0]["resources"]["claims"] = [{"name": "npus", "request": name} for name in "ab"]
    body = admitted(body, known(two))
    pod = pods.parse(body)
    assert (pod.npus, pod.needs.npus, pod.needs.claim, pod.container) == (8, 8, ((4, 0), (4, 1)), "train")
    assert pod.resource_claim is None
    statuses = [{"name": "nic", "resourceClaimName": "other"}, {"name": "npus", "resourceClaimName": "made"}]
    assert pods.parse(body | {"status": {"resourceClaimStatuses": statuses}}).resource_claim == "made"
    del body["metadata"]["labels"][keys.MANAGED]
    assert pods.parse(body).npus == 0


def test_a_users_own_annotation_is_replaced_or_removed():
    forged = {keys.CLAIM: '{"template":"npu-8","requests":[{"count":1}]}'}
    assert pods.parse(admitted(pod_of(job(annotations=forged)))).npus == 8
    for templates in ({}, known(template(request(device_class="other.example.com")))):
        assert keys.CLAIM not in admitted(pod_of(job(annotations=forged)), templates)["metadata"]["annotations"]


@pytest.mark.parametrize("text", ["{", "[]", '{"template":"npu-8","requests":[{"count":-1}]}', "[" * 10_000])
def test_a_malformed_annotation_counts_for_nothing(text):
    assert pods.parse(pod_of(job(annotations={keys.CLAIM: text}))).npus == 0


def test_claims_and_requests_of_other_drivers_pass_untouched():
    helper = container(0, "helper") | {"resources": {"claims": [{"name": "nic"}]}}
    for make in (manifests.job, job):
        body = pod_of(make(containers=[container(), helper]))
        body["spec"]["resourceClaims"] = [RDMA, *body["spec"].get("resourceClaims", ())]
        pod = admitted(body)
        assert (pods.parse(pod).npus, pod["spec"]["containers"][1]) == (8, helper)
        assert pod["spec"]["resourceClaims"] == body["spec"]["resourceClaims"]
    alone = pod_of(job(containers=[helper], pod_spec={"resourceClaims": [RDMA]}))
    assert admitted(alone) == alone

    helper["resources"]["claims"] = [{"name": "npus", "request": "nic"}]
    mixed = known(template(request(1, "nic", "rdma.example.com"), request(), constraints=[in_one_mesh("npus")]))
    assert pods.parse(admitted(pod_of(job(containers=[container(), helper])), mixed)).needs.claim == ((8, 0),)


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ([request(adminAccess=True)], "has adminAccess in request 'npus'"),
        ([request(None, allocationMode="All")], "has allocationMode: All"),
        ([alternatives(8, 4)], "alternatives of different sizes"),
        ([request(30, "a"), request(3, "b")], "asks for 33 NPUs, and a claim can have 32"),
    ],
)
def test_a_template_that_cannot_give_ranks_is_refused_whatever_the_placement(requests, words):
    for attempt in (admission.check_workload, lambda body, templates: admitted(pod_of(body), templates)):
        with pytest.raises(UserError, match=f"^ResourceClaimTemplate 'npu-8' .*{words}"):
            attempt(job(annotations=OFF), known(template(*requests)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (template(request(selectors=SELECTORS)), "selectors"),
        (template(request(capacity={"requests": {"memory": "100Gi"}})), "capacity"),
        (template(alternatives(8, 8), constraints=[in_one_mesh("npus/mesh")]), "firstAvailable"),
        (template(constraints=[{"matchAttribute": "resource.kubernetes.io/numaNode"}]), "a constraint other than"),
        (template(constraints=[{"distinctAttribute": keys.MESH_ATTRIBUTE}]), "a constraint other than"),
    ],
)
def test_what_the_planner_cannot_predict_needs_placement_off(body, words):
    with pytest.raises(UserError, match=f'has {words}.*placement: "off"'):
        admitted(pod_of(job()), known(body))
    assert pods.parse(admitted(pod_of(job(annotations=OFF)), known(body))).needs.claim == ((8, None),)
    assert pods.parse(
        admission.admit(pod_of(job()), {"metadata": {"annotations": OFF}, "kind": "Job"}, None, known(body)).pod
    ).gated


def user(name="train", **resources):
    return container(0, name) | {"resources": USE | resources}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"resourceClaims": [{"name": "npus", "resourceClaimName": "mine"}]}, "has a resourceClaimName"),
        ({"resourceClaims": [{"name": name, "resourceClaimTemplateName": "npu-8"} for name in "ab"]}, "has 2 claims"),
        ({"containers": [user(limits={keys.RESOURCE: "1"})]}, "both with huawei.com/npu and with claim"),
        ({"containers": [user(), container(1, "other")]}, "both with huawei.com/npu and with claim"),
        ({"containers": [user(limits={keys.SHARED_RESOURCE: "1"})]}, "cannot have both whole NPUs and"),
        ({"containers": [user(), user("other")]}, "Only one of spec.containers"),
        ({"initContainers": [user("first")]}, "Only one of spec.containers"),
        ({"initContainers": [user("first")], "containers": [container(0)]}, "Only one of spec.containers"),
        ({"containers": [container(0)]}, "No container uses the NPUs of claim 'npus'"),
        ({"containers": [user(claims=[{"name": "npus", "request": "a"}])]}, "does not use request 'b'"),
    ],
)
def test_a_wrong_use_is_refused_on_the_pod_and_on_its_job(spec, words):
    templates = known(template(request(4, "a"), request(4, "b")))
    templates[claims.Source(claims.CLAIM, "mine")] = claims.parse_claim(template()["spec"])
    body = job()
    body["spec"]["template"]["spec"] |= spec
    with pytest.raises(UserError, match=words):
        admitted(pod_of(body), templates)
    with pytest.raises(UserError, match=words):
        admission.check_workload(body, templates)


def test_a_pod_without_the_label_is_neither_checked_nor_changed():
    pod = pod_of(job(managed=False))
    assert admitted(pod, known(template(request(adminAccess=True)))) == pod


def test_a_job_sets_job_is_not_refused_for_a_setting_that_only_the_job_set_has():
    body = job()
    body["metadata"]["ownerReferences"] = [
        {"apiVersion": "v1", "kind": "JobSet", "name": "a", "uid": "a", "controller": True}
    ]
    with pytest.raises(UserError, match="has selectors"):
        admission.check_workload(job(), templates := known(template(request(selectors=SELECTORS))))
    admission.check_workload(body, templates)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_kind_has_the_same_gang_on_claims(workload):
    def described(body):
        found = gang.of(adapters.of_manifest(body), body)
        roles = [(role.name, role.pods, role.npus) for role in found.roles]
        return roles, found.settings, found.problem, dataclasses.replace(found.info, roles=(), parts=())

    changed = on_claims(workload)
    assert changed != workload
    assert described(pod_claims.resolved(changed, KNOWN)) == described(workload)
    assert pod_claims.unresolved(pod_claims.resolved(changed, KNOWN)) == changed == on_claims(workload)


def test_ray_is_told_of_a_claims_npus():
    body = pod_of(job())
    body["metadata"]["ownerReferences"][0] |= {"apiVersion": "ray.io/v1", "kind": "RayCluster"}
    assert {"name": "RAY_OVERRIDE_RESOURCES", "value": '{"NPU": 8}'} in admitted(body)["spec"]["containers"][0]["env"]


def test_a_missing_template_counts_where_its_role_may_be_in_the_gang():
    body = examples.load("pytorchjob")
    master, worker = examples.templates(body)
    master["spec"] = job()["spec"]["template"]["spec"]
    source = claims.Source(claims.TEMPLATE, "npu-8")
    assert pod_claims.missing_in(body, {}) == source
    del master["metadata"]["labels"][keys.MANAGED]
    assert pod_claims.missing_in(body, {}) is None
    del worker["metadata"]["labels"][keys.MANAGED]
    assert pod_claims.missing_in(body, {}) == source


def test_kueues_pod_sets_with_claims_count():
    pod_sets = [{"count": 3, "template": job()["spec"]["template"]}]
    pod_sets += [{"count": 1, "template": job(containers=[container(0)])["spec"]["template"]}]
    assert kueue.pods_with_npus(pod_claims.resolved({"spec": {"podSets": pod_sets}}, KNOWN)) == 3


@pytest.mark.parametrize(
    "name",
    [
        "npu.huawei.con",
        "npus.huawei.com",
        "nup.huawei.com",
        "npu-huawei.com",
        "huawei.com.npu",
        "npu",
        "ascend.huawei.com",
    ],
)
def test_a_class_that_looks_like_ours_gets_a_warning(name):
    (warning,) = mistakes.warnings(job(), Evidence(claim_templates=known(template(request(device_class=name)))))
    assert f"DeviceClass '{name}'" in warning and "deviceClassName: npu.huawei.com." in warning


@pytest.mark.parametrize("name", ["rdma.huawei.com", "dpu.huawei.com", "gpu.nvidia.com", "npu.example.com", "input"])
def test_the_class_of_another_device_gets_none(name):
    assert not mistakes.warnings(job(), Evidence(claim_templates=known(template(request(device_class=name)))))


def test_warnings_say_that_dra_is_off_or_that_a_template_is_missing():
    assert "Set the chart value dra.enabled" in mistakes.warnings(job(), Evidence(dra=False))[0]
    assert "'npu-8', which does not exist" in mistakes.warnings(job(), Evidence(claim_templates={}))[0]
    assert not mistakes.warnings(job(), Evidence(claim_templates=KNOWN))
    with_nic = manifests.job(pod_spec={"resourceClaims": [RDMA]})
    assert not mistakes.warnings(with_nic, Evidence(dra=False)) + mistakes.warnings(
        with_nic, Evidence(claim_templates={})
    )


@pytest.mark.parametrize("junk", [None, 1, "x", [None], [[]], {"a": 1}, [{"name": [], "request": {}}]])
def test_a_malformed_custom_resource_is_walked_without_an_error(junk):
    specs = [{"containers": junk}, {"containers": [{"resources": junk}]}, {"resourceClaims": junk}]
    specs += [{"containers": [{"resources": {"claims": junk}}]}]
    specs += [{"containers": [{"resources": {"claims": [{"name": "npus", "npuRequests": junk}]}}]}]
    for spec in specs:
        body = job()
        body["spec"]["template"]["spec"] |= spec
        assert pod_claims.missing_in(pod_claims.resolved(body, KNOWN), KNOWN) is None
        assert mistakes.warnings(body, Evidence(claim_templates=KNOWN)) == []


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The last two of its four nodes use DRA, and it has the template npu-4."""
    snapshot = Snapshot(4)
    for node in (2, 3):
        snapshot.status(node)["interface"] = "DRA"
        del snapshot.nodes[node]["status"]["allocatable"][keys.RESOURCE]
    snapshot.others.append(template(request(4), name="npu-4"))
    (path := tmp_path_factory.mktemp("plan") / "cluster.json").write_bytes(snapshot.encoded())
    return str(path)


def test_plan_takes_a_template_from_the_files_or_else_the_snapshot(ask):
    def nodes(*items, **flags):
        status, answer, messages = ask(*items, **flags)
        assert (status, messages) == (0, "")
        return [pod["node"][-1] for pod in answer["pods"]]

    example, small = examples.load_all(examples.DIRECTORY / "claims/job.yaml"), job(containers=[container(4)])
    assert nodes(*example) == nodes(small, template(name="npu-4")) == ["2", "3"]
    assert nodes(small) == nodes(*example, npus_per_pod=4) == ["2", "2"]
    assert nodes(on_claims(trainjobs.runtime()), trainjobs.train_job(), template()) == ["2", "3"]
    assert nodes(manifests.job(pod_spec={"resourceClaims": [RDMA]})) == ["0", "1"]


def test_plan_says_what_is_wrong_with_a_claim(ask):
    elsewhere = template() | {"metadata": {"name": "npu-8", "namespace": "other"}}
    old_form = template({"name": "npus", "deviceClassName": keys.DRA_DRIVER, "count": 8})
    two = template(request(4, "a"), request(4, "b"))
    for items, flags, words in [
        ([elsewhere], {}, "'npu-8' is not in the files, the snapshot or the cluster, in namespace 'default'"),
        ([old_form], {}, "should have either exactly or firstAvailable"),
        ([template(request("many"))], {}, "requests[0].exactly.count"),
        ([template(request(selectors=SELECTORS))], {}, "has selectors"),
        ([two], {"npus_per_pod": 2}, "cannot resize a claim that has several requests"),
    ]:
        status, _, messages = ask(job(), *items, **flags)
        assert (status, words in messages) == (2, True), messages


@pytest.mark.parametrize("managed", [True, False])
def test_plan_does_not_blame_an_unlabelled_pod_for_the_rules_of_labelled_ones(ask, managed):
    status, _, messages = ask(job(managed=managed), template(request(selectors=SELECTORS)))
    assert status == 2 and "has selectors" in messages
    assert ("it may run as it is" in messages) is not managed


@pytest.mark.parametrize("selectors", [SELECTORS, []])
def test_plan_says_that_it_leaves_out_the_selectors_of_a_job_with_placement_off(ask, selectors):
    status, _, messages = ask(job(annotations=OFF), template(request(selectors=selectors)))
    assert status == 0
    assert ("'npu-8' has selectors, which the answer leaves out" in messages) is bool(selectors)
