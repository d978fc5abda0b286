"""When and where a log line was written, from whatever stands before its message."""

import re
from datetime import datetime, tzinfo
from typing import NamedTuple

from schemas.clock import DAY_MS, MAX_TIME_MS, to_datetime, to_ms
from schemas.errors import UserError
from schemas.text import clean_name

# journalctl and `dmesg -T` print months in the user's language.
_MONTH_PREFIXES = (
    "jan ene gen",
    "feb fev fév",
    "mar mär mrt",
    "apr abr avr",
    "may mai mag mei maj",
    "jun juin giu",
    "jul juil lug",
    "aug ago aoû aou",
    "sep set",
    "oct okt ott out",
    "nov",
    "dec dez dic déc",
)
_MONTHS = {
    prefix: number for number, prefixes in enumerate(_MONTH_PREFIXES, 1) for prefix in prefixes.split()
}

_ISO = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d:\d\d:\d\d(?:[.,]\d+)?) ?(Z|UTC|[+-]\d\d:?\d\d)?")
_NAMED_MONTH = re.compile(
    r"\b([^\W\d_]{3,5})\.? {0,2}(\d\d?) (\d\d):(\d\d)(?::(\d\d(?:\.\d+)?))?"
    r"(?: (20\d\d|19[789]\d)(?![^\s\]]))?"
)
_FABRIC_MANAGER = re.compile(r"\[([A-Z][a-z]{2}) (\d\d) (20\d\d) (\d\d):(\d\d):(\d\d)\]")
# `journalctl -o short-full`. An abbreviation can stand for several zones.
_ZONE_NAME = re.compile(r"\w{3} [\d-]{10} [\d:]{8} ([A-Z]{3,4}) ")
_EPOCH = re.compile(r"\s*(\d{10}\.\d+) ")
_UPTIME = re.compile(r"\[\s*(\d{1,9}\.\d+)(?: <[ \d.]+>)?\]")
_KMSG = re.compile(r"\d+,\d+,(\d{1,15})[,;]")
_SINCE_LAST = re.compile(r"\[\s*\+(\d{1,9}\.\d+)\]")
_SYSLOG_HOST = re.compile(
    r"\s([^\W_][\w.-]*) (?:kernel(?::|\[| - )|(?:systemd|nv-fabricmanager|nvidia-fabricmanager[\w.-]*)\[)"
)
# Talos, pdsh and clush put the node first.
_LEADING_HOST = re.compile(r"(?!kernel:|NVRM:|nvidia|amdgpu:)([^\W_][\w.-]*): (?:kern|\[)")


class Stamp(NamedTuple):
    host: str = ""
    wall_ms: int | None = None
    uptime_ms: int | None = None


class StampReader:
    """Syslog leaves out the year, so it takes the latest that puts the line before `not_after_ms`."""

    def __init__(self, timezone: tzinfo, not_after_ms: int) -> None:
        self._timezone = timezone
        self._not_after_ms = not_after_ms + 2 * DAY_MS
        self._last = Stamp()
        self._named: tuple[str, int | None] = ("", None)

    def read(self, prefix: str) -> Stamp:
        """The prefix's own stamp, with `dmesg -e` steps added to the one before."""
        prefix = prefix[:400]
        host = _SYSLOG_HOST.search(prefix) or _LEADING_HOST.match(prefix)
        wall_ms, uptime_ms = self._wall_ms(prefix), None
        if uptime := _UPTIME.search(prefix):
            uptime_ms = round(float(uptime[1]) * 1000)
        elif kmsg := _KMSG.match(prefix):
            uptime_ms = int(kmsg[1]) // 1000
        elif step := _SINCE_LAST.match(prefix):
            step_ms = round(float(step[1]) * 1000)
            if self._last.wall_ms is None:
                uptime_ms = (self._last.uptime_ms or 0) + step_ms
            else:
                wall_ms = self._last.wall_ms + step_ms
        if wall_ms is None and uptime_ms is None:
            return Stamp()
        self._last = Stamp(clean_name(host[1]) if host else "", wall_ms, uptime_ms)
        return self._last

    def _wall_ms(self, prefix: str) -> int | None:
        time_ms = None
        if iso := _ISO.search(prefix):
            year, month, day, clock, zone = iso.groups()
            time_ms = self._local_ms(f"{year}-{month}-{day}T{clock}{(zone or '').replace('UTC', 'Z')}")
            if time_ms is not None and (named_zone := _ZONE_NAME.match(prefix)):
                self._check_zone(named_zone[1], time_ms)
        elif epoch := _EPOCH.match(prefix):
            time_ms = round(float(epoch[1]) * 1000)
        elif named := _NAMED_MONTH.search(prefix):
            if named[0] != self._named[0]:
                self._named = named[0], self._named_month_ms(*named.groups())
            time_ms = self._named[1]
        elif own := _FABRIC_MANAGER.search(prefix):
            month, day, year, hour, minute, second = own.groups()
            time_ms = self._named_month_ms(month, day, hour, minute, second, year)
        return time_ms if time_ms is not None and 0 <= time_ms <= MAX_TIME_MS else None

    def _check_zone(self, name: str, time_ms: int) -> None:
        if name not in ("UTC", to_datetime(time_ms).astimezone(self._timezone).tzname()):
            raise UserError(
                f"a log's times are in {name}; name that zone, as in --timezone America/Los_Angeles"
            )

    def _named_month_ms(
        self, name: str, day: str, hour: str, minute: str, second: str | None, year: str | None
    ) -> int | None:
        if not (month := _MONTHS.get(name.lower()[:4]) or _MONTHS.get(name.lower()[:3])):
            return None
        rest = f"-{month:02}-{int(day):02}T{hour}:{minute}:{second or '00'}"
        if year:
            return self._local_ms(year + rest)
        latest = to_datetime(self._not_after_ms).year
        # Four years back reaches the last 29th of February.
        candidates = (self._local_ms(f"{year}{rest}") for year in range(latest, latest - 5, -1))
        return next((ms for ms in candidates if ms is not None and ms <= self._not_after_ms), None)

    def _local_ms(self, text: str) -> int | None:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            return None
        return to_ms(moment if moment.tzinfo else moment.replace(tzinfo=self._timezone))
