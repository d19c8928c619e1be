"""Real torchrun, with no flags. PyTorch is large, so this runs only when A5_TORCHRUN names the program."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from tests.support import manifests

TORCHRUN = os.environ.get("A5_TORCHRUN")
TRAIN = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
assert dist.get_rank() == int(os.environ["A5_FIRST_RANK"]) + int(os.environ["LOCAL_RANK"])
total = torch.tensor([10 ** dist.get_rank()])
dist.all_reduce(total)
os.write(1, f"rank {dist.get_rank()} has {total.item()}\\n".encode())
dist.destroy_process_group()
"""


@pytest.mark.skipif(not TORCHRUN, reason="set A5_TORCHRUN to the path of torchrun")
async def test_an_all_reduce_across_two_pods(lab, tmp_path):
    await lab.nodes(Product.POD_950, 2)
    source, library = Path(__file__).parents[1] / "support/own_address.c", tmp_path / "own_address.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    (tmp_path / "train.py").write_text(TRAIN)
    # These three only keep the pods' sockets apart, and on loopback.
    env = [
        {"name": "OWN_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "LD_PRELOAD", "value": str(library)},
        {"name": "GLOO_SOCKET_IFNAME", "value": "lo"},
    ]
    container = manifests.container(2, command=[TORCHRUN, str(tmp_path / "train.py")], env=env)
    await lab.submit(containers=[container], backoffLimit=0)

    async def ended():
        found = await lab.pods()
        return len(found) == 2 and all(pod.finished for pod in found) and found

    found = await lab.until(ended, "torchrun to end", seconds=240)
    logs = [await lab.client.text(kinds.POD.path(lab.namespace, pod.name, "log")) for pod in found]
    sums = [sorted(re.findall(r"rank (\d) has (\d+)", log)) for log in logs]
    assert sums == [[("0", "1111"), ("1", "1111")], [("2", "1111"), ("3", "1111")]], "\n".join(logs)
    assert [pod.phase for pod in found] == ["Succeeded"] * 2
