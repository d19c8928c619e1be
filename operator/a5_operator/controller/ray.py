"""Reads a RayCluster's gang from the cache, and hands the replicas beyond its minimum size to gangs of their own."""

from a5_operator.api.meta import Json
from a5_operator.controller.cache import Cache
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import Client, ignoring
from a5_operator.kube.informer import Key
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.workloads import adapters, ray_gangs
from a5_operator.workloads.adapters import ray
from a5_operator.workloads.info import Adapter, Ref
from a5_operator.workloads.pods import Pod


async def arrange(
    client: Client,
    cache: Cache,
    adapter: Adapter,
    ref: Ref,
    workload: Json,
    pods: list[Pod],
    table: RankTableInfo | None,
) -> tuple[Adapter, list[Pod]]:
    """Returns an adapter that describes this gang, and the gang's pods. Other kinds stay as they are."""
    if adapter is not ray.RAY_CLUSTER:
        return adapter, pods
    stored = ray_gangs.Stored(table.spec.pod_sets, table.status.pods) if table and table.spec else ray_gangs.Stored()
    all_pods = cache.pods_of_ray_cluster(workload["metadata"]["uid"])
    followers = cache.followers_of(Key(workload["metadata"]["namespace"], adapters.table_name(ref)))
    found = ray_gangs.arrange(workload, ref.part, pods, all_pods, stored, followers)
    await parallel.run(_hand_over(client, cache, pod) for pod in found.leaving)
    return found.adapter, found.pods


async def _hand_over(client: Client, cache: Cache, pod: Pod) -> None:
    stamp = ray.Stamp(ray.Scope.REPLICA, pod.member.size or 1)
    patch = {"metadata": {"uid": pod.uid, "annotations": stamp.annotation()}}
    with ignoring(404):
        cache.pods.put(await client.patch(kinds.POD.path(pod.namespace, pod.name), patch))
