"""What the tests of workloads share."""

import random

from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.workloads import file, placement, record


def place(plan, text, earlier=None, **options):
    """The earlier placement goes through its record, as it does on a host."""
    kept = record.parse(record.to_text(earlier.workloads)) if earlier and earlier.workloads else []
    return placement.place(plan, file.parse(text, "w.conf"), kept, **options)


def cpus(found):
    return {placed.name: cpulist.to_text(placed.cpus) for placed in found.workloads}


def _section(rng, topology):
    threads = [f"t{number}" for number in rng.sample(range(5), rng.choice([0, 0, 1, 2, 3]))]
    size = rng.choice([{}, {"ccxs": rng.randint(1, 2)}, *[{"cores": len(threads) + rng.choice([1, 1, 2, 5, 9])}] * 3])
    nodes = [{"node": node.id} for node in topology.nodes if node.cpus and node.id is not None]
    devices = [{"near": device.address} for device in topology.devices if device.address]
    return {
        **size,
        **rng.choice(rng.choice([[{}], [{}], nodes or [{}], devices or [{}]])),
        "threads": " ".join(threads),
        "share_l3": rng.random() < 0.6,
        "siblings": rng.choice(["idle", "use"]),
        "irqs": rng.choice(["", "", f"nic{rng.random()}"]),
        "hugepages": rng.choice(["", "", "64M"]),
    }


def _edited(rng, sections, topology, step):
    """Returns the name of the section that was touched, if any, and the new sections in a new order."""
    sections, action = dict(sections), rng.choice(["add", "add", "change", "tweak", "remove", "shuffle"])
    name = rng.choice(sorted(sections)) if sections and action != "add" else f"w{step}"
    if action == "remove":
        sections.pop(name, None)
    elif action == "tweak" and name in sections:
        key, value = rng.choice([item for item in _section(rng, topology).items() if item[0] in sections[name]])
        sections[name] = {**sections[name], key: value}
    elif action != "shuffle":
        sections[name] = _section(rng, topology)
    return None if action == "shuffle" else name, dict(rng.sample(sorted(sections.items()), len(sections)))


def text_of(sections):
    return "".join(f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items()) for name, keys in sections.items())


def assert_sound(plan, found):
    topology = plan.topology
    for placed in found.workloads:
        workload, ccxs = placed.workload, [ccx for ccx in topology.ccxs if ccx & placed.occupied]
        assert placed.occupied <= plan.isolated
        assert {*placed.cores, placed.irq_core} - {frozenset()} <= set(topology.cores)
        assert bool(placed.irq_core) == bool(workload.irqs) and placed.irq_core not in placed.cores
        assert len(placed.cores) == workload.cores or len(topology.ccxs_in(placed.cpus)) == workload.ccxs
        assert placed.occupied <= next(zone.cpus for zone in zones_of(topology) if zone.id == placed.node)
        is_near_device = workload.near and workload.near not in [other.name for other in found.workloads]
        assert not is_near_device or placed.occupied <= topology.device(workload.near).cpus
        assert workload.node is None or [node.id for node in topology.nodes_of(placed.occupied)] == [workload.node]
        assert len(topology.cores_in(frozenset(placed.threads.values()) & placed.cpus)) == len(workload.threads)
        for other in (other for other in found.workloads if other is not placed):
            assert placed.occupied.isdisjoint(other.occupied)
            assert not any(ccx & other.occupied for ccx in ccxs) or (workload.share_l3 and other.workload.share_l3)


def check_random_edits(plan, seed, steps):
    """No overlap, whole cores, and nothing moves. Returns how many edits were taken."""
    rng, sections, before, taken = random.Random(seed), {}, None, 0
    for step in range(steps):
        touched, edited = _edited(rng, sections, plan.topology, step)
        try:
            after = place(plan, text_of(edited), before)
        except UserError as error:
            assert touched in edited and "w.conf, line " in error.problem and touched in error.problem
            assert not before or placement.salvage(plan, before.workloads).workloads == before.workloads
            continue
        assert_sound(plan, after)
        old, new = ({p.name: record.to_json(p) for p in (each.workloads if each else [])} for each in (before, after))
        assert {n: old[n] for n in old if n != touched} == {n: new[n] for n in new if n != touched}
        assert record.to_text(place(plan, text_of(edited), after).workloads) == record.to_text(after.workloads)
        sections, before, taken = edited, after, taken + (touched in edited)
    return taken
