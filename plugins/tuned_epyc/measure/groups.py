"""Finds the CCXs in a matrix of core-to-core latencies. Two cores are near if they share an L3."""

import statistics
from itertools import combinations
from typing import Dict, List, Optional, Set

from tuned_epyc.machine.model import CpuSets, in_order
from tuned_epyc.measure.result import Matrix, Medians

# In published matrices of Zen 1 to Zen 5, the median within a CCX is at most 43 ns, and no other pair is under 82 ns.
NEAR_NS = 60


def find(matrix: Matrix) -> Optional[CpuSets]:
    """None if the near pairs form no clear groups.

    One noisy pair must neither split a CCX nor join two. So two near CPUs are joined only if they also have most of
    their near CPUs in common, and a group stands only if most of its pairs are near.
    """
    near: Dict[int, Set[int]] = {cpu: {cpu} for cpu in matrix.cpus}
    for cpu, row in zip(matrix.cpus, matrix.ns):
        for other in (other for other, ns in zip(matrix.cpus, row) if ns < NEAR_NS):
            near[cpu].add(other)
            near[other].add(cpu)
    group = {cpu: frozenset([cpu]) for cpu in near}
    for cpu, own in near.items():
        for other in own:
            if other not in group[cpu] and 2 * len(own & near[other]) > min(len(own), len(near[other])):
                joined = group[cpu] | group[other]
                group.update(dict.fromkeys(joined, joined))
    found = in_order(group.values())
    votes = ([other in near[cpu] for cpu, other in combinations(each, 2)] for each in found)
    return found if all(2 * sum(pairs) > len(pairs) for pairs in votes if pairs) else None


def medians(matrix: Matrix, ccxs: CpuSets, sockets: CpuSets = ()) -> Medians:
    ccx, socket = ({cpu: n for n, cpus in enumerate(parts) for cpu in cpus} for parts in (ccxs, sockets))
    kinds: List[List[float]] = [[], [], []]
    for cpu, row in zip(matrix.cpus, matrix.ns):
        for other, ns in zip(matrix.cpus, row):
            kinds[0 if ccx[cpu] == ccx[other] else 1 if socket.get(cpu) == socket.get(other) else 2].append(ns)
    return Medians(*(round(statistics.median(times), 1) if times else None for times in kinds))
