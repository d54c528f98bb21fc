"""Claims cores for this process, and then replaces the process with the job."""

import os
import signal
from typing import List, NoReturn, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import choice, claiming, load
from tuned_epyc.jobs.choice import Choice
from tuned_epyc.jobs.openmp import Variables
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import claims


def claim(
    host: Host, topology: Topology, pool: CpuSet, count: Optional[int], unclaimed: Sequence[CpuSet] = ()
) -> Tuple[Choice, List[str]]:
    """Returns the chosen cores and any warnings. Measures the load before locking, to hold the lock only briefly.

    `unclaimed` has the CPUs of other work that counts as a job does.
    """
    busy = load.busy(host, pool - union([*unclaimed, *claims.held(host)]))
    try:
        with claiming.locked(host) as alone:
            chosen = choice.choose(topology, pool, count, [*unclaimed, *claims.held(host)], busy)
            claiming.take(host, claims.JOB, cpulist.to_text(chosen.cpus))
        warnings = [] if alone else ["Another process keeps the claims locked, so jobs may share cores."]
    except OSError as error:
        chosen = choice.choose(topology, pool, count, [*unclaimed, *claims.held(host)], busy)
        warnings = [f"Cannot record the claim in {claims.folder(host)} ({error.strerror}), so jobs may share cores."]
    return chosen, warnings + _sharing(chosen)


def preview(
    host: Host, topology: Topology, pool: CpuSet, count: Optional[int], unclaimed: Sequence[CpuSet] = ()
) -> Tuple[Choice, List[str]]:
    """What `claim` would return now. It takes no lock and no claim."""
    held = [*unclaimed, *claims.held(host)]
    chosen = choice.choose(topology, pool, count, held, load.busy(host, pool - union(held)))
    return chosen, _sharing(chosen)


def _sharing(chosen: Choice) -> List[str]:
    shared = cpulist.to_text(chosen.shared)
    return [f"Too few cores are free: the job shares CPUs {shared} with others."] if shared else []


def restore_locale(host: Host) -> None:
    """In the C locale Python sets LC_CTYPE (PEP 538), which a job would inherit. /proc still has the original value."""
    entries = (host.get("/proc/self/environ") or "").split("\0")
    given = next((entry.partition("=")[2] for entry in entries if entry.startswith("LC_CTYPE=")), None)
    if given is None:
        os.environ.pop("LC_CTYPE", None)
    else:
        os.environ["LC_CTYPE"] = given


def exec_job(command: Sequence[str], variables: Variables) -> NoReturn:
    """Uses exec, so that no parent process has to forward signals and the exit status."""
    # Python ignores these two signals, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), {**os.environ, **variables})
    except OSError as error:
        problem = f"cannot start {quoted(command[0])}: {error.strerror}"
        raise UserError(problem, "If it is a script, check its #! line, and that it has Unix line ends.") from None
