"""Real-time throttling is off exactly while the host asks for real time."""

import os

import pytest

from machines import M32_TEXT, epyc_tune
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.reconciler.concerns.throttling import RUNTIME
from tuned_epyc.workloads import file
from tuned_host import activate, boot, verdict

DEFAULT = "950000"
GUEST = "/machine.slice/machine-qemu\\x2d1\\x2dran.scope"


@pytest.fixture
def host(tmp_path, monkeypatch):
    booted = boot(tmp_path, monkeypatch, "epyc-kvm-host")
    booted.put(RUNTIME, DEFAULT)
    booted.systemd.add("feed.service", active=False)
    return booted


def applied(host):
    assert life_cycle.apply(host).failures == []
    return host.read(RUNTIME)


def status(host):
    check = verdict(host)[1].get("sched.rt_throttling")
    return check and check.status


def domain(*options):
    arguments = ("--topology", M32_TEXT, "--vcpus=2", "--memory=1M", "--format=libvirt")
    done = epyc_tune("vm", *arguments, *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_host_that_asks_for_no_real_time_keeps_throttling(host):
    host.put(file.PATH, "[feed]\nunits = feed\nthreads = rx")
    host.put("/etc/libvirt/qemu/plain.xml", domain())
    host.add_task(700, "qemu-system-x86", cgroup=GUEST, mask="24")
    host.add_task(800, "multipathd", mask="0-7", policy=os.SCHED_RR, priority=99)
    assert (applied(host), status(host)) == (DEFAULT, None)


def test_a_fifo_thread_in_the_workloads_file_turns_it_off_until_the_line_goes(host):
    host.put(file.PATH, "[feed]\nunits = feed\nthreads = rx:fifo50")
    assert (status(host), applied(host)) == (None, "-1")  # A file that is only saved asks for nothing.
    host.put(RUNTIME, DEFAULT)
    assert (status(host), applied(host), status(host)) == ("failed", "-1", "passed")
    host.put(file.PATH, "[feed]\nunits = feed\nthreads = rx")
    assert applied(host) == DEFAULT


def test_a_named_thread_that_takes_a_priority_by_itself_counts(host):
    host.put(file.PATH, "[feed]\nunits = feed\nthreads = rx")
    applied(host)
    host.add_task(500, "rx", cgroup="/system.slice/feed.service", policy=os.SCHED_RR, priority=5)
    assert (status(host), applied(host)) == ("failed", "-1")


@pytest.mark.parametrize("folder", ["/etc", "/run"])
def test_libvirts_file_of_a_real_time_guest_turns_it_off_before_the_vcpus_run(host, folder):
    host.put(folder + "/libvirt/qemu/ran.xml", domain("--realtime"))
    assert (status(host), applied(host), status(host)) == ("advice", "-1", "passed")
    host.apply()
    assert host.read(RUNTIME) == DEFAULT


@pytest.mark.parametrize("name", ["qemu-system-x86", "qemu-kvm", "kvm"])
def test_verify_fails_while_a_real_time_vcpu_is_throttled(host, name):
    host.add_task(700, name, cgroup=GUEST, mask="24")
    host.add_spinner(700, "CPU 0/KVM", 25, tid=701, cgroup=GUEST)
    assert (status(host), applied(host), status(host)) == ("failed", "-1", "passed")


def test_our_original_does_not_overwrite_the_value_of_epyc_lowlatency(host):
    host.put("/etc/libvirt/qemu/ran.xml", domain("--realtime"))
    applied(host)
    activate(host, "epyc-lowlatency")
    assert host.read(RUNTIME) == "-1"
    host.apply()
    assert host.read(RUNTIME) == DEFAULT
