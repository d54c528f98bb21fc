"""Reads a report, an hwloc capture, a saved measurement or a BIOS dump."""

import functools
import re
from typing import Any, Callable, Dict, List, Optional

from tuned_epyc import files, stored_json
from tuned_epyc.bios import vendors
from tuned_epyc.compare import bios, hardware
from tuned_epyc.compare.facts import Fact, Kind, Machine, Topic, text
from tuned_epyc.errors import UserError
from tuned_epyc.machine import hwloc
from tuned_epyc.measure import figures, result
from tuned_epyc.measure.result import Measurement
from tuned_epyc.planning import kernel_args
from tuned_epyc.stored_json import field
from tuned_epyc.verify.report import archive
from tuned_epyc.verify.report.machine import Hardware

# Read and copy would only repeat what triad shows.
_MEASURED = {
    figures.TRIAD: Kind.BANDWIDTH,
    figures.LATENCY: Kind.LATENCY,
    figures.CORE_TO_CORE: Kind.LATENCY,
    figures.CLOCK: Kind.CLOCK,
}
# Other advice, such as that on memory pressure since boot, differs between healthy machines.
_LASTING_ADVICE = re.compile(r"hardware\..*|firmware\.(?!checklist).*")


def read(path: str) -> Machine:
    data = files.read_limited(path, "file", hwloc.LIMIT_MB)
    if archive.is_packed(data):
        return _report(archive.read(data, path), path)
    narrow = data.replace(b"\0", b"")  # UTF-16 then reads as ASCII does.
    if b"<" in narrow[:100] and not narrow.startswith(b"HTTP/") and b"<SystemConfiguration" not in narrow[:1000]:
        return hardware.of_export(hwloc.run_on_capture(data, path).out, path)
    if b"{" in narrow[:100] and b'"schema_version"' in narrow:
        return _measurement(result.load(data, path, with_matrix=False))
    if re.search(b"[{<]", narrow[:2000]):
        return bios.of_dump(data, path, _vendors())
    what = "not a report, an hwloc capture, a saved measurement or a BIOS dump" if data else "empty"
    raise UserError(f"{path} is {what}", "Make a report with `epyc-tune report`.")


@functools.lru_cache(maxsize=1)
def _vendors() -> List[vendors.Vendor]:
    return vendors.load(vendors.USERS_TABLE)


def _measurement(found: Measurement) -> Machine:
    about = found.about
    facts = [*hardware.of_topology(found.topology), *hardware.of_kernel(about.kernel)]
    facts += text(Kind.PROFILE, "TuneD's profile", about.profile or "none")
    return _with_figures(Machine(about.processor, about.product, facts), found)


def _with_figures(machine: Machine, found: Measurement) -> Machine:
    """A step that did not end well has no figure that could stand out, so how the run ended is a fact too."""
    results = found.results
    ends = {"a step failed": results.faults, "stopped early": results.interrupted, "steps skipped": results.skipped}
    facts = text(Kind.MEASUREMENT, "measurement", next((end for end, is_so in ends.items() if is_so), "complete"))
    facts += [
        Fact(Topic(_MEASURED[each.quantity], each.what, each.shape, each.quantity), each.value, each.spread or 0)
        for each in figures.of(found)
        if each.quantity in _MEASURED
    ]
    return machine._replace(facts=machine.facts + facts, is_steady=results.steady, faults=results.faults)


def _report(report: archive.Contents, path: str) -> Machine:
    """A report's XML is lstopo's own export, so it needs no second pass through lstopo, which would be slow."""
    members = report.members
    base = hardware.of_export(members[archive.TOPOLOGY].decode("utf-8", "replace"), f"{archive.TOPOLOGY} in {path}")
    facts = [*base.facts, *text(Kind.PROFILE, "profile", report.profile or "none")]
    whole = {Kind.DEVICE}
    readers: Dict[str, Callable[[Any], List[Fact]]] = {
        archive.SUMMARY: lambda data: _software(data, whole.add),
        archive.HARDWARE: _hardware,
        archive.PLAN: _settings,
        archive.VERIFY: lambda data: _checks(data, whole.add),
    }
    for name in (name for name in readers if name in members):
        facts += stored_json.load(members[name], readers[name], f"{name} in {path}", "part of a report", archive.AGAIN)
    machine, name = base._replace(facts=facts, whole_kinds=frozenset(whole)), archive.MEASUREMENT
    if name not in members:
        return machine
    return _with_figures(machine, result.load(members[name], f"{name} in {path}", with_matrix=False))


def _software(data: Any, lists_whole: Callable[[Kind], None]) -> List[Fact]:
    """A report of release 1.5.0 or earlier lacks the running arguments."""
    facts = hardware.of_kernel(field(field(data, "versions", dict), "kernel", Optional[str]) or "")
    if "arguments" not in data:
        return facts
    lists_whole(Kind.ARGUMENT)
    by_name: Dict[str, List[str]] = {}
    for word in field(data, "arguments", List[str]):
        by_name.setdefault(kernel_args.name(word), []).append(word.partition("=")[2] or "set")
    # An argument that is given twice alike, as by two files of GRUB's, has the effect of one.
    values = {name: " ".join(dict.fromkeys(given)) for name, given in by_name.items()}
    return facts + [Fact(Topic(Kind.ARGUMENT, f"kernel argument {name}"), value) for name, value in values.items()]


def _hardware(data: Any) -> List[Fact]:
    found: Hardware = stored_json.typed(data, "hardware", Hardware)
    widths = (Fact(Topic(Kind.LINK, f"PCIe width of {link.address}"), f"x{link.width}") for link in found.links)
    return [*text(Kind.MICROCODE, "microcode", " and ".join(found.microcode)), *hardware.of_dimms(found.dimms), *widths]


def _settings(data: Any) -> List[Fact]:
    """Each profile has its own defaults, so settings compare only under one profile."""
    profile, settings = field(data, "profile", str), field(data, "settings", dict)
    values = {key: _unnumbered(field(settings, key, str)) or "empty" for key in settings}
    return [Fact(Topic(Kind.SETTING, f"setting {key}", profile), value) for key, value in values.items()]


def _checks(data: Any, lists_whole: Callable[[Kind], None]) -> List[Fact]:
    lists_whole(Kind.CHECK)
    facts = []
    for check in field(data, "checks", list):
        name, status = field(check, "id", str), field(check, "status", str)
        if status in ("failed", "pending") or (status == "advice" and _LASTING_ADVICE.fullmatch(name)):
            facts += text(
                Kind.CHECK, f"check {_unnumbered(name)}", status + (", waived" if check.get("waiver") else "")
            )
    return facts


def _unnumbered(value: str) -> str:
    """Each report numbers its placeholders afresh, so one name may be name2 in one report and name3 in another."""
    return re.sub(r"\bname[0-9]+", "name", value)
