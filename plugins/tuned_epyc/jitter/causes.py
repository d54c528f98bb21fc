"""Turns what the kernel counted on a CPU into causes, each with its remedy."""

import re
from typing import Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc.jitter import counters
from tuned_epyc.jitter.result import IRQ, SOFTIRQ, TASK, UNEXPLAINED, Cause
from tuned_epyc.jitter.switches import Visits


class Evidence(NamedTuple):
    seconds: float
    interruptions: int
    irqs: Dict[str, int]
    descriptions: Dict[str, str]  # The description in /proc/interrupts of each row in irqs.
    softirqs: Dict[str, int]
    tasks: Dict[str, Visits]
    preemptions: int
    tickless: bool
    fair_server: Optional[bool]  # Whether the fair server is on; None if debugfs cannot be read.


# Timer interrupts per second. The slowest tick runs at 100 Hz, and the fair server's timer at 1 Hz or more.
_TICK_RATE, _RARE_RATE = 20, 0.5

_DEVICE = (
    "Run `epyc-tune apply` to move the IRQ, and check irq_keep. An IRQ that the kernel manages (an NVMe or virtio "
    "queue) cannot move: do that I/O from a housekeeping CPU."
)
_MACHINE_CHECK = "Look for hardware errors in `journalctl -k`. boot_args_add = mce=ignore_ce silences corrected ones."
_NMI = "Stop perf and other profilers, and check that kernel.nmi_watchdog is 0."
_IRQS = {
    "CAL": (
        "function call from another CPU",
        "Avoid loading modules, tracing, BPF, starting perf, reading MSRs and changing sysctls while the workload "
        "runs: each of these interrupts every CPU.",
    ),
    "TLB": ("TLB shootdown", "Stop memory from being moved or unmapped: THP, KSM, NUMA balancing, compaction, swap."),
    "RES": ("rescheduling request", "A task woke up on this CPU: keep other tasks and kernel work off it."),
    "IWI": ("IRQ work", "The kernel uses IRQ work to restart the tick: look for a second task, perf or a CPU timer."),
    "NMI": ("non-maskable interrupt", _NMI),
    "PMI": ("performance counter", _NMI),
    "MCP": ("machine check poll", "boot_args_add = mce=ignore_ce stops the poll, and the log of corrected errors."),
    "MCE": ("machine check", _MACHINE_CHECK),
    "THR": ("error threshold", _MACHINE_CHECK),
    "DFR": ("deferred error", _MACHINE_CHECK),
    "TRM": ("thermal event", "Check the cooling and the power limit."),
    "HYP": ("hypervisor callback", "Give this vCPU a host CPU of its own, and lock the guest's memory."),
}
_NETWORK = "Keep the NIC's IRQs, and its rps_cpus and xps_cpus masks, on housekeeping CPUs."
_SOFTIRQS = {
    "NET_RX": _NETWORK,
    "NET_TX": _NETWORK,
    "BLOCK": "Do disk I/O from a housekeeping CPU.",
    "TIMER": "The local timer raises this softirq. Check that kernel.timer_migration is 1.",
    "SCHED": "The tick and load balancing raise this softirq: use epyc-lowlatency with load_balance = false.",
    "RCU": "The tick raises this softirq. Put the CPU in rcu_nocbs, as epyc-lowlatency does.",
}
_USER_TASK = "Pin the task to housekeeping CPUs, with taskset or CPUAffinity= in its unit."
_KERNEL_THREADS = {
    "kworker/u": "Unbound kernel work: `epyc-tune apply` keeps it on housekeeping CPUs.",
    "kworker/": "Kernel work queued for this CPU; the trace event workqueue:workqueue_queue_work shows who queued it.",
    "ksoftirqd/": "Deferred softirqs: remove the interrupt that raises them.",
    "migration/": "A task was moved, or all CPUs were stopped: avoid affinity changes, CPU hotplug and module loads.",
    "irq/": _DEVICE,
    **dict.fromkeys(
        ("rcu", "kswapd", "kcompactd", "khugepaged", "ksmd", "jbd2/"),
        "A movable kernel thread: `epyc-tune apply` keeps it on housekeeping CPUs.",
    ),
}
_FIRMWARE = (
    "Check the firmware settings that `epyc-verify` lists, and keep the SMT sibling idle. In a guest, give each vCPU "
    "a host CPU of its own."
)


def explain(seen: Evidence) -> List[Cause]:
    # The kernel counts a TLB shootdown under CAL too. Subtract it there, since shootdowns have their own remedy.
    irqs = {**seen.irqs, "CAL": seen.irqs.get("CAL", 0) - seen.irqs.get("TLB", 0)}
    causes = [_irq(row, seen.descriptions[row], count, seen) for row, count in irqs.items() if count > 0]
    causes += _tasks(seen)
    causes += [
        Cause(SOFTIRQ, row, f"softirq {row}", n, None, _SOFTIRQS.get(row, "")) for row, n in seen.softirqs.items()
    ]
    # A softirq or task gets the CPU only after an interrupt, so only interrupts count as explaining a gap.
    left = seen.interruptions - counters.total(seen.irqs)
    if left > 0:
        causes.append(Cause(UNEXPLAINED, "", "unexplained (firmware or hypervisor)", left, None, _FIRMWARE))
    return sorted(causes, key=lambda cause: (-cause.times, cause.name))


def _irq(row: str, description: str, count: int, seen: Evidence) -> Cause:
    if row == "LOC":
        name, remedy = _timer(count / max(seen.seconds, 1e-9), seen)
    elif row.isdigit():
        name, remedy = f"IRQ {row} ({_device(description)})", _DEVICE
    else:
        name, remedy = _IRQS.get(row, (description or row, ""))
    return Cause(IRQ, row, name, count, None, remedy)


def _device(description: str) -> str:
    """The device's name, without the interrupt chip and trigger type that precede it in /proc/interrupts."""
    return re.split(r"-(?:edge|fasteoi|level) ", description, maxsplit=1)[-1]


def _timer(rate: float, seen: Evidence) -> Tuple[str, str]:
    if not seen.tickless:
        return "local timer: the tick", "The CPU is not in nohz_full: isolate it with epyc-lowlatency, and reboot."
    server = {
        True: "The fair server is on for this CPU: set fair_server = off. ",
        None: "If the kernel has the fair server (debugfs cannot be read), set fair_server = off. ",
        False: "",
    }[seen.fair_server]
    if rate >= _TICK_RATE:
        return "local timer: the tick was restarted", server + (
            "The tick runs while a second task is runnable, and for perf sampling, a CPU-time limit or timer, "
            "a cgroup CPU quota, or an unstable TSC. Remove whichever applies."
        )
    if rate >= _RARE_RATE:
        return "local timer", server + "The tick may have run for a moment; /proc/timer_list shows the CPU's timers."
    return "local timer: rare", server + (
        "Likely the machine check poll or a check of the TSC. mce=ignore_ce and tsc=reliable stop them, at a cost: "
        "see docs/jitter.md."
    )


def _tasks(seen: Evidence) -> List[Cause]:
    if seen.preemptions and not seen.tasks:
        return [Cause(TASK, "", "tasks, not named", seen.preemptions, None, "Keep other tasks off this CPU.")]
    return [Cause(TASK, name, f"task {name}", *visits, _task_remedy(name)) for name, visits in seen.tasks.items()]


def _task_remedy(name: str) -> str:
    return next((remedy for prefix, remedy in _KERNEL_THREADS.items() if name.startswith(prefix)), _USER_TASK)
