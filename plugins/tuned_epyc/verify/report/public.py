"""The names that say nothing about a site, and so stay in a report. Only an edit of this file adds one."""

import re

from tuned_epyc.planning import kernel_args, profiles, trimming, values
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

# The names of drivers, interrupts, kernel threads and the system's daemons.
_PROGRAMS = """
    acpi aer aerdrv ahci amd amdgpu amdvi apic async auditd bnxt bwctrl ccp comp config ctrl dbus dmar dpc edge ehci ena
    evt fasteoi hcd hpet i40e i8042 iavf ice igb input intx io ir irq irqbalance ixgbe journal kauditd kdevtmpfs
    khugepaged khungtaskd ksmd ksoftirqd kthreadd kubelet kworker level logind megasas misc mlx4 mlx5 mpt3sas mq msi
    msix networkmanager nvidia nvme output pciehp pme ptp qemu rcub rcuc rcuog rcuop req rsyslogd rx sfc smbus sshd
    timer ttys0 tuned tx txrx udevd vfio vi virtio xhci
"""
# The parts of paths and of sysctls' names.
_PATHS = """
    affinity all allowed background boost boot bus bytes cfg channel class compact compaction conf core cpu cpufreq
    cpumask cpus debug default devices dirty efi enabled entries etc filter grub grub2 hung init interval ipv4 ipv6
    kernel lib loader migration mm mode neigh net nr path proactiveness proc ratio reclaim reserved rp rt run runtime
    sched scope secs service slice smp socket somaxconn stat swappiness sys sysctl system target task timeout
    unevictable user usr virtual vm watchdog workqueue writeback zone
"""
# The values of settings, of tuning arguments and of the kernel's switches.
_VALUES = """
    always auto batch ce clock dedicated defer disable domain dynamic false force full guided halt ignore lazy madvise
    managed max never no nopt off on ondemand passive performance pm poll powersave pt reliable safe schedutil shared
    strict true unstable use voluntary workload yes active noaer nomwait perf realloc
"""
# What systemd says of a unit, and the unit of a knob. A line of the journal stays only if it has no other word.
_JOURNAL = """
    and applied ban banned code consumed deactivated exit exited failed failure fifo finished from irqs is killed main
    masked match normal nothing of ours pid plan process published queues result running services so started starting
    status stopped stopping succeeded successfully the thread threads time to tune unset with
"""
# A number with its unit, and the kernel's names for devices, queues and threads, and the firmware's for slots.
_NUMBERED = re.compile(
    r"[0-9]{1,15}(?:[kmgt]i?b?|b|[mnu]?s|min|[kmg]hz|m?w)?|[kmgt]ib|[a-z][0-9]?|dimm[a-z]?[0-9]{1,2}"
    r"|(?:async|bond|card|comp|controld|cpu|dax|ddr|eth|fifo|hfi|hsmp|ib|ivhd|kcompactd|kswapd|mem|node"
    r"|nps|pmem|policy|renderd|rtc|[rt]x|socket|state|usb|virtio)[0-9]{1,5}"
    r"|(?:en|ib|wl|roce)(?:[dfinopsuv][0-9]{1,5}|np[0-9])+|em[0-9]|p[0-9]{1,2}p[0-9]"
    r"|nvme[0-9]{1,3}(?:[cnpq][0-9]{1,4})*|[sv]d[a-z]|sr[0-9]|[nq][0-9]{1,4}"
)
_UNITS = trimming.Trim("strict").units(profiles.LOWLATENCY)
_OURS = (*TUNING_ARGUMENTS, *Settings._fields, *profiles.DEFAULTS, *values.POLICIES, *_UNITS)
_WORDS = frozenset(re.findall(r"[a-z0-9]+", " ".join([_PROGRAMS, _PATHS, _VALUES, _JOURNAL, *_OURS]).lower()))


def has(word: str) -> bool:
    """Whether each part of the word, between hyphens and underscores, is public."""
    return all(part in _WORDS or _NUMBERED.fullmatch(part) for part in re.findall(r"[^_-]+", word.lower()))
