"""A sandbox node whose agent reads the compiled stand-in for libdcmi.so, in place of the simulated driver."""

import json
from pathlib import Path

import yaml

from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.sandbox.launch import Launch
from tests.support.fake_host import FakeHost, Machine

VCANN_RT = "/opt/enpu/vcann-rt/lib/libvruntime.so"
# Only root can make device nodes, so FakeHost has plain files that hold their minor numbers.
_A5CTL = """
import sys
sys.path.insert(0, sys.argv.pop(1))
from a5_operator.cli.main import main
from a5_operator.drivers.host import Host
Host.minor_number = lambda host, path: int(host.path(path).read_text())
main()
"""


def machine(lab, **fields):
    return Machine(super_pod=(128, lab.super_pod, 0, 0, 1), **fields)


async def add(lab):
    """Adds the lab's first node. Returns its kubelet and its host."""
    name = SimulatedNode(product=Product.POD_950, index=lab.super_pod * 128).name
    hosts = next(iter(lab.sandbox.kubelets.values())).host.parent
    fake = FakeHost(hosts / name).install_driver().plug(machine(lab))
    fake.write(VCANN_RT)  # The sandbox preloads nothing, so an empty file will do.
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    return kubelet, fake


def agent_launch(launch):
    """Returns the agent's command for a node that `add` has made, and None for any other node."""
    options = dict(word.split("=", 1) for word in launch.command if word.startswith("--") and "=" in word)
    fake = FakeHost(Path(options["--host-root"]))
    if not fake.description.exists():
        return None
    config = yaml.safe_load(Path(options["--config"]).read_text()) | {"driver": "dcmi"}
    arguments = [*launch.command[1:], f"--config={fake.write('/agent.json', json.dumps(config))}"]
    source = str(Path(__file__).parents[2] / "operator")
    return Launch(["python", "-c", _A5CTL, source, *arguments], launch.env | {"DCMI_STAND_IN": str(fake.description)})
