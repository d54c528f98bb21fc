"""One run of a program on one layout, and the figure that it gives."""

import contextlib
import io
import math
import os
import signal
import subprocess
import tempfile
import time
from typing import IO, Dict, Iterable, List, NamedTuple, Optional, Pattern, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import quoted

INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_GRACE_SECONDS = 5


class Setup(NamedTuple):
    command: List[str]
    variables: Dict[str, str]
    cpus: CpuSet


class Outcome(NamedTuple):
    figure: Optional[float]
    failure: str = ""  # Why there is no figure.
    is_wrong: bool = False  # The program said that its result is wrong.


class Reading(NamedTuple):
    """What to look for in a run's output."""

    figure: Optional[Pattern[str]] = None  # None means that the figure is the wall time.
    rejects: Sequence[Pattern[str]] = ()


def measure(setup: Setup, reading: Reading, timeout: Optional[int]) -> Outcome:
    """The figure is the wall time, or the pattern's last match in the output."""
    # Output goes to a file. A pipe would slow the program down, and a leftover child could keep the pipe open.
    with io.TextIOWrapper(tempfile.TemporaryFile(), "utf-8", "replace") as output:
        try:
            status, seconds = _run(setup, output, timeout)
        except TimeoutError:
            return Outcome(None, f"stopped after {timeout} s")
        except OSError as error:
            return Outcome(None, f"cannot start it: {error.strerror}")
        output.seek(0)
        wrong = next((line for line in output if any(reject.search(line) for reject in reading.rejects)), None)
        if wrong is not None:
            return Outcome(None, f"rejected for the line {quoted(wrong.strip())}", is_wrong=True)
        output.seek(0)
        if status:
            return Outcome(None, _failure_text(status, output))
        return _matched(reading.figure, output) if reading.figure else Outcome(seconds)


def _run(setup: Setup, output: IO[str], timeout: Optional[int]) -> Tuple[int, float]:
    """Uses SIGALRM for the timeout, because Popen.wait(timeout) polls, which would blur the measured time."""
    signal.signal(signal.SIGALRM, _time_out)
    started = time.monotonic()
    with contextlib.ExitStack() as cleanup:
        # Block signals until the child's cleanup is registered, so that Ctrl-C cannot leave the child running.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTIONS)
        try:
            child = _spawn(setup, output, mask)
            cleanup.callback(_stop, child)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        cleanup.callback(signal.alarm, 0)
        signal.alarm(timeout or 0)
        return child.wait(), time.monotonic() - started


def _time_out(*_: object) -> None:
    raise TimeoutError


def _spawn(setup: Setup, output: IO[str], signal_mask: Iterable[int]) -> "subprocess.Popen[bytes]":
    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        os.sched_setaffinity(0, setup.cpus)

    return subprocess.Popen(
        setup.command,
        env={**os.environ, **setup.variables},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=prepare,  # noqa: PLW1509 (there are no threads)
    )


def _stop(child: "subprocess.Popen[bytes]") -> None:
    """Kills the process group, so that it cannot disturb the next run. SIGTERM first lets mpirun end its ranks."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        os.killpg(child.pid, signal.SIGKILL)


def _failure_text(status: int, output: Iterable[str]) -> str:
    last = ""
    for line in output:
        last = line.strip() if line.strip("-= \n") else last
    ending = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
    return f"{ending}, after {quoted(last)}" if last else ending


def _matched(pattern: Pattern[str], output: Iterable[str]) -> Outcome:
    text = None
    for line in output:
        for match in pattern.finditer(line):
            text = match.group(min(pattern.groups, 1))
    if text is None:
        return Outcome(None, "no line of the output matches the pattern")
    with contextlib.suppress(ValueError):
        figure = float(text.upper().replace("D", "E"))  # Fortran writes 1.5D+03.
        if math.isfinite(figure):
            return Outcome(figure)
    hint = "" if pattern.groups else "; put the figure in parentheses"
    return Outcome(None, f"the match {quoted(text)} is not a number{hint}")
