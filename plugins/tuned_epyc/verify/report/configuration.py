"""The report's copies of what the site has asked for: its settings and workloads, and the plans that follow."""

import re
from collections import Counter
from typing import Callable, Sequence

from tuned_epyc import files
from tuned_epyc.errors import NO_WARNINGS, UserError
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.message import safe, say
from tuned_epyc.planning import plan, profiles, settings, settings_file, stored
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Entry, Settings
from tuned_epyc.verify.report.scrub import REMOVED, Scrubber
from tuned_epyc.workloads import file, record, thread_list
from tuned_epyc.workloads.model import Placed, Workload

_ARGUMENT_LISTS = ("boot_args_add", "boot_args_drop")
# The parsers refuse the angle brackets, so a line that was refused on the machine is refused elsewhere too.
_REFUSED = f"<{REMOVED}>"
_SECTION = re.compile(r"\s*\[([^\]]*)\]\s*(?:[#;].*)?")


def published_plan(made: Plan, scrubber: Scrubber) -> Plan:
    """A plan's sentences may hold names, so they are worked out again from the scrubbed settings and topology."""
    bare = made._replace(reasons=(), warnings=NO_WARNINGS, topology=made.topology._replace(complaints=()))
    fixed = ("profile", "boot_args", "settings", "processor", "address", "kind", "pci_class", "pci_id")
    data = scrubber.tree(stored.to_json(bare), *fixed)
    data["boot_args"] = [scrubber.argument(argument) for argument in made.boot_args]
    data["settings"] = {key: _setting(key, text, scrubber) for key, text in data["settings"].items()}
    data["topology"]["complaints"] = [REMOVED for _ in made.topology.complaints]
    shown = stored.from_json(data)
    try:
        again = plan.make(shown.topology, shown.profile, shown.settings)
    except UserError:  # The release that published the plan accepted what this release refuses.
        return shown
    return shown._replace(reasons=again.reasons, warnings=again.warnings)


def fresh_plan(host: Host, topology: Topology, profile: str, scrubber: Scrubber) -> Plan:
    """`topology` is scrubbed already. Since the plan sees only scrubbed input, even its refusal is safe."""
    text = settings_text(host, profile, topology, scrubber)
    try:
        return plan.from_entries(topology, profile, settings_file.parse(text, profiles.settings_path(profile)))
    except UserError as error:
        raise UserError(safe(error.problem), error.fix) from None


def settings_text(host: Host, profile: str, topology: Topology, scrubber: Scrubber) -> str:
    """Empty if the profile has no settings file."""

    def value(entry: Entry) -> str:
        spelled = settings.spelled_out(entry, topology.present)
        spelling = settings.to_text(settings.build(profile, [spelled]))[entry.key]
        return entry.text and _setting(entry.key, spelling, scrubber)

    path = profiles.settings_path(profile)
    if not host.exists(path):
        return ""
    return _copy(host.path(path), "settings file", lambda line: _line(line, Settings._fields, value, scrubber))


def workloads_text(host: Host, scrubber: Scrubber) -> str:
    def copied(line: str) -> str:
        section = _SECTION.fullmatch(line)
        if section:
            return f"[{scrubber.name(section.group(1).strip())}]"
        return _line(line, Workload._fields, value, scrubber)

    def value(entry: Entry) -> str:
        return _workload_value(entry, file.build("any", "", [entry]), scrubber)

    return _copy(host.path(file.PATH), "workloads file", copied)


def placement(host: Host, scrubber: Scrubber) -> str:
    workloads = record.read(host)
    if not workloads:
        raise UserError(say("no workload is placed"), "Run `epyc-tune apply`.")
    return record.to_text([_placed(placed, scrubber) for placed in workloads]) + "\n"


def _copy(path: str, what: str, copied: Callable[[str], str]) -> str:
    """Line numbers and mistakes stay, so the copy gives the same errors elsewhere."""
    text = settings_file.decode(files.read_limited(path, what, settings_file.LIMIT_MB), path)
    return "\n".join(map(copied, settings_file.lines(text))).rstrip("\n") + "\n"


def _line(line: str, keys: Sequence[str], value: Callable[[Entry], str], scrubber: Scrubber) -> str:
    """`value` gives the safe form of a valid value, and raises UserError for any other."""
    try:
        entry = settings_file.parse_line(line, "")
    except UserError:
        return REMOVED
    if entry is None:
        return ""
    if entry.key not in keys:
        is_safe = scrubber.is_simple(entry.key) or any(_is_near(entry.key, ours) for ours in keys)
        return f"{entry.key if is_safe else scrubber.placeholder(entry.key)} = {_REFUSED}"
    try:
        return f"{entry.key} = {value(entry)}"
    except UserError:
        return f"{entry.key} = {entry.text if scrubber.is_simple(entry.text) else _REFUSED}"


def _is_near(key: str, ours: str) -> bool:
    """A key that is one letter away from ours tells nothing about the site, and explains its refusal."""
    return all(sum((Counter(one) - Counter(other)).values()) <= 1 for one, other in ((key, ours), (ours, key)))


def _setting(key: str, text: str, scrubber: Scrubber) -> str:
    if key in _ARGUMENT_LISTS:
        return " ".join(map(scrubber.argument, text.split()))
    return _valid_value(text, scrubber)


def _valid_value(text: str, scrubber: Scrubber) -> str:
    """On a host called node0, taking out the host's name would damage `hugepages = node0:64`."""
    return text if scrubber.is_public(text) else scrubber.text(text)


def _workload_value(entry: Entry, workload: Workload, scrubber: Scrubber) -> str:
    if entry.key == "threads":
        return " ".join(
            _thread(pattern, scrubber) + (f":x{count}" if count else "") + (f":fifo{priority}" if priority else "")
            for pattern, priority, count in workload.threads
        )
    if entry.key in ("units", "containers", "users", "irqs"):
        return " ".join(map(scrubber.name, getattr(workload, entry.key)))
    return scrubber.name(entry.text) if entry.key == "near" else _valid_value(entry.text, scrubber)


def _thread(pattern: str, scrubber: Scrubber) -> str:
    name = scrubber.name(pattern)
    return name if name == pattern or len(name) <= thread_list.NAME_BYTES else scrubber.placeholder(pattern)


def _placed(placed: Placed, scrubber: Scrubber) -> Placed:
    workload = placed.workload
    entries = tuple(entry._replace(text=_workload_value(entry, workload, scrubber)) for entry in workload.entries)
    return placed._replace(
        workload=workload._replace(name=scrubber.name(placed.name), entries=entries),
        threads={_thread(pattern, scrubber): cpu for pattern, cpu in placed.threads.items()},
        pools={_thread(pattern, scrubber): cpus for pattern, cpus in placed.pools.items()},
    )
