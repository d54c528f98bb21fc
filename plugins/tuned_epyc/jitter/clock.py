"""Turns readings of the raw monotonic clock, which the sampler and the trace both use, into the time of day."""

import time
from typing import Tuple

SECOND = 10**9


def now() -> int:
    return round(time.clock_gettime(time.CLOCK_MONOTONIC_RAW) * SECOND)


def time_of_day() -> int:
    return round(time.time() * SECOND)


def started() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Calendar:
    """NTP slews the time of day against the raw clock, so this interpolates between two readings of both."""

    def __init__(self) -> None:
        self._first = self._last = offset()

    def update(self) -> None:
        self._last = offset()

    def text(self, raw_ns: int) -> str:
        """In UTC, to the microsecond. These texts sort in the order of their times."""
        (since, first), (until, last) = self._first, self._last
        share = min(max((raw_ns - since) / max(until - since, 1), 0), 1)
        return _without_zone(raw_ns + first + round((last - first) * share)) + "Z"


def local_text(at_ns: int, zone_ns: int) -> str:
    """A time since 1970, in the zone that this machine had at `zone_ns`."""
    ahead = time.localtime(zone_ns // SECOND).tm_gmtoff
    zone = f"{'-' if ahead < 0 else '+'}{abs(ahead) // 3600:02}:{abs(ahead) // 60 % 60:02}"
    return _without_zone(at_ns + ahead * SECOND) + zone


def _without_zone(at_ns: int) -> str:
    seconds, rest = divmod(at_ns, SECOND)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{rest // 1000:06}"


def offset() -> Tuple[int, int]:
    """The raw clock, and how far the time of day is ahead of it. Of three tries, the quickest is the most exact."""
    tries = [(now(), time.time(), now()) for _ in range(3)]
    before, wall, after = min(tries, key=lambda each: each[2] - each[0])
    return after, round(wall * SECOND) - (before + after) // 2
