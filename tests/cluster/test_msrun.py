"""Real msrun, on CPU. MindSpore is large, so this runs only when A5_MSRUN names the program.

MindSpore may listen on any interface, so run this where there is only loopback:
unshare -rn sh -c 'ip link set lo up && pytest tests/cluster/test_msrun.py'
"""

import os
import re
import socket
from pathlib import Path

import pytest

from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from tests.support import examples, manifests

MSRUN = os.environ.get("A5_MSRUN", "")
TRAIN = """\
import os, mindspore
from mindspore import communication, ops
mindspore.set_device("CPU")
communication.init("mccl")
rank = communication.get_rank()
assert rank == int(os.environ["A5_FIRST_RANK"]) + int(os.environ["DEVICE_ID"])
total = ops.AllReduce()(mindspore.Tensor([10.0**rank], mindspore.float32))
os.write(1, f"rank {rank} has {int(total.asnumpy()[0])}\\n".encode())
"""
# msrun asks `ip` for the local addresses. This gives the answer that the pod's own network namespace would.
IP = """#!/bin/sh\necho '[{"ifname": "lo", "addr_info": [{"local": "'$OWN_IP'"}]}]'\n"""
EXAMPLE = examples.load("msrun")["spec"]["template"]["spec"]["containers"][0]["command"][1:-1]
ANSWERS = {"--master_addr": "$(PET_MASTER_ADDR)", "--master_port": "8118"}
OWN_PORT = [f"{flag}={ANSWERS.get(flag, value)}" for flag, _, value in (word.partition("=") for word in EXAMPLE)]

pytestmark = [
    pytest.mark.skipif(not MSRUN, reason="set A5_MSRUN to the path of msrun"),
    pytest.mark.skipif(len(socket.if_nameindex()) > 1, reason="run it in a network namespace of its own"),
]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("flags", [EXAMPLE, OWN_PORT], ids=["example", "own-port"])
async def test_an_all_reduce_across_two_pods(lab, tmp_path, flags):
    await lab.nodes(Product.POD_950, 2)
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "ip").write_text(IP)
    (tmp_path / "ip").chmod(0o755)
    env = [
        {"name": "OWN_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "PATH", "value": f"{tmp_path}:{Path(MSRUN).parent}:{os.defpath}"},
    ]
    command = [MSRUN, *flags, f"--log_dir={tmp_path}/logs-$(A5_POD_RANK)", str(tmp_path / "train.py")]
    await lab.submit(containers=[manifests.container(2, command=command, env=env)], backoffLimit=0)

    async def ended():
        found = await lab.pods()
        return len(found) == 2 and all(pod.finished for pod in found) and found

    found = await lab.until(ended, "msrun to end", seconds=240)
    output = [await lab.client.text(kinds.POD.path(lab.namespace, pod.name, "log")) for pod in found]
    assert [pod.phase for pod in found] == ["Succeeded"] * 2, "\n".join(output)
    assert [path.parent.name for path in tmp_path.glob("*/scheduler.log")] == ["logs-0"]
    logs = "\n".join(path.read_text() for path in sorted(tmp_path.glob("*/worker_*.log")))
    assert re.findall(r"rank (\d) has (\d+)", logs) == [(str(rank), "1111") for rank in range(4)]
