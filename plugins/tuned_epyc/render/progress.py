"""Shows the progress of a run on stderr, and lets the user stop the run early."""

import signal
import sys

_BAR = 30


class Progress:
    """Inside `with`, Ctrl-C and SIGTERM only set `is_stopped`, so that the run can still give its report."""

    def __init__(self, duration_ns: int) -> None:
        self.is_stopped = False
        self._total_s, self._is_terminal = duration_ns / 1e9, sys.stderr.isatty()
        self._step_s = 1.0 if self._is_terminal else max(self._total_s / 10, 5)
        self._next_s = 0.0 if self._is_terminal else self._step_s

    def __enter__(self) -> "Progress":
        self._handlers = {number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._is_terminal:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def show(self, elapsed_s: float) -> None:
        """On a terminal, rewrites one line. In a log, prints a line for each tenth of a long run."""
        if self._next_s <= elapsed_s < self._total_s:
            self._next_s = (elapsed_s // self._step_s + 1) * self._step_s
            line = f"{elapsed_s:.0f} of {self._total_s:.10g} s; Ctrl-C stops and reports"
            bar = "#" * int(_BAR * elapsed_s / self._total_s)
            text = f"[{bar:<{_BAR}}] {line}\r" if self._is_terminal else line + "\n"
            print(text, end="", file=sys.stderr, flush=True)

    def _stop(self, *_: object) -> None:
        self.is_stopped = True
