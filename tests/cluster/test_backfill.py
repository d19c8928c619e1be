"""Backfill goes by the start times that the real Job controller writes."""

from a5_operator.api import meta
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds


async def test_a_job_that_ends_in_time_uses_reserved_nodes(lab):
    await lab.nodes(Product.POD_950, 3, idle=True)
    await lab.submit("a-old", pods=1)
    await lab.bound(1, "a-old")
    await lab.submit("b-big", pods=3)
    await lab.table("b-big", "WaitingForCapacity")
    await lab.submit("c-passes", pods=1, activeDeadlineSeconds=500)
    await lab.bound(1, "c-passes")
    [old] = await lab.pods("a-old")
    await lab.client.patch(kinds.POD.path(lab.namespace, old.name, "status"), {"status": {"phase": "Succeeded"}})
    await lab.table("b-big", "WaitingForCapacity", words="It has 3 nodes reserved until")

    await lab.submit("d-long", pods=1, activeDeadlineSeconds=900)
    await lab.table("d-long", "WaitingForCapacity", words="for b-big until")
    await lab.submit("e-short", pods=1, activeDeadlineSeconds=200)
    await lab.bound(1, "e-short")

    async def has_its_end():
        job = await lab.client.get(kinds.JOB, "e-short", lab.namespace)
        table = await lab.client.get(kinds.RANK_TABLE, "e-short", lab.namespace)
        return table["status"]["plan"]["endsAt"] == meta.unix_time(job["status"].get("startTime")) + 201

    await lab.until(has_its_end, "the plan to end with the Job's deadline and the grace period")
