"""What each profile does about the cache-aware scheduling of Linux 7.2."""

import pytest

from tuned_epyc.reconciler import life_cycle
from tuned_epyc.reconciler.concerns.scheduler import CACHE_AWARE
from tuned_host import boot, verdict


def status(host):
    check = verdict(host)[1].get("sched.cache_aware")
    return check and check.status


@pytest.mark.parametrize(
    ("profile", "settings", "before", "value", "after"),
    [
        ("epyc-lowlatency", "", "failed", "0", "passed"),
        ("epyc-hpc", "", "failed", "0", "passed"),
        ("epyc-kvm-host", "", None, "1", None),
        ("epyc-eda", "", None, "1", None),
        ("epyc-hpc", "cache_aware = on", "passed", "1", "passed"),
        ("epyc-eda", "cache_aware = off", "failed", "0", "passed"),
    ],
)
def test_it_is_switched_verified_and_put_back(tmp_path, monkeypatch, profile, settings, before, value, after):
    host = boot(tmp_path, monkeypatch, profile, settings)
    host.put(CACHE_AWARE, "1")
    assert status(host) == before
    life_cycle.apply(host)
    assert (host.read(CACHE_AWARE), status(host)) == (value, after)
    host.apply()
    assert host.read(CACHE_AWARE) == "1"


@pytest.mark.parametrize(("release", "expected"), [("7.1.9", None), ("7.2.0", "unavailable")])
def test_a_missing_switch_is_reported_only_from_linux_7_2(tmp_path, monkeypatch, release, expected):
    host = boot(tmp_path, monkeypatch)
    host.put("/proc/sys/kernel/osrelease", release)
    assert status(host) == expected
