"""Checks each workload's programs: that they run, with their present settings, within our reach and on their node."""

import re
import shlex
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import FAULTS
from tuned_epyc.host import cgroups, systemd, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Properties
from tuned_epyc.keeper import containers
from tuned_epyc.message import Name, as_cgroup, say, why
from tuned_epyc.owners import kept
from tuned_epyc.owners.threads import Thread, container_of, unit_of
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns import drop_ins
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, Check, Status, none_of, summary, unavailable
from tuned_epyc.workloads.model import Placed

_PROPERTIES = ("ActiveState", "SubState", "Result", "MainPID", "NRestarts", "ExecMainStartTimestampMonotonic")
_STEADY_SECONDS = 10  # A service that systemd restarted more recently than this may be in a crash loop.
_DOCKER = ("docker", "docker-compose")
_POLICY = re.compile(r"\S+ [a-z ()=|]+:([0-9,-]+)")  # As in `55d0c0 bind:1 file=...`.


class _Program(NamedTuple):
    placed: Placed
    units: List[Properties]
    processes: Dict[int, Thread]  # A thread of each of its processes, by pid.

    @property
    def name(self) -> str:
        return Name(self.placed.name)


def restart(context: Context, late: Status) -> Tuple[List[Check], List[str]]:
    """Also returns the units that must restart."""
    names, expected = context.workloads.placement.units, say("each service started with its present drop-in")
    try:
        stale = drop_ins.must_restart(context.host, names)
    except FAULTS as error:
        return [unavailable("workloads.restart", expected, why(error))], []
    fix = say("When it suits you, run `{}`.", drop_ins.restart_command(stale))
    faults = [say("{} started before its drop-in changed", Name(name)) for name in stale]
    return [none_of("workloads.restart", expected, faults, fix, late)] if names else [], stale


def checks(context: Context, lent: CpuSet, stale: List[str]) -> List[Check]:
    """The units in `stale` are not judged, since workloads.restart fails for them and has the fix."""
    try:
        names = systemd.instances(context.host, context.workloads.placement.units)
        units = systemd.show(context.host, names, *_PROPERTIES, "NUMAPolicy", "NUMAMask")
    except FAULTS as error:
        return [unavailable("workloads.running", say("each workload running"), why(error))]
    found = [
        _Program(
            placed,
            [unit for unit in units if placed.workload.has_unit(unit["Id"])],
            {thread.task.pid: thread for thread in reversed(context.seen.of(placed))},
        )
        for placed in context.workloads.placement.workloads
    ]
    settled = [
        each
        for each in found
        if each.placed in context.workloads.ready and not any(unit["Id"] in stale for unit in each.units)
    ]
    return [_running(context.host, found, lent), _reach(context, settled), _memory(context.host, settled)]


def _running(host: Host, programs: List[_Program], lent: CpuSet) -> Check:
    crashed = [line for each in programs for unit in each.units for line in _crashes(host, unit)]
    if crashed:
        fix = say("See why with `journalctl -u UNIT`. If it is meant to be down, run `systemctl reset-failed UNIT`.")
        return none_of("workloads.running", say("each workload running"), crashed, fix)
    idle, running = [], list(kept.read(host).containers.values())
    for each in programs:
        missing = len(each.placed.workload.containers) - running.count(each.placed.name)
        if each.placed.held & lent:
            idle.append(say("{} is stopped, and its CCXs are lent", each.name))
        elif not each.processes:
            idle.append(say("{} is not running", each.name))
        elif missing > 0:
            idle.append(say("{} lacks {} of its containers", each.name, missing))
        else:
            stopped = [unit["Id"] for unit in each.units if unit["ActiveState"] == "inactive"]
            idle += [say("{} is not running", Name(name)) for name in stopped if name in each.placed.workload.units]
    return none_of("workloads.running", say("each workload running"), idle, say("Start it."), ADVICE)


def _crashes(host: Host, unit: Properties) -> Iterator[str]:
    name, restarts = Name(unit["Id"]), int(unit["NRestarts"] or 0)
    if unit["ActiveState"] == "failed" or unit["SubState"].startswith("auto-restart"):
        yield say("{} is down, with the result {}", name, Name(unit["Result"]))
    elif restarts and unit["ActiveState"] in ("active", "activating"):
        age = host.uptime() - int(unit["ExecMainStartTimestampMonotonic"] or 0) / 1e6
        if age < _STEADY_SECONDS:
            yield say("{} ended by itself, and restart {} was only {:.0f} s ago", name, restarts, max(age, 0))


def _reach(context: Context, programs: List[_Program]) -> Check:
    """We never move a process between cgroups, so only its starter can mend these."""
    found = [pair for each in programs for pair in (*_escaped(context, each), *_fenced_out(context, each))]
    fixes = say(" ").join(dict.fromkeys(fix for _, fix in found))
    expected = say("each workload's processes in its units or containers")
    return none_of("workloads.reach", expected, list(dict.fromkeys(fault for fault, _ in found)), fixes)


def _escaped(context: Context, program: _Program) -> Iterator[Tuple[str, str]]:
    """The processes that the workload has started, but that are not its own. Each comes with its fix."""
    host, placed = context.host, {thread.task.pid for thread in context.seen.threads if thread.workload}
    mains = {int(unit["MainPID"] or 0) for unit in program.units}
    login = say("Start the program with User= in its unit, and not through su, sudo or systemd-run.")
    outside = [
        t for t in context.seen.processes if t.pid not in placed and (t.pid in mains or t.parent in program.processes)
    ]
    for task in (task for task in outside if task.state not in "ZX"):
        cgroup = tasks.cgroup(host, task.pid, task.pid)
        is_outside = cgroup != "/" and not any(cgroup == each.cgroup for each in program.processes.values())
        if is_outside and not program.placed.workload.has_unit(unit_of(cgroup)):
            name = containers.of_conmon(host, task.parent).get(container_of(cgroup), "NAME")
            fault = say("{}: {} (pid {}) runs in {}", program.name, Name(task.name), task.pid, as_cgroup(cgroup))
            is_nameable = container_of(cgroup) and not cgroup.startswith("/user.slice/")
            yield fault, _name_it(program, name) if is_nameable else login
    own = program.processes.values()
    if outside or program.placed.workload.containers:
        return
    if any(_runs_docker(host, each) for each in own):
        yield say("{}: Docker runs its container outside the unit", program.name), _name_it(program, "NAME")
    for unit in program.units:
        if unit["ActiveState"] == "active" and not any(each.unit == unit["Id"] for each in own):
            fault = say("{}: {} is active, but no process is in it", program.name, Name(unit["Id"]))
            yield fault, say("{} Name a container in `containers`. Take a unit that is done out of `units`.", login)


def _runs_docker(host: Host, thread: Thread) -> bool:
    words = (host.get(f"/proc/{thread.task.pid}/cmdline") or "").split("\0") if thread.task.name in _DOCKER else []
    return not {"run", "start", "up"}.isdisjoint(words)


def _name_it(program: _Program, container: str) -> str:
    return say("Add `containers = {}` to [{}], and run `epyc-tune apply`.", Name(container), program.name)


def _fenced_out(context: Context, program: _Program) -> Iterator[Tuple[str, str]]:
    placed = program.placed
    parent = placed.slice or ("epyc.slice" if context.plan.profile == profiles.KVM_HOST else "")
    for thread in {thread.cgroup: thread for thread in program.processes.values()}.values():
        lacking = (placed.cpus & context.online) - cgroups.effective_cpus(context.host, thread.cgroup)
        if lacking and container_of(thread.cgroup):
            option = say("with --cgroup-parent={} and ", Name(shlex.quote(parent))) if parent else ""
            fix = say("Start the container {}without --cpuset-cpus.", option)
        else:
            fix = say("Take AllowedCPUs= out of the unit and its slice, and restart it.")
        if lacking:
            yield say("{}: the cpuset of {} lacks CPUs {}", program.name, thread, lacking), fix


def _memory(host: Host, programs: List[_Program]) -> Check:
    faults, unread = [], []
    for each in programs:
        node, running = each.placed.node, [unit for unit in each.units if unit["ActiveState"] == "active"]
        asked: List[Tuple[str, Optional[CpuSet]]] = [(Name(u["Id"]), cpulist.parse(u["NUMAMask"])) for u in running]
        asked += [(str(thread), _nodes(host, pid, node)) for pid, thread in each.processes.items()]
        unread += [say("the memory policy of {} cannot be read", who) for who, nodes in asked if nodes is None]
        wrong = [say("{} is set to node {}", who, nodes) for who, nodes in asked if nodes and nodes != {node}]
        wrong += [say("{} prefers no node", Name(u["Id"])) for u in running if u["NUMAPolicy"] in ("default", "local")]
        faults += [say("{} should use node {}, but {}", each.name, node, summary(wrong))] if wrong else []
    expected = say("each workload's memory on its node")
    if not any(each.processes for each in programs):
        return unavailable("workloads.memory", expected, say("no workload is running"))
    if unread and not faults:
        return unavailable("workloads.memory", expected, summary(unread))
    fix = say("Remove any other NUMAPolicy=, NUMAMask=, AllowedMemoryNodes=, numactl or --cpuset-mems, and restart it.")
    return none_of("workloads.memory", expected, faults, fix)


def _nodes(host: Host, pid: int, own: int) -> Optional[CpuSet]:
    """The nodes to which the process is tied, or None if that is unknown. Only root can read another user's policy.

    To show a mapping's policy, the kernel walks its pages under a lock that the program needs. So this reads only the
    first mapping, and only if that is a file, and not a large heap.
    """
    allowed = re.search(r"\nMems_allowed_list:\s*(\S+)", host.get(f"/proc/{pid}/task/{pid}/status") or "")
    if allowed and own not in cpulist.parse(allowed[1]):
        return cpulist.parse(allowed[1])
    is_file = " /" in host.start_of(f"/proc/{pid}/maps", 100).partition("\n")[0]
    line = host.start_of(f"/proc/{pid}/numa_maps", 48) if is_file else ""
    policy = _POLICY.match(line)
    return cpulist.parse(policy[1].rstrip(",-") if policy else "") if line else None
