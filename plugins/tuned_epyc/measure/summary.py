"""What the text and the HTML page both say of a measurement, or of a matrix that another tool has measured."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import units
from tuned_epyc.cpulist import to_text
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.machine.model import CpuSets, Topology, within
from tuned_epyc.measure import groups, peers
from tuned_epyc.measure.figures import CLOCK, LATENCY, TRIAD
from tuned_epyc.measure.result import Matrix, Measurement, Medians, Scope
from tuned_epyc.message import listed
from tuned_epyc.render import layout, terminal
from tuned_epyc.render.terminal import Table

_MOST_NAMED = 6
_UNCLEAR = "the latencies show no clear groups of cores"


class Summary(NamedTuple):
    heading: str
    notes: List[str]
    tables: List[Tuple[str, Table]]
    failures: Sequence[str] = ()
    success: str = ""


def of(found: Measurement) -> Summary:
    about, results = found.about, found.results
    kind = ", a virtual machine" if about.virtual else ""
    notes = [
        f"{layout.title(found.topology)}{kind}: {layout.shape(found.topology)}",
        f"Linux {about.kernel}, {about.profile or 'no profile'}, {about.started}",
        *_share_of_peak(found),
    ]
    clocks = [[Scope.CCX.named(each.ccx), to_text(each.cpus), CLOCK.number(each.hz)] for each in results.clocks]
    tables = [
        (f"Memory bandwidth in GB/s, with {(results.vectors or '').upper()}", _bandwidth(found)),
        ("Memory latency in ns", _latency(found)),
        _core_to_core(results.core_to_core),
        ("Clock", [["", "CPUs", "GHz"], *clocks]),
    ]
    failures = [*results.faults, *map(str, peers.slow(found))]
    success = "Nothing that was judged is slower than its peers." if peers.groups(found) else _why_unjudged(found)
    return Summary(f"Measurement of {about.hostname}", notes, tables, failures, success)


def of_matrix(matrix: Matrix, name: str) -> Summary:
    ccxs = groups.find(matrix)
    if ccxs is None:
        return Summary(f"Core-to-core latency in {name}", [f"{_UNCLEAR.capitalize()}."], [])
    found = [["", "CPUs"], *([Scope.CCX.named(number), to_text(ccx)] for number, ccx in enumerate(ccxs))]
    tables = [_core_to_core(groups.medians(matrix, ccxs)), ("The CCXs that the latencies show", found)]
    return Summary(f"Core-to-core latency in {name}", [units.count(len(matrix.cpus), "CPU")], tables)


def to_terminal(summary: Summary, colour: bool) -> str:
    failed = terminal.paint("FAILED: ", terminal.RED, colour)
    heading, *notes = map(terminal.printable, (summary.heading, *summary.notes))
    parts = [[terminal.paint(heading, terminal.BOLD, colour), *notes]]
    for title, rows in (table for table in summary.tables if table[1][1:]):
        lines = terminal.table(rows, False, ["CPUs"])
        parts.append([terminal.paint(terminal.printable(title), terminal.BOLD, colour), *("  " + x for x in lines)])
    parts.append([failed + terminal.printable(line) for line in summary.failures] or [summary.success])
    return "\n\n".join("\n".join(part) for part in parts if any(part))


def warnings(found: Measurement) -> Warnings:
    results, unjudged = found.results, listed(peers.unjudged(found), _MOST_NAMED)
    unsteady = "The figures are unsteady: other work kept CPUs busy, or the passes differed. Measure an idle machine."
    return Warnings(
        results.skipped,
        "The run was stopped early, so these results are partial." if results.interrupted else None,
        unjudged and f"Not judged, for want of three passes or of a peer with the same cores: {unjudged}.",
        None if results.steady else unsteady,
        _about_ccxs(found),
    )


def ccx_map(matrix: Optional[Matrix], topology: Optional[Topology]) -> CpuSets:
    """Without a topology, the matrix is taken to have every CPU."""
    if topology and len(topology.cores) == 1:
        return topology.cores
    if matrix is None or (topology and topology.whole_cores(frozenset(matrix.cpus)) != topology.online):
        fix = "Run `epyc-tune measure --format ccx-map` on the machine, and let it finish."
        raise UserError("a ccx_map must hold every core, and not every pair of cores was measured", fix)
    if matrix.moved:
        fix = "The host moves these vCPUs, so any map would soon be wrong. Use an instance whose vCPUs are pinned."
        raise UserError("the groups of near cores did not hold still, so there is no ccx_map", fix)
    found = groups.find(matrix)
    if found is None:
        raise UserError(f"{_UNCLEAR}, so there is no ccx_map", "Measure again on an idle machine.")
    return tuple(map(topology.whole_cores, found)) if topology else found


def _about_ccxs(found: Measurement) -> Optional[str]:
    """On hardware the kernel's CCXs are right, and a core that is slow to leave its lowest clock could look far."""
    matrix = found.matrix
    if not (matrix and found.about.virtual):
        return None
    if matrix.moved:
        return "The groups of near cores changed during the run, so the host moves this guest's vCPUs."
    if groups.find(matrix) in (None, within(found.topology.ccxs, frozenset(matrix.cpus))):
        return None
    return "The latencies show other CCXs than this guest reports. `epyc-tune measure --format ccx-map` prints them."


def _why_unjudged(found: Measurement) -> str:
    if found.results.interrupted:
        return "Nothing was judged against its peers, since that takes three passes."
    return "No CCX or node has a peer in this run. `epyc-tune compare` judges it against other machines."


def _share_of_peak(found: Measurement) -> List[str]:
    peak, topology = found.about.peak_bytes_per_s, found.topology
    for each in found.results.bandwidth:
        if each.scope == Scope.MACHINE and topology.whole_cores(each.cpus) == topology.online:
            if peak:
                return [f"Triad reaches {each.triad_bytes_per_s / peak:.0%} of the DIMMs' peak of {TRIAD.show(peak)}."]
            return ["The DIMMs' peak is not known. It takes root, and firmware that gives their speed."]
    return []


def _bandwidth(found: Measurement) -> Table:
    rows = [["", "CPUs", "Threads", "Read", "Copy", "Triad", "Spread"]]
    for each in found.results.bandwidth:
        speeds = map(TRIAD.number, (each.read_bytes_per_s, each.copy_bytes_per_s, each.triad_bytes_per_s))
        spread = "-" if each.spread is None else f"{each.spread:.0%}"
        rows.append([each.scope.named(each.id), to_text(each.cpus), str(len(each.thread_cpus)), *speeds, spread])
    return rows


def _latency(found: Measurement) -> Table:
    entries = found.results.latency
    targets, readers = sorted({each.to_node for each in entries}), {each.cpu: each.from_node for each in entries}
    times = {(each.cpu, each.to_node): LATENCY.number(each.ns) for each in entries}
    rows = ([Scope.NODE.named(node), *(times.get((cpu, to), "-") for to in targets)] for cpu, node in readers.items())
    return [["From \\ to node", *map(str, targets)], *rows]


def _core_to_core(medians: Medians) -> Tuple[str, Table]:
    names = ("within a CCX", "between CCXs", "between sockets")
    rows = [[name, LATENCY.number(ns)] for name, ns in zip(names, medians) if ns]
    return "Core-to-core latency, one way", [["", "Median, ns"], *rows]
