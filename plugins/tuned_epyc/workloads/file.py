"""Reads the workloads file: the settings file's syntax, with a section for each workload."""

import os
import re
from typing import Any, Callable, Dict, List, Sequence, Tuple

from tuned_epyc import files, units
from tuned_epyc.errors import UserError, located, quoted, suggest
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.planning import hugepages, patterns, settings_file, trimming, values
from tuned_epyc.planning.settings import Entry
from tuned_epyc.workloads import thread_list
from tuned_epyc.workloads.model import OtherThreads, Siblings, Workload

PATH = "/etc/tuned/epyc-workloads.conf"
SETS = ("housekeeping", "isolated", "free")  # `epyc-tune cpus` takes these in place of a workload's name.

_SECTION = re.compile(r"\s*\[([^\]]*)\]\s*(?:[#;].*)?")
_NOT_A_SERVICE = re.compile(r"\.(socket|timer|path|target|mount|automount|swap|slice|scope|device)$")


def installed(host: Host) -> List[Workload]:
    """A missing file means no workloads. A broken symbolic link is an error."""
    return read(host.path(PATH)) if os.path.lexists(host.path(PATH)) else []


def read(path: str) -> List[Workload]:
    return parse(settings_file.decode(files.read_limited(path, "workloads file", settings_file.LIMIT_MB), path), path)


def parse(text: str, path: str) -> List[Workload]:
    sections: List[Tuple[str, str, List[Entry]]] = []
    for number, line in enumerate(settings_file.lines(text), 1):
        place, section = f"{path}, line {number}", _SECTION.fullmatch(line)
        if section:
            sections.append((section.group(1).strip(), place, []))
            continue
        if line.lstrip().startswith("["):
            raise UserError(f"{place}: {quoted(line.strip())} is not a section", "Write [name] on a line of its own.")
        entry = settings_file.parse_line(line, place)
        if entry and not sections:
            raise UserError(f"{place}: this line belongs to no workload", "Put a line such as [feed] above it.")
        if entry:
            sections[-1][2].append(entry)
    workloads = [build(*section) for section in sections]
    _refuse_repeats([(f"[{w.name.lower()}]", w.place) for w in workloads], "Rename one, or join the two sections.")
    for key in ("units", "containers", "irqs"):
        named = [(name, workload.place_of(key)) for workload in workloads for name in getattr(workload, key)]
        _refuse_repeats(named, "Give it to only one workload.")
    _refuse_shared_instances(workloads)
    return workloads


def _refuse_shared_instances(workloads: Sequence[Workload]) -> None:
    owners = {unit: workload for workload in workloads for unit in workload.units}
    for unit, workload in owners.items():
        other = owners.get(systemd.all_instances(unit), workload)
        if other is not workload:
            problem = f"{unit} is already in {other.name}, which has {systemd.all_instances(unit)}"
            raise UserError(f"{workload.place_of('units')}: {problem}", f"Name each instance of {other.name} instead.")


def build(name: str, place: str, entries: Sequence[Entry]) -> Workload:
    """A section of the file."""
    return _built(name, place, entries, _value)


def restore(name: str, place: str, entries: Sequence[Entry], has_pools: bool) -> Workload:
    """A section from the record. The release that wrote it may have accepted patterns that `build` refuses."""

    def value(name: str, entry: Entry) -> Any:
        if entry.key == "threads":
            return thread_list.parse(entry.text, has_pools)
        return values.patterns(entry.text) if entry.key == "irqs" else _value(name, entry)

    return _built(name, place, entries, value)


def _built(name: str, place: str, entries: Sequence[Entry], value: Callable[[str, Entry], Any]) -> Workload:
    # The name goes into unit files and environment variables, so it has no character that needs quoting.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        fix = "Use up to 64 letters, digits, _, . and -, and start with a letter or a digit."
        raise UserError(f"{place}: {quoted(name)} cannot name a workload", fix)
    if name.lower() in (*SETS, "variables"):
        raise UserError(f"{place}: the name {name} is reserved", "Give the workload another name.")
    _refuse_repeats([(entry.key, entry.place) for entry in entries], "Keep one of the two lines.")
    chosen = {entry.key: value(name, entry) for entry in entries if entry.text or entry.key not in _READERS}
    written = tuple(entry for entry in entries if entry.text)
    chosen.setdefault("other_threads", OtherThreads.HOUSEKEEPING if chosen.get("threads") else OtherThreads.WORKLOAD)
    workload = Workload(name, place, written, **chosen)
    for one, other in (("cores", "ccxs"), ("near", "node")):
        if one in chosen and other in chosen:
            raise UserError(f"{workload.place_of(other)}: {name} has both {one} and {other}", "Keep one of the two.")
    return _sized(workload)


def _sized(workload: Workload) -> Workload:
    fewest = workload.fewest_cores
    if 0 < workload.cores < fewest:
        problem = f"the threads of {workload.name} need {units.count(fewest, 'core')}, not {workload.cores}"
        raise UserError(f"{workload.place_of('cores')}: {problem}", f"Write cores = {fewest}, or leave the line out.")
    if workload.cores or workload.ccxs:
        return workload
    return workload._replace(cores=fewest) if workload.threads else workload._replace(ccxs=1)


def _refuse_repeats(named: Sequence[Tuple[str, str]], fix: str) -> None:
    seen: Dict[str, str] = {}
    for name, place in named:
        if name in seen:
            raise UserError(f"{place}: {quoted(name)} is already on {seen[name].rpartition(', ')[2]}", fix)
        seen[name] = place


def _value(name: str, entry: Entry) -> Any:
    if entry.key not in _READERS:
        raise UserError(f"{entry.place}: unknown key {quoted(entry.key)} in {name}", suggest(entry.key, _READERS))
    with located(f"{entry.place}: {entry.key} of {name}"):
        if "${" in entry.text:
            raise UserError("TuneD's ${...} is not expanded in this file", "Write the value itself.")
        if entry.key == "threads":
            thread_list.check(entry.text)
        if entry.key == "irqs":
            patterns.check_irqs(values.patterns(entry.text), entry.is_cut)
        return _READERS[entry.key](entry.text)


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not int(text):
        raise UserError(f"{quoted(text)} is not a count", "Write how many, such as 2. This file has no CPU numbers.")
    return int(text)


def _node(text: str) -> int:
    match = re.fullmatch(r"(?:node ?)?([0-9]{1,4})", text.lower())
    if not match:
        raise UserError(
            f"{quoted(text)} is not a NUMA node", "Write one node's number, as `epyc-tune topology` has it."
        )
    return int(match.group(1))


def _service(word: str) -> str:
    name = word if word.endswith(".service") else word + ".service"
    stem = re.sub(r"^([^@]+@)\*(?=\.service$|$)", r"\1", word)
    if re.search(r"[*?\[{]", stem) and not _NOT_A_SERVICE.search(word):
        fix = "Name each service, or all the instances of a template, as in gateway@*.service."
        raise UserError(f"{quoted(word)} is a pattern", fix)
    if _NOT_A_SERVICE.search(word) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:@\\-]{0,200}", stem):
        raise UserError(f"{quoted(word)} is not the name of a service", "Write names such as feed-handler.service.")
    if name.endswith("@.service"):
        fix = (
            f"Write {name.replace('@.', '@*.')} for all its instances, or name each, as in {name.replace('@.', '@1.')}."
        )
        raise UserError(f"{name} is a template", fix)
    # epyc-tune.service starts or restarts irqbalance and our own units, so they must never wait for it.
    if trimming.is_protected(name) or re.match(
        r"irqbalance\.|epyc-((tune|threads|reclaim|metrics)\b|keeper[.@])", name
    ):
        raise UserError(f"{name} is part of the system, and stays on housekeeping CPUs", "Take it out.")
    return name


def _services(text: str) -> Tuple[str, ...]:
    """Leaves out an instance whose whole template is named too."""
    names = dict.fromkeys(map(_service, values.words(text)))
    return tuple(name for name in names if "*" in name or "@" not in name or systemd.all_instances(name) not in names)


def _names(form: str, what: str, fix: str) -> Callable[[str], Tuple[str, ...]]:
    def read(text: str) -> Tuple[str, ...]:
        for word in values.words(text):
            if not re.fullmatch(form, word):
                raise UserError(f"{quoted(word)} is not {what}", fix)
        return values.words(text)

    return read


def _amount(text: str) -> str:
    fix = "Write only an amount, such as 512, 8G or 10%."
    try:
        amounts = hugepages.parse(text).amounts
    except UserError:
        raise UserError(f"{quoted(text)} is not an amount", fix) from None
    if any(node is not None for node, _ in amounts):
        raise UserError("the pages go to the workload's own node", fix)
    return amounts[0][1] if amounts else ""


_READERS: Dict[str, Callable[[str], Any]] = {
    "cores": _count,
    "ccxs": _count,
    "near": str,
    "node": _node,
    "share_l3": values.switch,
    "siblings": values.choice(*Siblings),
    "units": _services,
    "containers": _names(
        r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}",
        "the name of a container",
        "Write whole names, as `podman ps` or `docker ps` shows them under NAMES.",
    ),
    "users": _names(
        r"\w[\w.@\\-]{0,255}\$?", "a user's name or uid", "Name each user. Groups and patterns are not taken."
    ),
    "threads": thread_list.parse,
    "other_threads": values.choice(*OtherThreads),
    "irqs": values.patterns,
    "hugepages": _amount,
}
