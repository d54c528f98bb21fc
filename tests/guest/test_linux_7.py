"""epyc-lowlatency on Linux 7, where nohz_full no longer keeps kernel threads away. The tests are steps."""

import services
import steps
from steps import HOUSEKEEPING, activate, out, verify

RELEASE = "13"
EXTRA_PACKAGES = ["linux-image-amd64/trixie-backports"]


def start_a_kernel_thread(guest):
    """Mounting a file system that has a journal starts its jbd2 thread. Returns that thread's CPUs."""
    guest.run("umount /mnt; truncate -s 16M /root/fs && mkfs.ext4 -qF /root/fs && mount /root/fs /mnt")
    return steps.affinity(guest, "$(pgrep jbd2/loop)")


def kernel_offenders(guest):
    return [line for line in steps.offenders(guest, "4-15") if line.split()[1] not in ("vendor", "hot", "log")]


def test_from_install_to_a_verified_reboot(guest):
    assert int(out(guest, "uname -r").partition(".")[0]) >= 7
    services.boot_with_workload(guest)
    assert start_a_kernel_thread(guest) == HOUSEKEEPING
    assert verify(guest, 0)["kthread.affinity"]["status"] == "passed"


def test_in_the_dynamic_mode_the_unit_keeps_kernel_threads_and_workqueues_off_the_free_ccxs(guest):
    """Node 1 gets no housekeeping CPU, so Linux wants that node's own threads on isolated CPUs."""
    steps.configure_lowlatency(guest, "isolation = dynamic\nhousekeeping = 0-3\n")
    activate(guest, "epyc-lowlatency")
    guest.reboot()
    checks = verify(guest, 0)
    assert [checks[name]["status"] for name in ("kthread.affinity", "workqueue.unbound")] == ["passed"] * 2
    assert start_a_kernel_thread(guest) == "0-3"
    assert kernel_offenders(guest) == []


def test_a_nodes_thread_that_the_kernel_moves_back_is_advice_until_apply(guest):
    guest.run("cd /sys/devices/system/cpu/cpu15 && echo 0 >online && echo 1 >online")
    checks = verify(guest, 1)
    assert steps.failed(checks) == {"irq.affinity"}  # virtio-net spreads its IRQs again when a CPU comes online.
    check = checks["kthread.affinity"]
    assert check["status"] == "advice"
    assert all(words in " ".join(check["details"]) for words in ("kswapd1", "Linux 7"))
    guest.run("epyc-tune apply")
    assert kernel_offenders(guest) == []


def test_a_change_of_partitions_lets_no_kernel_thread_or_workqueue_back(guest):
    guest.run("systemctl stop feed")
    for command in ("epyc-tune lend feed", "epyc-tune reclaim"):
        guest.run(command)
        assert kernel_offenders(guest) == []
    for workloads in ("", "[other]\nunits = feed\n"):
        services.enact(guest, workloads)
        assert kernel_offenders(guest) == []
