"""Runs on a Ray head. It places one task on each NPU, all at once, and prints what each has found."""

import json
import os
import sys

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

address, own_ip, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
ray.init(address, _node_ip_address=own_ip)


@ray.remote(num_cpus=0, resources={"NPU": 1})
def report():
    names = ("OWN_IP", "A5_POD_RANK", "ASCEND_RT_VISIBLE_DEVICES", "RANK_TABLE_FILE")
    with open(os.environ["TABLE"]) as table:  # noqa: PTH123
        return [*map(os.environ.get, names), json.load(table)["rank_count"]]


group = ray.util.placement_group([{"NPU": 1}] * count)
ray.get(group.ready())
tasks = [report.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, i)).remote() for i in range(count)]
print("RESULT", json.dumps({"npus": ray.cluster_resources()["NPU"], "tasks": sorted(ray.get(tasks))}), flush=True)
