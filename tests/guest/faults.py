"""Faults to inject under epyc-lowlatency. docs/verify.md has a row for each fault, under the same name."""

from typing import NamedTuple

import steps

SETTINGS = steps.settings_path("epyc-lowlatency")
HEALTHY = "hugepages = 8\n"

_APPLY = "epyc-tune apply"
_NIC_IRQ = "/proc/irq/$(awk '/virtio.-input/ {print $1 + 0; exit}' /proc/interrupts)/smp_affinity_list"
_THP = "/sys/kernel/mm/transparent_hugepage/enabled"
_CLOCK = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
_MODALIAS = "/sys/devices/system/cpu/modalias"
_DROP_IN = "/etc/systemd/system/irqbalance.service.d"
_GRUB = "/boot/grub/grub.cfg"
_RUN = "systemd-run -q --collect --unit=fault"


class Fault(NamedTuple):
    name: str
    check: str
    inject: str
    repair: str = _APPLY
    in_stock: bool = True  # Whether the fault has a counterpart under stock cpu-partitioning.
    stock_words: str = ""  # A pattern for stock TuneD's error about this fault, if it logs unrelated errors too.


FAULTS = [
    Fault("A NIC's IRQ is set to an isolated CPU", "irq.affinity", f"echo 12 >{_NIC_IRQ}"),
    Fault(
        "An IRQ keeps firing on an isolated CPU",
        "irq.effective",
        f"{_RUN} sh -c 'exec >/dev/ttyS0; while sleep 0.05; do echo; done' && sleep 2"
        " && echo 5 >/proc/irq/4/smp_affinity_list",
        f"{_APPLY} && sleep 1 && systemctl stop fault",
    ),
    Fault("New IRQs default to all CPUs", "irq.default", "echo ffff >/proc/irq/default_smp_affinity"),
    Fault(
        "A drop-in overrides irqbalance's ban",
        "irq.irqbalance",
        f"mkdir -p {_DROP_IN} && echo IRQBALANCE_BANNED_CPUS=0000f0f8 >/etc/old-ban"
        f" && printf '[Service]\\nEnvironmentFile=/etc/old-ban' >{_DROP_IN}/zzz.conf"
        " && systemctl daemon-reload && systemctl restart irqbalance",
        f"rm -r {_DROP_IN} && systemctl daemon-reload && systemctl stop irqbalance",
    ),
    Fault(
        "A service may use all CPUs",
        "tasks.strays",
        f"{_RUN} -p CPUAffinity=0-15 sleep infinity",
        "systemctl stop fault",
    ),
    Fault(
        "A running daemon is widened",
        "tasks.strays",
        "taskset -pc 0-15 $(pgrep -ox cron)",
        f"taskset -pc {steps.HOUSEKEEPING} $(pgrep -ox cron)",
    ),
    Fault("kswapd may use isolated CPUs", "kthread.affinity", "taskset -pc 8-15 $(pgrep -x kswapd1)"),
    Fault("An RCU thread is on an isolated CPU", "kthread.affinity", "taskset -pc 6 $(pgrep -x 'rcuo[ps]/6')"),
    Fault("ksoftirqd loses its priority", "kthread.priority", "chrt -o -p 0 $(pgrep -x ksoftirqd/5)"),
    Fault("Workqueues may use all CPUs", "workqueue.unbound", "echo ffff >/sys/devices/virtual/workqueue/cpumask"),
    Fault(
        "Writeback may use all CPUs", "workqueue.writeback", "echo ffff >/sys/bus/workqueue/devices/writeback/cpumask"
    ),
    Fault("The watchdog runs on all CPUs", "kernel.watchdog", "sysctl kernel.watchdog_cpumask=0-15"),
    Fault(
        "The clock source is not the TSC",
        "kernel.clocksource",
        # This check is only advice in a virtual machine, so hide the guest's hypervisor flag.
        f"sed s/,009F// {_MODALIAS} >/run/modalias && mount --bind /run/modalias {_MODALIAS} && echo acpi_pm >{_CLOCK}",
        f"echo tsc >{_CLOCK} && umount {_MODALIAS}",
    ),
    Fault("Transparent huge pages are on", "memory.thp", f"echo madvise >{_THP}", f"echo never >{_THP}"),
    Fault(
        "One node has lost its huge pages",
        "memory.hugepages",
        "echo 0 >/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages",
        in_stock=False,
    ),
    Fault("KSM is on", "sysfs.kernel.mm.ksm.run", "echo 1 >/sys/kernel/mm/ksm/run", "echo 0 >/sys/kernel/mm/ksm/run"),
    Fault(
        "A sysctl is changed", "sysctl.vm.stat_interval", "sysctl vm.stat_interval=1", "sysctl vm.stat_interval=3600"
    ),
    Fault(
        "A file overrides a sysctl",
        "sysctl.kernel.numa_balancing",
        "echo kernel.numa_balancing=1 >/etc/sysctl.d/site.conf && sysctl -p /etc/sysctl.d/site.conf",
        "rm /etc/sysctl.d/site.conf && sysctl kernel.numa_balancing=0",
    ),
    Fault(
        "A trimmed service runs again",
        "services.trimmed",
        "systemctl unmask --runtime avahi-daemon.service avahi-daemon.socket && systemctl start avahi-daemon",
        in_stock=False,
    ),
    Fault("TuneD will not start at boot", "services.tuned", "systemctl disable tuned", "systemctl enable tuned"),
    Fault(
        "The boot entry has lost an argument",
        "boot.entry",
        f"cp {_GRUB} /root/grub.cfg && sed -i 's/nohz_full=[^ ]*//' {_GRUB}",
        f"cp /root/grub.cfg {_GRUB}",
    ),
    Fault(
        "The boot entry has another isolcpus",
        "boot.entry",
        f"cp {_GRUB} /root/grub.cfg && sed -i 's/ root=/ isolcpus=2 root=/' {_GRUB}",
        f"cp /root/grub.cfg {_GRUB}",
    ),
    Fault(
        "The settings were edited", "plan.settings", f"echo idle=poll >>{SETTINGS}", f"sed -i /idle/d {SETTINGS}", False
    ),
    Fault(
        "The settings have a typo", "profile.active", f"echo idel=c1 >>{SETTINGS}", f"sed -i /idel/d {SETTINGS}", False
    ),
    Fault("TuneD is stopped", "profile.published", "systemctl stop tuned", "systemctl start tuned", False),
    Fault(
        "A CPU goes offline",
        "plan.topology",
        "echo 0 >/sys/devices/system/cpu/cpu15/online",
        f"echo 1 >/sys/devices/system/cpu/cpu15/online && {_APPLY}",
        stock_words="offline|cpu15",
    ),
]
