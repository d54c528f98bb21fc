"""The unit beside workloads that hold huge pages or never leave their CPU. The tests are steps, and run in order."""

import pytest

import steps
from steps import HOUSEKEEPING, activate, out, verify

PROFILE = "epyc-lowlatency"
PLAN = "/run/tuned-epyc/plan.json"
WATCHDOG = "/proc/sys/kernel/watchdog_cpumask"
# Maps this many MB of huge pages, and keeps them. Pages that it does not touch are only reserved, and count as free.
HOLDER = """
import mmap, sys, time
pages = mmap.mmap(-1, int(sys.argv[1]) << 20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x40000)
if sys.argv[2:] != ["untouched"]:
    pages[::4096] = bytes(len(pages) // 4096)
open("/run/holding-" + sys.argv[1], "w").close()
time.sleep(9999)
"""
# Unmapping empties the CPU's list of new pages. The page written next stays there until a worker on that CPU drains it.
SPINNER = """
import mmap
open("/run/spinning", "w").close()
mmap.mmap(-1, 4096).close()
page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
page[0] = 1
while True:
    pass
"""


def pages(guest):
    return out(guest, "cat /sys/devices/system/node/node*/hugepages/hugepages-2048kB/nr_hugepages").split()


@pytest.fixture(scope="module", autouse=True)
def installed(guest):
    guest.install_ours()
    guest.write("/root/holder.py", HOLDER)


@pytest.mark.parametrize("held_mb", [{8: 80}, {0: 20, 8: 80}], ids=["on node 1", "on both nodes"])
def test_reset_frees_every_page_that_is_not_in_use_and_says_so(guest, held_mb):
    steps.configure_lowlatency(guest, "hugepages = 100\n")
    activate(guest, PROFILE)
    assert pages(guest) == ["50", "50"]
    for cpu, size in held_mb.items():
        guest.run(f"systemd-run -q --collect --unit=holder{cpu} taskset -c {cpu} python3 /root/holder.py {size}")
        steps.wait_for(guest, f"rm /run/holding-{size}")
    done, left = guest.run("epyc-tune reset", check=False), pages(guest)
    guest.run("systemctl stop 'holder*'")
    assert left == [str(held_mb.get(cpu, 0) // 2) for cpu in (0, 8)]
    assert (done.returncode, "programs are using 40 pages" in done.stderr) == (1, True)
    assert "nr_hugepages: 50 -> 40\n" in done.stdout
    guest.run("epyc-tune reset")
    assert pages(guest) == ["0", "0"]


def test_pages_that_are_reserved_but_untouched_count_as_in_use(guest):
    steps.configure_lowlatency(guest, "hugepages = 100\n")
    activate(guest, PROFILE)
    guest.run("systemd-run -q --collect --unit=holder python3 /root/holder.py 160 untouched")
    steps.wait_for(guest, "rm /run/holding-160")
    done, left = guest.run("epyc-tune reset", check=False), pages(guest)
    guest.run("systemctl stop holder")
    guest.run("epyc-tune reset")
    assert (pages(guest), sum(map(int, left))) == (["0", "0"], 80)
    assert (done.returncode, "programs are using" in done.stderr) == (1, True)


@pytest.fixture(scope="module")
def booted(guest):
    guest.write("/root/spinner.py", SPINNER)
    steps.configure_lowlatency(guest, "")
    activate(guest, PROFILE)
    guest.reboot()
    verify(guest, 0)


@pytest.fixture
def spin(guest, booted):
    """Gives a function that starts a FIFO task on the isolated CPU 5, in a slice that no profile confines."""

    def start():
        options = "--collect --unit=spinner --slice=machine.slice"
        guest.run(f"systemd-run -q {options} taskset -c 5 chrt -f 50 python3 /root/spinner.py")
        steps.wait_for(guest, "rm /run/spinning")

    yield start
    guest.run("pkill -9 -f '^python3 /root/spinner.py'")
    steps.wait_for_jobs(guest)


def run_unit(guest):
    """Returns the run's log. The test fails if a workload that is ordered after the unit cannot start."""
    guest.run("systemctl --no-block restart epyc-tune")
    guest.run("systemd-run -q --collect --wait -p After=epyc-tune.service true", timeout=90)
    return out(guest, "journalctl -o cat _SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID epyc-tune)")


def test_more_huge_pages_beside_a_spinning_task_are_reported_and_hold_up_no_workload(guest, spin):
    # TuneD's part comes first. While TuneD switches profiles, real-time throttling is on, and lets the workers run.
    steps.configure_lowlatency(guest, "hugepages = 100\n")
    guest.run(f"systemctl mask --runtime epyc-tune && tuned-adm profile {PROFILE}")
    guest.run("systemctl unmask --runtime epyc-tune")
    spin()
    assert "would wait for CPU 5, where the real-time task python3" in run_unit(guest)
    assert steps.failed(verify(guest, 1)) == {"memory.hugepages"}


def test_the_pages_come_once_the_task_has_ended(guest, booted):
    guest.run("epyc-tune apply")
    assert pages(guest) == ["50", "50"]


def test_every_other_concern_is_applied_and_restored_beside_a_spinning_task(guest, spin):
    masks = "/sys/devices/virtual/workqueue/cpumask /sys/bus/workqueue/devices/writeback/cpumask"
    guest.run(f"echo ffff | tee {masks} /proc/irq/default_smp_affinity && echo 0-15 >{WATCHDOG}")
    guest.run(f"epyc-tune plan --profile kvm-host --format json >/root/kvm-host.json && mv {PLAN} /root/")
    spin()
    undone = run_unit(guest)
    guest.run(f"cp /root/plan.json {PLAN}")
    applied = run_unit(guest)
    print(undone, applied, sep="\n\n")  # pytest shows this if the test fails.
    # The journal knows a thread by its pid, and not by its name.
    threads = [f"(pid {out(guest, f'pgrep -x {name}')}): " for name in ("kswapd1", "ksoftirqd/5")]
    for name in ("irqbalance: ", "avahi-daemon.service: ", *threads):
        assert name in undone and name in applied
    for name in ("nr_hugepages: 50 -> 0", "workqueue/cpumask: ffff", "writeback/cpumask: ffff", "default_smp"):
        assert name in undone + applied
    errors = [line.split()[1] for line in (undone + "\n" + applied).splitlines() if line.startswith("error")]
    assert errors == ["memory.hugepages:", "kernel.watchdog:"]

    guest.run("systemctl stop irqbalance")  # Otherwise it can move the IRQ before the unit does.
    guest.run(f"echo 5 >/proc/irq/{steps.irq_number(guest, 'ttyS0')}/smp_affinity_list")
    assert "(ttyS0): 5 -> " in run_unit(guest)

    # Without the record, the unit does not know that the host booted into epyc-lowlatency, and sets the cpusets.
    guest.run(f"rm /var/lib/tuned-epyc/boot.json && cp /root/kvm-host.json {PLAN}")
    assert "system.slice: all CPUs -> CPUs" in run_unit(guest)
    guest.run(f"rm {PLAN}")
    undone = run_unit(guest)
    assert "-> all CPUs" in undone and "-> ffff" in undone and "(ttyS0): " in undone and "error" not in undone


def test_the_watchdog_moves_once_the_task_has_ended(guest, booted):
    guest.run(f"cp /root/plan.json {PLAN} && epyc-tune apply")
    assert out(guest, f"cat {WATCHDOG}") == HOUSEKEEPING
