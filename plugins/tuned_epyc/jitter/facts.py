"""How a CPU is set up at present. A remedy is given only if these facts show that it would change something."""

import os
from typing import Dict, FrozenSet, List, NamedTuple, Optional

from tuned_epyc import cmdline, cpulist
from tuned_epyc.bridge import published
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host import cgroups, interrupts
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler.concerns.scheduler import FAIR_SERVER

_MCE = "/sys/devices/system/machinecheck/machinecheck0"


class Facts(NamedTuple):
    """The defaults describe an isolated CPU under epyc-lowlatency."""

    planned: bool = True  # The plan in force isolates the CPU, so `epyc-tune apply` clears it.
    tickless: bool = True
    offloads_rcu: bool = True
    balanced: bool = False
    fair_server: Optional[bool] = False  # None if debugfs cannot be read.
    migrates_timers: bool = True
    checks_tsc: bool = False
    polls_machine_checks: bool = True
    nmi_watchdog: bool = False
    seldom_folds_statistics: bool = True
    page_movers: FrozenSet[str] = frozenset()  # The features that move or unmap a process's pages, and are on.
    managed_irqs: FrozenSet[str] = frozenset()


def read(host: Host, cpus: CpuSet) -> Dict[int, Facts]:
    plan, words = published.read_plan(host), cmdline.for_kernel(cmdline.split(host.get("/proc/cmdline") or ""))
    tickless, unbalanced = host.cpus("nohz_full"), cgroups.unbalanced(host)
    # The kernel offloads the RCU callbacks of every nohz_full CPU, whether or not rcu_nocbs names it.
    offloaded = tickless | _rcu_nocbs(words, cpus)
    irqs = (name for name in host.names("/proc/irq") if name.isdigit())
    machine = Facts(
        migrates_timers=host.get("/proc/sys/kernel/timer_migration") != "0",
        checks_tsc=not {"tsc=nowatchdog", "tsc=reliable"} & set(words),
        polls_machine_checks=host.get(f"{_MCE}/ignore_ce") == "0" and host.get(f"{_MCE}/check_interval") != "0",
        nmi_watchdog=host.get("/proc/sys/kernel/nmi_watchdog") == "1",
        seldom_folds_statistics=int(host.get("/proc/sys/vm/stat_interval") or 1) >= 3600,
        page_movers=_page_movers(host),
        managed_irqs=frozenset(name for name in irqs if interrupts.is_read_only(host, int(name))),
    )
    return {
        cpu: machine._replace(
            planned=plan is not None and cpu in plan.isolated,
            tickless=cpu in tickless,
            offloads_rcu=cpu in offloaded,
            balanced=cpu not in unbalanced,
            fair_server=fair_server(host, cpu),
        )
        for cpu in cpus
    }


def _rcu_nocbs(words: List[str], cpus: CpuSet) -> CpuSet:
    lists = [word.partition("=")[2] for word in words if word.startswith("rcu_nocbs=")]
    try:
        return cpulist.parse(lists[-1]) if lists else NO_CPUS
    except UserError:
        return cpus  # The kernel also takes forms such as `all` and `4-N`.


def _page_movers(host: Host) -> FrozenSet[str]:
    huge_pages = host.get("/sys/kernel/mm/transparent_hugepage/enabled") or "[never]"
    is_on = {
        "transparent huge pages": "[never]" not in huge_pages,
        "KSM": host.get("/sys/kernel/mm/ksm/run") == "1",
        "NUMA balancing": host.get("/proc/sys/kernel/numa_balancing") not in (None, "0"),
        "swap": "\n" in (host.get("/proc/swaps") or ""),
    }
    return frozenset(name for name, value in is_on.items() if value)


def fair_server(host: Host, cpu: int) -> Optional[bool]:
    """Whether the fair server is on for the CPU. None if unknown: without root or debugfs, or under lockdown."""
    runtime = host.get(f"{FAIR_SERVER}/cpu{cpu}/runtime")
    if runtime is not None:
        return runtime != "0"
    return False if host.exists(os.path.dirname(FAIR_SERVER)) and not host.exists(FAIR_SERVER) else None
