"""Queries and controls systemd, through systemctl."""

import re
from typing import Dict, List, Sequence

from tuned_epyc.host.system import Host, output_of

UNIT = "epyc-tune.service"
LINK_WATCH = "epyc-tune-link.path"
KEEPER = "epyc-keeper.service"
RECLAIM = "epyc-reclaim@{}.service"  # Its instance is the name of a workload.
TUNED = "tuned.service"

Properties = Dict[str, str]


def reclaim_first(workload: str) -> List[str]:
    """The settings that make a unit wait until the workload's CCXs are back from a loan."""
    return [f"{setting}={RECLAIM.format(workload)}" for setting in ("Wants", "After")]


def control(host: Host, *arguments: str) -> str:
    return output_of(host, "systemctl", *arguments)


def all_instances(unit: str) -> str:
    """NAME@*.service for an instance of that template. Any other unit is returned as it is."""
    return re.sub(r"@.+\.service$", "@*.service", unit)


def sample(unit: str) -> str:
    """systemctl shows no template, so this makes up an instance of NAME@*.service. Any other unit stands for itself."""
    return unit.replace("@*.", "@epyc-tune.")


def instances(host: Host, units: Sequence[str]) -> List[str]:
    """The units, with each NAME@*.service replaced by its loaded instances, which include those that have failed."""
    # Some versions of systemd take a backslash in a pattern as an escape.
    patterns = [unit.replace("\\", "?") for unit in units if "*" in unit]
    options = ("--all", "--full", "--plain", "--no-legend")
    lines = control(host, "list-units", *options, "--", *patterns).splitlines() if patterns else []
    loaded = sorted(match[0] for match in (re.search(r"\S+@\S+\.service", line) for line in lines) if match)
    found = ([name for name in loaded if all_instances(name) == unit] if "*" in unit else [unit] for unit in units)
    return list(dict.fromkeys(name for names in found for name in names))


def show(host: Host, units: Sequence[str], *names: str) -> List[Properties]:
    """Reads the named properties of all the units in one call. A property with several values gets a line for each."""
    if not units:
        return []
    text = control(host, "show", "--property=" + ",".join(("Id", *names)), "--", *units)
    blocks = [block for block in text.strip().split("\n\n") if block]
    if len(blocks) != len(units):
        raise OSError("systemd is not running")
    return [_properties(block, names) for block in blocks]


def _properties(block: str, names: Sequence[str]) -> Properties:
    found = dict.fromkeys(names, "")
    for line in block.splitlines():
        name, _, value = line.partition("=")
        found[name] = f"{found[name]}\n{value}" if found.get(name) else value
    return found


def has_job(unit: Properties) -> bool:
    return unit["Job"] not in ("", "0")


def is_running(unit: Properties) -> bool:
    """A unit that is only queued, as during a boot, counts as running."""
    return unit["ActiveState"] in ("active", "activating", "reloading") or has_job(unit)


def is_active(host: Host, unit: str) -> bool:
    """Goes by what systemctl prints, because in a chroot its exit status is always 0."""
    return host.run("systemctl", "is-active", unit).out.strip() == "active"
