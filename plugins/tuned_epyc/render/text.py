"""The map of a machine for a terminal: a line for each CCX, a character for each core."""

from typing import List, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import layout, terminal
from tuned_epyc.render.layout import Group
from tuned_epyc.render.terminal import BOLD, paint, printable, wrap

_COLOURS = (terminal.YELLOW, terminal.GREEN, terminal.CYAN, terminal.MAGENTA, terminal.BLUE)
_UNMARKED, _SPLIT = ".", "/"


def cpu_map(topology: Topology, groups: Sequence[Group], colour: bool) -> List[str]:
    lines = [paint(printable(layout.title(topology)), BOLD, colour), layout.shape(topology)]
    areas = layout.areas(topology)
    parts = [cpus for area in areas for _, cpus in area.ccxs]
    most_cores = max(len(topology.cores_in(cpus)) for cpus in parts)
    list_width = min(max(len(cpulist.to_text(cpus)) for cpus in parts), 40)
    for area in areas:
        lines += ["", paint(f"Socket {area.socket}, {area.caption}", BOLD, colour)]
        for number, cpus in area.ccxs:
            glyphs = [_glyph(core, groups, colour) for core in topology.cores_in(cpus)]
            cores = f"[{''.join(glyphs)}]{' ' * (most_cores - len(glyphs))}"
            labels = ", ".join(printable(groups[index].label) for index in layout.groups_on(cpus, groups))
            lines.append(f"  CCX {number:<3} {cores}  {cpulist.to_text(cpus):<{list_width}}  {labels}".rstrip())
    rest = [f"Without CPUs: {layout.node_caption(node)}" for node in topology.nodes if not node.cpus]
    rest += [f"Offline: {cpulist.to_text(topology.offline)}"] if topology.offline else []
    return lines + (["", *rest] if rest else [])


def _glyph(core: CpuSet, groups: Sequence[Group], colour: bool) -> str:
    users = layout.groups_on(core, groups)
    if len(users) > 1:
        return paint(_SPLIT, terminal.RED, colour)
    return paint(groups[users[0]].glyph, _COLOURS[users[0] % len(_COLOURS)], colour) if users else _UNMARKED


def topology_report(topology: Topology, colour: bool) -> str:
    lines = cpu_map(topology, [], colour)
    devices = layout.device_rows(topology)
    if devices:
        lines += ["", paint("Devices", BOLD, colour), *("  " + printable(row) for row in devices)]
    return "\n".join([*lines, "", f"Each {_UNMARKED} is a core; the numbers after the cores are the CPUs of the CCX."])


def plan_report(plan: Plan, colour: bool, workloads: Sequence[Group] = ()) -> str:
    groups = layout.plan_groups(plan)
    lines = cpu_map(plan.topology, layout.plan_groups(plan, workloads), colour)
    lines += ["", paint(f"Plan for {plan.profile}", BOLD, colour)]
    for group in groups:
        size = units.count(len(group.cpus), "CPU")
        lines.append(f"  {group.glyph}  {group.label:<12}  {cpulist.to_text(group.cpus) or 'none'} ({size})")
    if any(len(layout.groups_on(core, groups)) > 1 for core in plan.topology.cores):
        lines.append(f"  {_SPLIT}  a core with a thread in each set")
    if plan.hugepages:
        pages = ", ".join(f"{count} on node {node}" for node, count in plan.hugepages.pages)
        lines += wrap(f"Huge pages of {units.human_size(plan.hugepages.page_bytes)}: {pages}", "  ", "    ")
    lines += ["", paint("Workloads", BOLD, colour)] if workloads else []
    for group in workloads:
        entry = f"{group.label}: {group.detail or cpulist.to_text(group.cpus)}"
        lines += wrap(printable(entry), f"  {group.glyph}  ", " " * 7)
    lines += ["", paint("Why", BOLD, colour), *(line for why in plan.reasons for line in wrap(why, "  ", "    "))]
    lines += ["", paint("Boot arguments", BOLD, colour), *wrap(" ".join(plan.boot_args) or "none", "  ")]
    return "\n".join(lines)
