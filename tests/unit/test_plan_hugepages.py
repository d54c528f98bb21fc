"""From the hugepages setting to pages on nodes."""

import pytest

from machines import EPYC_7702, machine, plan_for
from planner import refusal, warned


@pytest.mark.parametrize(
    "amount, size, pages, at_boot",
    [
        ("6001", "2M", ((0, 3001), (1, 3000)), False),
        ("16 GB", "2048kB", ((0, 4096), (1, 4096)), False),
        ("1.5GiB", "2m", ((0, 384), (1, 384)), False),
        ("50 %", "2M", ((0, 32768), (1, 32768)), False),
        ("75%", "1G", ((0, 96), (1, 96)), True),
        ("200G", "1 GB", ((0, 100), (1, 100)), True),
        ("Node 1: 8G, node0 = 121", "1G", ((0, 121), (1, 8)), False),
    ],
)
def test_amounts(amount, size, pages, at_boot):
    plan = plan_for(EPYC_7702, hugepages=amount, hugepage_size=size)
    assert (plan.hugepages.pages, plan.hugepages.at_boot) == (pages, at_boot)
    wanted = ["default_hugepagesz=1G", "hugepagesz=1G", f"hugepages={plan.hugepages.total}"] if at_boot else []
    assert [argument for argument in plan.boot_args if "hugepages" in argument] == wanted


@pytest.mark.parametrize("amount", ["0", "none", "0%", ""])
def test_no_pages(amount):
    assert plan_for(EPYC_7702, hugepages=amount).hugepages is None


@pytest.mark.parametrize(
    "amount, message",
    [
        ("node0:122", "less than 5%"),
        ("96%", "at most 121"),
        ("node2:1", "Use nodes 0, 1"),
        ("1536M", "Write 2G"),
        ("0.1%", "less than one page"),
        ("6,000", "neither a single amount"),
        ("0:1, 0:2", "neither a single amount"),
        ("-1", "not an amount"),
    ],
)
def test_refusals(amount, message):
    assert message in refusal(EPYC_7702, hugepages=amount, hugepage_size="1G")


def test_a_capture_without_memory_sizes_is_not_taken_for_memoryless():
    unknown = machine(memory=None)
    assert warned(plan_for(unknown, hugepages=10).warnings, "may not fit")
    assert "size of memory" in refusal(unknown, hugepages="10%")


def test_sev_with_huge_pages_warns():
    assert warned(plan_for(EPYC_7702, "kvm-host", sev="sev", hugepages=10).warnings, "SEV guest")
