"""The owners of cores: workloads, guests, a loan, the jobs of `run`, and any other task pinned to isolated CPUs."""

import functools
from typing import Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import Warnings
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.message import listed
from tuned_epyc.owners import loans, snapshot
from tuned_epyc.owners.snapshot import Snapshot
from tuned_epyc.owners.threads import Thread, unit_of
from tuned_epyc.planning.plan import Plan
from tuned_epyc.words import Word
from tuned_epyc.workloads.model import Placed

_MOST_NAMED = 5


class Kind(Word):
    WORKLOAD = "workload"
    GUEST = "guest"
    LOAN = "loan"
    JOB = "job"
    TASK = "task"


class Owner(NamedTuple):
    name: str
    kind: Kind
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
        return f"the loan to {self.name}" if self.kind == Kind.LOAN else f"the {self.kind} {self.name}"


def of_workloads(workloads: Sequence[Placed]) -> List[Owner]:
    return [Owner(placed.name, Kind.WORKLOAD, placed.cpus, placed.held) for placed in workloads]


def with_loan(host: Host, plan: Plan, workloads: Sequence[Placed]) -> List[Owner]:
    """While a workload's CCXs are lent, the loan holds them in its place."""
    lent = loans.in_force(host, plan, workloads)
    found = [owner._replace(held=owner.held - lent) for owner in of_workloads(workloads)]
    return found + ([Owner(cgroups.BATCH, Kind.LOAN, lent, lent)] if lent else [])


def on_cpus(plan: Plan, name: str, kind: Kind, cpus: CpuSet) -> Owner:
    return Owner(name, kind, cpus, plan.topology.whole_cores(cpus))


def live(host: Host, plan: Plan, workloads: Sequence[Placed], seen: Optional[Snapshot] = None) -> List[Owner]:
    """The owners that /proc and the claims show. `seen` is a snapshot of the isolated CPUs, if the caller has one."""
    seen = seen or snapshot.take(host, workloads, plan.isolated, but_not=plan.housekeeping)
    jobs = {
        pid: on_cpus(plan, _job_name(host, pid), Kind.JOB, job.cpus)._replace(user=job.user)
        for pid, job in seen.jobs.items()
        if not _is_batch(tasks.cgroup(host, pid, pid))
    }
    known = with_loan(host, plan, workloads)
    groups: Dict[Owner, List[Thread]] = {owner: [] for owner in [*known, *jobs.values()]}
    for owner, thread in _by_owner(
        host, seen.on(plan.isolated, but_not=plan.housekeeping), seen.processes, known, jobs
    ):
        groups.setdefault(owner, []).append(thread)
    return [_with_threads(plan, owner, group) for owner, group in groups.items()]


def _by_owner(
    host: Host, threads: List[Thread], processes: List[Task], known: List[Owner], jobs: Dict[int, Owner]
) -> Iterator[Tuple[Owner, Thread]]:
    """An ordinary user chooses a thread's mask, its name and the name of its scope. So such a thread never joins a
    guest that root has started, and joins a workload only within that workload's CPUs."""
    by_name = {owner.name: owner for owner in known if owner.kind == Kind.WORKLOAD}
    loan = next((owner for owner in known if owner.kind == Kind.LOAN), Owner(cgroups.BATCH, Kind.LOAN))
    ordinary = _ordinary_users(host, threads, processes)
    names = {task.pid: f"{task.name} (pid {task.pid})" for task in processes}
    job_of = functools.lru_cache(maxsize=None)(functools.partial(_job_around, list(jobs.values())))
    user_of = functools.lru_cache(maxsize=None)(functools.partial(tasks.user, host))
    # This finds a QEMU that no hypervisor has started.
    emulators = {thread.task.pid for thread in threads if tasks.VCPU.fullmatch(thread.task.name)}
    for thread in threads:
        pid = thread.task.pid
        user, job = ordinary.get(pid, 0), job_of(thread.mask, user_of(pid)) if jobs else None
        if thread.workload and (not user or thread.mask <= by_name[thread.workload].held):
            yield by_name[thread.workload], thread
        elif _is_batch(thread.cgroup):
            yield loan, thread
        elif thread.guest or pid in emulators:
            yield Owner(thread.guest if thread.guest and not user else names[pid], Kind.GUEST, user=user), thread
        else:
            yield jobs.get(pid, job) if job else Owner(names[pid], Kind.TASK, user=user), thread


def _ordinary_users(host: Host, threads: List[Thread], processes: List[Task]) -> Dict[int, int]:
    """From pid to uid, for the threads' processes that an ordinary user may have started and pinned.

    They run in user.slice, or beside root in a system service, as under cron or a batch system. Only root can set up a
    service with User=, a guest's scope or a pod, so those do not count, whatever their uid is.
    """
    groups = {thread.task.pid: thread.cgroup for thread in threads}
    users = {pid: uid for pid, uid in ((pid, tasks.user(host, pid)) for pid in groups) if uid}
    units = {pid: unit_of(groups[pid]) for pid in users if cgroups.top_of(groups[pid]) == "system.slice"}
    shared = _units_of_root(host, processes) if units else set()
    logins = {pid for pid in users if cgroups.top_of(groups[pid]) == "user.slice"}
    return {pid: uid for pid, uid in users.items() if pid in logins or units.get(pid) in shared}


def _units_of_root(host: Host, processes: List[Task]) -> Set[str]:
    pids = (task.pid for task in processes if not task.is_kernel and tasks.user(host, task.pid) == 0)
    return {unit_of(tasks.cgroup(host, pid, pid)) for pid in pids}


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


def unplanned(owners: Iterable[Owner]) -> List[Owner]:
    """The guests, jobs and tasks: the owners whose CPUs do not come from the workloads file or a loan."""
    return [owner for owner in owners if owner.kind not in (Kind.WORKLOAD, Kind.LOAN)]


def firm(owners: Iterable[Owner]) -> List[Owner]:
    return [owner for owner in owners if not owner.gives_way]


def about_sharing(owners: Iterable[Owner], cpus: CpuSet, newcomer: str) -> Warnings:
    """Warns if the newcomer has been given cores of owners that give way."""
    met = holding((owner for owner in owners if owner.gives_way), cpus)
    return Warnings(met and f"{newcomer} shares its cores with an ordinary user's work, which is not moved: {met}.")


def held(owners: Iterable[Owner]) -> CpuSet:
    return union(owner.held for owner in owners)


def free(plan: Plan, owners: Iterable[Owner]) -> CpuSet:
    """Where the plan isolates nothing, work may go on any CPU."""
    return (plan.isolated or plan.topology.online) - held(owners)


def holding(owners: Iterable[Owner], cpus: CpuSet) -> str:
    """Names, for a message, the owners that hold any of the CPUs."""
    found = [f"{owner} on CPUs {cpulist.to_text(owner.held & cpus)}" for owner in owners if owner.held & cpus]
    return listed(found, _MOST_NAMED)
