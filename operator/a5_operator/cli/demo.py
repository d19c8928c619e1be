"""`a5ctl demo`."""

import importlib.util
import time
from typing import TYPE_CHECKING, Annotated

import typer

from a5_operator.cli import common
from a5_operator.errors import UserError

if TYPE_CHECKING:
    from a5_operator.sandbox.demo import Result

_INTERRUPTED = 130


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the sandbox up until Ctrl-C, and print its kubeconfig.")
    ] = False,
    fault: Annotated[
        bool, typer.Option("--fault", help="Fail an NPU under the job, and show a repair in place.")
    ] = False,
    dra: Annotated[
        bool, typer.Option("--dra", help="Give the pods their NPUs through ResourceClaims, without the device plugin.")
    ] = False,
    output: common.Output = common.Format.TEXT,
) -> None:
    """Run a job on a real control plane with simulated NPUs, and clean up."""
    if not all(map(importlib.util.find_spec, ("rattler", "cryptography"))):
        raise UserError("the demo needs the extra `sandbox`: install a5-operator[sandbox] the way you installed this")
    import asyncio

    from a5_operator.cli import running
    from a5_operator.sandbox import cluster, demo

    started = time.monotonic()
    results: list[Result] = []

    def say(message: str) -> None:
        common.say(f"[{time.monotonic() - started:3.0f} s] {message}")

    async def run() -> None:
        async with cluster.start(say, demo.DRA_VALUES if dra else ()) as sandbox:
            results.append(await demo.run(sandbox, say, fault, dra))
            kubeconfig = str(sandbox.control_plane.kubeconfig) if keep else None
            _show(results[0], kubeconfig, output)
            if keep and output is common.Format.TEXT:
                common.show(demo.exports(sandbox) + "\n")
            if keep:
                say(f"The sandbox stays up until Ctrl-C. kubectl and helm are in {sandbox.control_plane.programs}")
                await asyncio.Event().wait()
            say("Cleaning up")

    running.until_signalled(run())
    if not results:
        raise typer.Exit(_INTERRUPTED)
    if not results[0].succeeded:
        raise typer.Exit(common.FINDING)


def _show(result: "Result", kubeconfig: str | None, output: common.Format) -> None:
    status = result.table.status
    if output is common.Format.JSON:
        table = {"ranks": status.ranks, "networks": status.networks, "size": status.size, "digest": status.digest}
        common.show_json({"succeeded": result.succeeded, "table": table, "pods": result.pods, "kubeconfig": kubeconfig})
        return
    common.show("\n" + "\n".join(result.drawing))
    common.show(
        f"\nTable: {status.ranks} ranks on {', '.join(status.networks)}; {status.size:,} bytes; {status.digest}\n"
    )
    rows: list[tuple[object, ...]] = [(pod.name, pod.node, pod.super_pod, pod.rack, pod.output) for pod in result.pods]
    common.show_columns([("POD", "NODE", "SUPER POD", "RACK", "IT PRINTED"), *rows])
    common.show("")
