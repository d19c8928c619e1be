"""Reads one log as a stream, and keeps its likeliest cause.

Nearly all of a log is ordinary, so a block is searched for a few fixed strings, and only the lines that have one are
parsed. Every repeat in a pattern is bounded, and so is all that is kept.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Iterator, NamedTuple

from . import codes

MAX_TEXT = 400
_WINDOW = 2**16  # A longer line is read in pieces,
_OVERLAP = 2**12  # each of which sees this far into the next.
_MESSAGE_LINES = 200
_MESSAGE_CHARS = 2**15
_PROCESSES = 64
_SURVIVED_LINES = 2000  # A process that prints this much after a traceback did not die of it.


class Moment(NamedTuple):
    stamped: float | None = None
    """Unix seconds, from the container runtime's timestamp."""
    printed: float | None = None
    """CANN's own time. It names no zone, so it compares only with its like."""


@dataclass(frozen=True)
class Finding:
    code: str
    category: str
    remote_rank: int | None
    """Within the communicator that failed."""
    peer_device: str | None
    """X/N: the layer-0 `net_instance_id` and the `local_id`."""
    weak: bool
    """Only an HCCL or CCU result, which has many causes."""
    text: str
    """The line: printable, and at most MAX_TEXT characters."""
    stale_address: bool = False
    """EI0016 about `addr`, which a new table may cure."""


@dataclass(frozen=True)
class Crash:
    text: str
    time: Moment
    provoked: bool
    """By a signal to stop, or by the loss of another process."""
    preflight: bool = False


@dataclass(frozen=True)
class Evidence:
    """The fields after `crash` describe the finding, and the process that printed it."""

    finding: Finding | None = None
    crash: Crash | None = None
    time: Moment = Moment()  # noqa: RUF009
    device: int | None = None
    """The index in its container."""
    rank: int | None = None
    group_size: int | None = None
    local_device: str | None = None
    local_eid: str | None = None
    """32 hexadecimal digits, in either byte order, like `remote_eid`."""
    remote_eid: str | None = None


def _shape(pattern: str) -> re.Pattern[str]:
    """CANN's spaces vary or vanish, so a space stands for any few."""
    return re.compile(pattern.replace(" ", r"\s{0,16}"), re.ASCII)


_COLOUR = re.compile(rb"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\(B)")
_LOUD = re.compile(rb"E(?:[A-Z0-9][0-9]{4}\)? {0,16}:|RROR\])")
_KEYWORDS = (b"rror", b"errNo", b"Ret", b"ubCqeStatus", b"Traceback (most", b"Segmentation fault")
# One pass shrinks a block to these few letters. A keyword that is not in that sketch needs no pass of its own.
_NOT_SKETCHED = bytes(set(range(256)) - set(b"CNRSTbgkoqr>"))
_SKETCHES = {keyword: keyword.translate(None, _NOT_SKETCHED) for keyword in _KEYWORDS}
_SKETCHES[b"Ret"] += b">"  # Its arrow: an R alone is everywhere.
_CONFIRMED_BY = {
    b"rror": re.compile(rb"rror(?:\s{0,16}(?:code|status|\[)|(?<=FailedError)|(?<=Python error))"),
    b"Ret": re.compile(rb"Ret\s{0,16}->"),
}

_PLOG = _shape(r"\[(ERROR|WARNING|WARN|INFO|DEBUG|EVENT|TRACE)\] [A-Z][A-Z0-9_]{0,23} \( (\d{1,10}) ,")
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
_ADVICE = _shape(r"Possible Cause :|Solution :|TraceBack \(most")
_PID = _shape(r"\[PID : (\d{1,10}) \]")
_RANK_PREFIX = _shape(r"\[rank(\d{1,6})\]")
_TRAILER = _shape(r"\(PID : (\d{1,10}) , Device : (-?\d{1,10}) , RankID : (-?\d{1,10}) \)")
_STAMPED = _shape(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)(\.\d{1,9})?(Z|[+-]\d\d:\d\d)")
_KUBECTL = re.compile(rf"(?:\[pod/[^\]]{{1,320}}\] )?(?:{_STAMPED.pattern} )?")
_PRINTED = _shape(r"(\d{4}-\d\d-\d\d)-(\d\d:\d\d:\d\d)(?:(\.\d{3})\.?(\d{3})?)?")

_PEER_RANK = _shape(r"(?:peer rank : \[?|remote rank :? \[|remoteRank(?:Id)? \[) (\d{1,10})(?!\d) (?!, \d)")
_CCU_PEER_RANK = _shape(r"remoteRank(?:Id)? \[ (\d{1,10}) \]")
_CCU_WAIT = _shape(r"InstrId \[\d{1,10}\] : Wait ,.{0,400}?\brankId \[ (\d{1,10}) \]")
_NO_RANK = (2**31 - 1, 2**32 - 1)
_PEER_DEVICE = _shape(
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

_EXCEPTION = re.compile(r"(?:Error|Exception|Interrupt|Expired)(?::|\s{0,16}$)")
_EXIT_CODE = _shape(r"exitcode : (-?\d{1,3})")
_PREFLIGHT = re.compile(r"\] preflight failed at [^.]{1,80}?(?: on device (\d{1,3}), rank (\d{1,6}))?\.")
_FATAL = re.compile(r"Segmentation fault|Fatal Python error|ERR99999")
_PROVOKED = re.compile(
    r"SignalException|KeyboardInterrupt|exitcode\s{0,16}: -(?:15|2)\b|Dist(?:Network|Store)Error"
    r"|Rendezvous\w{0,20}Error|Connection (?:reset|closed) by peer"
)
_KINDS = ("E", "MISSION", "CQE", "ACL")


class _Message:
    """A finding that leads so far, and the text after its code."""

    def __init__(self, code: str, order: tuple[int, int], line: str, start: int, pid: str | None) -> None:
        head = line[max(0, start - 2 * MAX_TEXT) : start + 2 * MAX_TEXT]
        self.code, self.order, self.time, self.text = code, order, _moment(line[:100] + head), _excerpt(line, start)
        self.pid = pid or _first(_PID, head)
        self.rank = _first(_RANK_PREFIX, head)
        self.body = ""
        self.lines = 0


class Scanner:
    """Feed it a log in pieces of any size, then finish it."""

    def __init__(self) -> None:
        self._rest = b""
        self._header: re.Match[str] | None = None  # Of the long line that the next piece continues.
        self._best: _Message | None = None
        self._result: _Message | None = None  # HCCL and CCU results compete apart.
        self._open: _Message | None = None
        self._remote_rank: int | None = None
        self._peer_device: str | None = None
        self._processes: dict[str, dict[str, str]] = {}
        self._clocks: dict[str, float | None] = {}
        self._crash: Crash | None = None
        self._crash_is_vague = False
        self._preflight: Evidence | None = None
        self._since_crash = 0
        self._traceback = 0  # How many more lines may hold the exception or the exit code.

    def feed(self, data: bytes) -> None:
        data, start = self._rest + data, 0
        while True:
            end = data.rfind(b"\n", start, start + _WINDOW) + 1 or data.rfind(b"\r", start, start + _WINDOW - 1) + 1
            if end > start and (end < len(data) or data[-1:] == b"\n"):
                self._block(clean(data[start:end]))
            elif len(data) - start >= _WINDOW:
                limit = start + _WINDOW - _OVERLAP
                end = data.rfind(b" ", limit - _OVERLAP, limit) + 1 or limit
                self._piece(clean(data[start:end]), clean(data[end : start + _WINDOW]))
            else:
                break
            start = end
        self._rest = data[start:]

    def finish(self) -> Evidence:
        self.feed(b"\n")
        crash = self._crash if self._since_crash < _SURVIVED_LINES else None
        won = self._winner()
        if won is None and self._preflight:
            return self._preflight
        if won is None:
            return Evidence(crash=crash)
        category = codes.describe(won.code).category
        facts = {**self._processes.get(won.pid or "", {}), **_facts(won.body)}
        rank, device = None, None
        if category in (codes.NETWORK, codes.TRANSIENT):
            rank = _remote_rank(won.body)
            rank = self._remote_rank if rank is None else rank
            device = _first(_PEER_DEVICE, won.body) or self._peer_device
        stale = won.code == "EI0016" and re.search(r"\baddr\b", won.body) is not None
        return Evidence(
            Finding(won.code, category, rank, device, won is self._result, won.text, stale),
            crash,
            won.time if won.time.printed else won.time._replace(printed=self._clocks.get(won.pid or "")),
            device=_index(facts.get("device")),
            rank=_index(won.rank or facts.get("rank")),
            group_size=_index(facts.get("group_size")),
            local_device=facts.get("local_device"),
            local_eid=facts.get("local_eid", "").replace(":", "").lower() or None,
            remote_eid=facts.get("remote_eid", "").replace(":", "").lower() or None,
        )

    @property
    def attentive(self) -> bool:
        """Whether even ordinary lines matter now."""
        counting = self._crash and self._since_crash < _SURVIVED_LINES
        return bool(self._open or self._traceback or self._header or self._rest or counting)

    def _winner(self) -> _Message | None:
        best, result = self._best, self._result
        if best is None or result is None:
            return best or result
        unknown = [codes.describe(message.code).category == codes.UNKNOWN for message in (best, result)]
        return result if unknown == [True, False] else best

    def _block(self, block: bytes) -> None:
        """Whole lines."""
        marked, start = sorted(_marked(block), reverse=True), 0
        while start < len(block):
            while marked and marked[-1] < start:
                marked.pop()
            if not (self._open or self._traceback or self._header):
                skipped, start = start, marked[-1] if marked else len(block)
                self._since_crash += block.count(b"\n", skipped, start) if self._crash else 0
            end = block.find(b"\n", start) + 1 or len(block)
            if end > start:
                self._line(block[start:end].rstrip(b"\n").decode("utf-8", "ignore"))
            start = end

    def _piece(self, piece: bytes, ahead: bytes) -> None:
        text = piece.decode("utf-8", "ignore")
        header = self._header or _PLOG.search(text, 0, _OVERLAP)
        if self._open or _marked(piece + ahead):
            self._line(text + ahead.decode("utf-8", "ignore"), len(text))
        self._header = header

    def _line(self, line: str, limit: int = _WINDOW) -> None:
        """Findings must start before `limit`."""
        continued, self._header = self._header, None
        self._since_crash += 1
        start = 0
        level, pid = continued.groups() if continued else (None, None)
        # Writers that share a stream can leave a plog line in the middle of another line.
        for header in _PLOG.finditer(line):
            self._part(line, start, header.start(), limit, level, pid)
            self._open = None
            start, (level, pid) = header.start(), header.groups()
        self._part(line, start, len(line), limit, level, pid)

    def _part(self, line: str, start: int, end: int, limit: int, level: str | None, pid: str | None) -> None:
        if level not in (None, "ERROR") or start == end:
            return
        text, done = line[start:end], 0
        for at, code in _findings(text):
            if start + at >= limit:
                break
            self._extend(text, done, at)
            self._open, done = self._enter(code, line, start + at, pid), at
        self._extend(text, done, len(text))
        if pid:
            self._note_plog(text, pid)
        else:
            self._note_trailer(text)
            self._note_crash(text)

    def _enter(self, code: str, line: str, start: int, pid: str | None) -> _Message | None:
        """The new leader, if this is one. Among equals the earliest stays."""
        kind, _, number = code.partition(":")
        if kind in ("HCCL", "CCU"):
            order = (0, 0 if kind == "CCU" and int(number) >= codes.FIRST_CCU_RESULT else 1)
            if self._result is None or order < self._result.order:
                self._result = _Message(code, order, line, start, pid)
                return self._result
        elif self._best is None or code != self._best.code:
            order = (codes.CATEGORIES.index(codes.describe(code).category), _KINDS.index(kind) if number else 0)
            if self._best is None or order < self._best.order:
                self._best = _Message(code, order, line, start, pid)
                return self._best
        return None

    def _extend(self, text: str, start: int, end: int) -> None:
        message = self._open
        if message is None:
            return
        advice = _ADVICE.search(text, start, end)
        message.body = f"{message.body}{text[start : advice.start() if advice else end]}\n"[:_MESSAGE_CHARS]
        message.lines += 1
        if advice or message.lines >= _MESSAGE_LINES or len(message.body) >= _MESSAGE_CHARS:
            self._open = None

    def _process(self, pid: str) -> dict[str, str] | None:
        leads = any(message and message.pid == pid for message in (self._best, self._result))
        if pid not in self._processes and (leads or len(self._processes) < _PROCESSES):
            self._processes[pid] = {}
        return self._processes.get(pid)

    def _note_plog(self, text: str, pid: str) -> None:
        if self._remote_rank is None and "ank" in text:
            self._remote_rank = _remote_rank(text)
        if self._peer_device is None:
            self._peer_device = _first(_PEER_DEVICE, text)
        if "Eid" in text or "EID" in text or "rankSize" in text or "LocalId" in text:
            known = self._process(pid)
            if known is not None:
                known.update({**_facts(text), **known})

    def _note_trailer(self, text: str) -> None:
        """torch_npu names the process on the line after a result."""
        trailer = _TRAILER.search(text)
        if trailer is None:
            return
        pid, device, rank = trailer.groups()
        for message in (self._best, self._result):
            if message and message.pid is None and message.rank in (None, _first(_RANK_PREFIX, text) or rank):
                message.pid = pid
        known = self._process(pid)
        if known is not None and "device" not in known:
            known.update(device=device, rank=rank)
            self._clocks[pid] = _moment(text).printed

    def _note_crash(self, text: str) -> None:
        failed = _PREFLIGHT.search(text)
        if failed and self._preflight is None:
            crash = Crash(_excerpt(text, 0), _moment(text), provoked=False, preflight=True)
            self._preflight = Evidence(crash=crash, device=_index(failed[1]), rank=_index(failed[2]))
        following, self._traceback = self._traceback, max(0, self._traceback - 1)
        if "Traceback (most" in text or "ChildFailedError" in text:
            self._traceback = _MESSAGE_LINES
            self._crashed(text, vague=True)
        elif following and (_EXCEPTION.search(text) or _EXIT_CODE.search(text)):
            self._traceback = 0
            self._crashed(text, vague="exitcode" in text)
        elif _FATAL.search(text):
            self._crashed(text, vague="ERR99999" in text)

    def _crashed(self, text: str, vague: bool) -> None:
        """The last exception stands. What a launcher adds to it, and what is provoked after it, tell less."""
        old = self._crash if self._since_crash < _SURVIVED_LINES else None
        provoked = _PROVOKED.search(text) is not None
        if old and not self._crash_is_vague and (vague or (provoked and not old.provoked)):
            if old.time.printed is None and "ERR99999" in text:
                self._crash = Crash(old.text, old.time._replace(printed=_moment(text).printed), old.provoked)
        else:
            self._crash, self._crash_is_vague = (
                Crash(_excerpt(text, 0), _moment(text), provoked),
                vague and not provoked,
            )
        self._since_crash = 0


def read(data: bytes) -> Evidence:
    scanner = Scanner()
    scanner.feed(data)
    return scanner.finish()


def is_ordinary(lines: bytes) -> bool:
    """Whether only an attentive scanner needs these whole lines."""
    return not _marked(clean(lines))


def clean(block: bytes) -> bytes:
    """Without colours and invalid bytes, and with one kind of line end."""
    if b"\x1b" in block:
        block = _COLOUR.sub(b"", block)
    if not block.isascii():
        block = block.decode("utf-8", "ignore").replace("\ufeff", "").encode()
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _marked(block: bytes) -> set[int]:
    """The starts of the lines that are worth parsing."""
    starts = set()
    loud = _LOUD.search(block)
    while loud:
        starts.add(block.rfind(b"\n", 0, loud.start()) + 1)
        loud = _LOUD.search(block, block.find(b"\n", loud.end()) + 1 or len(block))
    sketch = block.translate(None, _NOT_SKETCHED)
    for keyword, outline in _SKETCHES.items():
        at = block.find(keyword) if outline in sketch else -1
        while at >= 0:
            start, end = block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at) + 1 or len(block)
            if keyword not in _CONFIRMED_BY or _CONFIRMED_BY[keyword].search(block, start, end):
                starts.add(start)
            at = block.find(keyword, end)
    return starts


def _findings(text: str) -> Iterator[tuple[int, str]]:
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


def _remote_rank(text: str) -> int | None:
    # In CCU mode EI0002 prints the local device where the peer belongs.
    shape = _CCU_PEER_RANK if "EI0002" in text and "dieId[" in text else _PEER_RANK
    found = sorted((match.start(1), int(match[1])) for each in (shape, _CCU_WAIT) for match in each.finditer(text))
    return next((rank for _, rank in found if rank not in _NO_RANK), None)


def _facts(text: str) -> dict[str, str]:
    found = ((name, _first(shape, text)) for name, shape in _FACTS.items())
    return {name: value for name, value in found if value}


def _first(shape: re.Pattern[str], text: str) -> str | None:
    match = shape.search(text)
    return _printable("/".join(group.strip() for group in match.groups() if group)) if match else None


def _index(text: str | None) -> int | None:
    return int(text) if text and text.isdigit() else None


def _moment(text: str) -> Moment:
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


def _excerpt(line: str, at: int) -> str:
    """The line without what kubectl adds, cut so that the place `at` shows."""
    added = _KUBECTL.match(line)
    start = added.end() if added else 0
    cut = at - start > MAX_TEXT // 2
    text = line[at - MAX_TEXT // 4 if cut else start :][: 2 * MAX_TEXT]
    text = ("..." if cut else "") + _printable(" ".join(text.split()))
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 3]}..."


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(char if char.isprintable() else "?" for char in text)
