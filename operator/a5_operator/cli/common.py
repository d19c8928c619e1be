"""Options, input and output that commands share."""

import contextlib
import io
import re
import sys
from collections.abc import Awaitable, Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import orjson
import typer

from a5_operator.errors import UserError, quoted

if TYPE_CHECKING:
    from a5_operator.kube.client import Client

T = TypeVar("T")
MAX_INPUT_BYTES = 2**30
_BLOCK_BYTES = 2**20
FINDING = 1
BAD_INPUT = 2


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[
    Format, typer.Option("--output", "-o", case_sensitive=False, help="Print text for people, or JSON for programs.")
]
JsonOnly = Annotated[
    Format, typer.Option("--output", "-o", case_sensitive=False, help="The result is JSON either way.")
]
Kubeconfig = Annotated[Path | None, typer.Option(help="The kubeconfig file.", show_default="as kubectl")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context.", show_default="the current one")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="The job's namespace.", show_default="the context's")
]


def checked_namespace(namespace: str | None) -> str | None:
    if namespace and not re.fullmatch("[a-z0-9][a-z0-9-]{0,62}", namespace):
        raise UserError(f"{quoted(namespace)} is not a Kubernetes name")
    return namespace


def live(kubeconfig: Path | None, context: str | None, work: Callable[["Client"], Awaitable[T]]) -> T:
    """Connects to the cluster, runs `work` with the client, and returns its result."""
    import asyncio

    from a5_operator.kube import login
    from a5_operator.kube.client import Client

    async def run() -> T:
        async with Client(await login.find(kubeconfig, context)) as client:
            return await work(client)

    return asyncio.run(run())


@contextlib.contextmanager
def listing_rank_tables(when_forbidden: str) -> Iterator[None]:
    """Says what it means when the API server refuses to list RankTables."""
    from a5_operator.kube.client import ApiError

    try:
        yield
    except ApiError as error:
        if error.status == 403:
            raise UserError(f"{when_forbidden}; name yours with -n ({error})") from None
        if error.status == 404:
            raise UserError(
                "the cluster has no RankTables, so a5-operator is not installed; see `a5ctl doctor`"
            ) from None
        raise


def read(file: str, most_bytes: int = MAX_INPUT_BYTES) -> bytes:
    """Reads up to `most_bytes` + 1 bytes, so that the caller can detect a larger file. `-` is standard input."""
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
            # Reading in blocks avoids one large read, which would first allocate the whole limit.
            data = io.BytesIO()
            while block := stream.read(min(_BLOCK_BYTES, most_bytes + 1 - data.tell())):
                data.write(block)
            return data.getvalue()
    except OSError as error:
        raise UserError(f"cannot be read: {error.strerror}") from None


def read_whole(file: str) -> bytes:
    data = read(file)
    if len(data) > MAX_INPUT_BYTES:
        raise UserError("is larger than 1 GiB")
    return data


@contextlib.contextmanager
def about(file: str) -> Iterator[None]:
    """Names the file in any error."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{'standard input' if file == '-' else file}: {error}") from None


def plain(text: str) -> str:
    """Escapes control characters, so that text from files and clusters cannot send commands to the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def show(text: str = "") -> None:
    write(f"{plain(text)}\n".encode())


def say(message: str) -> None:
    print(plain(message), file=sys.stderr, flush=True)


def write(data: bytes) -> None:
    try:
        with open(1, "wb", closefd=False) as stream:
            stream.write(data)
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects.
    except OSError as error:
        raise UserError(f"standard output cannot be written: {error.strerror}") from None


def show_json(value: object) -> None:
    write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def show_columns(rows: list[tuple[object, ...]]) -> None:
    """Prints aligned columns as kubectl does. The first row is the header."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        show("   ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
