"""Everything that `a5ctl explain` knows, by each name that it goes by."""

import difflib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from a5_operator.diagnosis import codes, faults
from a5_operator.diagnosis.rules import RULES
from a5_operator.fabric import chips, topology_kinds

MAX_QUERY = 200
_NUMBER = r"(0X[0-9A-F]{1,16}|-?[0-9]{1,20})"


@dataclass(frozen=True)
class Entry:
    kind: str
    code: str
    summary: str
    names: tuple[str, ...] = ()
    category: str | None = None
    advice: str | None = None


def lookup(query: str) -> list[Entry]:
    """Every meaning of a name or a number, in any case and with any spaces."""
    key = _key(query)
    return list(dict.fromkeys(entry for source in _SOURCES for entry in source(key))) if len(key) < MAX_QUERY else []


def near(query: str) -> list[str]:
    names = {_key(name): name for entry in _listed() for name in (entry.code, *entry.names)}
    names |= {design.soc.upper(): design.soc for design in chips.KNOWN if design.soc}
    key = _key(query)[:MAX_QUERY]
    within = [name for name in names if len(key) > 2 and key in name]
    return [names[name] for name in dict.fromkeys([*difflib.get_close_matches(key, names, 5), *within])][:5]


def _key(text: str) -> str:
    return "".join(text.split()).upper().strip("():,.'\"")


def _code(code: str) -> Entry:
    kind, _, number = code.partition(":")
    rows = {"HCCL": codes.RESULTS, "CCU": codes.RESULTS | codes.CCU_RESULTS}.get(kind, {})
    names: tuple[str, ...] = ()
    if rows and (row := rows.get(int(number))):
        prefixes = ("HCCL", "HCOMM") if kind == "HCCL" else ("CCU",)
        names = tuple(f"{prefix}_{'E_' if int(number) else ''}{row[0]}" for prefix in prefixes)
    meaning = codes.describe(code)
    summary = f"{meaning.summary[0].upper()}{meaning.summary[1:]}."
    return Entry(kind.lower() if number else "message", code, summary, names, meaning.category, meaning.advice)


@functools.cache
def _listed() -> tuple[Entry, ...]:
    kinds = [
        Entry("topology", kind.name, kind.summary, (f"COMM_TOPO_{kind.name}", f"HCOMM_TOPO_{kind.name}", *kind.aliases))
        for kind in topology_kinds.KINDS
    ]
    tables = {"rule": RULES, "fault": faults.CODES, "fault-level": faults.LEVELS}
    rest = (Entry(kind, str(name), text) for kind, table in tables.items() for name, text in table.items())
    return (*map(_code, codes.KNOWN), *kinds, *rest)


def _by_name(key: str) -> Iterator[Entry]:
    for entry in _listed():
        short = (name.partition("_E_")[2] or name for name in entry.names)
        if key.replace("-", "") in (name.upper().replace("-", "") for name in (entry.code, *entry.names, *short)):
            yield entry
    if codes.is_catch_all(key) and len(key) == 6:
        yield _code(key)


def _by_number(key: str) -> Iterator[Entry]:
    match = re.fullmatch(rf"(HCCL|HCOMM|CCU|ACL|CQE|MISSION|ERRNO|)[:=\[]?{_NUMBER}(?:/{_NUMBER})?\]?", key)
    if match is None:
        return
    kind, number = match[1].replace("HCOMM", "HCCL"), _integer(match[2])
    found = [_mission(number, _integer(match[3]) if match[3] else None)] if kind in ("", "MISSION") else []
    if not match[3]:
        # The CCU passes HCCL's numbers on, which is no second meaning.
        kinds = [kind] if kind else ["HCCL", *(["CCU"] if number >= codes.FIRST_CCU_RESULT else []), "ACL", "CQE"]
        found = [f"{each}:{number}" for each in kinds] + found
        found += [codes.unpack(number)] if kind in ("", "ERRNO", "HCCL") else []
    yield from (_code(code) for code in found if code and code.partition("/")[0] in codes.KNOWN)
    if kind == "CQE" and 0 < number < 256 and f"CQE:{number}" not in codes.KNOWN:
        yield _code(f"CQE:{number}")
    if not kind and not match[3]:
        names = [each.name for each in topology_kinds.KINDS if each.number == number]
        yield from (entry for entry in _listed() if entry.kind == "topology" and entry.code in names)


def _mission(number: int, detail: int | None) -> str | None:
    if detail is None and number > 0xFF:
        number, detail = divmod(number, 0x100)
    return codes.mission(number, detail) if 0 <= number <= 0xFF and 0 <= (detail or 0) <= 0xFF else None


def _integer(text: str) -> int:
    return int(text, 16 if text.startswith("0X") else 10)


def _by_chip(key: str) -> Iterator[Entry]:
    if design := chips.lookup(key) or (chips.lookup(f"Ascend{key}") if re.match("[0-9]{3}([A-Z_]|$)", key) else None):
        buffers = ", ".join(f"{name.upper()} {size}" for name, size in design.buffers._asdict().items())
        variant = (
            f"{design.ai_cores} AI cores, {design.vector_cores} vector cores, {design.memory_gib} GiB of memory and "
            f"{design.l2_mib} MiB of L2."
            if design.soc
            else "Cores and memory depend on the variant."
        )
        summary = f"{design.family} family, architecture {design.architecture}. {variant} KiB in each core: {buffers}."
        yield Entry("chip", design.soc or design.family, summary)


def _by_fault_code(key: str) -> Iterator[Entry]:
    yield from (entry for entry in _listed() if entry.kind == "fault" and key == f"0X{entry.code}")


_SOURCES: tuple[Callable[[str], Iterator[Entry]], ...] = (_by_name, _by_number, _by_chip, _by_fault_code)
