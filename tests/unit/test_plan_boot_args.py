"""The kernel command line of a plan."""

import pytest

from machines import EPYC_7702, EPYC_7702_TEXT, M32, M32_TEXT, epyc_tune, machine, plan_for, without
from planner import planned, refusal, refused, split, warned
from tuned_epyc import cpulist

LOWLATENCY = (
    "skew_tick=1 tsc=nowatchdog nmi_watchdog=0 transparent_hugepage=never numa_balancing=disable"
    " pcie_aspm.policy=performance cpufreq.default_governor=performance nohz_full=8-31 rcu_nocbs=8-31"
    " isolcpus=managed_irq,domain,8-31 irqaffinity=0-7 systemd.cpu_affinity=0-7"
)


@pytest.mark.parametrize(
    "profile, option, line",
    [
        ("lowlatency", "idle=c1", LOWLATENCY),
        ("lowlatency", "idle=poll", LOWLATENCY + " idle=poll"),
        ("lowlatency", "load_balance=true", LOWLATENCY.replace("domain,", "")),
        ("hpc", "idle=c1", "iommu=pt tsc=nowatchdog"),
        ("eda", "idle=c1", ""),
        ("kvm-host", "guests=shared", "iommu=pt irqaffinity=0-7"),
        (
            "kvm-host",
            "guests=dedicated",
            "iommu=pt nohz_full=8-31 rcu_nocbs=8-31 isolcpus=managed_irq,8-31 irqaffinity=0-7",
        ),
        ("kvm-host", "sev=snp", "kvm_amd.sev=1 kvm_amd.sev_es=1 kvm_amd.sev_snp=1 irqaffinity=0-7"),
    ],
)
def test_command_lines(profile, option, line):
    done = epyc_tune("plan", "--topology", M32_TEXT, "--profile", profile, "--set", option, "--format", "cmdline")
    assert (done.returncode, done.stdout) == (0, line + "\n")


@pytest.mark.parametrize("profile", ["hpc", "eda", "kvm-host"])
def test_only_lowlatency_narrows_systemd(profile):
    plan = plan_for(M32, profile, housekeeping="auto")
    assert plan.isolated
    assert not plan.boot_cpus("systemd.cpu_affinity")
    assert not plan.boot_cpus("isolcpus", "domain")


def test_a_list_spelled_out_becomes_ranges():
    ranges = "4-63,68-127,132-191,196-255"
    one_by_one = ",".join(map(str, sorted(cpulist.parse(ranges))))
    arguments = planned("--set", f"isolated_cores={one_by_one}", topology=EPYC_7702_TEXT)["boot_args"]
    assert {f"nohz_full={ranges}", f"rcu_nocbs={ranges}", f"isolcpus=managed_irq,domain,{ranges}"} <= set(arguments)


def test_a_list_that_ranges_cannot_shorten_is_refused_with_its_size():
    odd = ",".join(map(str, range(1, 256, 2)))
    alternating = "pack:2 [numa] l3:16 core:8 pu:1(indexes=128*2:1*128)"
    message = refused("--set", f"isolated_cores={odd}", topology=alternating)
    assert "2,056 bytes" in message
    assert "limit of 1,700" in message


def test_past_700_bytes_rcu_nocbs_goes_first():
    def padded(size):
        return plan_for(M32, boot_args_add="x" * (size - len(LOWLATENCY) - 1))

    assert padded(700).boot_cpus("rcu_nocbs")
    assert (padded(701).boot_cpus("rcu_nocbs"), padded(1715).warnings) == (frozenset(), ())
    assert padded(1715).boot_cpus("nohz_full") == padded(1715).isolated
    assert "1,701 bytes" in refusal(M32, boot_args_add="x" * (1715 - len(LOWLATENCY)))


@pytest.mark.parametrize("argument", ["iommu=pt", "iommu=nopanic,pt", "iommu.passthrough=on", "amd_iommu=off"])
def test_an_argument_that_disables_snp_is_refused(argument):
    assert f"{argument} disables SEV-SNP" in refusal(M32, "kvm-host", sev="snp", boot_args_add=argument)


def test_snp_allows_an_iommu_that_translates():
    assert "iommu=nopt" in plan_for(M32, "kvm-host", sev="SEV-SNP", boot_args_add="iommu=nopt").boot_args


@pytest.mark.parametrize(
    "argument, message",
    [
        *((f"a={mark}b", "not allowed") for mark in "$`;&|<>()\\'\"*~\u00e9"),
        *((word, "from booting") for word in ("root=/dev/sda1", "init=/bin/sh", "rdinit=/bin/sh", "--")),
        *((word, "only the plan may set") for word in ("isolcpus=1", "nohz-full=1", "hugepages=4")),
        ("skew_tick=0", "boot_args_drop = skew_tick=1"),
        ("-skew_tick=1", "boot_args_drop"),
        ("audit = 0", "none around ="),
        ("audit=0, quiet", "spaces alone"),
    ],
)
def test_dangerous_additions_are_refused(argument, message):
    assert message in refusal(M32, boot_args_add=argument)


def test_an_argument_can_be_replaced():
    plan = plan_for(M32, boot_args_drop="tsc skew_tick=0", boot_args_add="tsc=reliable")
    assert " ".join(plan.boot_args) == LOWLATENCY.replace(" tsc=nowatchdog", "") + " tsc=reliable"
    assert plan.warnings == ("boot_args_drop names skew_tick=0, which the plan does not have.",)


@pytest.mark.parametrize("profile", ["lowlatency", "kvm-host"])
@pytest.mark.parametrize(
    "topology, offline",
    [
        (M32, "7"),
        (M32, "10-31"),
        (EPYC_7702, "68-127,196-255"),
        (machine(threads=1), "12-15"),
    ],
    ids=["housekeeping sibling", "nearly all", "one socket's", "no SMT"],
)
def test_offline_cpus_leave_the_arguments_as_they_were(topology, offline, profile):
    plan = plan_for(without(topology, cpulist.parse(offline)), profile)
    assert plan.boot_args == plan_for(topology, profile).boot_args
    assert warned(plan.warnings, offline, "offline")


def test_an_offline_cpu_goes_where_the_list_says():
    for chosen in ({"housekeeping": "0-6"}, {"isolated_cores": "7-31"}):
        assert plan_for(without(M32, [5, 7]), **chosen).boot_args == plan_for(M32, **chosen).boot_args


def test_with_every_isolated_cpu_offline_the_fix_is_to_bring_some_back():
    assert "offline CPUs, 8-31, back online" in refusal(without(M32, range(8, 32)))


def test_nosmt_lists_only_first_threads():
    plan = plan_for(EPYC_7702, boot_args_add="nosmt")
    assert {"nohz_full=4-63,68-127", "irqaffinity=0-3,64-67"} <= set(plan.boot_args)
    rebooted = plan_for(without(EPYC_7702, range(128, 256)), boot_args_add="nosmt")
    assert (rebooted.boot_args, rebooted.warnings) == (plan.boot_args, ())
    assert split(rebooted) == ("0-3,64-67", "4-63,68-127")


def test_a_core_parked_under_nosmt_is_still_isolated_at_the_next_boot():
    plan = plan_for(without(EPYC_7702, range(100, 256)), boot_args_add="nosmt")
    assert cpulist.parse("4-63,68-127") <= plan.boot_cpus("isolcpus", "domain")
    assert warned(plan.warnings, "100-255 are offline")


def test_nosmt_with_only_second_threads_isolated_is_refused():
    assert "nosmt" in refusal(EPYC_7702, boot_args_add="nosmt", isolated_cores="132-255")
