"""Checks the state of the running kernel. A boot argument can be on the command line and still do nothing."""

import re
from typing import Iterable, List, Optional, Tuple

from tuned_epyc import cmdline
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.message import ErrorText, Name, safe, say, sized
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.concerns import hugepages
from tuned_epyc.reconciler.concerns.kthreads import HIDDEN
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, PENDING, Check, Status, judged, unavailable
from tuned_epyc.verify.firmware import processor
from tuned_epyc.workloads.model import pages_by_node

_CLOCK = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
_USABLE_CLOCKS = "/sys/devices/system/clocksource/clocksource0/available_clocksource"
# When only these are usable, the kernel has marked the TSC unstable and has no hypervisor's clock to stand in for it.
_FALLBACK_CLOCKS = {"hpet", "acpi_pm", "pit", "jiffies", "refined-jiffies"}
_TIMERS = "/proc/timer_list"
# Linux 6.1 prints nohz_mode, and 6.12 prints nohz.
_NOHZ = re.compile(rb" *\.nohz(?:_mode)? *: *([0-9]+)")
_PRESSURE = {"allocstall": "direct reclaims", "compact_stall": "compaction stalls", "numa_miss": "NUMA misses"}


def checks(context: Context, pending: bool) -> List[Check]:
    late = PENDING if pending else FAILED
    found = [_tickless(context, late), _domains(context, late)]
    found += [_rcu(context, late)] if context.plan.boot_cpus("nohz_full") | context.plan.boot_cpus("rcu_nocbs") else []
    found += _boot_pages(context, late)
    return found + ([_clock(context.host)] if context.plan.profile != profiles.EDA else [])


def _same_cpus(context: Context, check_id: str, what: str, expected: CpuSet, actual: CpuSet, late: Status) -> Check:
    expected, actual = expected & context.online, actual & context.online
    texts = (say("{}: {}", what, cpus or say("no CPU")) for cpus in (expected, actual))
    fix = say("Mend boot.cmdline if it failed; else read `journalctl -k -b`.")
    return judged(check_id, expected == actual, next(texts), next(texts), fix, late)


def _tickless(context: Context, late: Status) -> Check:
    expected = context.plan.boot_cpus("nohz_full")
    if expected and not context.host.exists(CPU_FOLDER + "/nohz_full"):
        fix = say("Boot a kernel with CONFIG_NO_HZ_FULL, or accept the tick with boot_args_drop = nohz_full rcu_nocbs")
        actual = say("this kernel lacks CONFIG_NO_HZ_FULL")
        return Check("kernel.nohz_full", FAILED, say("tickless: {}", expected), actual, fix)
    listed = _same_cpus(context, "kernel.nohz_full", say("tickless"), expected, context.host.cpus("nohz_full"), late)
    return _tick_stops(context.host, listed, late) if expected and listed.status == PASSED else listed


def _tick_stops(host: Host, listed: Check, late: Status) -> Check:
    """The kernel lists the CPUs of nohz_full even when it can never stop their tick."""
    clocks = set((host.get(_USABLE_CLOCKS) or "").split())
    if clocks and clocks <= _FALLBACK_CLOCKS:
        actual = say("the tick runs on every CPU, because the kernel has marked the TSC unstable")
        fix = say("Find the cause with `journalctl -k -b | grep -i tsc`, and reboot without notsc or tsc=unstable.")
        return listed._replace(status=late, actual=actual, fix=fix)
    try:
        mode = _nohz_mode(host)
    except PermissionError:
        return unavailable(listed.id, listed.expected, say("only root can read it"))
    except OSError as error:
        return unavailable(listed.id, listed.expected, say("{}: {}", safe(_TIMERS), ErrorText(error.strerror)))
    if mode is None:
        return unavailable(listed.id, listed.expected, say("{} does not show whether the tick can stop", safe(_TIMERS)))
    fix = say("Take nohz=off out of the boot arguments, and reboot.")
    actual = say("the tick runs on every CPU, because the kernel's tickless mode is off")
    return listed if mode else judged(listed.id, False, listed.expected, actual, fix, late)


def _nohz_mode(host: Host) -> Optional[int]:
    """The boot CPU's mode, which all CPUs share. It is 0 if the tick cannot stop.

    To print a CPU, the kernel takes the lock of that CPU's timers. Small reads keep it from going on to the next CPU.
    """
    with open(host.path(_TIMERS), "rb", buffering=128) as lines:
        for line in lines:
            match = _NOHZ.match(line)
            if match or line.startswith(b"jiffies:"):  # This line ends a CPU's part.
                return int(match.group(1)) if match else None
    return None


def _domains(context: Context, late: Status) -> Check:
    what, expected = say("not load-balanced"), context.plan.boot_cpus("isolcpus", "domain")
    if not expected and not context.host.exists(CPU_FOLDER + "/isolated"):
        return unavailable("kernel.domains", what + say(": no CPU"), say("the kernel does not list isolated CPUs"))
    return _same_cpus(context, "kernel.domains", what, expected, context.host.cpus("isolated"), late)


def _rcu(context: Context, late: Status) -> Check:
    """No kernel file lists the offloaded CPUs, but each offloaded CPU must have an rcuo thread."""
    expected = context.plan.boot_cpus("nohz_full") | context.plan.boot_cpus("rcu_nocbs")
    names = [task.name for task in context.seen.processes if task.is_kernel]
    wanted = say("RCU offloaded: {}", expected)
    if not names:
        return unavailable("kernel.rcu_nocbs", wanted, HIDDEN)
    threads = frozenset(int(name.partition("/")[2]) for name in names if re.fullmatch(r"rcuo[ps]/[0-9]+", name))
    # A thread alone proves nothing: newer kernels start rcuo threads for all CPUs once any CPU is offloaded.
    booted = context.plan._replace(boot_args=tuple(cmdline.for_kernel(context.host.command_line())))
    try:
        asked = booted.boot_cpus("rcu_nocbs") | context.host.cpus("nohz_full")
    except UserError:
        # The kernel also accepts 2-N. No plan has such a list, so boot.cmdline reports the argument.
        return unavailable("kernel.rcu_nocbs", wanted, say("the running kernel's rcu_nocbs is not a plain CPU list"))
    return _same_cpus(context, "kernel.rcu_nocbs", say("RCU offloaded"), expected, threads & asked, late)


def _boot_pages(context: Context, late: Status) -> List[Check]:
    pages = context.plan.hugepages
    if not pages or not pages.at_boot:
        return []
    added = pages_by_node(None, context.workloads.placement.workloads)  # workloads.hugepages checks these.
    found = []
    for node, planned in pages.pages:
        count = int(context.host.get(hugepages.path_of(node, pages.page_bytes)) or 0)
        found.append((node, max(count - added.get(node, 0), min(count, planned))))
    expected = say("pages of {}: {}", sized(pages.page_bytes), _on_nodes(pages.pages))
    # When the pages do not divide evenly, the kernel chooses which nodes get an extra page.
    good = sorted(count for _, count in found) == sorted(count for _, count in pages.pages)
    fix = say("Reboot. If pages are still missing, ask for fewer in hugepages.")
    return [judged("memory.hugepages", good, expected, _on_nodes(found), fix, late)]


def _on_nodes(pages: Iterable[Tuple[int, int]]) -> str:
    return say(", ").join(say("{} on node {}", count, node) for node, count in pages)


def _clock(host: Host) -> Check:
    actual = Name(host.get(_CLOCK) or "")
    if not actual:
        return unavailable("kernel.clocksource", say("tsc"), say("the kernel does not show its clock source"))
    fix = say("Look for the cause in `journalctl -k -b | grep -i tsc`, or run `echo tsc > {}`.", safe(_CLOCK))
    if processor.has_feature(host, processor.HYPERVISOR):
        good = actual in ("tsc", "kvm-clock")
        return judged("kernel.clocksource", good, say("tsc or kvm-clock"), actual, fix, ADVICE)
    return judged("kernel.clocksource", actual == "tsc", say("tsc"), actual, fix)


def memory_pressure(host: Host, plan: Plan) -> List[Check]:
    if plan.profile != profiles.HPC:
        return []
    counters = [line.split() for line in host.read("/proc/vmstat").splitlines()]
    if not any(name.startswith(tuple(_PRESSURE)) for name, _ in counters):
        return [unavailable("memory.pressure", say("no memory pressure"), say("/proc/vmstat does not count its signs"))]
    totals = {label: sum(int(n) for name, n in counters if name.startswith(sign)) for sign, label in _PRESSURE.items()}
    actual = say(", ").join(say("{} {}", total, safe(label)) for label, total in totals.items()) + say(" since boot")
    fix = say("Fit each rank in its node's memory, and drop caches between jobs with the Slurm epilog.")
    check = judged("memory.pressure", not any(totals.values()), say("no memory pressure"), actual, fix, ADVICE)
    return [check._replace(stays_advice=True)]
