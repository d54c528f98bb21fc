"""Runs one step in the compiled meter. scripts/meter/main.c describes its command line."""

import contextlib
import os
import subprocess
from typing import List, NamedTuple, Optional

from tuned_epyc import process
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.measure.schedule import ANY_NODE, Job, Step

# A step takes under two seconds on hardware, and a few more in an emulator.
PATIENCE_SECONDS = 60

_CANNOT, _WRONG_RESULT = 1, 3


class Outcome(NamedTuple):
    figures: List[float]  # Empty after a failure, which is in one of the next fields.
    vectors: Optional[str] = None
    skipped: str = ""
    fault: str = ""
    is_stuck: bool = False


class Meter:
    def __init__(self, host: Host, has_several_nodes: bool) -> None:
        # A container's runtime may forbid binding memory, so it is bound only where there is a choice of nodes.
        self._host, self._binds, self._program = host, has_several_nodes, process.compiled("meter")

    def run(self, step: Step) -> Outcome:
        places = (f"{cpu}:{node if self._binds else ANY_NODE}:{size}" for cpu, node, size in step.places)
        command = [self._program, step.job.value, str(round(step.seconds * 1e9)), *places]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="ascii") as meter:
            try:
                out, err = meter.communicate(timeout=PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                self._end(meter.pid)
                cause = f"did not end in {PATIENCE_SECONDS} s. A real-time task may hold one of its CPUs"
                return Outcome([], fault=f"Measuring {step.name} {cause}, so the run was ended.", is_stuck=True)
        if meter.returncode:
            return _failure(step, meter.returncode, err.strip())
        words = out.split()
        vectors = words.pop(0) if step.job == Job.BANDWIDTH else None
        return Outcome(list(map(float, words)), vectors)

    def _end(self, pid: int) -> None:
        """A thread has to run to die, so a starved thread is moved to our own CPUs."""
        os.kill(pid, 9)
        for tid in tasks.thread_ids(self._host, pid):
            with contextlib.suppress(ProcessLookupError):
                self._host.set_affinity(tid, self._host.affinity(0))


def _failure(step: Step, status: int, said: str) -> Outcome:
    if status == _CANNOT:
        fix = " In a container, that takes CAP_SYS_NICE." if "bind" in said and "not permitted" in said else ""
        return Outcome([], skipped=f"Skipped {step.name}: {said}.{fix}")
    if status == _WRONG_RESULT:
        return Outcome([], fault=f"In measuring {step.name}, {said}. The memory or the processor may be faulty.")
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return Outcome([], fault=f"The meter {how} in measuring {step.name}. See `dmesg` for the reason.")
