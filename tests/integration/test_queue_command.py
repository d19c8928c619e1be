"""`a5ctl queue`, against an API server that serves given RankTables."""

import asyncio
import json
import os
import time

import pytest
from aiohttp import web

from a5_operator.kube import kinds
from tests.support import cli, kubeconfigs

pytestmark = pytest.mark.usefixtures("forked_a5ctl")


def table(namespace, name, reason="WaitingForCapacity", message="", phase="Waiting", seconds=0, **spec):
    since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds))
    ready = {"type": "Ready", "status": "False", "reason": reason, "message": message, "lastTransitionTime": since}
    pod_sets = [{"name": "main", "count": 2, "needs": {"npus": 4}}]
    return {
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"workload": {"kind": "Job", "name": name}, "pods": 2, "podSets": pod_sets} | spec,
        "status": {"phase": phase, "conditions": [ready]},
    }


@pytest.fixture
async def queue(tmp_path, monkeypatch):
    async with kubeconfigs.start(tmp_path, monkeypatch) as rig:

        async def run(tables, *arguments, readable=(None,)):
            for namespace in (None, "default", "speech", "vision"):

                async def serve(_request, namespace=namespace):
                    if namespace not in readable:
                        return web.json_response({"message": "ranktables is forbidden"}, status=403)
                    items = [body for body in tables if namespace in (None, body["metadata"]["namespace"])]
                    return web.json_response({"metadata": {}, "items": items})

                rig.routes[kinds.RANK_TABLE.path(namespace)] = serve
            arguments = ("queue", "--kubeconfig", rig.write({"token": kubeconfigs.SECRET}), *arguments)
            return await asyncio.to_thread(cli.a5ctl, *arguments, env=os.environ | {"COLUMNS": "50"})

        yield run


async def test_messages_are_wrapped_and_cannot_pass_for_rows_or_steer_the_terminal(queue):
    message = "The selector wants [red]x\x1b[2J.\n1   vision   forged, and some more words to wrap."
    unseen = {key: value for key, value in table("vision", "new", podSets=[]).items() if key != "status"}
    done = await queue(
        [
            table("vision", "paused", "Suspended", "The Job is suspended.", seconds=97_300, priority=900),
            table("vision", "train", message=message, seconds=7_505),
            table("speech", "urgent", seconds=3_600, priority=100),
            table("speech", "planned", "WaitingForScheduler"),
            table("speech", "wrong", "InvalidWorkload", phase="Blocked"),
            table("speech", "broken", pods="many"),
            unseen,
        ]
    )
    assert done.stdout.decode().splitlines() == [
        "POSITION   NAMESPACE   JOB      PRIORITY   PODS   NPUS   WAITED   REASON",
        "1          speech      urgent   100        2      8      1h       WaitingForCapacity",
        "2          vision      train    0          2      8      2h5m     WaitingForCapacity",
        r"    The selector wants [red]x\x1b[2J. 1 vision",
        "    forged, and some more words to wrap.",
        "-          vision      paused   900        2      8      1d3h     Suspended",
        "    The Job is suspended.",
        "-          vision      new      0          2      -      -        -",
    ]
    assert "1 blocked job left out: speech/wrong" in done.stderr
    assert "speech/broken is malformed" in done.stderr
    assert done.returncode == 0


@pytest.mark.parametrize(("readable", "position"), [(None, 2), ("vision", 1)], ids=["admin", "one namespace"])
async def test_a_position_counts_every_job_that_the_user_may_see(queue, readable, position):
    tables = [table("vision", "train"), table("speech", "urgent", priority=1)]
    done = await queue(tables, "-n", "vision", "-o", "json", readable=[readable])
    answer = json.loads(done.stdout)
    assert [(job["position"], job["job"]) for job in answer["jobs"]] == [(position, "train")]
    assert answer["whole_cluster"] == (readable is None) == ("may be ahead" not in done.stderr)


async def test_without_rights_for_the_cluster_the_namespace_is_the_contexts(queue):
    done = await queue([table("vision", "train")], readable=["default"])
    assert (done.returncode, done.stdout) == (0, b"")
    assert "No job is waiting in namespace default." in done.stderr
    done = await queue([], readable=["vision"])
    assert done.returncode == 2
    assert "nor in default; name yours with -n" in done.stderr
