"""Made-up machines, and plans for them, in one line."""

import os
import subprocess
import sys

from tuned_epyc.machine.model import Node, Processor, Topology, in_order
from tuned_epyc.planning import plan, profiles, settings_file
from tuned_epyc.units import GIB, MIB

ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
SCRIPT = os.path.join(ROOT, "scripts", "epyc-tune")
ROME = Processor("AMD EPYC 7702 64-Core Processor", 0x17, 0x31)
GENOA = Processor("AMD EPYC 9654 96-Core Processor", 0x19, 0x11)

# For --topology.
M32_TEXT = "pack:1 l3:4 core:4 pu:2"
EPYC_7702_TEXT = "pack:2 [numa(memory=137438953472)] l3:16 core:4 pu:2(indexes=2*128:1*2)"


def machine(sockets=1, nodes=1, ccxs=4, cores=4, threads=2, numbering="apart", memory=64 * GIB, processor=ROME):
    """Counts are per parent; `cores` may be a list, with a count for each CCX of a node.

    Numbering is "apart" (siblings n and n + cores), "adjacent", "alternate" (sockets take turns), or a list that
    gives the CPU number of each thread in order.
    """
    sizes = [cores] * ccxs if isinstance(cores, int) else cores
    places = [(s, n, x) for s in range(sockets) for n in range(nodes) for x, k in enumerate(sizes) for _ in range(k)]
    total, per_socket = len(places), len(places) // sockets
    rules = {
        "apart": lambda core, thread: core + thread * total,
        "adjacent": lambda core, thread: core * threads + thread,
        "alternate": lambda core, thread: core % per_socket * sockets + core // per_socket + thread * total,
    }
    number = rules[numbering] if isinstance(numbering, str) else lambda core, thread: numbering[core * threads + thread]
    core_cpus = [[number(core, thread) for thread in range(threads)] for core in range(total)]

    def level(depth):
        found = {}
        for place, cpus in zip(places, core_cpus):
            found.setdefault(place[:depth], set()).update(cpus)
        return [frozenset(cpus) for cpus in found.values()]

    return Topology(
        sockets=in_order(level(1)),
        dies=(),
        ccxs=in_order(level(3)),
        cores=in_order(map(frozenset, core_cpus)),
        nodes=tuple(sorted((Node(i, cpus, memory) for i, cpus in enumerate(level(2))), key=lambda n: min(n.cpus))),
        logical_order=tuple(cpu for cpus in core_cpus for cpu in cpus),
        l3_bytes=16 * MIB,
        processor=processor,
    )


def without(topology, offline):
    """The machine as hwloc shows it with these CPUs offline."""
    offline = frozenset(offline)
    levels = {name: in_order(c - offline for c in getattr(topology, name)) for name in ("sockets", "ccxs", "cores")}
    return topology._replace(
        nodes=tuple(node._replace(cpus=node.cpus - offline) for node in topology.nodes),
        logical_order=tuple(cpu for cpu in topology.logical_order if cpu not in offline),
        offline=offline,
        **levels,
    )


M32 = machine(numbering="adjacent")
EPYC_7702 = machine(sockets=2, ccxs=16, memory=128 * GIB)
EPYC_7F32 = machine(sockets=2, ccxs=8, cores=1, threads=1)
GUEST = machine(sockets=2, ccxs=2, cores=2, numbering="adjacent", memory=2 * GIB)


def plan_for(topology, profile="lowlatency", **chosen):
    name = profiles.full_name(profile)
    entries = settings_file.overridden([], [f"{key}={value}" for key, value in chosen.items()])
    return plan.from_entries(topology, name, entries)


def epyc_tune(*arguments, script=SCRIPT, **options):
    """Runs the real command."""
    command = [sys.executable, str(script), *map(str, arguments)]
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", check=False, **options
    )
