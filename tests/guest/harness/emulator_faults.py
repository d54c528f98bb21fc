"""Tells a boot that QEMU broke from one that the code under test broke. docs/testing.md describes the faults."""

import re

# A breakpoint that the kernel had already patched away, before any module loaded.
STALE_CODE = re.compile(r"int3: 0000 \[#1\].*Modules linked in:\n", re.DOTALL)
# RCU's thread sleeps on a timer that is long overdue. A busy CPU or a starved thread gives other words.
LOST_TIMER = "Possible timer handling issue on cpu="
INTERRUPTS_ON = 0x200


def on_console(text):
    if STALE_CODE.search(text):
        return "ran stale code"
    return "lost a CPU's timer" if LOST_TIMER in text else None


def in_cpus(qemu):
    """Linux never idles inside an interrupt, so such a CPU has lost the write that ends one."""
    qemu.qmp("stop")
    cpus = [cpu["cpu-index"] for cpu in qemu.qmp("query-cpus-fast")]
    stuck = [cpu for cpu in cpus if is_stuck(qemu.ask("info registers", cpu), qemu.ask("info lapic", cpu))]
    qemu.qmp("cont")
    return f"left CPU {stuck[0]} idle inside an interrupt" if stuck else None


def is_stuck(registers, apic):
    halted = re.search(r"FL=(\w+) .* HLT=1", registers)
    # A panic halts its CPUs too, but with interrupts off.
    return bool(halted and int(halted[1], 16) & INTERRUPTS_ON and re.search(r"(?m)^ISR\s+\d", apic))
