"""How many cores, and how much memory, the batch system gave this job on this host, for `run --cores auto`."""

import os
import re
import socket
from typing import List, Mapping, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings, located, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology

Environment = Mapping[str, str]

_FIX = "Give the count yourself, as in --cores 4."
_LSF_MEMORY = re.compile(r"rusage\[[^\]]*?\bmem=([0-9]{1,12}(?:\.[0-9]{1,6})?)([KMGT]B?)?(/task)?")


def cores(environment: Environment, topology: Topology, pool: CpuSet) -> Tuple[int, Warnings]:
    """Too many slots are no error, since a host may have one for each thread."""
    limit = len(topology.cores_in(pool))
    if "SLURM_JOB_ID" in environment:  # Slurm comes first, because it can set PBS_JOBID too.
        system, wanted = "Slurm", _slurm(environment, topology, limit)
    elif "LSB_JOBID" in environment:
        system, wanted = "LSF", _lsf(environment)
    elif "PBS_JOBID" in environment:
        system, wanted = "PBS", _pbs(environment)
    elif "NSLOTS" in environment:
        system, wanted = "Grid Engine", _grid_engine(environment)
    else:
        raise UserError("--cores auto works only inside a job of Slurm, LSF, Grid Engine or PBS", _FIX)
    if wanted <= limit:
        return wanted, NO_WARNINGS
    allowed = f"{units.count(limit, 'core')} (CPUs {cpulist.to_text(pool)})"
    return limit, Warnings(f"{system} gave the job {wanted} cores on this host, but the limit here is {allowed}.")


def memory(environment: Environment) -> int:
    """In bytes, or 0 if the batch system does not say. A task of srun gets its share of the job's."""
    if "SLURM_JOB_ID" in environment:
        names = ("STEP_TASKS_PER_NODE", "MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
        # The count of tasks is the first number of a list such as 4(x2),3.
        tasks, whole, each, cpus = (
            int("0" + re.split(r"[^0-9]", environment.get(f"SLURM_{n}", ""))[0][:12]) for n in names
        )
        return (whole or each * cpus) * units.MIB // max(tasks, 1)
    reserved = _LSF_MEMORY.search(environment.get("LSB_EFFECTIVE_RSRCREQ", ""))
    if not reserved:
        return 0
    number, unit, per_task = reserved.groups()
    with located("LSF's rusage[mem]"):
        size = units.parse_size(number + (unit or _lsf_unit(environment)))
    return size * _lsf(environment) if per_task else size


def _lsf_unit(environment: Environment) -> str:
    """A site sets the unit in lsf.conf, and the job is told only where that file is."""
    text = Host().get(os.path.join(environment.get("LSF_ENVDIR", "/etc"), "lsf.conf")) or ""
    configured = re.findall(r"""(?m)^\s*LSF_UNIT_FOR_LIMITS\s*=\s*["']?(\w+)""", text)
    return environment.get("LSF_UNIT_FOR_LIMITS") or ["MB", *configured][-1]


def _slurm(environment: Environment, topology: Topology, limit: int) -> int:
    """A batch script gets all of the job's CPUs on this node, and a task of srun gets its own share."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS")
    if tasks and "SLURM_CPUS_PER_TASK" in environment:
        cpus = _first(environment, "SLURM_CPUS_PER_TASK")
    elif tasks and tasks != "1":
        cpus = 1
    else:
        cpus = _first(environment, "SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK")
    # Slurm's CPU is usually a hardware thread. But --hint=nomultithread or the node's line can make it a core, and
    # no variable says so. Where Slurm has confined the job, the cores that it allows settle the matter.
    by_threads = -(-cpus // topology.threads_per_core)
    return limit if by_threads < limit <= cpus and limit < len(topology.cores) else by_threads


def _lsf(environment: Environment) -> int:
    words = environment.get("LSB_MCPU_HOSTS", "").split()
    if not words:
        return _first(environment, "LSB_DJOB_NUMPROC")
    return _on_this_host("LSB_MCPU_HOSTS", [words[at : at + 2] for at in range(0, len(words), 2)])


def _grid_engine(environment: Environment) -> int:
    """NSLOTS counts the slots on all hosts. The file has a line for each host and queue."""
    if environment.get("NHOSTS", "1") == "1":
        return _first(environment, "NSLOTS")
    return _on_this_host("PE_HOSTFILE", _rows(environment, "PE_HOSTFILE"))


def _pbs(environment: Environment) -> int:
    """NCPUS counts the threads of one chunk. The file has a line for each MPI process or, in Torque, each slot."""
    if "PBS_NODEFILE" not in environment:
        return _first(environment, "NCPUS", "PBS_NUM_PPN")
    lines = _on_this_host("PBS_NODEFILE", [[row[0], "1"] for row in _rows(environment, "PBS_NODEFILE")])
    return max(lines, _number("NCPUS", environment.get("NCPUS", "1")))


def _rows(environment: Environment, variable: str) -> List[List[str]]:
    path = environment.get(variable, "")
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return [line.split() for line in file if line.strip()]
    except OSError as error:
        raise UserError(f"--cores auto cannot read {variable}, {quoted(path)}: {error.strerror}", _FIX) from None


def _on_this_host(source: str, rows: Sequence[Sequence[str]]) -> int:
    """Adds up this host's rows, each of a name and a count. If they name only one host, it is this one by any name."""
    slots = [(_short(row[0]), _number(source, "".join(row[1:2]))) for row in rows]
    names, here = {name for name, _ in slots}, _short(socket.gethostname())
    if here not in names and len(names) != 1:
        raise UserError(f"--cores auto does not find this host, {here}, in {source}", _FIX)
    return sum(count for name, count in slots if name == here or len(names) == 1)


def _short(host_name: str) -> str:
    return host_name.partition(".")[0].lower()


def _first(environment: Environment, *variables: str) -> int:
    for variable in variables:
        if variable in environment:
            return _number(variable, environment[variable])
    raise UserError(f"--cores auto needs {' or '.join(variables)}, which this job does not have", _FIX)


def _number(source: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise UserError(f"--cores auto found {quoted(text)} in {source}, in place of a count", _FIX)
    return int(text)
