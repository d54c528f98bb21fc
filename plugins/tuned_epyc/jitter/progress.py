"""Shows the progress of a run on stderr."""

import sys


class Progress:
    """On a terminal, rewrites one line. In a log, prints a line for each tenth of a long run."""

    def __init__(self, total_s: float) -> None:
        self._total_s, self._live = total_s, sys.stderr.isatty()
        self._step_s = 1.0 if self._live else max(total_s / 10, 5)
        self._next_s = 0.0 if self._live else self._step_s

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        print("\r\033[K" * self._live, end="", file=sys.stderr, flush=True)

    def show(self, elapsed_s: float) -> None:
        if self._next_s <= elapsed_s < self._total_s:
            self._next_s += self._step_s
            line = f"{elapsed_s:.0f} of {self._total_s:.10g} s; Ctrl-C stops and reports"
            print(line, end="\r" if self._live else "\n", file=sys.stderr, flush=True)
