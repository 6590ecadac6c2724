"""Hours, days and months in UTC, and moments as people type them. Times are seconds since 1970."""

import re
from datetime import datetime, timezone
from typing import Literal

from tsvllm.errors import ConfigError

Span = Literal["hour", "day", "month"]

HOUR_S = 3600
DAY_S = 24 * HOUR_S
_UNITS_S = {"s": 1, "h": HOUR_S, "d": DAY_S, "w": 7 * DAY_S, "y": 365 * DAY_S}
_DURATION = re.compile(r"(\d{1,4}) ?([shdwy])", re.ASCII)


def in_utc(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, timezone.utc)


def start_of(span: Span, moment: float) -> int:
    if span == "month":
        return start_of("day", in_utc(moment).replace(day=1).timestamp())
    length = HOUR_S if span == "hour" else DAY_S
    return int(moment // length * length)


def end_of(span: Span, moment: float) -> int:
    longest = {"hour": HOUR_S, "day": DAY_S, "month": 31 * DAY_S}[span]
    return start_of(span, start_of(span, moment) + longest)


def write_moment(moment: float) -> str:
    return in_utc(moment).strftime("%Y-%m-%dT%H:%M:%SZ")


def read_date(text: str) -> float | None:
    """A date, or a date and a time, as ISO 8601 has them. With no zone it is in UTC."""
    try:
        date = datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00"))
        moment = date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp()
        return moment if 1970 < in_utc(moment).year < 9999 else None
    except (ValueError, OverflowError):
        return None


def read_moment(option: str, text: str, now: float, direction: Literal[-1, 1]) -> float:
    """A date, or a duration such as `7d`, which counts back (-1) or on (1) from now."""
    if duration := _DURATION.fullmatch(text.strip().lower()):
        moment = now + direction * int(duration[1]) * _UNITS_S[duration[2]]
        return min(max(moment, 0), now + 1000 * _UNITS_S["y"])
    if date := read_date(text):
        return date
    forms = "a duration such as 12h, 7d, 4w or 1y, or a date such as 2027-01-31"
    raise ConfigError(f"{option} takes {forms}, not {text!r}")
