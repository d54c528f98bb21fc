"""Compares files, one at a time, and says what was found."""

from typing import Any, Dict, List, NamedTuple, Sequence, Tuple

from tuned_epyc.compare import facts, sources
from tuned_epyc.compare.facts import Kind
from tuned_epyc.compare.fleet import Group, Outlier
from tuned_epyc.errors import UserError, Warnings, one_line
from tuned_epyc.message import listed
from tuned_epyc.render import terminal

SCHEMA_VERSION = 1

_MOST_OF_A_KIND, _MOST_NAMED = 4, 10


class Comparison(NamedTuple):
    paths: Sequence[str]
    groups: Dict[str, List[int]]  # The files of each model.
    outliers: List[Outlier]
    smaller_changes: List[Outlier]  # Of a before and after: the measured figures that have changed too little to count.
    unread: List[Tuple[str, str]]  # Each file with its problem.
    warnings: Warnings

    @property
    def is_pair(self) -> bool:
        return len(self.paths) == 2

    @property
    def has_compared(self) -> bool:
        return any(len(files) > 1 for files in self.groups.values())


def run(paths: Sequence[str]) -> Comparison:
    """Two files are a before and an after, and are compared even if their models differ."""
    groups: Dict[str, Group] = {}
    unread, unsteady, faults = [], [], []
    for number, path in enumerate(paths):
        try:
            machine = sources.read(path)
        except UserError as error:
            unread.append((path, one_line(error)))
            continue
        unsteady += [] if machine.is_steady else [path]
        faults += [f"{path}: {fault}" for fault in machine.faults[:1]]
        named = [
            *facts.text(Kind.PROCESSOR, "processor", machine.processor),
            *facts.text(Kind.PROCESSOR, "server", machine.product),
        ]
        model = next(iter(groups)) if groups and len(paths) == 2 else machine.model
        groups.setdefault(model, Group()).add(number, machine._replace(facts=named + machine.facts))
    outliers, steady = _judged(list(groups.values()), len(paths) == 2)
    alone = [f"{paths[group.files[0]]} ({model})" for model, group in groups.items() if len(group.files) == 1]
    gaps = [f"{paths[n]} ({' '.join(kinds)})" for group in groups.values() for n, kinds in sorted(group.gaps().items())]
    warnings = Warnings(
        (problem for _, problem in unread),
        faults,
        f"Compared only in part, for lack of facts that others have: {listed(gaps, _MOST_NAMED)}." if gaps else None,
        f"Not compared, since no other file is of the same model: {listed(alone, _MOST_NAMED)}." if alone else None,
        f"Measured on a busy or unsteady machine: {listed(unsteady, _MOST_NAMED)}." if unsteady else None,
    )
    return Comparison(
        paths, {model: group.files for model, group in groups.items()}, outliers, steady, unread, warnings
    )


def _judged(groups: List[Group], is_pair: bool) -> Tuple[List[Outlier], List[Outlier]]:
    def order(each: Outlier) -> Tuple[int, int]:
        return each.file, list(Kind).index(each.topic.kind)

    if not is_pair:
        return sorted((each for group in groups for each in group.outliers()), key=order), []
    changes = [change for group in groups for change in group.changes()]
    steady = [each for each, changed in changes if not changed and each.topic.quantity not in (None, facts.MEMORY)]
    return sorted((each for each, changed in changes if changed), key=order), steady


def to_json(found: Comparison) -> Dict[str, Any]:
    def entry(each: Outlier) -> Dict[str, Any]:
        topic = each.topic
        return {
            "file": found.paths[each.file],
            "kind": topic.kind,
            "what": topic.what,
            "value": each.value,
            "usual": each.usual,
        }

    return {
        "schema_version": SCHEMA_VERSION,
        "groups": [{"model": model, "files": [found.paths[n] for n in files]} for model, files in found.groups.items()],
        "outliers": list(map(entry, found.outliers)),
        "smaller_changes": list(map(entry, found.smaller_changes)),
        "unread": [{"file": path, "problem": problem} for path, problem in found.unread],
    }


def to_text(found: Comparison, colour: bool) -> str:
    if not found.has_compared:
        return "Nothing was compared: that takes two files of one model."
    return "\n".join(_before_and_after(found, colour) if found.is_pair else _by_group(found, colour))


def _by_group(found: Comparison, colour: bool) -> List[str]:
    by_file: Dict[int, Dict[Kind, List[Outlier]]] = {}
    for each in found.outliers:
        by_file.setdefault(each.file, {}).setdefault(each.topic.kind, []).append(each)
    lines = []
    for model, files in found.groups.items():
        odd = [file for file in files if file in by_file]
        heading = f"{model}: {len(files)} files, {len(odd) or 'none'} set apart"
        heading = heading if files[1:] else f"{model}: only {found.paths[files[0]]}, which was not compared"
        lines += ["", terminal.paint(terminal.printable(heading), terminal.BOLD, colour)]
        for file in odd:
            rows = (f"    {row}" for kind in by_file[file].values() for row in _rows(kind))
            lines += map(terminal.printable, [f"  {found.paths[file]}", *rows])
    return lines[1:]


def _rows(outliers: List[Outlier]) -> List[str]:
    rows = [f"{topic.what}: {topic.show(value)}; usually {topic.show(usual)}" for _, topic, value, usual in outliers]
    rest = len(rows) - _MOST_OF_A_KIND
    return [*rows[:_MOST_OF_A_KIND], f"and {rest} more of this kind, which --format json lists"] if rest > 1 else rows


def _before_and_after(found: Comparison, colour: bool) -> List[str]:
    def table(title: str, entries: List[Outlier]) -> List[str]:
        rows = [[title, "Before", "After", "Change"]]
        for _, topic, after, before in entries:
            change = f"{float(after) / float(before) - 1:+.1%}" if topic.quantity and before else ""
            rows.append([topic.what, topic.show(before), topic.show(after), change])
        return ["", *terminal.table(rows, colour)] if entries else []

    names = [terminal.printable(f"{label} {path}") for label, path in zip(("Before:", "After: "), found.paths)]
    # Every CCX's figure would bury the few that sum up the machine.
    summing = [each for each in found.smaller_changes if " of CCX " not in each.topic.what]
    changed = table("Changed", found.outliers) or [
        "",
        "No fact that both files have differs, and no figure has changed as much as a fault would change it.",
    ]
    return [*names, *changed, *table("Smaller changes", summing)]
