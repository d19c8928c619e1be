"""Finds log files, says which pod each is of, and reads them as streams."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from a5_operator.cli import common
from a5_operator.diagnosis.streams import Splitter
from a5_operator.diagnosis.verdict import Witness
from a5_operator.errors import UserError

_BLOCK = 2**18
_SUFFIXES = re.compile(r"(\.(log|txt|out|err|gz|[0-9-]+))+$")
# What CANN and kubelet call their files and folders says nothing of the pod.
_NAMELESS = re.compile(r"plog.*|device-[0-9].*|debug|run|security|logs?|ascend|std(out|err)|[0-9]")


def witnesses(arguments: list[str]) -> list[Witness]:
    files = list({_identity(file): file for argument in arguments for file in _files(argument)}.values())
    found = []
    for file, name in zip(files, _pod_names(files) if len(files) > 1 else [None], strict=True):
        splitter = Splitter(name)
        with common.about(file):
            for block in _blocks(file):
                splitter.feed(block)
            found += splitter.finish()
    return found


def _identity(file: str) -> str:
    return file if file == "-" else os.path.realpath(file)


def _files(argument: str) -> list[str]:
    """In a folder, only regular files: a FIFO would block. Links to folders are not followed."""
    if argument == "-" or not os.path.isdir(argument):  # noqa: PTH112 (Path's raises on a name that is too long)
        return [argument]

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be read: {error.strerror}")

    paths = (str(Path(folder, name)) for folder, _, names in os.walk(argument, onerror=refuse) for name in names)
    if not (files := sorted(filter(os.path.isfile, paths))):
        raise UserError(f"{argument}: the folder holds no files")
    return files


def _pod_names(files: list[str]) -> list[str | None]:
    """The file's name, or the nearest folder's where that is nameless or repeats in other folders."""
    paths = []
    for file in files:
        path = Path(file).absolute()
        parts = [*path.parts[1:-1], _SUFFIXES.sub("", path.name) or path.name]
        paths.append(tuple(part for part in parts if not _NAMELESS.fullmatch(part)) or (path.name,))
    owners = defaultdict(set)
    for each in paths:
        owners[each[-1]].add(each)
    names = [each[-2] if len(owners[each[-1]]) > 1 and len(each) > 1 else each[-1] for each in paths]
    return [None if file == "-" else common.plain(name) for file, name in zip(files, names, strict=True)]


def _blocks(file: str) -> Iterator[bytes]:
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as raw:
            stream: io.BufferedReader | gzip.GzipFile = raw
            if raw.peek(2)[:2] == b"\x1f\x8b":
                stream = gzip.GzipFile(fileobj=raw)
            yield from _decoded(stream, file)
    except OSError as error:
        raise UserError(f"cannot be read: {error.strerror}") from None


def _decoded(stream: io.BufferedReader | gzip.GzipFile, file: str) -> Iterator[bytes]:
    started = False
    try:
        # PowerShell's > writes UTF-16.
        wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        decoder = codecs.getincrementaldecoder("utf-16")("ignore")
        while block := stream.read1(_BLOCK):
            started = True
            yield decoder.decode(block).encode() if wide else block
    except (EOFError, zlib.error, gzip.BadGzipFile):
        if not started:
            raise UserError("is a damaged gzip file; fetch it again") from None
        common.say(f"warning: {file}: the gzip data is cut short or damaged, so only its start is judged")
