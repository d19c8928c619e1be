"""The image's agent, with the ctypes driver and the C stand-in, gives real containers their NPUs and table."""

import json

from a5_operator.api import keys
from a5_operator.fabric import rootinfo
from a5_operator.fabric.products import Product
from a5_operator.ranktable import check
from tests.nodes.lab import USER, reader
from tests.support import nodes
from tests.support.fake_host import device_number


def assert_equipped(pod, report, table, npus=None):
    """A pod on a claim does not say how many NPUs it has, so it needs `npus`."""
    env, npus = report["env"], npus or pod.npus
    own = json.loads(table)["rank_list"][int(env["A5_FIRST_RANK"]) :][:npus]
    assert (report["user"], report["table"]) == (USER, table)
    assert [rank["server_id"] for rank in own] == [pod.node] * npus
    # ENXIO comes from the kernel's search for a driver, after the file's mode and the device cgroup have allowed it.
    devices = [f"/dev/davinci{device_number(rank['device_id'])}" for rank in own]
    assert report["devices"] == dict.fromkeys([*devices, "/dev/davinci_manager"], "ENXIO")
    assert report["modes"][env["RANK_TABLE_FILE"]] == report["modes"][rootinfo.PATH] == "-rw-r--r--"
    assert report["minors"] == [rank["device_id"] for rank in own]
    assert (report["urma_init"], report["routes"]) == (0, pod.node)
    assert (report["library"], report["write"]) == ("ok", "EROFS")


async def test_a_restricted_container_has_its_devices_and_table_from_its_first_instruction(lab):
    await lab.submit(pods=4, containers=[reader(4)])
    reports = await lab.reports(4)
    table = (await lab.a5ctl("ranktable", "get", "train")).stdout
    assert check.check(table, nodes.topology(Product.POD_950)).usable
    for pod, report in reports:
        assert_equipped(pod, report, table.decode())
    assert "Usage" in (await lab.kubectl("exec", pod.name, "--", keys.PREFLIGHT_PATH, "--help")).title()


async def test_kubelet_and_the_agent_may_each_restart_under_a_running_job(lab):
    await lab.submit(pod_spec={"restartPolicy": "OnFailure"})
    (pod, report), _ = await lab.reports(2)
    node, before = lab.node_of(pod), await lab.containers()

    await lab.restart_kubelet(node)
    await lab.until_npus(node, 8)
    async with lab.without_agent(node):
        assert await lab.table_now(pod) == report["table"]
    assert await lab.containers() == before

    # The new kubelet asks the new agent.
    await lab.crash(pod)
    assert_equipped(pod, await lab.report(pod.name, restarts=1), report["table"])
    assert (await lab.table()).generation == 1
