"""Injects faults into the simulated networks."""

from a5_operator.drivers import simulated_ping
from a5_operator.netfault.simulation import SimulatedLinks


def inject(roots, *faults, **settings):
    """Writes the same file below each node's root. A fault is a dict of LinkFault's fields."""
    text = SimulatedLinks(faults=faults, **settings).model_dump_json(by_alias=True)
    for root in roots:
        path = root / simulated_ping.PATH.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)
