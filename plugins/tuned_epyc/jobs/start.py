"""Claims cores for this process, and then replaces the process with the job."""

import os
import signal
from typing import Dict, NamedTuple, NoReturn, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import choice, claiming, needs
from tuned_epyc.jobs.choice import Choice
from tuned_epyc.jobs.launchers import Variables
from tuned_epyc.jobs.needs import Home
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import claims

# A CPU must be busy in both samples. Other jobs that are just starting can fill the short sample, but not the long one.
_SAMPLE_SECONDS = (0.1, 0.5)


class Wish(NamedTuple):
    cores: Optional[int]  # None means one whole CCX.
    size: int = 0  # The bytes that the job needs, or 0 if it has not said.
    memory: str = ""  # The value of --memory.


def claim(host: Host, machine: Topology, pool: Pool, wish: Wish, dry_run: bool) -> Tuple[Choice, Home, Warnings]:
    """Chooses the job's cores, and the nodes of its memory.

    The load is measured before locking, to hold the lock only briefly. A dry run takes no lock and no claim.
    """
    busy = busy_cpus(host, pool.cpus - union([*pool.unclaimed, *claims.held(host)]))

    def choose() -> Tuple[Choice, Home, int]:
        free = needs.rooms(host, machine) if wish.size else needs.NO_ROOMS
        size, taken = 0 if wish.memory == "interleave" else wish.size, [*pool.unclaimed, *claims.held(host)]
        parts = needs.pools(machine, pool.cpus, wish.cores or 1, size, free)
        choices = (choice.choose(machine, part, wish.cores, taken, busy) for part in parts)
        chosen = min(choices, key=lambda each: len(each.shared))  # A shared core costs more than distant memory.
        return chosen, needs.home(machine, chosen.cpus, wish.size, free, wish.memory), free.outer

    if dry_run:
        (chosen, home, _), problem = choose(), ""
    else:
        try:
            with claiming.locked(host) as alone:
                (chosen, home, outer), problem = choose(), "" if alone else "Another process keeps the claims locked"
                claiming.take(host, claims.JOB, cpulist.to_text(chosen.cpus))
                if wish.size > outer:
                    claiming.add(host, claims.NEED, claims.Need(wish.size, home.nodes).target)
        except OSError as error:
            chosen, home, _ = choose()
            problem = f"Cannot record the claim in {claims.folder(host)} ({error.strerror})"
    shared = cpulist.to_text(chosen.shared)
    sharing = shared and f"Too few cores are free: the job shares CPUs {shared} with others."
    return chosen, home, Warnings(problem and f"{problem}, so jobs may share cores.", sharing, home.warnings)


def busy_cpus(host: Host, cpus: CpuSet) -> CpuSet:
    """Those of the CPUs that work for longer than they idle, in each of the samples."""
    for seconds in _SAMPLE_SECONDS:
        if cpus:
            before = _work_less_idle(host)
            host.sleep(seconds)
            cpus &= {cpu for cpu, ticks in _work_less_idle(host).items() if ticks > before.get(cpu, ticks)}
    return cpus


def _work_less_idle(host: Host) -> Dict[int, int]:
    """For each CPU, the ticks that it has worked since boot, less the ticks that it has idled."""
    found = {}
    for name, *values in map(str.split, (host.get("/proc/stat") or "").splitlines()):
        if name.startswith("cpu") and name != "cpu":
            user, nice, system, idle, iowait = map(int, values[:5])
            found[int(name[3:])] = user + nice + system - idle - iowait
    return found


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
