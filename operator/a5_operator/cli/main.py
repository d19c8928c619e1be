"""The entry point."""

import os
import sys
from typing import Annotated

import typer

from a5_operator import __version__
from a5_operator.cli import (
    common,
    demo,
    diagnose,
    doctor,
    explain,
    network,
    npu,
    plan,
    preflight,
    processes,
    queue,
    ranktable,
    simulate,
    topology,
    usage,
    validate,
)
from a5_operator.errors import UserError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(simulate.simulate)
app.command()(plan.plan)
app.command()(queue.queue)
app.command()(usage.usage)
app.command()(topology.topology)
app.add_typer(ranktable.app, name="ranktable")
app.add_typer(network.app, name="network")
app.add_typer(npu.app, name="npu")
app.command()(diagnose.diagnose)
app.command()(doctor.doctor)
app.command()(validate.validate)
app.command(context_settings={"ignore_unknown_options": True})(explain.explain)  # -1 is a code.
app.command(context_settings=preflight.PASS_THROUGH, add_help_option=False)(preflight.preflight)
app.command()(processes.operator)
app.command()(processes.agent)
app.command(hidden=True)(processes.await_webhook)


def _show_version(wanted: bool) -> None:
    if wanted:
        common.show(__version__)
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Ascend A5 NPUs and checked HCCL rank tables for Kubernetes.

    Exit status: 0 for yes, 1 for a finding, 2 for bad usage or unreadable input.
    """


def main() -> None:
    # Our child processes only exec, so gRPC need not prepare for a fork, or log that it did not.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        app(prog_name="a5ctl")
    except UserError as error:
        common.say(f"error: {error}")
        sys.exit(common.BAD_INPUT)
    except MemoryError:
        common.say("error: the input needs more memory than this process may have")
        sys.exit(common.BAD_INPUT)
