"""Flags and variables, parsed once."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from a5_operator.preflight.outcome import BadUsage

MAX_RANKS = 65536
_MAX_SECONDS = 86400
_BUFFER_KIB = 256 * 1024  # Twice the largest L2 cache of an A5, and enough to hide a collective's latency.
_MAX_BUFFER_KIB = 16 * 1024 * 1024


@dataclass(frozen=True)
class Options:
    command: list[str]
    json: bool
    timeout: float
    table: str | None
    first_rank: int | None
    rank_count: int | None
    visible_devices: int | None
    leader: str
    port: str
    listen: str | None
    measure: int | None
    buffer_bytes: int

    def rendezvous(self) -> tuple[str, int]:
        """Returns the first pod's address and port.

        They are validated only here, since only a job of several pods that starts from root info needs them.
        """
        if not self.leader:
            raise BadUsage("PET_MASTER_ADDR is empty. Set it to the address of the pod that has rank 0.")
        return self.leader, _number("PET_MASTER_PORT", self.port, 1, 65535)


def parse(arguments: Sequence[str], environment: Mapping[str, str], program: str) -> Options:
    parser = argparse.ArgumentParser(
        prog=program,
        usage="%(prog)s [OPTIONS] [-- COMMAND...]",
        description="Test this container's NPUs and their links with an all-reduce. Run it in all pods at once.",
        epilog="Exit status: 0 for a pass, 1 for a finding, 2 for bad usage.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--timeout", metavar="SECONDS", help="Default: A5_PREFLIGHT_TIMEOUT, else twice HCCL_CONNECT_TIMEOUT plus 60.")
    add("--root-info", action="store_true", help="Start from root info, even if there is a rank table.")
    add("--first-rank", metavar="N", help="The rank of device 0. Default: A5_FIRST_RANK, else 0.")
    add("--rank-count", metavar="N", help="Default: A5_RANK_COUNT, else the table's, else this container's NPUs.")
    add("--listen", metavar="ADDRESS", help="Where the first pod offers root info. Default: every address.")
    add("--measure", metavar="SECONDS", help="Also measure memory and all-reduce bandwidth, for about this long.")
    add("--buffer-kib", metavar="N", help=f"The size to measure. Default: A5_PREFLIGHT_BUFFER_KIB, else {_BUFFER_KIB}.")
    add("-o", "--output", type=str.lower, choices=("text", "json"), help="Print text for people, or JSON for programs.")
    add("command", nargs=argparse.REMAINDER, help="The command to exec if the preflight passes.")
    flags = parser.parse_args(arguments)

    def setting(flag: str, variable: str, least: int, most: int) -> int | None:
        given = getattr(flags, flag.replace("-", "_"))
        if given is not None:
            return _number(f"--{flag}", given, least, most)
        return _number(variable, environment[variable], least, most) if environment.get(variable) else None

    table = environment.get("RANK_TABLE_FILE", environment.get("A5_RANK_TABLE_FILE"))
    timeout = setting("timeout", "A5_PREFLIGHT_TIMEOUT", 1, _MAX_SECONDS) or _default_timeout(environment)
    measure = None if flags.measure is None else _number("--measure", flags.measure, 0, _MAX_SECONDS)
    return Options(
        command=flags.command[1:] if flags.command[:1] == ["--"] else flags.command,
        json=flags.output == "json",
        timeout=timeout + (measure or 0),
        table=None if flags.root_info else table or None,
        first_rank=setting("first-rank", "A5_FIRST_RANK", 0, MAX_RANKS - 1),
        rank_count=setting("rank-count", "A5_RANK_COUNT", 1, MAX_RANKS),
        visible_devices=_count_listed(environment.get("ASCEND_VISIBLE_DEVICES", "")),
        leader=environment.get("PET_MASTER_ADDR", "").strip("[]"),
        port=environment.get("PET_MASTER_PORT") or "29500",
        listen=flags.listen,
        measure=measure,
        buffer_bytes=1024 * (setting("buffer-kib", "A5_PREFLIGHT_BUFFER_KIB", 1, _MAX_BUFFER_KIB) or _BUFFER_KIB),
    )


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _number(name: str, text: str, least: int, most: int) -> int:
    if not _is_number(text.strip()) or not least <= int(text) <= most:
        raise BadUsage(f"{name} is {text!r}. Give a whole number from {least} to {most}.")
    return int(text)


def _default_timeout(environment: Mapping[str, str]) -> int:
    # HCCL waits 20 s longer than it is told, at set-up and again for links. Its own error says more than ours.
    text = environment.get("HCCL_CONNECT_TIMEOUT", "")
    connect = min(max(int(text), 120), 7200) if _is_number(text) else 120
    return 2 * (connect + 20) + 20


def _count_listed(text: str) -> int | None:
    """Counts the ids in the list. Returns None for forms that other runtimes accept, such as ranges."""
    ids = text.split(",")
    return len(set(ids)) if all(map(_is_number, ids)) else None
