"""Ctrl-C and SIGTERM end a run early, and it still gives its report."""

import contextlib
import signal
from typing import Iterator, List


@contextlib.contextmanager
def requests() -> Iterator[List[int]]:
    """The list fills with the signals that arrive."""
    stops: List[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    earlier = [signal.signal(number, lambda received, _: stops.append(received)) for number in numbers]
    try:
        yield stops
    finally:
        for number, handler in zip(numbers, earlier):
            signal.signal(number, handler)
