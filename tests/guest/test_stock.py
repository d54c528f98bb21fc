"""What stock cpu-partitioning does, where the docs compare us with it, and a switch from our profile to it."""

import steps
from steps import ISOLATED, activate, out


def test_stock_tuned_loses_the_pinning(guest):
    guest.write("/etc/tuned/cpu-partitioning-variables.conf", f"isolated_cores={ISOLATED}\n")
    activate(guest, "cpu-partitioning")
    pid = steps.start(guest, "pinned", "taskset -c 5 sleep infinity")
    guest.run("systemctl restart tuned")
    assert steps.affinity(guest, pid) != "5"


def test_the_values_of_the_next_profile_stand_and_leaving_it_brings_none_of_ours_back(guest):
    """Both profiles isolate the same CPUs, so cpu-partitioning writes the very masks that we had written."""
    masks = "cat /sys/devices/virtual/workqueue/cpumask /proc/irq/default_smp_affinity"
    guest.install_ours()
    guest.write("/etc/tuned/cpu-partitioning-variables.conf", f"isolated_cores={ISOLATED}\n")
    guest.run("tuned-adm off && systemctl stop irqbalance")
    original = out(guest, masks)
    by_file = "echo cpu-partitioning >/etc/tuned/active_profile && systemctl restart tuned"
    for switch in ("tuned-adm profile cpu-partitioning", by_file):
        activate(guest, "epyc-lowlatency")
        ours, journal = out(guest, masks), steps.journal(guest)
        guest.run("! tuned-adm profile no-such-profile")
        assert steps.journal(guest) == journal
        guest.run(switch, timeout=300)
        steps.wait_for_jobs(guest)
        assert out(guest, masks) == ours != original
        guest.run("test ! -e /run/tuned-epyc/journal.json && tuned-adm off", timeout=300)
        assert out(guest, masks) == original
