"""Device interrupts. Nothing here reads /proc/interrupts, which is tens of megabytes on a large host."""

import fnmatch
import os
import re
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host.system import Host
from tuned_epyc.message import as_names, say

_PCI = "/sys/bus/pci/devices"
_LONGEST_PATTERN = 256  # A longer pattern is a mistake, and fnmatch can take minutes to compile it.


class Irq(NamedTuple):
    number: int
    name: str  # The names of its handlers, joined by commas.
    device: str  # A PCI address, or empty.
    driver: str

    def __str__(self) -> str:
        return say("IRQ {} ({})", self.number, as_names(" ".join(filter(None, [self.name, self.device]))))

    def matches(self, patterns: Iterable[str]) -> bool:
        names = [*self.name.split(","), self.driver, self.device]
        return any(_fits(name, pattern) for pattern in patterns for name in names if name)


def _fits(name: str, pattern: str) -> bool:
    try:
        return len(pattern) <= _LONGEST_PATTERN and fnmatch.fnmatchcase(name, pattern)
    except re.error:  # Before Python 3.10, a backward range in irq_keep, such as [8-15], raises this.
        return False


def active(host: Host) -> List[Irq]:
    """The IRQs that have a handler. Any other IRQ gets the default mask when a driver starts it."""
    owners = _owners(host)
    numbers = sorted(int(entry) for entry in host.names("/proc/irq") if entry.isdigit())
    named = ((number, host.get(name_path(number))) for number in numbers)
    return [Irq(number, handlers, *owners.get(number, ("", ""))) for number, handlers in named if handlers]


def name_path(number: int) -> str:
    return f"/sys/kernel/irq/{number}/actions"


def _owners(host: Host) -> Dict[int, Tuple[str, str]]:
    owners = {}
    for folder in host.glob(_PCI + "/*/msi_irqs"):
        device = os.path.dirname(folder)
        link = host.path(device + "/driver")
        driver = os.path.basename(os.path.realpath(link)) if os.path.exists(link) else ""
        owners.update({int(number): (os.path.basename(device), driver) for number in host.names(folder)})
    return owners


def of_device(host: Host, address: str) -> List[int]:
    """A PCI device's MSI vectors or, without any, its legacy (INTx) line. The line is 0 if the device has none."""
    if address not in host.names(_PCI):
        return []
    folder = f"{_PCI}/{address}"
    numbers = host.names(folder + "/msi_irqs") or [host.get(folder + "/irq") or "0"]
    return [int(number) for number in numbers if number != "0"]


def affinity_path(number: int) -> str:
    return f"/proc/irq/{number}/smp_affinity_list"


def effective(host: Host, number: int) -> Optional[CpuSet]:
    text = host.get(f"/proc/irq/{number}/effective_affinity_list")
    return None if text is None else cpulist.parse(text)


def node(host: Host, number: int) -> int:
    """The NUMA node of the IRQ's device, or -1 if the firmware does not say."""
    return int(host.get(f"/proc/irq/{number}/node") or -1)


def counts(host: Host, number: int) -> Dict[int, int]:
    """How often the IRQ has fired on each CPU."""
    text = host.get(f"/sys/kernel/irq/{number}/per_cpu_count") or ""
    possible = sorted(host.cpus("possible"))
    return {cpu: int(count) for cpu, count in zip(possible, text.split(",")) if count}


def is_read_only(host: Host, number: int) -> bool:
    """Newer kernels make the affinity file read-only if users cannot move the IRQ."""
    try:
        return not os.stat(host.path(affinity_path(number))).st_mode & 0o200
    except OSError:
        return False
