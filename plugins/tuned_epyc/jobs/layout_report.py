"""Prints a layout as text or as JSON."""

from typing import Any, Dict

from tuned_epyc import cpulist, units
from tuned_epyc.jobs import launch
from tuned_epyc.jobs.layout import Layout
from tuned_epyc.render import terminal, text
from tuned_epyc.render.layout import Group

SCHEMA_VERSION = 1


def to_text(layout: Layout, colour: bool) -> str:
    lines = text.cpu_map(layout.topology, [Group("ranks", "R", layout.cpus)], colour)
    ccxs = units.count(len({rank.ccx for rank in layout.ranks}), "CCX")
    lines += ["", terminal.paint(f"{launch.summary(layout)}, in {ccxs}", terminal.BOLD, colour), "  Rank  CCX  CPUs"]
    lines += [f"  {n:>4}  {rank.ccx:>3}  {cpulist.to_text(rank.cpus)}" for n, rank in enumerate(layout.ranks)]
    return "\n".join([*lines, "", "R is a core in use and . an unused one. For a launcher, choose a --format."])


def to_json(layout: Layout) -> Dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        **layout.request._asdict(),
        "cpus": cpulist.to_text(layout.threads),
        "ranks": [
            {"rank": number, "ccx": rank.ccx, "cpus": cpulist.to_text(rank.cpus), "threads": rank.threads}
            for number, rank in enumerate(layout.ranks)
        ],
        "warnings": list(layout.warnings),
    }
