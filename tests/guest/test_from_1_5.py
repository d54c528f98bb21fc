"""An upgrade from release 1.5.0 under a running workload. The tests are steps, and run in order."""

import json

import pytest

import services
import steps
from steps import out, verify

COMMIT = "b891e75"
RECORD = "/var/lib/tuned-epyc/workloads.json"
PLACEMENT = ("name", "cpus", "threads", "node", "cores", "irq_core", "held")


def state(guest):
    """Everything that must not change."""
    recorded = json.loads(out(guest, f"cat {RECORD}"))["workloads"]
    return {
        "pid": services.pid_of(guest, "feed"),
        "threads": services.threads(guest, "feed"),
        "placement": [{key: workload[key] for key in PLACEMENT} for workload in recorded],
        "running kernel": steps.running_arguments(guest),
        "boot entry": steps.snapshot(guest)["boot entry"],
    }


@pytest.fixture(scope="module")
def before(guest):
    """The state under the old release, which has booted with the workload and its FIFO thread."""
    services.boot_with_workload(guest, commit=COMMIT)
    steps.wait_for_jobs(guest)
    return state(guest)


def test_the_upgrade_moves_nothing_and_leaves_tuned_running(guest, before):
    daemon = services.pid_of(guest, "tuned")
    steps.upgrade(guest)
    steps.wait_for_jobs(guest)
    assert (state(guest), services.pid_of(guest, "tuned")) == (before, daemon)
    verify(guest, 0)


@pytest.mark.parametrize(
    "command",
    [
        "epyc-tune apply",
        "tuned-adm profile epyc-lowlatency",  # The daemon has the old release's modules, and loads the new profiles.
        "systemctl restart tuned",
    ],
)
def test_the_new_release_moves_nothing(guest, before, command):
    guest.run(command, timeout=300)
    steps.wait_for_jobs(guest)
    verify(guest, 0)
    assert state(guest) == before


def test_the_next_boot_has_the_same_arguments_and_placement(guest, before):
    guest.reboot()
    verify(guest, 0)
    assert {**state(guest), "pid": before["pid"]} == before
