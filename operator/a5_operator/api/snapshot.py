"""The Node and NPUNode of a simulated node, as a running agent would leave them."""

from a5_operator.api import describe, keys
from a5_operator.api.meta import Json
from a5_operator.api.npunode import Interface
from a5_operator.fabric import discovery, products, wiring
from a5_operator.fabric.simulation import SimulatedNode


def bare_node(name: str) -> Json:
    """A Node as kubelet registers it, before any device plugin."""
    capacity = {"cpu": "192", "memory": "1536Gi", "ephemeral-storage": "2Ti", "pods": "110"}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": {}},
        "spec": {},
        "status": {
            "capacity": capacity,
            "allocatable": dict(capacity),
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
        },
    }


def simulated(simulation: SimulatedNode, dra: bool = False) -> tuple[Json, Json]:
    hardware = simulation.hardware()
    fabric = discovery.node_fabric(
        hardware, wiring.topology_of(simulation.family), discovery.NodeSettings(simulation.name)
    )
    status = describe.status(hardware, fabric, products.topology_path(simulation.family), "simulated")
    conditions = (
        describe.serving(status),
        describe.product_matches(status, status.product),
        describe.addresses_complete(status),
    )
    node = bare_node(simulation.name)
    owned = describe.node_keys(status, node["metadata"]["labels"], {})
    for field, values in (("labels", owned.labels), ("annotations", owned.annotations)):
        node["metadata"][field] |= {key: value for key, value in values.items() if value is not None}
    if dra:
        status = status.model_copy(update={"interface": Interface.DRA})
    else:
        node["status"]["capacity"][keys.RESOURCE] = str(len(fabric.npus))
        node["status"]["allocatable"][keys.RESOURCE] = str(status.summary.healthy)
    return node, {
        "apiVersion": keys.API_VERSION,
        "kind": "NPUNode",
        "metadata": {"name": simulation.name},
        "status": status.model_copy(update={"conditions": conditions}).json_object(),
    }
