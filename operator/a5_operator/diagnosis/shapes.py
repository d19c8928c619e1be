"""The shapes in which CANN, torch_npu and launchers print errors. Every repeat in a pattern is bounded."""

from __future__ import annotations

import re
from datetime import datetime, timezone
from typing import Iterator

from . import codes
from .evidence import MAX_TEXT, Moment


def _shape(pattern: str) -> re.Pattern[str]:
    """CANN's spaces vary or vanish, so a space stands for any few."""
    return re.compile(pattern.replace(" ", r"\s{0,16}"), re.ASCII)


PLOG = _shape(r"\[(ERROR|WARNING|WARN|INFO|DEBUG|EVENT|TRACE)\] [A-Z][A-Z0-9_]{0,23} \( (\d{1,10}) ,")
_FINDING = _shape(
    r"\((?P<titled>E[A-Z0-9]\d{4})\) :|E(?<!\wE)(?P<bare>[A-Z0-9]\d{4}):"
    r"|HCCL function error(?P<hccl_call>)|NPU function error(?P<acl_call>)|ACL stream synchronize failed(?P<sync>)"
    r"|error code (?:is|:) (?P<returned>\d{1,10})(?!\d)"
    r"|errNo \[ 0[xX](?P<packed>[0-9a-fA-F]{16}) \]"
    r"|hcclRet -> (?P<hccl>\d{1,10})(?!\d)|ccuRet -> (?P<ccu>\d{1,10})(?!\d)"
    r"|missionError \[(?P<mission>[^\]]{0,240})"
    r"|cqe error status \[ (?P<cqe>\d{1,10}) \]|ubCqeStatus \[ (?P<ub_cqe>\d{1,10}) \]"
)
_STATUS = _shape(r"\( 0[xX]([0-9a-fA-F]{1,2}) \)")
ADVICE = _shape(r"Possible Cause :|Solution :|TraceBack \(most")
PID = _shape(r"\[PID : (\d{1,10}) \]")
RANK_PREFIX = _shape(r"\[rank(\d{1,6})\]")
TRAILER = _shape(r"\(PID : (\d{1,10}) , Device : (-?\d{1,10}) , RankID : (-?\d{1,10}) \)")
_STAMPED = _shape(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)(\.\d{1,9})?(Z|[+-]\d\d:\d\d)")
_KUBECTL = re.compile(rf"(?:\[pod/[^\]]{{1,320}}\] )?(?:{_STAMPED.pattern} )?")
_PRINTED = _shape(r"(\d{4}-\d\d-\d\d)-(\d\d:\d\d:\d\d)(?:(\.\d{3})\.?(\d{3})?)?")

_PEER_RANK = _shape(r"(?:peer rank : \[?|remote rank :? \[|remoteRank(?:Id)? \[) (\d{1,10})(?!\d) (?!, \d)")
_CCU_PEER_RANK = _shape(r"remoteRank(?:Id)? \[ (\d{1,10}) \]")
_CCU_WAIT = _shape(r"InstrId \[\d{1,10}\] : Wait ,.{0,400}?\brankId \[ (\d{1,10}) \]")
_NO_RANK = (2**31 - 1, 2**32 - 1)
PEER_DEVICE = _shape(
    r"Peer information : server ([^,\s][^,\n]{0,255}), device ID (\d{1,10})"
    r"|Exception Location \[IP/ID\] : \[([^\]\n]{1,256})/ (\d{1,10}) \]"
    r"|remote instanceId \[([^\]\n]{1,256})\] , remoteLocalId \[ (\d{1,10}) \]"
)
_LOCAL_DEVICE = _shape(
    r"Local information : server ([^,\s][^,\n]{0,255}), device ID (\d{1,10})"
    r"|local instanceId \[([^\]\n]{1,256})\] , LocalId \[ (\d{1,10}) \]"
)
_EID = r"(?:IpAddress \[ )?(?:eid \[ )?((?:[0-9a-fA-F]{4}:){7}[0-9a-fA-F]{4}|[0-9a-fA-F]{16}:?[0-9a-fA-F]{16})"
_END = r"information : server [^,\n]{1,256}, device ID \d{1,10} , device IP "
_FACTS = {
    "local_device": _LOCAL_DEVICE,
    "local_eid": _shape(rf"(?:localEid \[ |srcEID \[ |Local {_END}){_EID}"),
    "remote_eid": _shape(rf"(?:remoteEid \[ |dstEID \[ |Peer {_END}){_EID}"),
    "group_size": _shape(r"rankSize \[ (\d{1,10}) \]"),
}

EXCEPTION = re.compile(r"(?:Error|Exception|Interrupt|Expired)(?::|\s{0,16}$)")
EXIT_CODE = _shape(r"exitcode : (-?\d{1,3})")
PREFLIGHT = re.compile(r"\] preflight failed at [^.]{1,80}?(?: on device (\d{1,3}), rank (\d{1,6}))?\.")
FATAL = re.compile(r"Segmentation fault|Fatal Python error|ERR99999")
PROVOKED = re.compile(
    r"SignalException|KeyboardInterrupt|exitcode\s{0,16}: -(?:15|2)\b|Dist(?:Network|Store)Error"
    r"|Rendezvous\w{0,20}Error|Connection (?:reset|closed) by peer"
)


def findings(text: str) -> Iterator[tuple[int, str]]:
    call: tuple[int, str] | None = None
    for match in _FINDING.finditer(text):
        shape = match.lastgroup or ""
        if shape in ("hccl_call", "acl_call", "sync"):
            call = (match.start(), "HCCL" if shape == "hccl_call" else "ACL")
        elif shape == "returned":
            if call and int(match[shape]):
                yield call[0], f"{call[1]}:{int(match[shape])}"
            call = None
        else:
            code = _code(shape, match[shape])
            if code and not code.endswith(":0") and not codes.is_catch_all(code):
                yield match.start(), code
                call = call and (match.end(), call[1])


def _code(shape: str, value: str) -> str | None:
    if shape in ("titled", "bare"):
        return value if shape == "titled" else f"E{value}"
    if shape == "packed":
        return codes.unpack(int(value, 16))
    if shape == "mission":
        status = [int(byte, 16) for byte in _STATUS.findall(value)]
        return codes.mission(*status[:2]) if status and status[0] else None
    if shape == "hccl":
        return f"{'CCU' if int(value) >= codes.FIRST_CCU_RESULT else 'HCCL'}:{int(value)}"
    return f"{'CCU' if shape == 'ccu' else 'CQE'}:{int(value)}"


def remote_rank(text: str) -> int | None:
    # In CCU mode EI0002 prints the local device where the peer belongs.
    shape = _CCU_PEER_RANK if "EI0002" in text and "dieId[" in text else _PEER_RANK
    found = sorted((match.start(1), int(match[1])) for each in (shape, _CCU_WAIT) for match in each.finditer(text))
    return next((rank for _, rank in found if rank not in _NO_RANK), None)


def facts_in(text: str) -> dict[str, str]:
    found = ((name, first_match(shape, text)) for name, shape in _FACTS.items())
    return {name: value for name, value in found if value}


def first_match(shape: re.Pattern[str], text: str) -> str | None:
    match = shape.search(text)
    return _printable("/".join(group.strip() for group in match.groups() if group)) if match else None


def as_index(text: str | None) -> int | None:
    return int(text) if text and text.isdigit() else None


def moment_of(text: str) -> Moment:
    stamped, printed = _STAMPED.search(text, 0, 400), _PRINTED.search(text)
    return Moment(
        _seconds(stamped[1], stamped[2], stamped[3] or "", stamped[4]) if stamped else None,
        _seconds(printed[1], printed[2], (printed[3] or "") + (printed[4] or ""), "Z") if printed else None,
    )


def _seconds(day: str, clock: str, fraction: str, zone: str) -> float | None:
    try:
        moment = datetime.fromisoformat(f"{day}T{clock}{zone.replace('Z', '+00:00')}")
    except ValueError:
        return None
    return (moment - datetime(1970, 1, 1, tzinfo=timezone.utc)).total_seconds() + float(fraction or 0)


def excerpt(line: str, at: int) -> str:
    """The line without what kubectl adds, cut so that the place `at` shows."""
    added = _KUBECTL.match(line)
    start = added.end() if added else 0
    cut = at - start > MAX_TEXT // 2
    text = line[at - MAX_TEXT // 4 if cut else start :][: 2 * MAX_TEXT]
    text = ("..." if cut else "") + _printable(" ".join(text.split()))
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 3]}..."


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(char if char.isprintable() else "?" for char in text)
