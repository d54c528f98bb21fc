"""OpenMP's environment variables. OMP_PLACES takes kernel CPU numbers."""

from collections import Counter
from typing import Dict, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.jobs.layout import Layout

Variables = Dict[str, str]


def on_places(places: Sequence[CpuSet], threads: int) -> Variables:
    """The variables for a single process. With more threads than places, each place gets an equal share of threads."""
    return {"OMP_NUM_THREADS": str(threads), "OMP_PLACES": ",".join(map(_place, places)), "OMP_PROC_BIND": "spread"}


def _place(cpus: CpuSet) -> str:
    runs = (str(first) if first == last else f"{first}:{last - first + 1}" for first, last in cpulist.ranges(cpus))
    return "{" + ",".join(runs) + "}"


def place_per_rank(layout: Layout) -> Variables:
    """In ranks that are wider than an L3 each thread gets a place, so that it cannot move to another cache."""
    is_wide = any(len(rank.ccxs) > 1 for rank in layout.ranks)
    return on_places(layout.places if is_wide else [rank.cpus for rank in layout.ranks], len(layout.threads))


def place_per_l3(layout: Layout) -> Variables:
    """OpenMP puts equally many threads on each place, so uneven CCXs fall back to one place per rank."""
    counts = Counter(rank.ccxs[0] for rank in layout.ranks)
    if len(set(counts.values())) > 1:
        return place_per_rank(layout)
    return on_places([layout.topology.ccxs[number] & layout.cpus for number in counts], len(layout.threads))


def inside_rank(layout: Layout) -> Variables:
    """All ranks share these variables: the OpenMP runtime finds its places in the mask that the launcher set."""
    return {
        "OMP_NUM_THREADS": str(layout.threads_per_rank),
        "OMP_PLACES": "threads" if layout.request.smt else "cores",
        "OMP_PROC_BIND": "close",
    }
