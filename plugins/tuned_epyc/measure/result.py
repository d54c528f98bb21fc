"""A measurement, and its JSON. docs/measuring.md describes the fields."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from tuned_epyc import stored_json
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import Warnings
from tuned_epyc.machine import stored
from tuned_epyc.machine.model import Topology
from tuned_epyc.words import Word

SCHEMA_VERSION = 1


class Scope(Word):
    CCX = "ccx"
    NODE = "node"
    SOCKET = "socket"
    MACHINE = "machine"

    def named(self, number: Optional[int]) -> str:
        if self == Scope.MACHINE:
            return "the machine"
        noun = "CCX" if self == Scope.CCX else self.value
        return f"an unnumbered {noun}" if number is None else f"{noun} {number}"


class Bandwidth(NamedTuple):
    scope: Scope
    id: Optional[int]
    cpus: CpuSet
    thread_cpus: CpuSet
    memory_nodes: List[int]
    bytes: int  # The size of all threads' arrays.
    read_bytes_per_s: float
    copy_bytes_per_s: float
    triad_bytes_per_s: float
    spread: Optional[float]  # The range of the passes, as a share of their median. None if a pass is missing.


class Latency(NamedTuple):
    cpu: int
    from_node: Optional[int]
    to_node: int
    ns: float
    spread: Optional[float]


class Clock(NamedTuple):
    ccx: int
    cpus: CpuSet
    hz: float
    spread: Optional[float]


class Medians(NamedTuple):
    within_ccx_ns: Optional[float] = None
    between_ccxs_ns: Optional[float] = None  # Within a socket, where the sockets are known.
    between_sockets_ns: Optional[float] = None


class Matrix(NamedTuple):
    cpus: List[int]
    ns: List[List[float]]  # A lower triangle: ns[i][j] is the time from cpus[i] to cpus[j], for each j below i.
    moved: bool = False  # The passes showed different groups of near CPUs.


class Circumstances(NamedTuple):
    started: str
    hostname: str
    product: str  # The server's model, from DMI.
    processor: str
    kernel: str
    profile: Optional[str]  # TuneD's active profile, whether it is ours or not.
    virtual: bool
    cpus: CpuSet
    housekeeping_apart: CpuSet  # The housekeeping CPUs, if boost_limit gives them another limit than the rest.
    peak_bytes_per_s: Optional[int]


class Results(NamedTuple):
    vectors: Optional[str]
    bandwidth: List[Bandwidth]
    latency: List[Latency]
    clocks: List[Clock]
    core_to_core: Medians
    skipped: Warnings
    faults: Warnings  # Steps that gave a wrong result, were killed, or never ended.
    steady: bool
    interrupted: bool


class Measurement(NamedTuple):
    about: Circumstances
    results: Results
    topology: Topology  # Without devices, and with ccx_map applied.
    matrix: Optional[Matrix]


def to_json(found: Measurement, slow: Sequence[Dict[str, Any]], unjudged: Sequence[str]) -> Dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        "passed": not (slow or found.results.faults or found.results.interrupted),
        "slow": list(slow),
        "unjudged": list(unjudged),
        **stored_json.plain(found.about),
        **stored_json.plain(found.results),
        "topology": stored.to_json(found.topology),
        "matrix": stored_json.plain(found.matrix),
    }


def load(data: bytes, name: str, with_matrix: bool = True) -> Measurement:
    """Checking the matrix takes most of the time, so a caller that has no use for it can leave it out."""

    def build(data: Any) -> Measurement:
        stored_json.check_version(data, SCHEMA_VERSION)
        results = stored_json.typed(data, "measurement", Results)
        topology = stored.from_json(stored_json.field(data, "topology", dict))
        matrix = stored_json.field(data, "matrix", Optional[Matrix]) if with_matrix else None
        if matrix and not _is_whole(matrix, topology):
            raise ValueError("'matrix' does not have a row for each of two or more CPUs")
        figures = [each.ns for each in results.latency] + [each.hz for each in results.clocks]
        for each in results.bandwidth:
            figures += [each.read_bytes_per_s, each.copy_bytes_per_s, each.triad_bytes_per_s]
        if not all(figures):
            raise ValueError("a figure is zero")
        return Measurement(stored_json.typed(data, "measurement", Circumstances), results, topology, matrix)

    fix = "Save one with `epyc-tune measure --format json --output FILE`."
    return stored_json.load(data, build, name, "saved measurement", fix)


def _is_whole(matrix: Matrix, topology: Topology) -> bool:
    count = len(topology.online.intersection(matrix.cpus))
    return count == len(matrix.cpus) > 1 and [len(row) for row in matrix.ns] == list(range(count))
