"""The owners of cores: workloads, guests, a loan, the jobs of `run`, and any other task pinned to isolated CPUs."""

import functools
import re
from typing import Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.owners import claims, loans, members, pinned
from tuned_epyc.owners.pinned import Thread
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads.model import Placed

WORKLOAD, GUEST, LOAN, JOB, TASK = "workload", "guest", "loan", "job", "task"

_MOST_NAMED = 5
_VCPU = re.compile(r"CPU [0-9]+/(KVM|TCG)")  # This marks a QEMU that no hypervisor has started.


class Owner(NamedTuple):
    name: str
    kind: str
    cpus: CpuSet = NO_CPUS  # The CPUs that it runs on.
    held: CpuSet = NO_CPUS  # What nobody else is given: its whole cores and, for a workload, the rest of its CCXs.
    threads: Tuple[Thread, ...] = ()  # Its live threads that are pinned to isolated CPUs alone.
    is_defined: bool = False  # A guest that the hypervisor's configuration has shown, and not only /proc.
    user: int = 0  # The uid of the ordinary user whose job or pinned process this is, or else 0.

    @property
    def gives_way(self) -> bool:
        """Any user can claim or pin on any CPUs, so that never stops a workload, a guest, a loan or another job."""
        return self.user != 0

    def __str__(self) -> str:
        return f"the loan to {self.name}" if self.kind == LOAN else f"the {self.kind} {self.name}"


def of_workloads(workloads: Sequence[Placed]) -> List[Owner]:
    return [Owner(placed.name, WORKLOAD, placed.cpus, placed.held) for placed in workloads]


def with_loan(host: Host, plan: Plan, workloads: Sequence[Placed]) -> List[Owner]:
    """While a workload's CCXs are lent, the loan holds them in its place."""
    lent = loans.in_force(host, plan, workloads)
    found = [owner._replace(held=owner.held - lent) for owner in of_workloads(workloads)]
    return found + ([Owner(cgroups.BATCH, LOAN, lent, lent)] if lent else [])


def on_cpus(plan: Plan, name: str, kind: str, cpus: CpuSet) -> Owner:
    return Owner(name, kind, cpus, cpus | union(core for core in plan.topology.cores if not core.isdisjoint(cpus)))


def live(host: Host, plan: Plan, workloads: Sequence[Placed]) -> List[Owner]:
    """Reads only /proc and the claims, so it interrupts no CPU and asks no hypervisor."""
    leaders = tasks.processes(host) if plan.isolated else []
    masks = [found for found in pinned.reaching(host, leaders, plan.isolated) if found[2].isdisjoint(plan.housekeeping)]
    # A job claims its CPUs before it moves to them. So with the claims read second, every job that was seen has one.
    claimed = {pid: job for pid, job in claims.jobs(host).items() if not _is_batch(tasks.cgroup(host, pid, pid))}
    jobs = {
        pid: on_cpus(plan, _job_name(host, pid), JOB, job.cpus)._replace(user=job.user) for pid, job in claimed.items()
    }
    known = with_loan(host, plan, workloads)
    groups: Dict[Owner, List[Thread]] = {owner: [] for owner in [*known, *jobs.values()]}
    for owner, thread in _by_owner(host, pinned.describe(host, masks), leaders, workloads, known, jobs):
        groups.setdefault(owner, []).append(thread)
    return [_with_threads(plan, owner, group) for owner, group in groups.items()]


def _by_owner(
    host: Host,
    threads: List[Thread],
    leaders: List[Task],
    workloads: Sequence[Placed],
    known: List[Owner],
    jobs: Dict[int, Owner],
) -> Iterator[Tuple[Owner, Thread]]:
    """An ordinary user chooses a thread's mask, its name and the name of its scope. So such a thread never joins a
    guest that root has started, and joins a workload only within that workload's CPUs."""
    by_name = {owner.name: owner for owner in known if owner.kind == WORKLOAD}
    loan = next((owner for owner in known if owner.kind == LOAN), Owner(cgroups.BATCH, LOAN))
    workload_of = members.processes(host, workloads, leaders) if threads else {}
    ordinary = pinned.ordinary_users(host, threads, leaders)
    job_of = functools.lru_cache(maxsize=None)(functools.partial(_job_around, list(jobs.values())))
    user_of = functools.lru_cache(maxsize=None)(functools.partial(tasks.user, host))
    names = {task.pid: f"{task.name} (pid {task.pid})" for task in leaders}
    emulators = {thread.task.pid for thread in threads if _VCPU.fullmatch(thread.task.name)}
    for thread in threads:
        pid = thread.task.pid
        user, job = ordinary.get(pid, 0), job_of(thread.mask, user_of(pid)) if jobs else None
        if pid in workload_of and (not user or thread.mask <= by_name[workload_of[pid]].held):
            yield by_name[workload_of[pid]], thread
        elif _is_batch(thread.cgroup):
            yield loan, thread
        elif thread.guest or pid in emulators:
            yield Owner(thread.guest if thread.guest and not user else names[pid], GUEST, user=user), thread
        else:
            yield jobs.get(pid, job) if job else Owner(names[pid], TASK, user=user), thread


def _job_around(jobs: List[Owner], mask: CpuSet, user: Optional[int]) -> Optional[Owner]:
    """A thread that is pinned within a job's CPUs counts as that job's, as its children and OpenMP threads are.
    An ordinary user's job has only that user's threads, or else a claim could make any pinned task give way."""
    return next((job for job in jobs if mask <= job.cpus and job.user in (0, user)), None)


def _is_batch(cgroup: str) -> bool:
    """Batch work holds nothing by itself, not even with a claim, since it moves when the loan ends."""
    return cgroups.top_of(cgroup) == cgroups.BATCH


def _job_name(host: Host, pid: int) -> str:
    task = tasks.read(host, pid, pid)
    return f"{task.name if task else 'job'} (pid {pid})"


def _with_threads(plan: Plan, owner: Owner, threads: List[Thread]) -> Owner:
    """A workload that has been moved also holds the cores that its threads are still on."""
    seen = on_cpus(plan, owner.name, owner.kind, union({thread.mask for thread in threads}) & plan.isolated)
    return owner._replace(cpus=owner.cpus or seen.cpus, held=owner.held | seen.held, threads=tuple(threads))


def firm(owners: Iterable[Owner]) -> List[Owner]:
    return [owner for owner in owners if not owner.gives_way]


def about_sharing(owners: Iterable[Owner], cpus: CpuSet, newcomer: str) -> List[str]:
    """Warns if the newcomer has been given cores of owners that give way."""
    met = holding((owner for owner in owners if owner.gives_way), cpus)
    return [f"{newcomer} shares its cores with an ordinary user's work, which is not moved: {met}."] if met else []


def held(owners: Iterable[Owner]) -> CpuSet:
    return union(owner.held for owner in owners)


def free(plan: Plan, owners: Iterable[Owner]) -> CpuSet:
    """Where the plan isolates nothing, work may go on any CPU."""
    return (plan.isolated or plan.topology.online) - held(owners)


def holding(owners: Iterable[Owner], cpus: CpuSet) -> str:
    """Names, for a message, the owners that hold any of the CPUs."""
    found = [f"{owner} on CPUs {cpulist.to_text(owner.held & cpus)}" for owner in owners if owner.held & cpus]
    return ", ".join(found[:_MOST_NAMED]) + (f" and {len(found) - _MOST_NAMED} more" if found[_MOST_NAMED:] else "")
