"""epyc-lowlatency on Linux 7, where only domain isolation keeps new kernel threads away. The tests are steps."""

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
    return [line for line in steps.offenders(guest) if line.split()[1] not in ("vendor", "hot", "log")]


def test_from_install_to_a_verified_reboot(guest):
    assert int(out(guest, "uname -r").partition(".")[0]) >= 7
    services.boot_with_workload(guest)
    assert start_a_kernel_thread(guest) == HOUSEKEEPING
    assert verify(guest, 0)["kthread.affinity"]["status"] == "passed"


def test_in_the_dynamic_mode_the_unit_moves_kernel_threads_and_workqueues_off_the_free_ccx(guest):
    steps.configure_lowlatency(guest, "isolation = dynamic\n")
    activate(guest, "epyc-lowlatency")
    guest.reboot()
    guest.run("epyc-tune apply")
    assert verify(guest, 0)["workqueue.unbound"]["status"] == "passed"
    assert kernel_offenders(guest) == []


def test_a_thread_that_starts_later_is_advice_until_apply_moves_it(guest):
    assert start_a_kernel_thread(guest) != HOUSEKEEPING
    check = verify(guest, 0)["kthread.affinity"]
    assert check["status"] == "advice" and "Linux 7" in " ".join(check["details"])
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
