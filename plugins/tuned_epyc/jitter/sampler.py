"""Drives the compiled sampler. scripts/sampler/main.c describes the protocol."""

import json
import os
import select
import subprocess
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from tuned_epyc import cpulist, process
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError

# Below ksoftirqd, which the profile runs at 2.
FIFO_PRIORITY = 1

Tally = Dict[str, Any]  # The sampler's result for one CPU, as it prints it.


class Request(NamedTuple):
    cpus: CpuSet
    duration_ns: int
    threshold_ns: int
    events: int
    fifo: bool


def locate() -> str:
    return process.compiled("sampler")


class Sampler:
    """Inside `with`, a thread spins on each CPU in `tids`. `errors` says why each other CPU has no thread."""

    def __init__(self, program: str, request: Request, launcher: Sequence[str] = ()) -> None:
        numbers = (request.duration_ns, request.threshold_ns, request.events, FIFO_PRIORITY if request.fifo else 0)
        self._command = [*launcher, program, cpulist.to_text(request.cpus), *map(str, numbers)]
        self.tids: Dict[int, int] = {}
        self.errors: Dict[int, str] = {}

    def __enter__(self) -> "Sampler":
        self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        for line in self._read_until(b"ready\n"):
            if "tid" in line:
                self.tids[line["cpu"]] = line["tid"]
            else:
                self.errors[line["cpu"]] = line["error"]
        return self

    def __exit__(self, *_: object) -> None:
        self._input.close()
        self._output.close()
        self._process.wait()

    def start(self) -> None:
        self._send_byte()

    def stop(self) -> None:
        self._send_byte()

    def is_done(self, timeout: Optional[float]) -> bool:
        if not select.select([self._output], [], [], timeout)[0]:
            return False
        self._read_until(b"done\n")
        return True

    def tallies(self) -> List[Tally]:
        """Ends the sampler's threads, and returns the result of each CPU."""
        self._input.close()
        lines = self._output.readlines()
        if self._process.wait():
            raise self._died()
        return [json.loads(line) for line in lines]

    def _send_byte(self) -> None:
        try:
            os.write(self._input.fileno(), b".")
        except BrokenPipeError:
            raise self._died() from None

    def _read_until(self, word: bytes) -> List[Dict[str, Any]]:
        lines = []
        for line in iter(self._output.readline, word):
            if not line.startswith(b"{") or not line.endswith(b"\n"):
                raise self._died()
            lines.append(json.loads(line))
        return lines

    def _died(self) -> UserError:
        self._input.close()
        self._output.close()
        status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return UserError(f"the sampler {how} before it had a result", "See `dmesg` for the reason, and run it again.")
