"""`run` keeps a job inside one die, also where the kernel does not report dies."""

import pytest

from machines import GENOA, machine
from tuned_epyc import cpulist
from tuned_epyc.jobs import choice
from tuned_epyc.machine.model import in_order

# Two CCXs of four cores on each die, so the dies are 0-7, 8-15, 16-23 and 24-31.
ROME = machine(ccxs=8, threads=1)


def chosen(topology, count, pool="0-31", claimed="", busy=""):
    pool, claimed, busy = map(cpulist.parse, (pool, claimed, busy))
    return cpulist.to_text(choice.choose(topology, pool, count, [claimed], busy).cpus)


@pytest.mark.parametrize("dies", [(), ROME.sockets], ids=["no dies reported", "the socket reported as a die"])
@pytest.mark.parametrize(
    ("count", "state", "expected"),
    [
        pytest.param(8, {"pool": "4-31"}, "8-15", id="idle, with a housekeeping CCX"),
        pytest.param(8, {"claimed": "0"}, "8-15", id="beside another job"),
        pytest.param(8, {"busy": "0,12,16"}, "24-31", id="one die is free"),
        pytest.param(6, {"busy": "0,4,12-31"}, "1-3,5-7", id="a partly busy die has room"),
        pytest.param(16, {"pool": "4-31"}, "8-23", id="two dies, not three"),
    ],
)
def test_a_job_takes_the_fewest_dies(dies, count, state, expected):
    assert chosen(ROME._replace(dies=dies), count, **state) == expected


def test_a_job_that_needs_two_dies_takes_the_fewest_ccxs():
    """The first die has the most free cores, but starting there would take three CCXs."""
    assert chosen(ROME, 8, busy="0,4,12-15,20-31") == "8-11,16-19"


def test_reported_dies_are_used_in_place_of_the_guess():
    crossed = ROME._replace(dies=in_order(ROME.ccxs[n] | ROME.ccxs[n + 4] for n in range(4)))
    assert chosen(crossed, 8) == "0-3,16-19"


def test_ccxs_are_not_paired_where_a_die_has_only_one():
    assert chosen(machine(ccxs=8, threads=1, processor=GENOA), 8, pool="4-31") == "4-11"
