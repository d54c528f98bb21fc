"""Gives the rank of each GPU the CCXs that are near that GPU."""

import math
from typing import Dict, List, Optional, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import union
from tuned_epyc.errors import UserError
from tuned_epyc.jobs import seating, spread
from tuned_epyc.jobs.seating import Hall, Seating, Seats
from tuned_epyc.machine.gpus import Gpu

Shares = Dict[Gpu, List[int]]  # For each GPU, indexes into Hall.ccxs.


def choose(hall: Hall, gpus: Sequence[Gpu], count: int) -> List[Gpu]:
    """That many GPUs, spread evenly. Those beside the job's cores come first."""
    seating.check_count(count, len(gpus))
    pool = union(map(union, hall.ccxs))
    chosen: List[Gpu] = []
    for is_near in (True, False):
        group = [gpu for gpu in gpus if bool(gpu.device.cpus & pool) == is_near]
        chosen += spread.evenly(hall.topology, group, min(count - len(chosen), len(group)), lambda gpu: gpu.device.cpus)
    return sorted(chosen, key=gpus.index)


def seat(hall: Hall, gpus: Sequence[Gpu], size: Optional[int]) -> Seating:
    """One rank for each GPU, in their order."""
    # A hypervisor may show an L3 that spans nodes. Only a part of it is then near a GPU.
    pieces = ([seat for seat in ccx if seat <= node.cpus] for ccx in hall.ccxs for node in hall.topology.nodes)
    hall = hall._replace(ccxs=list(filter(None, pieces)))
    # A GPU with few CCXs near it chooses first, so that one with many cannot take them.
    homes = dict(sorted(((gpu, _home(hall, gpu)) for gpu in gpus), key=lambda pair: len(pair[1])))
    needed = math.ceil(size / min(map(len, hall.ccxs))) if size else len(hall.ccxs)
    attempts = (_own(homes, count) for count in range(min(needed, len(hall.ccxs) // len(gpus)), 0, -1))
    shares = next(filter(None, attempts), None) or _shared(hall, homes)
    users = {ccx: [gpu for gpu in gpus if ccx in shares[gpu]] for ccx in range(len(hall.ccxs))}
    parts = [[s for ccx in sorted(shares[gpu]) for s in _part(hall, ccx, users[ccx], gpu)] for gpu in gpus]
    ranks, warnings = seating.one_in_each(hall, parts, "gpu", size)
    taken = union(seat for rank in ranks for seat in rank)
    dividing = [gpu for gpu, rank in zip(gpus, map(union, ranks)) if hall.topology.whole_ccxs(rank) & taken != rank]
    far = [gpu for gpu, rank in zip(gpus, ranks) if not union(rank) & gpu.device.cpus]
    if dividing:
        warnings.append(f"There are too few CCXs near GPUs {_numbers(dividing)}, so their ranks divide a CCX.")
    if far:
        warnings.append(f"Jobs may use no core beside GPU {_numbers(far)}, so the nearest other cores serve.")
    return Seating(ranks, warnings)


def _home(hall: Hall, gpu: Gpu) -> List[int]:
    """The CCXs that are local to the GPU or, if jobs may use none of them, on the nearest nodes. Largest first."""
    cpus = [union(ccx) for ccx in hall.ccxs]
    gaps = [0 if ccx & gpu.device.cpus else hall.topology.gap(gpu.device.cpus, ccx) for ccx in cpus]
    return sorted((ccx for ccx, gap in enumerate(gaps) if gap == min(gaps)), key=lambda ccx: -len(hall.ccxs[ccx]))


def _own(homes: Shares, count: int) -> Optional[Shares]:
    """That many CCXs for each GPU, or None if some GPU cannot have them."""
    shares: Shares = {}
    for gpu, home in homes.items():
        shares[gpu] = [ccx for ccx in home if not any(ccx in taken for taken in shares.values())][:count]
    return shares if all(len(share) == count for share in shares.values()) else None


def _shared(hall: Hall, homes: Shares) -> Shares:
    """Each GPU goes to the CCX in which it gets the most seats."""
    shares: Shares = {}
    for gpu, home in homes.items():
        shares[gpu] = [max(home, key=lambda ccx: len(hall.ccxs[ccx]) / (1 + list(shares.values()).count([ccx])))]
    return shares


def _part(hall: Hall, ccx: int, users: List[Gpu], gpu: Gpu) -> Seats:
    """This GPU's part of a CCX. Ranks never share a core."""
    seats = hall.ccxs[ccx]
    cores = hall.topology.cores_in(union(seats))
    count = len(cores) // len(users)
    if not count:
        problem = f"GPUs {_numbers(users)} need a core each, and their CCX has {len(cores)} for jobs"
        raise UserError(problem, "Use fewer GPUs with --ranks, or allow more cores.")
    own = union(cores[users.index(gpu) * count :][:count])
    return [seat for seat in seats if seat <= own]


def _numbers(gpus: Sequence[Gpu]) -> str:
    return cpulist.to_text(gpu.number for gpu in gpus)
