"""What holds for every machine: seeded random shapes and numberings."""

import json
import random

import pytest

from machines import machine, plan_for, without
from planner import PROFILES
from tuned_epyc.cpulist import to_text, union
from tuned_epyc.errors import UserError
from tuned_epyc.planning import stored

POLICIES = ("auto", "ccx-per-socket", "ccx-per-node", "core-per-socket", "core-per-node")
REGULAR = ("apart", "adjacent", "alternate")
seeded = pytest.mark.parametrize("seed", range(5))


def machines(seed, numberings=(*REGULAR, "shuffled"), threads=(1, 2, 2, 4)):
    """Forty machines of two cores or more. A shuffled machine is small, so that its CPU lists fit a command line."""
    dice = random.Random(seed)
    for _ in range(40):
        numbering = dice.choice(numberings)
        most = 3 if numbering == "shuffled" else dice.choice([2, 8, 20])
        cores = [dice.randint(1, most) for _ in range(dice.randint(1, 3))]
        shape = {"sockets": dice.choice([1, 2, 2, 3]), "nodes": dice.randint(1, 2), "threads": dice.choice(threads)}
        total = shape["sockets"] * shape["nodes"] * sum(cores)
        if numbering == "shuffled":
            numbering = dice.sample(range(total * shape["threads"] + 5), total * shape["threads"])
        if total > 1 and total * shape["threads"] <= 192:
            yield dice, machine(cores=cores, numbering=numbering, **shape)


def plan_or_named_alternative(topology, profile, policy):
    try:
        return plan_for(topology, profile, housekeeping=policy)
    except UserError as error:
        assert policy != "auto"
        return plan_for(topology, profile, housekeeping=error.fix.split()[-1].rstrip("."))


@seeded
def test_invariants(seed):
    for dice, topology in machines(seed):
        for policy in POLICIES:
            plan = plan_or_named_alternative(topology, dice.choice(PROFILES), policy)
            assert plan.housekeeping | plan.isolated == topology.online
            assert plan.isolated
            assert not plan.housekeeping & plan.isolated
            assert min(topology.online) in plan.housekeeping
            assert all(core <= plan.housekeeping or core <= plan.isolated for core in topology.cores)
            assert plan.boot_cpus("irqaffinity") == plan.housekeeping
            shared = any(ccx & plan.housekeeping and ccx & plan.isolated for ccx in topology.ccxs)
            assert shared == any("L3 is shared" in warning for warning in plan.warnings)


@seeded
def test_the_same_bytes_every_time_and_after_a_round_trip(seed):
    for dice, topology in machines(seed):
        listed = to_text(dice.sample(sorted(topology.online - {topology.boot_cpu}), 1))
        profile, chosen = dice.choice(PROFILES), dice.choice([{}, {"housekeeping": "auto"}, {"isolated_cores": listed}])
        chosen.update(hugepages=dice.choice(["", "7", "node0:2G", "10%"]), hugepage_size=dice.choice(["2M", "1G"]))
        chosen.update(irq_keep=dice.choice(["", "none", "a* b"]), migration_cost_ns=dice.choice(["", "0", "default"]))
        plan = plan_for(topology, profile, **chosen)
        text = json.dumps(stored.to_json(plan))
        loaded = stored.from_json(json.loads(text))
        assert loaded == plan
        assert json.dumps(stored.to_json(plan_for(loaded.topology, profile, **chosen))) == text


@seeded
def test_parking_isolated_cpus_changes_no_boot_argument(seed):
    for dice, topology in machines(seed, REGULAR, threads=[2]):
        profile = dice.choice(["lowlatency", "kvm-host"])
        plan = plan_for(topology, profile)
        whole_ccxs = union(ccx for ccx in topology.ccxs if ccx <= plan.isolated)
        cores = topology.cores_in(whole_ccxs)[1:]
        if len(topology.sockets) < 3:
            offline = union(dice.sample(cores, dice.randint(0, len(cores))))
            offline |= {max(core) for core in cores if dice.random() < 0.2}
            assert plan_for(without(topology, offline), profile).boot_args == plan.boot_args


@seeded
def test_no_offline_cpu_drops_out_of_the_boot_arguments(seed):
    for dice, topology in machines(seed):
        spare = sorted(topology.online - topology.cores[0] - topology.cores[-1])
        listed = to_text(topology.cores[0])
        plan = plan_for(without(topology, dice.sample(spare, len(spare) // 3)), housekeeping=listed)
        assert plan.boot_cpus("nohz_full") == topology.online - topology.cores[0]


@seeded
def test_nosmt_gives_the_same_arguments_before_and_after_the_reboot(seed):
    for dice, topology in machines(seed, threads=[2]):
        profile = dice.choice(["lowlatency", "kvm-host"])
        rebooted = without(topology, map(max, topology.cores))
        before, after = (plan_for(state, profile, boot_args_add="nosmt") for state in (topology, rebooted))
        assert before.boot_args == after.boot_args
        assert after.boot_cpus("irqaffinity") == after.housekeeping
