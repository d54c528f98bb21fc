"""The running work that a measurement would slow down. It saturates the memory, so work on any CPU counts."""

import os
import re
from typing import Iterator, List, Optional, Set

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.owners import claims, table
from tuned_epyc.owners.table import Kind
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import record

# The kernel cuts a name to 15 bytes. Proxmox and Debian start QEMU under the name kvm.
_HYPERVISORS = re.compile(r"qemu-system-.*|qemu-kvm|kvm|cloud-hyperviso|firecracker")
# Slurm gives each step's daemon a title such as "slurmstepd: [12.batch]".
_SLURM_STEP = re.compile(r"slurmstepd: \[([0-9]+)\.")


def find(host: Host, plan: Optional[Plan]) -> List[str]:
    """Names each piece of work, except the job that we ourselves are part of."""
    processes = [task for task in tasks.processes(host) if not task.is_kernel and task.state not in "ZX"]
    ours = _with_ancestors(processes)
    others = [task for task in processes if task.pid not in ours]
    owners = table.live(host, plan, record.read(host)) if plan else []
    running = [o for o in owners if o.kind != Kind.JOB and any(thread.task.pid not in ours for thread in o.threads)]
    named = {thread.task.pid for owner in running for thread in owner.threads}
    # sudo takes SLURM_JOB_ID out of the environment, so the daemon that has started us is asked too.
    own_jobs = {os.environ.get("SLURM_JOB_ID"), *(_slurm_job(host, task) for task in processes if task.pid in ours)}
    jobs = (_slurm_job(host, task) for task in others)
    found = [*_by_process(host, [task for task in others if task.pid not in named])]
    found += [f"Slurm's job {job}" for job in jobs if job and job not in own_jobs]
    return list(dict.fromkeys([*map(str, running), *found]))


def _with_ancestors(processes: List[Task]) -> Set[int]:
    parents, found, pid = {task.pid: task.parent for task in processes}, set(), os.getpid()
    while pid and pid not in found:
        found.add(pid)
        pid = parents.get(pid, 0)
    return found


def _by_process(host: Host, processes: List[Task]) -> Iterator[str]:
    """These need no plan, and no pinning."""
    jobs = claims.jobs(host)
    for task in processes:
        if _HYPERVISORS.fullmatch(task.name):
            yield f"the guest {task.name} (pid {task.pid})"
        elif task.pid in jobs or task.name == "sge_shepherd":
            yield f"the job {task.name} (pid {task.pid})"


def _slurm_job(host: Host, task: Task) -> Optional[str]:
    step = _SLURM_STEP.match(host.get(f"/proc/{task.pid}/cmdline") or "") if task.name == "slurmstepd" else None
    return step[1] if step else None
