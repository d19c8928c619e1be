"""`a5ctl validate`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from a5_operator.cli import common
from a5_operator.errors import UserError, counted, quoted

if TYPE_CHECKING:
    from a5_operator.validation.report import Report

INTERRUPTED = 130
_DAY = 86400
_MAX_ID = 2**31 - 1


def _repeatable(flag: str, metavar: str, help: str) -> object:
    return typer.Option(flag, metavar=metavar, help=f"{help} May be repeated.")


def validate(
    image: Annotated[str, typer.Option("--image", metavar="IMAGE", help="An image with CANN and Python 3.8 or later.")],
    node: Annotated[
        list[str] | None, _repeatable("--node", "PATTERN", "Only these nodes: a name, or a pattern such as 'a5-1*'.")
    ] = None,
    rack: Annotated[list[str] | None, _repeatable("--rack", "ID", "Only this rack.")] = None,
    super_pod: Annotated[list[str] | None, _repeatable("--super-pod", "ID", "Only this super pod.")] = None,
    seconds: Annotated[int, typer.Option(min=0, max=_DAY, metavar="N", help="How long each round measures.")] = 20,
    tolerance: Annotated[
        int, typer.Option(min=1, max=35, metavar="PERCENT", help="Hardware is slow if it is this far below its peers.")
    ] = 10,
    quarantine: Annotated[bool, typer.Option("--quarantine", help="Quarantine the NPUs that have failed.")] = False,
    scale_out: Annotated[
        str, typer.Option(metavar="NETWORK", help="The scale-out network to measure: auto, ubg, uboe or roce.")
    ] = "auto",
    start_timeout: Annotated[
        int, typer.Option(min=1, max=_DAY, metavar="SECONDS", help="How long pods may take to start, with the pull.")
    ] = 600,
    timeout: Annotated[
        int, typer.Option(min=1, max=_DAY, metavar="SECONDS", help="How long a pod may spend on set-up, or hang.")
    ] = 300,
    pull_secret: Annotated[list[str] | None, _repeatable("--pull-secret", "NAME", "An image pull secret.")] = None,
    env: Annotated[list[str] | None, _repeatable("--env", "NAME=VALUE", "A variable for the pods.")] = None,
    user: Annotated[
        str | None,
        typer.Option(metavar="UID[:GID]", help="Run the pods as this user, at the restricted Pod Security level."),
    ] = None,
    host_network: Annotated[bool, typer.Option("--host-network", help="Run the pods in the host's network.")] = False,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Where the Jobs run.", show_default="the context's")
    ] = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
    output: common.Output = common.Format.TEXT,
) -> None:
    """Measure idle nodes, and name the NPUs, nodes and racks that are slow or wrong."""
    from a5_operator.api.settings import parse_scale_out
    from a5_operator.cli import running
    from a5_operator.kube import login
    from a5_operator.kube.client import Client
    from a5_operator.validation import runner
    from a5_operator.validation.jobs import Options
    from a5_operator.validation.selection import Selection

    if not re.fullmatch(r"[!-~]+", image := image.strip()):
        raise UserError(f"--image must be an image's name, found {quoted(image)}")
    patterns = tuple(each.lower().removeprefix("node/") for each in _values("--node", node))
    selection = Selection(patterns, _ids("--rack", rack), _ids("--super-pod", super_pod))
    options = Options(
        image,
        seconds,
        timeout,
        start_timeout,
        parse_scale_out(scale_out, "--scale-out"),
        _values("--pull-secret", pull_secret),
        dict(map(_variable, env or ())),
        None if user is None else _user(user),
        host_network,
    )

    async def run() -> "Report":
        async with Client(await login.find(kubeconfig, context)) as client:
            place = (namespace or client.login.namespace).strip()
            request = runner.Request(place, selection, options, tolerance / 100, quarantine)
            return await runner.validate(client, request, common.say)

    if (report := running.until_signalled(run())) is None:
        common.say("The validation has no result.")
        raise typer.Exit(INTERRUPTED)
    _show(report, {name: sorted(npus) for name, npus in report.to_quarantine().items() if quarantine}, output)
    if not report.passed:
        raise typer.Exit(common.FINDING)


def _show(report: "Report", quarantined: dict[str, list[int]], output: common.Format) -> None:
    from rich.console import Console
    from rich.text import Text

    from a5_operator.validation import drawing

    if output is common.Format.JSON:
        common.show_json(report.json_object() | {"quarantined": quarantined})
        return
    console = Console()
    with console.capture() as drawn:
        console.print(Text("\n").join(drawing.draw(report, console.width)), soft_wrap=True)
    common.write(drawn.get().encode())
    if quarantined:
        npus = counted(sum(map(len, quarantined.values())), "NPU")
        common.show(f"Quarantined {npus} on {counted(len(quarantined), 'node')}. `a5ctl npu release` undoes that.")


def _values(flag: str, given: list[str] | None) -> tuple[str, ...]:
    """An empty value, as from an unset shell variable, must not select the whole cluster."""
    values = tuple(value for text in given or () for value in re.split(r"[\s,]+", text) if value)
    if given and not values:
        raise UserError(f"{flag} is empty; give it a value, or leave it out")
    return values


def _ids(flag: str, given: list[str] | None) -> tuple[int, ...]:
    values = _values(flag, given)
    if wrong := [value for value in values if not re.fullmatch("[0-9]{1,10}", value)]:
        raise UserError(f"{flag} must be a whole number, as `a5ctl topology` shows it; found {quoted(wrong[0])}")
    return tuple(map(int, values))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch("[A-Za-z_][A-Za-z0-9_.-]*", name := name.strip()):
        raise UserError(f"--env must be NAME=VALUE, found {quoted(text)}")
    return name, value


def _user(text: str) -> tuple[int, int]:
    match = re.fullmatch("([0-9]{1,10})(?::([0-9]{1,10}))?", text.strip())
    user, group = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < user <= _MAX_ID or group > _MAX_ID:
        raise UserError(f"--user must be a numeric UID other than 0, or UID:GID; found {quoted(text)}")
    return user, group
