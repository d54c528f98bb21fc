"""Renders placed guests and audit results as text, SVG and JSON."""

import itertools
from collections import Counter
from typing import Dict, Iterator, List, Optional, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import union
from tuned_epyc.hypervisors import wishes
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine import dies, stored
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import guests as defined_owners
from tuned_epyc.planning.hugepages import SIZES
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Sev
from tuned_epyc.render import layout, svg, terminal, text
from tuned_epyc.render.layout import Group
from tuned_epyc.vm import changes, memory
from tuned_epyc.vm.audit import Fault
from tuned_epyc.vm.changes import Change, When
from tuned_epyc.vm.formats.interface import Result
from tuned_epyc.vm.guest import Guest

SCHEMA_VERSION = 1

_WHEN = {
    When.UNCHANGED: "unchanged",
    When.LIVE: "live",
    When.PARTLY_LIVE: "the pins live, and the rest at its next start",
    When.NEXT_START: "at its next start",
}
_GUESSED = "The host does not report its dies, so the pairing of neighbouring CCXs is a guess."


def _names(domains: Sequence[Domain]) -> List[str]:
    """Each name once: a running guest can be listed with both its live and its saved configuration."""
    return list(dict.fromkeys(domain.name for domain in domains))


def _groups(result: Result) -> List[Group]:
    """The map's groups: the host, the new guests in order, the defined guests that are pinned, and other owners."""
    plan, guests = result.plan, result.guests
    pinned = [domain for domain in result.others if domain.is_pinned(plan.topology)]
    names, label = _names(pinned), " (defined)" if guests else ""
    users = [(guest.name, guest.cpus) for guest in guests]
    users += [(name + label, union(d.cpus for d in pinned if d.name == name)) for name in names]
    others = (owner for owner in defined_owners.added(plan, result.owners, result.others) if not owner.is_defined)
    users += [(f"{owner.name} ({owner.kind})", owner.held) for owner in others if owner.name not in dict(users)]
    shared = {each.name + label for each in pinned if each.wishes.is_shared} | {
        g.name for g in guests if g.wishes.is_shared
    }
    return [Group("host", "H", plan.reserved), *(g._replace(shares=g.label in shared) for g in layout.lettered(users))]


def _details(guest: Guest) -> List[str]:
    pages = f" in {units.exact_size(guest.page_bytes)} pages" if guest.page_bytes else ""
    nodes = ("nodes " if len(guest.cells) > 1 else "node ") + cpulist.to_text(cell.node for cell in guest.cells)
    asked = {key: text for key, text in wishes.marks(guest.wishes).items() if key != "mode"}
    if guest.wishes.sev != Sev.OFF:
        asked["sev"] = guest.wishes.sev
    return [
        f"{units.count(len(guest.pins), 'vCPU')} {guest.wishes.mode} on "
        f"{cpulist.to_text(union(guest.allowed))}; emulator on {cpulist.to_text(guest.emulator) or 'any CPU'}",
        f"{units.human_size(guest.memory)}{pages} on {nodes}; sees {guest.shape.in_words}",
        *([" ".join(f"{key}={text}" for key, text in asked.items())] if asked else []),
    ]


def as_text(result: Result, colour: bool) -> str:
    plan, groups = result.plan, _groups(result)
    lines = [*text.cpu_map(plan.topology, groups, colour), "", terminal.paint("Guests", terminal.BOLD, colour)]
    for group, guest in itertools.zip_longest(groups[1:], result.guests):
        lines.append(f"  {group.glyph}  {terminal.printable(group.label)}")
        lines += ["       " + line for line in (_details(guest) if guest else [cpulist.to_text(group.cpus)])]
    private = union(each.cpus for each in result.guests + result.others if each.wishes.exclusive_l3)
    free = plan.topology.online - plan.topology.whole_ccxs(private) - union(group.cpus for group in groups)
    lines += [f"  H  the host: {cpulist.to_text(groups[0].cpus) or 'none'}"]
    lines += [f"  .  free: {cpulist.to_text(free) or 'none'}"]
    return "\n".join([*lines, "", _GUESSED] if dies.are_guessed(plan.topology) else lines)


def as_svg(result: Result, captions: Sequence[str]) -> str:
    guessed = [_GUESSED] if dies.are_guessed(result.plan.topology) else []
    return svg.cpu_map(result.plan.topology, _groups(result), "Guests", [*_memory(result), *guessed, *captions])


def _memory(result: Result) -> Iterator[str]:
    """How much of each node's memory the guests have."""
    topology = result.plan.topology
    used = sum(memory.needs(topology, SIZES.values(), result.others).values(), Counter())
    for guest in result.guests:
        for cell in guest.cells:
            used[guest.page_bytes, cell.node] += cell.memory
    for node in (node for node in topology.nodes if node.id is not None and node.memory != 0):
        sizes = {page: size for (page, where), size in used.items() if where == node.id and size}
        total = units.human_size(sum(sizes.values())) if sizes else "none"
        pages = "".join(
            f", {units.human_size(sizes[p])} in {units.exact_size(p)} pages" for p in SIZES.values() if p in sizes
        )
        whole = f" of {units.human_size(node.memory)}" if node.memory else ""
        yield f"Memory of {node.name}: guests have {total}{whole}{pages}"


def as_json(plan: Plan, guests: Sequence[Guest], warnings: Sequence[str]) -> Dict[str, object]:
    return {
        "schema_version": SCHEMA_VERSION,
        "profile": plan.profile,
        "host_cpus": cpulist.to_text(plan.reserved),
        "dies_guessed": dies.are_guessed(plan.topology),
        "guests": [_guest_json(guest) for guest in guests],
        "warnings": list(warnings),
        **stored.made_up_json(plan.topology),
    }


def _guest_json(guest: Guest) -> Dict[str, object]:
    return {
        "name": guest.name,
        "mode": guest.wishes.mode,
        "realtime": guest.wishes.realtime,
        "sev": guest.wishes.sev,
        "exclusive_l3": guest.wishes.exclusive_l3,
        "vcpu_pins": list(guest.pins),
        "vcpu_cpus": [cpulist.to_text(cpus) for cpus in guest.allowed],
        "cpus": cpulist.to_text(guest.cpus),
        "emulator_cpus": cpulist.to_text(guest.emulator),
        "topology": dict(guest.shape._asdict()),
        "memory_bytes": guest.memory,
        "hugepage_bytes": guest.page_bytes,
        "cells": [
            {"node": c.node, "vcpus": cpulist.to_text(c.vcpus), "memory_bytes": c.memory, "distances": c.distances}
            for c in guest.cells
        ],
        "devices": [device.address for device in guest.devices],
    }


def changes_text(topology: Topology, made: Sequence[Change], done: Optional[Sequence[str]], colour: bool) -> List[str]:
    """`done` names the guests that have been changed, or is None if nothing was to be."""
    lines = [terminal.paint("Changes", terminal.BOLD, colour)]
    for change in made:
        name, has_failed = change.domain.name, done is not None and change.domain.name not in done
        is_off = change.when == When.NEXT_START and change.source.running is None
        when = "FAILED" if has_failed else "when it starts" if is_off else _WHEN[change.when]
        lines += [
            f"  {terminal.printable(name)}: {when}",
            *(f"       {d}" for d in changes.differences(topology, change)),
        ]
    return lines if made else [*lines, "  None."]


def changes_json(topology: Topology, made: Sequence[Change], done: Sequence[str]) -> List[Dict[str, object]]:
    def cpus(domain: Domain) -> str:
        return cpulist.to_text(domain.cpus) if domain.is_pinned(topology) else ""

    return [
        {
            "guest": change.domain.name,
            "when": change.when,
            "from_cpus": cpus(change.source.running or change.source.domain),
            "to_cpus": cpus(change.domain),
            "applied": change.domain.name in done,
        }
        for change in made
    ]


def audit_text(domains: Sequence[Domain], faults: Sequence[Fault], colour: bool) -> str:
    names = _names([each for each in domains if not each.is_container])
    lines = []
    for name in names:
        own = [f"      {fault.kind}: {terminal.printable(fault.message)}" for fault in faults if fault.guest == name]
        verdict, style = ("FAIL", terminal.RED) if own else ("ok  ", terminal.GREEN)
        lines += [f"{terminal.paint(verdict, style, colour)}  {terminal.printable(name)}", *own]
    fix = " `epyc-tune vm --defined NAME` or `--domain FILE` mends a guest, or says what to change." if faults else ""
    return "\n".join([*lines, f"{units.count(len(names), 'guest')}, {units.count(len(faults), 'fault')}.{fix}"])


def audit_json(topology: Topology, domains: Sequence[Domain], faults: Sequence[Fault]) -> Dict[str, object]:
    found = [dict(fault._asdict()) for fault in faults]
    return {
        "schema_version": SCHEMA_VERSION,
        "audited": _names([d for d in domains if not d.is_container]),
        "faults": found,
        **stored.made_up_json(topology),
    }
