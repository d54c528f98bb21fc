"""Which CPUs are kept for housekeeping."""

import pytest

from machines import EPYC_7F32, EPYC_7702, EPYC_7702_TEXT, GUEST, M32, machine, plan_for, without
from planner import planned, refusal, split, warned
from tuned_epyc.machine.model import Device, Processor

NPS4 = machine(sockets=2, nodes=4, ccxs=2, cores=4, threads=1)


@pytest.mark.parametrize(
    "topology, description, housekeeping, isolated",
    [
        (EPYC_7F32, "pack:2 [numa] l3:8 core:1 pu:1", "0,8", "1-7,9-15"),
        (EPYC_7702, EPYC_7702_TEXT, "0-3,64-67,128-131,192-195", "4-63,68-127,132-191,196-255"),
        (GUEST, "pack:2 [numa] l3:2 core:2 pu:2", "0-3,8-11", "4-7,12-15"),
    ],
    ids=["7F32", "7702", "guest"],
)
def test_reference_machines(topology, description, housekeeping, isolated):
    assert split(plan_for(topology)) == (housekeeping, isolated)
    plan = planned(topology=description)
    assert (plan["housekeeping"], plan["isolated"], plan["warnings"]) == (housekeeping, isolated, [])


@pytest.mark.parametrize(
    "policy, housekeeping",
    [
        ("ccx-per-socket", "0-3,32-35"),
        ("core-per-socket", "0,32"),
        ("ccx-per-node", "0-3,8-11,16-19,24-27,32-35,40-43,48-51,56-59"),
        ("core-per-node", "0,8,16,24,32,40,48,56"),
        ("none", "0-63"),
    ],
)
def test_named_policies(policy, housekeeping):
    assert split(plan_for(NPS4, housekeeping=policy))[0] == housekeeping


@pytest.mark.parametrize(
    "cores, profile, housekeeping",
    [
        ([8, 8], "lowlatency", "0-7"),
        ([8, 7], "lowlatency", "0"),
        ([8, 8, 8, 8], "kvm-host", "0-7"),
        ([8, 8, 8, 7], "kvm-host", "0-1"),
        ([16, 16], "lowlatency", "0-15"),
        ([17, 17], "lowlatency", "0-2"),
    ],
)
def test_auto_takes_a_whole_ccx_up_to_its_share_of_the_socket(cores, profile, housekeeping):
    plan = plan_for(machine(cores=cores, threads=1), profile)
    assert split(plan)[0] == housekeeping
    assert warned(plan.warnings, "L3 is shared") == (len(plan.housekeeping) < cores[0])


@pytest.mark.parametrize("profile", ["hpc", "eda"])
def test_throughput_profiles_isolate_nothing(profile):
    assert split(plan_for(M32, profile)) == ("0-31", "")


def test_a_socket_for_each_cpu_is_planned_as_one_socket():
    sockets = machine(sockets=16, ccxs=1, cores=1, threads=1)
    assert split(plan_for(sockets)) == ("0", "1-15")
    assert split(plan_for(without(sockets, range(4, 16)))) == ("0", "1-3")
    assert "Use housekeeping = auto" in refusal(sockets, housekeeping="core-per-socket")


def test_ccx_map_mends_an_impossible_l3():
    guest = machine(ccxs=1, cores=32, threads=1)
    assert warned(plan_for(guest).warnings, "32 cores", "ccx_map")
    mended = plan_for(guest, ccx_map="0-7; 8-15; 16-23; 24-31")
    assert (split(mended)[0], mended.warnings) == ("0-7", ())


def test_another_processor_gets_a_note_and_no_warning_about_its_l3():
    plan = plan_for(machine(ccxs=1, cores=32, processor=Processor("Intel(R) Xeon(R)")))
    assert warned(plan.reasons, "not known to be an EPYC")
    assert not warned(plan.warnings, "ccx_map")


@pytest.mark.parametrize("name", ["eth0", "0000:C1:00.0", "c1:00.0"])
def test_housekeeping_spares_a_nic_except_on_the_boot_socket(name):
    nics = (
        Device("0000:c1:00.0", "network", ("eth0",), NPS4.nodes[4].cpus),
        Device("0000:01:00.0", "network", ("eth1",), NPS4.nodes[0].cpus),
    )
    plan = plan_for(NPS4._replace(devices=nics), nic=f"{name} eth1 eth9")
    assert split(plan)[0] == "0-3,40-43"
    assert plan.warnings == ("nic names eth9, which is not on this machine.",)


def test_a_list_that_splits_a_core_is_obeyed_with_a_warning():
    plan = plan_for(M32, housekeeping="0-2")
    assert split(plan) == ("0-2", "3-31")
    assert warned(plan.warnings, "Core 2-3 is split")


@pytest.mark.parametrize(
    "chosen, message",
    [
        ({"isolated_cores": "8-32"}, "CPU 32, which this machine does not have"),
        ({"isolated_cores": "0,8"}, "isolates the boot CPU"),
        ({"isolated_cores": "0-31"}, "no online CPU for housekeeping"),
        ({"housekeeping": "1-7"}, "isolates the boot CPU"),
        ({"housekeeping": "0-31"}, "no online CPU to isolate"),
        ({"housekeeping": "0-7", "isolated_cores": "8-31"}, "are both set"),
        ({"ccx_map": "0-15; 14-31"}, "repeats CPUs 14-15"),
        ({"ccx_map": "0-15"}, "leaves out CPUs 16-31"),
        ({"ccx_map": "0-14; 15-31"}, "separates CPUs 14-15"),
        ({"ccx_map": "0-15; 16-33"}, "CPU 32-33, which this machine does not have"),
    ],
)
def test_impossible_lists_are_refused(chosen, message):
    assert message in refusal(M32, **chosen)


def test_too_few_vectors_names_a_setting_that_fits():
    crowded = EPYC_7F32._replace(irqs=512)
    assert warned(plan_for(crowded).warnings, "512 IRQs", "400 vectors", "Use housekeeping = 0-1,8.")
    assert plan_for(crowded, housekeeping="0-1,8").warnings == ()
    assert plan_for(EPYC_7F32._replace(irqs=400)).warnings == ()
    assert warned(plan_for(EPYC_7F32._replace(irqs=3100)).warnings, "fewer queues")
    assert warned(plan_for(M32._replace(irqs=512), housekeeping="0-1").warnings, "Use housekeeping = auto.")


def test_kvm_host_warns_of_what_it_cannot_confine():
    nic = Device("0000:c1:00.0", "network", ("eth0",), NPS4.nodes[3].cpus)
    host = NPS4._replace(devices=(nic,), cgroup_v1=True)
    assert warned(plan_for(host, "kvm-host").warnings, "cgroup v1")
    assert warned(plan_for(host, "kvm-host").warnings, "node 3", "core-per-node")
    assert not warned(plan_for(host, "kvm-host", housekeeping="core-per-node").warnings, "node 3")


@pytest.mark.parametrize("isolated, near", [("36-47", "isolated CPUs 36-39"), ("8-15", "no isolated CPU")])
def test_the_plan_says_which_isolated_cpus_are_near_a_nic(isolated, near):
    host = NPS4._replace(devices=(Device("0000:c1:00.0", "network", ("eth0",), NPS4.nodes[4].cpus),))
    assert plan_for(host, nic="eth0", isolated_cores=isolated).reasons[-1] == f"The nic eth0 is on node 4, with {near}."


@pytest.mark.parametrize("kind, warns", [("storage", True), ("gpu", True), ("network", False), ("other", False)])
def test_an_address_that_is_not_a_nic_warns(kind, warns):
    host = NPS4._replace(devices=(Device("0000:c1:00.0", kind, (), NPS4.nodes[4].cpus),))
    assert bool(warned(plan_for(host, nic="c1:00.0").warnings, f"is a {kind} device")) == warns
