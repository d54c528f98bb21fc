"""The words that a report may hold. Each is public, because this package or the kernel has it in its source."""

import ast
import errno
import functools
import os
import re
from pathlib import Path
from typing import FrozenSet, Iterator

from tuned_epyc.host.nics import Channels
from tuned_epyc.planning import kernel_args
from tuned_epyc.planning.settings import Settings

# The kernel arguments that stay. Any other argument's name could be a piece of a quoted secret.
TUNING_ARGUMENTS = (
    *kernel_args.ISOLATING,
    *kernel_args.HUGE_PAGES,
    *("amd_iommu", "amd_pstate", "audit", "clocksource", "cpufreq.default_governor", "cpuidle.off", "idle", "iommu"),
    *("iommu.passthrough", "kvm_amd.avic", "kvm_amd.npt", "kvm_amd.sev", "kvm_amd.sev_es", "kvm_amd.sev_snp", "mce"),
    *("mem_encrypt", "mitigations", "nmi_watchdog", "nohz", "nosmt", "nosoftlockup", "notsc", "nowatchdog", "pci"),
    *("numa_balancing", "pcie_aspm", "pcie_aspm.policy", "preempt", "processor.max_cstate", "quiet", "rcu_nocb_poll"),
    *("selinux", "skew_tick", "systemd.unified_cgroup_hierarchy", "threadirqs", "transparent_hugepage", "tsc"),
)

_LIBRARY = Path(__file__).parents[2]
# The parts of the library whose messages reach a report.
_SPEAKERS = (
    *("", "bootloader", "bridge", "host", "machine", "owners", "planning", "reconciler", "reconciler/concerns"),
    *("status", "verify", "verify/firmware", "workloads"),
)
# Words of the kernel, its drivers, systemd, Python and our profiles.
_OTHERS = """
    absent acpi aer aerdrv ahci amdgpu amdvi apic async bnxt bwctrl ccp char cma column comp config consumed control
    cpuset ctrl deactivated deadline defer devices dmar dpc edge ehci ena enx errno error evt exit exited expecting
    failure fasteoi finished hcd hpet hung i40e i8042 iavf ibx ice igb input interval intx io ipv4 ipv6 ir ixgbe
    kcompactd khugepaged ksmd kswapd kworker lazy left level madvise megasas misc mlx4 mlx5 mpt3sas mq ms msi msix
    neigh net note nvidia ondemand output pciehp pme powersave ptp published qemu rcu rcub rcuc rcuog rcuop reliable
    removed req result rtc schedutil secs sfc smbus somaxconn started starting stat stopped stopping succeeded
    successfully swappiness task tcp timeout traceback ttys0 txrx udp unevictable uuid vfio vi virtio voluntary warning
    wlx wwx xhci zone
"""
# A number with its unit, and the kernel's names for devices, queues and threads, and the firmware's for slots.
_NUMBERED = re.compile(
    r"[0-9]{1,15}(?:[kmgt]i?b?|b|[mnu]?s|min|[kmg]hz|m?w)?|[kmgt]ib|[a-z][0-9]?|dimm[a-z]?[0-9]{1,2}"
    r"|(?:async|bond|card|comp|controld|cpu|dax|ddr|eth|fifo|hfi|hsmp|ib|ivhd|kcompactd|kswapd|mem|name|node"
    r"|nps|pmem|policy|renderd|rtc|[rt]x|socket|state|usb|virtio)[0-9]{1,5}"
    r"|(?:en|ib|wl|roce)(?:[dfinopsuv][0-9]{1,5}|np[0-9])+|em[0-9]|p[0-9]{1,2}p[0-9]"
    r"|nvme[0-9]{1,3}(?:[cnpq][0-9]{1,4})*|[sv]d[a-z]|sr[0-9]|[nq][0-9]{1,4}"
)


def has(word: str) -> bool:
    """`word` holds only letters and digits. A plural counts, because the code adds its s at run time."""
    word, known = word.lower(), _words()
    return word in known or (word.endswith("s") and word[:-1] in known) or bool(_NUMBERED.fullmatch(word))


@functools.lru_cache(maxsize=None)
def _words() -> FrozenSet[str]:
    """Reads our own words from the source, so that a new message or setting needs no entry here."""
    texts = [text for folder in _SPEAKERS for path in (_LIBRARY / folder).glob("*.py") for text in _strings(path)]
    texts += [_OTHERS, *TUNING_ARGUMENTS, *Settings._fields, *Channels._fields, *map(os.strerror, errno.errorcode)]
    return frozenset(re.findall(r"[a-z0-9]+", " ".join(texts).lower()))


def _strings(path: Path) -> Iterator[str]:
    """The module's string literals, apart from docstrings. Python 3.8 renamed their node from Str to Constant."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if type(node).__name__ in ("Str", "Constant") and node not in docstrings:
            value = ast.literal_eval(node)
            if isinstance(value, str):
                yield value
