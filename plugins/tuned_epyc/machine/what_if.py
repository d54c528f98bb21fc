"""Makes up a machine: a real one under other firmware settings, or one that is described in words."""

import re
from typing import Dict, List, Optional, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, located, quoted, suggest
from tuned_epyc.machine import dies, generations
from tuned_epyc.machine.model import CpuSets, Distance, Node, Processor, Topology, in_order, within

EXAMPLE = "processor=genoa sockets=2 ccxs=12 cores=8 memory=1.5T"

_SWITCH = {"on": "on", "off": "off", "enabled": "on", "disabled": "off"}
_SETTINGS = {"nps": {count: count for count in "0124"}, "smt": _SWITCH, "l3-as-numa": _SWITCH}
_SHAPE = ("processor", "sockets", "ccxs", "cores", "memory")
_MOST_SOCKETS = 2
# The distances that EPYC's firmware gives: to a node itself, and within one NPS domain, one socket and the machine.
_SELF, _DOMAIN, _SOCKET, _FAR = 10, 11, 12, 32


def is_in_words(source: str) -> bool:
    """hwloc's own descriptions have a colon, or begin with a number."""
    return bool(re.match(r"\s*[\w-]+\s*=[^:/]*\Z", source))


def described(text: str) -> Topology:
    """Linux numbers the first thread of every core in turn, and then the second threads."""
    with located("--topology"):
        words = _words(text, [*_SHAPE, *_SETTINGS])
        processor = generations.processor_named(words["processor"]) if "processor" in words else Processor()
        known = generations.generation(processor)
        most, part = (1, "Siena") if words.get("processor") == "siena" else (_MOST_SOCKETS, "EPYC")
        sockets = _count({"sockets": "1", **words}, "sockets", most, part)
        ccxs = _count(words, "ccxs", (known and known.most_ccxs) or 32, known.name if known else "EPYC")
        cores = _count(words, "cores", (known and known.cores_per_ccx) or 32, known.name if known else "EPYC")
        nodes = 4 if known and known.name == "Naples" else 1
        if known and ccxs % (known.ccxs_per_die * nodes):
            step = known.ccxs_per_die * nodes
            raise UserError(f"a socket of {known.name} cannot have {ccxs} CCXs", f"Give a multiple of {step}.")
        memory = units.parse_size(words["memory"]) // (sockets * nodes) if "memory" in words else None
        total = sockets * ccxs * cores

        def parts(count: int) -> CpuSets:
            return tuple(frozenset(range(n * total // count, (n + 1) * total // count)) for n in range(count))

        machine = Topology(
            sockets=parts(sockets),
            dies=parts(sockets * ccxs // known.ccxs_per_die) if known and known.ccxs_per_die > 1 else (),
            ccxs=parts(sockets * ccxs),
            cores=parts(total),
            nodes=tuple(Node(number, cpus, memory) for number, cpus in enumerate(parts(sockets * nodes))),
            logical_order=tuple(range(total)),
            l3_bytes=known.l3_mib * units.MIB if known and known.l3_mib else None,
            processor=processor,
        )
        return _under(machine, {"smt": "on", **({"nps": "1"} if nodes == 1 else {}), **words})


def under(topology: Topology, text: str) -> Topology:
    """`text` is the value of --as."""
    with located("--as"):
        settings = _words(text, list(_SETTINGS))
        if topology.processor.name and not generations.is_epyc(topology.processor):
            problem = f"these are EPYC's settings, and the processor is {topology.processor.name}"
            raise UserError(problem, f"Describe a machine instead: --topology '{EXAMPLE}'.")
        if topology.parked_cores:
            raise UserError("offline cores hide part of the machine", "Capture it with every core online.")
        return _under(topology, settings)


def _words(text: str, keys: Sequence[str]) -> Dict[str, str]:
    found: Dict[str, str] = {}
    # A word ends at a comma or a space, except before a size's unit.
    for word in re.split(r"[\s,;]+(?![\s,;]|(?i:[kmgt]i?b?)\b)", re.sub(r"\s*=\s*", "=", text.strip(" \t\n,;"))):
        name, equals, value = word.lower().partition("=")
        key = name.replace("_", "-")
        if key not in keys or not equals:
            fix = f"Write {key}=VALUE." if key in keys else suggest(key, keys)
            raise UserError(f"{quoted(word)} is not a setting with a value", fix)
        if key in _SETTINGS and value not in _SETTINGS[key]:
            raise UserError(f"{key} cannot be {quoted(value)}", suggest(value, dict.fromkeys(_SETTINGS[key].values())))
        value = _SETTINGS[key][value] if key in _SETTINGS else value
        if found.setdefault(key, value) != value:
            raise UserError(f"{key} is given twice", "Give it once.")
    return found


def _count(words: Dict[str, str], key: str, most: int, part: str) -> int:
    meaning = {"sockets": "sockets", "ccxs": "CCXs in a socket", "cores": "cores in a CCX"}[key]
    if key not in words:
        raise UserError(f"{key} is missing", f"Give the count of {meaning}, as in '{EXAMPLE}'.")
    if not re.fullmatch("[0-9]{1,4}", words[key]) or not 1 <= int(words[key]) <= most:
        raise UserError(f"{part} cannot have {quoted(words[key])} {meaning}", f"Give {key} a number from 1 to {most}.")
    return int(words[key])


def _under(topology: Topology, settings: Dict[str, str]) -> Topology:
    if "smt" in settings:
        topology = _with_threads(topology, 2 if settings["smt"] == "on" else 1)
    if "nps" in settings or "l3-as-numa" in settings:
        topology = _with_nodes(topology, settings.get("nps"), settings.get("l3-as-numa"))
    return topology._replace(is_made_up=True)


def _with_threads(topology: Topology, threads: int) -> Topology:
    """Unlike nosmt, the firmware leaves no CPU offline, and no gap in the numbers."""
    if not topology.offline and all(len(core) == threads for core in topology.cores):
        return topology
    count = len(topology.cores)
    if count * threads - 1 > cpulist.MAX_CPU:
        raise cpulist.too_high(str(count * threads - 1))
    place = {cpu: number for number, core in enumerate(topology.cores) for cpu in core}

    def renumbered(cpus: CpuSet) -> CpuSet:
        return frozenset(place[cpu] + thread * count for cpu in cpus for thread in range(threads))

    sockets, own_dies, ccxs, cores = (
        in_order(map(renumbered, level)) for level in (topology.sockets, topology.dies, topology.ccxs, topology.cores)
    )
    order = dict.fromkeys(place[cpu] for cpu in topology.logical_order)
    return topology._replace(
        sockets=sockets,
        dies=own_dies,
        ccxs=ccxs,
        cores=cores,
        nodes=tuple(node._replace(cpus=renumbered(node.cpus)) for node in topology.nodes),
        logical_order=tuple(core + thread * count for core in order for thread in range(threads)),
        offline=NO_CPUS,
        devices=tuple(device._replace(cpus=renumbered(device.cpus)) for device in topology.devices),
    )


def _with_nodes(topology: Topology, nps: Optional[str], l3_as_numa: Optional[str]) -> Topology:
    known, present = generations.generation(topology.processor), in_order(node.cpus for node in topology.nodes)
    if (known and known.name == "Naples") or re.search(r"EPYC 4[0-9]{3}", topology.processor.name):
        part = "Naples" if known else "EPYC 4000"
        raise UserError(f"{part} has no setting for its NUMA nodes", "Leave out nps and l3-as-numa.")
    # With up to four CCXs in a socket, a node for each is taken to be the work of NPS.
    is_by_l3 = present == topology.ccxs and len(present) > 4 * len(topology.sockets)
    if nps is None and is_by_l3 and l3_as_numa == "off":
        raise UserError("each L3 is a NUMA node now, which hides the machine's NPS", "Give nps too.")
    domains = present if nps is None else _domains(topology, int(nps))
    parts = topology.ccxs if l3_as_numa == "on" or (l3_as_numa is None and is_by_l3) else domains
    nodes = [Node(number, cpus, _memory(topology, cpus, parts)) for number, cpus in enumerate(parts)]
    others = [node for node in topology.nodes if not node.cpus]
    nodes += [node._replace(id=number) for number, node in enumerate(others, len(nodes))]

    def distance(one: CpuSet, other: CpuSet) -> int:
        levels = ((_SELF, parts), (_DOMAIN, domains), (_SOCKET, topology.sockets))
        return next((value for value, sets in levels if any(one | other <= each for each in sets)), _FAR)

    pairs = [(a, b) for a in range(len(parts)) for b in range(len(parts))] if len(parts) > 1 else []
    # A device stays near the domains that it was near, since nothing says which part of a wider node it hangs on.
    devices = [d._replace(cpus=union(each for each in domains if each & d.cpus)) for d in topology.devices]
    distances = tuple(Distance(a, b, distance(parts[a], parts[b])) for a, b in pairs)
    return topology._replace(nodes=tuple(nodes), distances=distances, devices=tuple(devices))


def _domains(topology: Topology, nps: int) -> CpuSets:
    """Each domain has equally many dies, which Linux numbers in a row."""
    if nps == 0:
        if len(topology.sockets) != _MOST_SOCKETS:
            raise UserError("NPS0 joins two sockets in one node", "Use nps=1.")
        return (topology.online,)
    found: List[CpuSet] = []
    for socket in topology.sockets:
        own = within(dies.of(topology), socket)
        each, rest = divmod(len(own), nps)
        if rest:
            possible = " or ".join(f"nps={count}" for count in (1, 2) if not len(own) % count)
            raise UserError(f"a socket of {units.count(len(own), 'die')} cannot have NPS{nps}", f"Use {possible}.")
        found += (union(own[first : first + each]) for first in range(0, len(own), each))
    return in_order(found)


def _memory(topology: Topology, cpus: CpuSet, parts: CpuSets) -> Optional[int]:
    """A new node gets an equal share of each present node that it overlaps."""
    nodes = topology.nodes_of(cpus)
    if any(node.memory is None for node in nodes):
        return None
    return sum((node.memory or 0) // len(within(parts, node.cpus)) for node in nodes)
