"""Turns readings of the raw monotonic clock, which the sampler and the trace both use, into the time of day."""

import time
from typing import Tuple

SECOND = 10**9


def now() -> int:
    return round(time.clock_gettime(time.CLOCK_MONOTONIC_RAW) * SECOND)


def started() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Calendar:
    """NTP slews the time of day against the raw clock, so this interpolates between two readings of both."""

    def __init__(self) -> None:
        self._first = self._last = _offset()

    def update(self) -> None:
        self._last = _offset()

    def text(self, raw_ns: int) -> str:
        """In UTC, to the microsecond. These texts sort in the order of their times."""
        (since, first), (until, last) = self._first, self._last
        share = min(max((raw_ns - since) / max(until - since, 1), 0), 1)
        seconds, rest = divmod(raw_ns + first + round((last - first) * share), SECOND)
        return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{rest // 1000:06}Z"


def _offset() -> Tuple[int, int]:
    """The raw clock, and how far the time of day is ahead of it. Of three tries, the quickest is the most exact."""
    tries = [(now(), time.time(), now()) for _ in range(3)]
    before, wall, after = min(tries, key=lambda each: each[2] - each[0])
    return after, round(wall * SECOND) - (before + after) // 2
