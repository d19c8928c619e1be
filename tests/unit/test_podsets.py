"""What a RankTable's spec stores of a gang's pods."""

import dataclasses

import orjson
from hypothesis import given
from hypothesis import strategies as st

from a5_operator import documents
from a5_operator.api.ranktable import MAX_POD_SETS, MAX_PODS, PodSetSpec, RankTableSpec, Workload
from a5_operator.workloads import adapters, gang, needs, podsets, selectors, terms
from a5_operator.workloads.adapters import job
from tests.support import examples, manifests
from tests.support.situations import gated


def several(elements):
    return st.lists(elements, max_size=2).map(tuple)


WORDS = st.sampled_from(["", "a", "zone"])
SELECTORS = several(st.builds(selectors.Requirement, WORDS, st.sampled_from(["In", "Exists"]), several(WORDS)))
NEEDS = st.builds(
    needs.Needs,
    st.integers(0, 64),
    st.dictionaries(WORDS, st.integers(1, 2**40)).map(lambda amounts: tuple(sorted(amounts.items()))),
    st.frozensets(WORDS),
    SELECTORS,
    st.none() | several(st.builds(selectors.NodeTerm, SELECTORS, SELECTORS)),
    several(st.builds(needs.Toleration, WORDS, st.none() | WORDS, WORDS)),
    several(st.builds(terms.PodAffinityTerm, SELECTORS, st.none() | several(WORDS), WORDS, SELECTORS)),
    st.booleans(),
    several(st.tuples(st.integers(1, 99), st.integers(100, 65535))),
)


@given(NEEDS)
def test_needs_come_back_from_the_api_server_as_they_were(each):
    pod_set = PodSetSpec(name="main", count=1, needs=podsets.to_stored(each))
    spec = RankTableSpec(workload=Workload(kind="Job", name="train"), pods=1, pod_sets=(pod_set,))
    stored = documents.validate(RankTableSpec, orjson.loads(orjson.dumps(spec.json_object())))
    assert (stored, podsets.needs_of(stored.pod_sets[0].needs)) == (spec, each)


def summary(pod_sets):
    return [(each.name, each.count, each.needs.npus) for each in pod_sets]


def test_each_role_is_a_pod_set_and_the_jobs_of_a_job_set_share_one():
    (pytorch,), (job_set,) = (
        examples.load_all(examples.DIRECTORY / f"{kind}.yaml") for kind in ("pytorchjob", "jobset")
    )
    job_set["spec"]["replicatedJobs"][0]["replicas"] = 100
    first, second = (gang.of(adapters.of_manifest(each), each) for each in (pytorch, job_set))
    assert summary(podsets.of(first, [])) == [("master", 1, 8), ("worker", first.size - 1, 8)]
    assert summary(podsets.of(second, [])) == [(job_set["spec"]["replicatedJobs"][0]["name"], second.size, 8)]


def test_admitted_pods_count_over_the_template_and_the_stored_sets_outlast_them():
    found = gang.of(job.JOB, manifests.job())
    stored = podsets.of(found, [gated(0, npus=4)])
    assert summary(stored) == [("main", 2, 4)]
    assert podsets.of(found, [], stored) == stored
    assert summary(podsets.of(found, [gated(0, npus=4), gated(1)], stored)) == [("main", 1, 4), ("main", 1, 8)]


def test_too_many_different_pods_are_stored_as_one_set_that_covers_them():
    size = MAX_POD_SETS + 1
    pods = [gated(0, uid=str(index)) for index in range(size)]
    pods = [
        dataclasses.replace(
            pod, member=dataclasses.replace(pod.member, index=n), needs=needs.Needs(8, (("cpu", n + 1),))
        )
        for n, pod in enumerate(pods)
    ]
    (only,) = podsets.of(gang.of(job.JOB, manifests.job(pods=size)), pods)
    assert (only.count, only.needs.resources) == (size, {"cpu": size})


def test_a_gang_past_the_limit_has_no_pod_sets_so_its_ranks_are_never_counted():
    assert podsets.of(gang.of(job.JOB, manifests.job(pods=MAX_PODS + 1)), [gated(0)]) == ()
