"""Finds the CPUs that this process may use. If only its slice keeps it off others, moves it to a scope of its own."""

import os
import pwd
import re
import shlex
import sys
from typing import List, NamedTuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host

_V1 = cgroups.MOUNT + "/cpuset"
# This slice stays open where the system's slices are confined.
_OPEN = "machine.slice"

_BATCH_VARIABLES = ("SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "SGE_JOB_SPOOL_DIR")
_MANAGED_CGROUP = re.compile(r"slurm|lsf|pbs|condor|docker|containerd|libpod|crio|kubepods|lxc|nspawn|apptainer")


class Cpuset(NamedTuple):
    cpus: CpuSet  # The CPUs that the cpuset allows now. The affinity mask may be narrower.
    reachable: CpuSet  # The CPUs that enter() can reach.
    owner: str  # The cgroup that sets the limit, for messages.


def in_batch_job() -> bool:
    return any(name in os.environ for name in _BATCH_VARIABLES)


def cpuset(host: Host) -> Cpuset:
    """This process's cpuset, under cgroup v1 or v2."""
    entries = [line.split(":", 2) for line in (host.get("/proc/self/cgroup") or "").splitlines()]
    v1 = [path for _, controllers, path in entries if "cpuset" in controllers.split(",")]
    if v1:
        cpus = cgroups.effective_cpus(host, v1[0], _V1, "cpuset.effective_cpus")
        return Cpuset(cpus, cpus, v1[0])
    path = next((path for _, controllers, path in entries if not controllers), "/")
    cpus = cgroups.effective_cpus(host, path)
    limits = [group for group in cgroups.lineage(path) if host.get(f"{cgroups.MOUNT}{group}/cpuset.cpus")]
    owner = limits[0].strip("/") if limits else "/"
    if owner in cgroups.CONFINED and not in_batch_job() and not _MANAGED_CGROUP.search(path):
        return Cpuset(cpus, cpus | cgroups.effective_cpus(host, "/" + _OPEN), owner)
    return Cpuset(cpus, cpus, owner or "/")


def online(host: Host, asked: CpuSet) -> CpuSet:
    """Returns the value of --cpus, unless it is empty or has a CPU that is not online."""
    known = host.cpus("online")
    fix, absent = f"Choose from the online CPUs, {cpulist.to_text(known)}.", asked - known
    if not asked:
        raise UserError("--cpus names no CPU", fix)
    if absent:
        names = f"{'CPU' if len(absent) == 1 else 'CPUs'} {cpulist.to_text(absent)}"
        raise UserError(f"--cpus names {names}: offline, or not in this machine", fix)
    return asked


def enter(host: Host, wanted: CpuSet) -> None:
    """Returns at once if the cpuset allows all of `wanted`. Otherwise it starts the present command again, with the
    same pid, in a scope that allows just those CPUs. So call this before any output or change. It sets no affinity.

    """
    here = cpuset(host)
    if wanted <= here.cpus:
        return
    problem = (
        f"the cpuset of {here.owner} allows CPUs {cpulist.to_text(here.cpus)}, "
        f"and not {cpulist.to_text(wanted - here.cpus)}"
    )
    if not wanted <= here.reachable:
        raise UserError(problem, "Use CPUs of that cpuset, or ask for more from whatever started this job.")
    _start_again(host, launcher(host, _OPEN, "AllowedCPUs=" + cpulist.to_text(wanted)), problem)


def own_slice(host: Host) -> str:
    return cgroups.top_of(tasks.cgroup(host, os.getpid(), os.getpid()))


def enter_slice(host: Host, name: str, *properties: str) -> None:
    """Like `enter`, for a top-level slice."""
    if own_slice(host) != name:
        _start_again(host, launcher(host, name, *properties), f"only root may start a program in {name}")


def _start_again(host: Host, prefix: List[str], problem: str) -> None:
    command = [os.path.abspath(sys.argv[0]), *sys.argv[1:]]
    if not host.is_root():
        # systemd-run --uid would leave root's supplementary groups in place.
        line = ["sudo", *prefix, "runuser", "-u", pwd.getpwuid(os.getuid()).pw_name, "--", *command]
        raise UserError(problem, "Start it in a scope of its own: " + " ".join(map(shlex.quote, line)))
    os.execvp(prefix[0], [*prefix, sys.executable, *command])


def launcher(host: Host, slice_name: str, *properties: str) -> List[str]:
    """The words that start a command in a new scope. The command keeps the pid and the open files."""
    # Newer versions of systemd-run may expand $NAME in the command, unless they are told not to.
    literal = ["--expand-environment=no"] if "--expand-environment" in host.run("systemd-run", "--help").out else []
    options = [word for each in properties for word in ("-p", each)]
    return ["systemd-run", "--quiet", "--collect", "--scope", "--slice=" + slice_name, *options, *literal, "--"]
