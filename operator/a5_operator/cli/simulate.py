"""`a5ctl simulate`."""

from typing import Annotated

import orjson
import typer

from a5_operator.cli import common
from a5_operator.errors import UserError


def simulate(
    product: Annotated[str, typer.Option(metavar="LABEL", help="An accelerator-type, such as 950-SuperPod-Atlas-8.")],
    nodes: Annotated[int, typer.Option(min=1, help="How many nodes.")],
    rack_nodes: Annotated[int, typer.Option(min=1, help="Nodes in a rack of Atlas 950.")] = 8,
    super_pod_nodes: Annotated[int, typer.Option(min=1, help="Nodes in a super pod.")] = 128,
    seed: Annotated[int, typer.Option(help="Varies EIDs and logical ids.")] = 0,
    dra: Annotated[bool, typer.Option("--dra", help="The nodes offer their NPUs to ResourceClaims.")] = False,
    _output: common.JsonOnly = common.Format.JSON,
) -> None:
    """Print a simulated cluster: a JSON List of Nodes and NPUNodes."""
    from a5_operator.api import snapshot
    from a5_operator.fabric import products, simulation

    kind = products.parse_product(product)
    if nodes > simulation.MAX_NODES:
        raise UserError(f"--nodes must be at most {simulation.MAX_NODES:,}")
    common.write(b'{"apiVersion":"v1","kind":"List","items":[\n')
    for index in range(nodes):
        node = simulation.SimulatedNode(
            product=kind, index=index, rack_nodes=rack_nodes, super_pod_nodes=super_pod_nodes, seed=seed
        )
        ending = b",\n" if index + 1 < nodes else b"\n]}\n"
        common.write(b",\n".join(map(orjson.dumps, snapshot.simulated(node, dra))) + ending)
