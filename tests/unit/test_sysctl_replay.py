"""TuneD before 2.11 runs `sysctl --system` after the profile, which on SLES 15 reads the kernel package's file."""

import pytest

import tuned_host
from tuned_epyc.bridge import active_profile
from tuned_epyc.bridge.sysctl_files import path_of

KERNEL_FILE, VENDOR_FILE = "/boot/sysctl.conf-5.14.21-default", "/usr/lib/sysctl.d/50-default.conf"
REPLAYED = {"vm.dirty_ratio": "20", "vm.dirty_bytes": "0", "kernel.hung_task_timeout_secs": "0", "vm.swappiness": "60"}


@pytest.fixture
def replayed(tmp_path, monkeypatch):
    """Returns a host as the old TuneD's sysctl plugin leaves it, before our plugin runs."""

    def boot(profile, minor=10):
        host = tuned_host.boot(tmp_path, monkeypatch, profile)
        monkeypatch.setattr("tuned.version.TUNED_VERSION_MINOR", minor)
        tuned_host.activate(host, profile)
        tuned_host.hold_latency(host, 1 if profile == "epyc-lowlatency" else 2000000000)
        host.put("/proc/sys/kernel/osrelease", "5.14.21-default")
        host.put(KERNEL_FILE, "kernel.hung_task_timeout_secs = 0\nvm.dirty_ratio = 20")
        host.put(VENDOR_FILE, "vm.swappiness = 60\nnet.core.somaxconn = 1024")
        for name, value in {**REPLAYED, "net.core.somaxconn": "1024"}.items():
            host.put(path_of(name), value)
        return host

    return boot


def start_plugin(host):
    return tuned_host.start_plugin(active_profile.load(host).options("epyc")["plan"])


def faults(host):
    return {name: check.actual for name, check in tuned_host.verdict(host)[1].items() if check.status == "failed"}


@pytest.mark.parametrize(
    ("profile", "before"),
    [
        (
            "epyc-lowlatency",
            {
                "sysctl.kernel.hung_task_timeout_secs": f"0, set by {KERNEL_FILE}",
                "sysctl.vm.dirty_ratio": f"20, set by {KERNEL_FILE}",
                "sysctl.vm.swappiness": f"60, set by {VENDOR_FILE}",
            },
        ),
        (
            "epyc-eda",
            {
                "sysctl.vm.dirty_bytes": f"0, set by {KERNEL_FILE}",
                "sysctl.net.core.somaxconn": f"1024, set by {VENDOR_FILE}",
            },
        ),
    ],
)
def test_verify_names_a_packages_file_and_the_plugin_undoes_it(replayed, profile, before):
    host = replayed(profile)
    assert faults(host) == before
    start_plugin(host)
    assert faults(host) == {}


def test_the_administrators_file_wins_even_if_a_packages_file_sorts_after_it(replayed):
    host = replayed("epyc-lowlatency")
    host.put("/etc/sysctl.d/10-site.conf", "vm.swappiness = 5")
    start_plugin(host)
    assert faults(host) == {"sysctl.vm.swappiness": "5, set by /etc/sysctl.d/10-site.conf"}


def test_the_administrators_dirty_ratio_is_not_undone_by_our_bytes(replayed):
    host = replayed("epyc-eda")
    host.put("/etc/sysctl.conf", "vm.dirty_ratio = 20")
    start_plugin(host)
    assert faults(host) == {"sysctl.vm.dirty_bytes": "0, set by /etc/sysctl.conf"}


def test_a_value_within_the_profiles_bound_stays(replayed):
    host = replayed("epyc-eda")
    host.put(path_of("net.core.somaxconn"), "4096")
    start_plugin(host)
    assert host.read(path_of("net.core.somaxconn")) == "4096"


@pytest.mark.parametrize(("minor", "setting"), [(11, ""), (10, "reapply_sysctl = 0")])
def test_no_sysctl_is_written_where_tuned_replayed_no_packages_file(replayed, minor, setting):
    host = replayed("epyc-lowlatency", minor)
    host.put("/etc/tuned/tuned-main.conf", f"daemon = 1\n{setting}")
    start_plugin(host)
    assert {name: host.read(path_of(name)) for name in REPLAYED} == REPLAYED
