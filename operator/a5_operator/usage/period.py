"""Parses the values of --since and --until."""

import datetime
import re
from typing import NamedTuple

from a5_operator.errors import UserError, quoted

_UNITS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(w|weeks?|d|days?|h|hours?|m|mins?|minutes?|s|secs?|seconds?)")
_DURATION = re.compile(f"(?:now)?-?((?:{_PART.pattern})+)(?:ago)?")
_DATE = re.compile(r"([0-9]{4})[-/]([0-9]{1,2})(?:[-/]([0-9]{1,2})(?:[T ]+([0-9].*))?)?")
_MAX_DAYS = 400


class Period(NamedTuple):
    """Both are Unix times."""

    start: int
    end: int

    @property
    def seconds(self) -> int:
        return self.end - self.start


def parse(since: str, until: str | None, now: int, zone: datetime.tzinfo | None = None) -> Period:
    """A time without an offset is in `zone`, or else in the local one. A period ends now at the latest."""
    start = _moment("--since", since, now, zone)
    end = now if until is None else min(_moment("--until", until, now, zone), now)
    if start >= now:
        raise UserError(f"--since {quoted(since)} is not in the past")
    if start >= end:
        raise UserError(
            f"--until {quoted(until)} is not after --since {quoted(since)}. A date stands for the midnight at which it "
            "begins, and a duration for that long ago"
        )
    if start <= 0 or end - start > _MAX_DAYS * 86400:
        raise UserError(f"--since {quoted(since)} is too long ago: a period may have at most {_MAX_DAYS} days")
    return Period(start, end)


def _moment(option: str, written: str, now: int, zone: datetime.tzinfo | None) -> int:
    text = written.strip()
    if re.fullmatch("[0-9]+ *M", text):
        raise UserError(f"{option} {quoted(text)} could mean minutes or months; write it as 30m, 30d or 2026-03")
    if text.lower() == "now":
        return now
    if duration := _DURATION.fullmatch(text.lower().replace(" ", "")):
        parts = re.findall(r"([0-9.]+)([a-z])", duration[1])
        return now - round(sum(float(amount) * _UNITS[unit] for amount, unit in parts))
    if date := _DATE.fullmatch(text.upper()):
        try:
            day = datetime.date(int(date[1]), int(date[2]), int(date[3] or 1))
            clock = datetime.time.fromisoformat(re.sub("^(?=[0-9]:)", "0", (date[4] or "00:00").replace(" ", "")))
            return int(datetime.datetime.combine(day, clock, clock.tzinfo or zone).timestamp())
        except (ValueError, OverflowError) as error:
            raise UserError(f"{option} {quoted(text)} is not a valid time: {error}") from None
    raise UserError(
        f"{option} must be a duration such as 7d or 1h30m, or a time such as 2026-03, 2026-03-01 or "
        f"2026-03-01T08:00+08:00, found {quoted(written)}"
    )
