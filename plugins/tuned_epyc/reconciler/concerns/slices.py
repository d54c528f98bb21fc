"""Confines a hypervisor's own services by cpuset. Guests live in other slices, and so inherit nothing."""

import signal
from typing import Iterator, List, NamedTuple, Optional

from tuned_epyc import cpulist
from tuned_epyc.bootloader import boot_record
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import cgroups, systemd, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want

CGROUPS = cgroups.MOUNT


class Pin(NamedTuple):
    task: Task
    cgroup: str
    cpus: CpuSet


class SliceKnob(Knob):
    kind = "allowed-cpus"
    is_atomic = False

    def read(self, host: Host) -> Optional[str]:
        unit = self.arguments[0]
        if host.exists(f"{CGROUPS}/{unit}"):
            cpus = cpulist.parse(host.read_if_present(f"{CGROUPS}/{unit}/cpuset.cpus") or "")
        else:
            cpus = cpulist.parse(systemd.show(host, [unit], "AllowedCPUs")[0]["AllowedCPUs"])
        return "" if cpus >= host.cpus("possible") else cpulist.to_text(cpus)

    def write(self, host: Host, value: str) -> None:
        """Holds off the SIGTERM of a restart of the unit, because only this process knows the pins to put back."""
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            self._confine(host, value)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _confine(self, host: Host, value: str) -> None:
        """Before Linux 6.2 any change of cpusets resets the masks of the tasks in them, so pins are put back."""
        pins = list(_pins(host, tasks.processes(host)))
        # The kernel will not empty a cpuset that has tasks, and systemd only logs the error. So widen the cpuset first.
        for cpus in [value] if value else [cpulist.to_text(host.cpus("possible")), ""]:
            systemd.control(host, "set-property", "--runtime", self.arguments[0], f"AllowedCPUs={cpus}")
            self._wait_for(host, value)
        systemd.show(host, self.arguments[:1])  # When systemd next answers, it has updated the other cgroups too.
        for pin in pins:
            _pin_again(host, pin)

    def _wait_for(self, host: Host, value: str) -> None:
        """systemd writes to the cgroup only after systemctl has returned."""
        for _ in range(100):
            if self.read(host) == value:
                return
            host.sleep(0.1)
        raise OSError("the kernel did not take the cpuset; see `journalctl -b _PID=1`")

    def show(self, value: str) -> str:
        return f"CPUs {value}" if value else "all CPUs"


def is_unified(host: Host) -> bool:
    return "cpuset" in (host.get(CGROUPS + "/cgroup.controllers") or "").split()


def state(context: Context) -> List[Statement]:
    if context.plan.profile != profiles.KVM_HOST or not context.plan.isolated:
        return []
    expected = f"host services {context.on_housekeeping}"
    if not is_unified(context.host):
        return [Statement("services.confined", expected, [], "it needs cgroup v2 with the cpuset controller")]
    if _has_old_affinity(context) and not any(key[0] == SliceKnob.kind for key in context.entries):
        reason = "the host booted with epyc-lowlatency's CPU affinity; reboot to confine services"
        return [Statement("services.confined", expected, [], reason)]
    return [Statement("services.confined", expected, context.each(lambda unit: _want(context, unit), cgroups.CONFINED))]


def _has_old_affinity(context: Context) -> bool:
    """Whether services still have the affinity that epyc-lowlatency's boot argument gave them. A cpuset would replace
    that affinity for good, and a switch back to epyc-lowlatency would then leave them on all CPUs."""
    leaving = boot_record.still_running(context.host) - set(boot_record.read(context.host).arguments)
    return any(argument.startswith("systemd.cpu_affinity=") for argument in leaving)


def _want(context: Context, unit: str) -> Want:
    knob = SliceKnob(unit)
    actual = knob.read(context.host) or ""
    complies = bool(actual) and context.is_placed(knob, actual, cpulist.parse(actual), context.targets)
    losers = [] if complies else _losers(context, unit)
    note = f"these tasks lose their pinning, since {unit} may not use their CPUs: {', '.join(losers)}" if losers else ""
    return Want(knob, actual, complies, [cpulist.to_text(context.targets)], note)


def _losers(context: Context, unit: str) -> List[str]:
    inside = (pin for pin in _pins(context.host, context.processes) if pin.cgroup.split("/")[1] == unit)
    # A mask that includes the boot CPU is no pin: the task inherited it from the boot arguments of another profile.
    lost = (pin for pin in inside if not pin.cpus <= context.targets and context.plan.topology.boot_cpu not in pin.cpus)
    return [f"{pin.task.name} (pid {pin.task.tid}, CPUs {cpulist.to_text(pin.cpus)})" for pin in lost]


def _pins(host: Host, processes: List[Task]) -> Iterator[Pin]:
    """Finds the pinned threads: user threads that may run on fewer CPUs than their cgroup allows."""
    online = host.cpus("online")
    for pid, tid, mask in tasks.user_masks(host, processes):
        if not mask >= online:
            cgroup, task = tasks.cgroup(host, pid, tid), tasks.read(host, pid, tid)
            if task and not mask >= cgroups.effective_cpus(host, cgroup):
                yield Pin(task, cgroup, mask)


def _pin_again(host: Host, pin: Pin) -> None:
    pid, tid = pin.task.pid, pin.task.tid
    now, permitted = tasks.read(host, pid, tid), cgroups.effective_cpus(host, pin.cgroup)
    kept = pin.cpus & permitted
    was_reset = now and now.started == pin.task.started and tasks.allowed(host, pid, tid) == permitted
    if was_reset and kept and kept != permitted:
        try:
            host.set_affinity(tid, kept)
        except OSError:
            pass  # The thread has ended, or only the kernel may set its mask.
