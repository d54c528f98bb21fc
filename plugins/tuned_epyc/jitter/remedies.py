"""What to do about each kind of interruption. A remedy omits steps that are already done or impossible."""

from typing import Container

from tuned_epyc.jitter.facts import Facts
from tuned_epyc.jitter.switches import TaskKind

FIRMWARE = (
    "Check the firmware settings that `epyc-verify` lists, and keep the SMT sibling idle. In a guest, give each vCPU "
    "a host CPU of its own."
)
RESTARTED_TICK = (
    "The tick runs while a second task is runnable, and for perf sampling, a CPU-time limit or timer, "
    "a cgroup CPU quota, or an unstable TSC. `--blame` shows which."
)
OWN_TIMERS = "A workload's own sleeps and timeouts do this, and so does a restarted tick. `--blame` shows which."
MACHINE_CHECK_POLL = "boot_args_add = mce=ignore_ce stops the poll, and the log of corrected errors."
TSC_CHECK = "tsc=nowatchdog stops the kernel's checks of the TSC."
STOP_PROFILERS = "Stop perf and other profilers."
WHOSE_TIMER = "`--blame` shows whose timer it is."

_ISOLATE = "Use a CPU that epyc-lowlatency isolates."
_IRQS = {
    "CAL": "Loading modules, tracing, BPF, starting perf and reading MSRs all do this. `--blame` names the sender.",
    "RES": "A task woke up on this CPU. `--blame` names the task that woke it.",
    "IWI": "The kernel uses IRQ work to restart the tick: look for a second task, perf or a CPU timer.",
    "MCP": MACHINE_CHECK_POLL,
    **dict.fromkeys(("MCE", "THR", "DFR"), "Look for hardware errors in `journalctl -k`."),
    "TRM": "Check the cooling and the power limit.",
    "HYP": "Give this vCPU a host CPU of its own, and lock the guest's memory.",
}
_MANAGED = "An IRQ that the kernel manages (an NVMe or virtio queue) cannot move: do that I/O from a housekeeping CPU."
_BALANCED = "The scheduler balances this CPU: use epyc-lowlatency with load_balance = false."
_NETWORK = "Keep the NIC's IRQs, and its rps_cpus and xps_cpus masks, on housekeeping CPUs."
_PER_CPU_THREADS = {
    "kworker/": "Kernel work was queued for this CPU. `--blame` shows who queued it.",
    "ksoftirqd/": "Deferred softirqs: remove the interrupt that raises them.",
    "migration/": "A task was moved, or all CPUs were stopped: avoid affinity changes, CPU hotplug and module loads.",
    "cpuhp/": "The kernel runs this thread for CPU hotplug, and when a driver loads or unloads. Do that at boot.",
    "irq/": "The thread follows its IRQ, so move the IRQ.",
}


def irq(row: str, facts: Facts) -> str:
    if row in facts.managed_irqs:
        return _MANAGED
    if row.isdigit():
        move = "Run `epyc-tune apply` to move the IRQ, and check irq_keep." if facts.planned else _ISOLATE
        return f"{move} {_MANAGED}"
    if row in ("NMI", "PMI"):
        return f"{STOP_PROFILERS} Set kernel.nmi_watchdog to 0." if facts.nmi_watchdog else STOP_PROFILERS
    if row == "TLB":
        movers = f" Turn off {', '.join(sorted(facts.page_movers))}." if facts.page_movers else ""
        return f"The process's memory was unmapped or moved. `--blame` shows by whom.{movers}"
    return _IRQS.get(row, "")


def softirq(row: str, facts: Facts) -> str:
    return {
        "NET_RX": _NETWORK,
        "NET_TX": _NETWORK,
        "BLOCK": "Do disk I/O from a housekeeping CPU.",
        "TIMER": "" if facts.migrates_timers else "Set kernel.timer_migration to 1.",
        "SCHED": _BALANCED if facts.balanced else "",
        "RCU": "" if facts.offloads_rcu else "Put the CPU in rcu_nocbs, as epyc-lowlatency does.",
    }.get(row, "")


def tick(facts: Facts) -> str:
    if facts.planned:
        return "The CPU is not in nohz_full. `epyc-verify` says whether a reboot is pending, or the profile omits it."
    return f"The CPU is not in nohz_full. {_ISOLATE}"


def fair_server(facts: Facts) -> str:
    """The first step against any timer interrupt on a tickless CPU."""
    if facts.fair_server is None:
        return "If the kernel has the fair server (debugfs cannot be read), set fair_server = off. "
    return "The fair server is on for this CPU: set fair_server = off. " if facts.fair_server else ""


def rare_timer(facts: Facts, risen: Container[str]) -> str:
    """`risen` holds the rows of /proc/interrupts that rose."""
    applies = {MACHINE_CHECK_POLL: "MCP" in risen, TSC_CHECK: facts.checks_tsc}
    return " ".join(remedy for remedy in applies if applies[remedy]) or WHOSE_TIMER


def timer_limit(facts: Facts) -> str:
    """The APIC timer counts 31 bits, so a distant timer takes several interrupts to reach."""
    if not facts.polls_machine_checks:
        return "It cannot wait for a distant timer in one step. /proc/timer_list shows the CPU's timers."
    return f"It cannot wait for the next machine check poll in one step. {MACHINE_CHECK_POLL}"


def is_done(reason_id: str, facts: Facts) -> bool:
    """Whether the usual remedy for one of blame's reasons is in force already."""
    return {"vmstat": facts.seldom_folds_statistics, "deadline-timer": facts.fair_server is False}.get(reason_id, False)


def task(name: str, kind: TaskKind, facts: Facts) -> str:
    if kind is TaskKind.USER:
        return "Pin the task to housekeeping CPUs, with taskset or CPUAffinity= in its unit."
    if kind is TaskKind.PINNED:
        return "The task was put here on purpose. If it is your workload, `--watch` measures without competing with it."
    if (kind is TaskKind.KERNEL and not name.startswith("irq/")) or name.startswith("kworker/u"):
        return "`epyc-tune apply` moves this kernel thread to housekeeping CPUs." if facts.planned else _ISOLATE
    return next((remedy for prefix, remedy in _PER_CPU_THREADS.items() if name.startswith(prefix)), "")
