"""Before a run: picks the CPUs to measure and those for epyc-tune itself, and checks that the machine is quiet."""

import os
from typing import List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.bridge import published
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host import cgroups, scope
from tuned_epyc.host.system import Host
from tuned_epyc.jitter.summary import cpu_names
from tuned_epyc.owners import isolation, snapshot, table
from tuned_epyc.owners.table import Kind, Owner
from tuned_epyc.owners.threads import Thread
from tuned_epyc.render import terminal
from tuned_epyc.workloads import record

_IDLE_LOAD = 0.5
_MOST_NAMED = 5


class Visit(NamedTuple):
    """A cpuset partition that has measured CPUs, and so needs a sampler of its own."""

    unit: str
    measured: CpuSet
    home: int  # The CPU of the sampler's main thread, which cannot be outside the partition.


class Places(NamedTuple):
    profile: Optional[str]
    isolated: CpuSet
    measured: CpuSet
    offline: CpuSet  # CPUs that the plan isolates, but that have since gone offline.
    cores: CpuSet  # The measured CPUs and their SMT siblings.
    siblings: Sequence[Tuple[int, int]]  # Each measured CPU with an SMT sibling that other work could keep busy.
    controller: CpuSet  # Where epyc-tune itself runs during the measurement.
    partitions: Sequence[Visit] = ()
    left_out: CpuSet = NO_CPUS  # CPUs that would be measured by default, but are the home of a sampler.

    @property
    def outside(self) -> CpuSet:
        """The measured CPUs that need no sampler in another partition."""
        return self.measured - cpulist.union(visit.measured for visit in self.partitions)


def place(host: Host, asked: Optional[CpuSet], fifo: bool) -> Places:
    wanted, online = _wanted(host, asked), host.cpus("online")
    visits = _visits(host, wanted & online, keeps_home_free=asked is None)
    left_out = frozenset(visit.home for visit in visits if visit.home not in visit.measured) & wanted
    places = _around(host, wanted - left_out, scope.cpuset(host).reachable)
    if fifo and places.controller & places.measured:
        raise UserError("--fifo would leave epyc-tune no CPU to end the run", "Leave a housekeeping CPU out of --cpus.")
    siblings = [pair for pair in places.siblings if pair[1] not in places.measured]
    return places._replace(siblings=siblings, partitions=visits, left_out=left_out)


def place_watch(host: Host, asked: Optional[CpuSet], may_be_empty: bool) -> Places:
    """A watch only reads counters, so it stays in its own cpuset, whichever CPUs it watches."""
    is_empty = may_be_empty and asked is None and not isolated(host)
    return _around(host, NO_CPUS if is_empty else _wanted(host, asked), scope.cpuset(host).cpus)


def isolated(host: Host) -> CpuSet:
    """The kernel's word matters under a profile that is not ours, and while a changed plan waits for its reboot."""
    return _planned(host) | isolation.now(host)


def _planned(host: Host) -> CpuSet:
    plan = published.read_plan(host)
    return plan.isolated if plan else NO_CPUS


def _wanted(host: Host, asked: Optional[CpuSet]) -> CpuSet:
    online = host.cpus("online")
    if asked is None:
        reserved = _planned(host) or isolation.now(host)
        if not reserved & online:
            fix = f"Name the CPUs to measure, as in --cpus {max(online)}, or activate epyc-lowlatency."
            raise UserError("no CPU of this machine is isolated", fix)
        return reserved
    return scope.online(host, asked)


def _around(host: Host, wanted: CpuSet, allowed: CpuSet) -> Places:
    plan, online, reserved = published.read_plan(host), host.cpus("online"), isolated(host)
    measured = wanted & online
    touched = [core for core in host.topology().cores if core & measured]
    cores = measured | cpulist.union(touched)
    siblings = [(min(core & measured), cpu) for core in touched for cpu in sorted(core - {min(core & measured)})]
    # epyc-tune itself avoids the measured cores, and any isolated CPU that a workload may use.
    usable, system = allowed & online, (allowed & online) - reserved
    controller = system - cores or system - measured or system or usable & measured or usable
    return Places(plan.profile if plan else None, reserved, measured, wanted - online, cores, siblings, controller)


def _visits(host: Host, wanted: CpuSet, keeps_home_free: bool) -> List[Visit]:
    found = []
    for unit, partition in cgroups.partitions(host).items():
        cpus = partition.cpus & host.cpus("online")
        if cpus & wanted and not partition.fault and unit != scope.own_slice(host):
            if not host.is_root():
                problem = f"only root may enter the partition of {unit}, which has {cpu_names(cpus & wanted)}"
                raise UserError(problem, "Use sudo, or choose other CPUs with --cpus.")
            home = max(cpus - wanted or cpus)
            found.append(Visit(unit, (cpus & wanted - {home} if keeps_home_free else NO_CPUS) or cpus & wanted, home))
    return found


def check(host: Host, places: Places, force: bool) -> Warnings:
    """Refuses to measure beside a workload, unless `force` is set."""
    plan = published.read_plan(host)
    workloads = record.read(host) if plan else []
    seen = snapshot.take(host, workloads, places.isolated | places.cores)
    owners = table.live(host, plan, workloads, seen) if plan else []
    holders = [owner for owner in owners if owner.kind in (Kind.WORKLOAD, Kind.GUEST) and owner.held & places.cores]
    stopped = [owner for owner in holders if owner.kind == Kind.WORKLOAD and not owner.threads]
    workload = _occupants(places, holders, seen.on(places.cores), host.cpus("online") - places.isolated)
    if workload and not force:
        fix = "Add --watch to measure beside it, stop it, choose other cores with --cpus, or add --force."
        raise UserError(f"the measurement would disturb {workload}", fix)
    ticking = places.measured - host.cpus("nohz_full")
    load = float((host.get("/proc/loadavg") or "0").split()[0])
    shared = frozenset(visit.home for visit in places.partitions) & places.measured
    why = "In a partition, the sampler's main thread needs a CPU too"
    findings = [
        (places.left_out, f"{why}, so this run leaves out {cpu_names(places.left_out)}."),
        (shared, f"{why}, so it interrupts {cpu_names(shared)} at the start and the end of the run."),
        (workload, f"The measurement shares its cores with {workload}."),
        (stopped, f"Do not start {table.holding(stopped, places.cores)} during the measurement."),
        (not places.profile, "No epyc profile is active."),
        (ticking, f"The tick runs on {cpu_names(ticking)}: the kernel was not booted with nohz_full there."),
        (load > _IDLE_LOAD, f"The machine is not idle: its load average is {load:.2f}."),
        (places.controller & places.cores, "No core is left for epyc-tune itself, so it adds to the interruptions."),
    ]
    return Warnings(message for found, message in findings if found)


def check_watch(places: Places) -> Warnings:
    if not places.measured | places.offline:
        return Warnings("No CPU of this machine is isolated, so there is nothing to watch.")
    shared = places.controller & places.measured
    warning = f"epyc-tune itself has to run on {cpu_names(shared)}, so it adds to the counts there."
    return Warnings(warning if shared else None)


def _occupants(places: Places, holders: List[Owner], threads: List[Thread], system: CpuSet) -> str:
    """Names the user processes that occupy the measured cores. Returns an empty string if there are none."""
    found = {thread.task.pid: f"{owner} (pid {thread.task.pid})" for owner in holders for thread in owner.threads}
    for thread in threads:
        if thread.task.pid != os.getpid() and _occupies_cores(thread, places, system):
            found.setdefault(thread.task.pid, f"{thread.task.name} (pid {thread.task.pid}, CPU {thread.cpu})")
    more = f" and {units.count(len(found) - _MOST_NAMED, 'other')}" if len(found) > _MOST_NAMED else ""
    return terminal.printable(", ".join(list(found.values())[:_MOST_NAMED])) + more


def _occupies_cores(thread: Thread, places: Places, system: CpuSet) -> bool:
    """Whether the thread is pinned to the cores, even if asleep, or sits on an isolated CPU that it may never leave."""
    if thread.mask <= places.cores and not (system and thread.mask >= system):
        return True
    is_stuck = thread.task.state == "R" or thread.mask <= places.isolated
    return is_stuck and thread.task.cpu in places.cores & places.isolated
