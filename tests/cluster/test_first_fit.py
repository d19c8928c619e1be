"""The planner's prediction of each allocation, against what the real scheduler allocates."""

import asyncio
import random

import pytest

from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.placement import first_fit, resource_claims
from a5_operator.workloads import claims, pods
from a5_operator.workloads.needs import Needs
from tests.support import allocator
from tests.support.lab import DRA
from tests.support.side_by_side import side_by_side

NODES, CLAIMS, MESHES, MESH_SIZE = 12, 5, 4, 4


async def allocated(lab, node, template):
    """Returns the NPUs that a new pod gets on this node, or None if the scheduler refuses it."""
    metadata = template["metadata"] | {"namespace": lab.namespace}
    await lab.client.create(kinds.RESOURCE_CLAIM_TEMPLATE, template | {"metadata": metadata})
    spec = {
        "nodeSelector": {"kubernetes.io/hostname": node},
        "resourceClaims": [{"name": "npus", "resourceClaimTemplateName": metadata["name"]}],
        "containers": [{"name": "main", "image": "none", "resources": {"claims": [{"name": "npus"}]}}],
    }
    await lab.client.create(kinds.POD, {"metadata": metadata, "spec": spec})

    async def decided():
        body = await lab.client.get(kinds.POD, metadata["name"], lab.namespace)
        pod = pods.parse(body)
        return (pod.node or "cannot allocate all claims" in pod.unschedulable) and body

    body = await lab.until(decided, f"the scheduler to decide on pod {metadata['name']}")
    if "nodeName" not in body["spec"]:
        return None
    (generated,) = body["status"]["resourceClaimStatuses"]
    claim = await lab.client.get(kinds.RESOURCE_CLAIM, generated["resourceClaimName"], lab.namespace)
    return resource_claims.parse(claim).npus


async def fill(lab, node, rng):
    free, outcomes = (MESH_SIZE,) * MESHES, []
    for number in range(CLAIMS):
        requests = [(rng.randint(1, 3), rng.choice([None, 0, 0, 1])) for _ in range(rng.randint(1, 3))]
        template = allocator.template(f"{node}-{number}", *requests)
        left = first_fit.allocate(first_fit.demand_of(Needs(claim=claims.parse_template(template).requests)), free)
        # A mesh gives out its NPUs in ascending order, so the counts say which ones.
        taken = left and tuple(
            npu
            for mesh, (before, after) in enumerate(zip(free, left, strict=True), 1)
            for npu in range(mesh * MESH_SIZE - before, mesh * MESH_SIZE - after)
        )
        assert await allocated(lab, node, template) == taken, (requests, free)
        free = left or free
        outcomes.append(left is not None)
    return outcomes


@pytest.mark.slow
@side_by_side
async def test_the_scheduler_allocates_what_the_planner_predicts(lab):
    await lab.nodes(Product.MESHED_350_16, NODES, idle=True, labels=DRA)
    filled = await asyncio.gather(*(fill(lab, node, random.Random(seed)) for seed, node in enumerate(lab.hardware)))
    assert {outcome for outcomes in filled for outcome in outcomes} == {True, False}
