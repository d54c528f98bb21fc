"""Prints a layout as text or as JSON."""

from typing import Any, Dict, List

from tuned_epyc import cpulist, units
from tuned_epyc.jobs.layout import Layout, Rank
from tuned_epyc.render import terminal, text
from tuned_epyc.render.layout import Group

SCHEMA_VERSION = 1


def to_text(layout: Layout, colour: bool) -> str:
    lines = text.cpu_map(layout.topology, [Group("ranks", "R", layout.cpus)], colour)
    ccxs = units.count(len(layout.topology.ccxs_in(layout.cpus)), "CCX")
    lines += ["", terminal.paint(f"{layout.summary}, in {ccxs}", terminal.BOLD, colour), *_table(layout)]
    return "\n".join([*lines, "", "R is a core in use and . an unused one. For a launcher, choose a --format."])


def _table(layout: Layout) -> List[str]:
    rows = [["Rank", "CCX", *(["GPU", "Adapter"] if layout.ranks[0].gpu else []), "CPUs"]]
    for number, rank in enumerate(layout.ranks):
        gpu = [str(rank.gpu.number), rank.gpu.nic or "none"] if rank.gpu else []
        rows.append([str(number), cpulist.to_text(rank.ccxs), *gpu, cpulist.to_text(rank.cpus)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(["", *map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]


def request_json(layout: Layout) -> Dict[str, Any]:
    request = layout.request
    return {"cores_per_l3": request.cores_per_l3, "threads_per_rank": layout.threads_per_rank, "smt": request.smt}


def to_json(layout: Layout) -> Dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        **request_json(layout),
        "ranks_per": layout.request.ranks_per,
        "cpus": cpulist.to_text(layout.threads),
        "ranks": [_rank_json(number, rank) for number, rank in enumerate(layout.ranks)],
        "warnings": list(layout.warnings),
    }


def _rank_json(number: int, rank: Rank) -> Dict[str, Any]:
    return {
        "rank": number,
        "ccx": rank.ccxs[0],
        "ccxs": list(rank.ccxs),
        "cpus": cpulist.to_text(rank.cpus),
        "threads": rank.threads,
        "gpu": rank.gpu and rank.gpu.number,
        "gpu_address": rank.gpu and rank.gpu.device.address,
        "nic": rank.gpu and rank.gpu.nic,
    }
