"""Confines the system's own services by cpuset. Guests and workloads live in other slices, and so inherit nothing."""

from typing import List, Optional

from tuned_epyc import cpulist
from tuned_epyc.bootloader import boot_record
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import cgroups, systemd
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, say
from tuned_epyc.owners import isolation
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns import pins
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want

CGROUPS = cgroups.MOUNT


class SliceKnob(Knob):
    kind = "allowed-cpus"
    is_atomic = False

    def read(self, host: Host) -> Optional[str]:
        unit = self.arguments[0]
        if host.exists(f"{CGROUPS}/{unit}"):
            cpus = cpulist.parse(host.read_if_present(f"{CGROUPS}/{unit}/cpuset.cpus") or "")
        else:
            cpus = cpulist.parse(systemd.show(host, [unit], "AllowedCPUs")[0]["AllowedCPUs"])
        return _value(host, cpus)

    def write(self, host: Host, value: str) -> None:
        with pins.kept(host):
            # The kernel will not empty a cpuset that has tasks, and systemd only logs the error. So widen it first.
            for cpus in [value] if value else [cpulist.to_text(host.cpus("possible")), ""]:
                self.allow(host, cpus)

    def allow(self, host: Host, cpus: str) -> None:
        """Waits for the cpuset, since systemd writes to the cgroup only after systemctl has returned."""
        systemd.control(host, "set-property", "--runtime", self.arguments[0], f"AllowedCPUs={cpus}")
        for _ in range(100):
            if self.read(host) == _value(host, cpulist.parse(cpus)):
                systemd.show(host, self.arguments[:1])  # When systemd next answers, it has updated other cgroups too.
                return
            host.sleep(0.1)
        raise OSError("the kernel did not take the cpuset; see `journalctl -b _PID=1`")

    def show(self, value: str) -> str:
        return say("CPUs {}", cpulist.parse(value)) if value else say("all CPUs")


def _value(host: Host, cpus: CpuSet) -> str:
    return "" if cpus >= host.cpus("possible") else cpulist.to_text(cpus)


def is_unified(host: Host) -> bool:
    return "cpuset" in (host.get(CGROUPS + "/cgroup.controllers") or "").split()


def state(context: Context) -> List[Statement]:
    plan = context.plan
    if not plan.is_dynamic and (plan.profile != profiles.KVM_HOST or not plan.isolated):
        return []
    expected = say("host services {}", context.on_housekeeping)
    if not is_unified(context.host):
        return [Statement("services.confined", expected, [], say("it needs cgroup v2 with the cpuset controller"))]
    if plan.is_dynamic and not isolation.has_partitions(context.host, plan):
        reason = say("the host booted with isolation = boot, and keeps to that until the next boot")
        return [Statement("services.confined", expected, [], reason)]
    if _has_old_affinity(context) and not any(key[0] == SliceKnob.kind for key in context.entries):
        reason = say("the host booted with epyc-lowlatency's CPU affinity; reboot to confine services")
        return [Statement("services.confined", expected, [], reason)]
    return [Statement("services.confined", expected, context.each(lambda unit: _want(context, unit), cgroups.CONFINED))]


def _has_old_affinity(context: Context) -> bool:
    """Whether services still have the affinity that epyc-lowlatency's boot argument gave them. A cpuset would replace
    that affinity for good, and a switch back to epyc-lowlatency would then leave them on all CPUs."""
    leaving = boot_record.still_running(context.host) - set(boot_record.read(context.host).arguments)
    return any(argument.startswith("systemd.cpu_affinity=") for argument in leaving)


def _want(context: Context, unit: str) -> Want:
    # With isolation = dynamic, a CPU that has just joined housekeeping runs services at once, though it is tickless.
    target = context.plan.housekeeping & context.online if context.plan.is_dynamic else context.targets
    knob = SliceKnob(unit)
    actual = knob.read(context.host) or ""
    complies = bool(actual) and context.is_placed(knob, actual, cpulist.parse(actual), target)
    losers = "" if complies else say(", ").join(_losers(context, unit, target))
    lost = losers and say("these tasks lose their pinning, since {} may not use their CPUs: {}", Name(unit), losers)
    return Want(knob, actual, complies, [cpulist.to_text(target)], lost)


def _losers(context: Context, unit: str, target: CpuSet) -> List[str]:
    inside = (pin for pin in pins.find(context.host, context.seen.processes) if cgroups.top_of(pin.cgroup) == unit)
    # A mask that includes the boot CPU is no pin: the task inherited it from the boot arguments of another profile.
    lost = (pin for pin in inside if not pin.cpus <= target and context.plan.topology.boot_cpu not in pin.cpus)
    return [say("{} (pid {}, CPUs {})", Name(pin.task.name), pin.task.tid, pin.cpus) for pin in lost]
