"""Reads one log as a stream, and keeps its likeliest cause. All that it keeps is bounded."""

from __future__ import annotations

import re

from . import codes, shapes, sieve
from .evidence import MAX_TEXT, Crash, Evidence, Finding

_WINDOW = 2**16  # A longer line is read in pieces,
_OVERLAP = 2**12  # each of which sees this far into the next.
_MESSAGE_LINES = 200
_MESSAGE_CHARS = 2**15
_PROCESSES = 64
_SURVIVED_LINES = 2000  # A process that prints this much after a traceback did not die of it.


_KINDS = ("E", "MISSION", "CQE", "ACL")


class _Message:
    """A finding that leads so far, and the text after its code."""

    def __init__(self, code: str, order: tuple[int, int], line: str, start: int, pid: str | None) -> None:
        head = line[max(0, start - 2 * MAX_TEXT) : start + 2 * MAX_TEXT]
        self.code, self.order, self.time, self.text = (
            code,
            order,
            shapes.moment_of(line[:100] + head),
            shapes.excerpt(line, start),
        )
        self.pid = pid or shapes.first_match(shapes.PID, head)
        self.rank = shapes.first_match(shapes.RANK_PREFIX, head)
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
                self._block(sieve.clean(data[start:end]))
            elif len(data) - start >= _WINDOW:
                limit = start + _WINDOW - _OVERLAP
                end = data.rfind(b" ", limit - _OVERLAP, limit) + 1 or limit
                self._piece(sieve.clean(data[start:end]), sieve.clean(data[end : start + _WINDOW]))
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
        facts = {**self._processes.get(won.pid or "", {}), **shapes.facts_in(won.body)}
        rank, device = None, None
        if category in (codes.NETWORK, codes.TRANSIENT):
            rank = shapes.remote_rank(won.body)
            rank = self._remote_rank if rank is None else rank
            device = shapes.first_match(shapes.PEER_DEVICE, won.body) or self._peer_device
        stale = won.code == "EI0016" and re.search(r"\baddr\b", won.body) is not None
        return Evidence(
            Finding(won.code, category, rank, device, won is self._result, won.text, stale),
            crash,
            won.time if won.time.printed else won.time._replace(printed=self._clocks.get(won.pid or "")),
            device=shapes.as_index(facts.get("device")),
            rank=shapes.as_index(won.rank or facts.get("rank")),
            group_size=shapes.as_index(facts.get("group_size")),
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
        marked, start = sorted(sieve.marked(block), reverse=True), 0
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
        header = self._header or shapes.PLOG.search(text, 0, _OVERLAP)
        if self._open or sieve.marked(piece + ahead):
            self._line(text + ahead.decode("utf-8", "ignore"), len(text))
        self._header = header

    def _line(self, line: str, limit: int = _WINDOW) -> None:
        """Findings must start before `limit`."""
        continued, self._header = self._header, None
        self._since_crash += 1
        start = 0
        level, pid = continued.groups() if continued else (None, None)
        # Writers that share a stream can leave a plog line in the middle of another line.
        for header in shapes.PLOG.finditer(line):
            self._part(line, start, header.start(), limit, level, pid)
            self._open = None
            start, (level, pid) = header.start(), header.groups()
        self._part(line, start, len(line), limit, level, pid)

    def _part(self, line: str, start: int, end: int, limit: int, level: str | None, pid: str | None) -> None:
        if level not in (None, "ERROR") or start == end:
            return
        text, done = line[start:end], 0
        for at, code in shapes.findings(text):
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
        advice = shapes.ADVICE.search(text, start, end)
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
            self._remote_rank = shapes.remote_rank(text)
        if self._peer_device is None:
            self._peer_device = shapes.first_match(shapes.PEER_DEVICE, text)
        if "Eid" in text or "EID" in text or "rankSize" in text or "LocalId" in text:
            known = self._process(pid)
            if known is not None:
                known.update({**shapes.facts_in(text), **known})

    def _note_trailer(self, text: str) -> None:
        """torch_npu names the process on the line after a result."""
        trailer = shapes.TRAILER.search(text)
        if trailer is None:
            return
        pid, device, rank = trailer.groups()
        for message in (self._best, self._result):
            if (
                message
                and message.pid is None
                and message.rank in (None, shapes.first_match(shapes.RANK_PREFIX, text) or rank)
            ):
                message.pid = pid
        known = self._process(pid)
        if known is not None and "device" not in known:
            known.update(device=device, rank=rank)
            self._clocks[pid] = shapes.moment_of(text).printed

    def _note_crash(self, text: str) -> None:
        failed = shapes.PREFLIGHT.search(text)
        if failed and self._preflight is None:
            crash = Crash(shapes.excerpt(text, 0), shapes.moment_of(text), provoked=False, preflight=True)
            self._preflight = Evidence(crash=crash, device=shapes.as_index(failed[1]), rank=shapes.as_index(failed[2]))
        following, self._traceback = self._traceback, max(0, self._traceback - 1)
        if "Traceback (most" in text or "ChildFailedError" in text:
            self._traceback = _MESSAGE_LINES
            self._crashed(text, vague=True)
        elif following and (shapes.EXCEPTION.search(text) or shapes.EXIT_CODE.search(text)):
            self._traceback = 0
            self._crashed(text, vague="exitcode" in text)
        elif shapes.FATAL.search(text):
            self._crashed(text, vague="ERR99999" in text)

    def _crashed(self, text: str, vague: bool) -> None:
        """The last exception stands. What a launcher adds to it, and what is provoked after it, tell less."""
        old = self._crash if self._since_crash < _SURVIVED_LINES else None
        provoked = shapes.PROVOKED.search(text) is not None
        if old and not self._crash_is_vague and (vague or (provoked and not old.provoked)):
            if old.time.printed is None and "ERR99999" in text:
                self._crash = Crash(old.text, old.time._replace(printed=shapes.moment_of(text).printed), old.provoked)
        else:
            self._crash, self._crash_is_vague = (
                Crash(shapes.excerpt(text, 0), shapes.moment_of(text), provoked),
                vague and not provoked,
            )
        self._since_crash = 0


def read(data: bytes) -> Evidence:
    scanner = Scanner()
    scanner.feed(data)
    return scanner.finish()
