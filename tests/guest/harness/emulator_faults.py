"""Tells a boot that QEMU broke from one that the code under test broke. docs/testing.md describes the faults."""

import re

# A breakpoint that the kernel had already patched away, before any module loaded.
STALE_CODE = re.compile(r"int3: 0000 \[#1\].*Modules linked in:\n", re.DOTALL)
# A CPU that has locked up gets these words too, but is not idle.
LATE_TIMER = "Possible timer handling issue on cpu="
INTERRUPTS_ON = 0x200


def find(console, qemu):
    """What the emulator did wrong, or None."""
    if STALE_CODE.search(console):
        return "ran stale code"
    if not qemu.is_alive():
        return None
    qemu.qmp("stop")
    cpus = [cpu["cpu-index"] for cpu in qemu.qmp("query-cpus-fast")]
    apics = {cpu: qemu.ask("info lapic", cpu) for cpu in cpus if is_idle(qemu.ask("info registers", cpu))}
    qemu.qmp("cont")
    for cpu, apic in apics.items():
        # Linux never idles inside an interrupt, so the write that ends one was lost.
        if re.search(r"(?m)^ISR\s+(\S+)", apic)[1] != "(none)":
            return f"left CPU {cpu} idle inside an interrupt"
        if f"{LATE_TIMER}{cpu} " in console:
            return f"left CPU {cpu} idle with a timer overdue"
    return None


def is_idle(registers):
    """A panic halts its CPUs too, but with interrupts off."""
    flags, halted = re.search(r"FL=(\w+) .* HLT=(\d)", registers).groups()
    return halted == "1" and bool(int(flags, 16) & INTERRUPTS_ON)
