"""Finds the services that a workload's drop-in cannot serve in full."""

from typing import Dict, List, Set

from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host


def doubts(host: Host, names: List[str]) -> Dict[str, str]:
    """Maps each unit that must not be ordered after epyc-tune.service to the reason.

    If a unit is already ordered before ours, After= would close a cycle, and systemd would then drop some job of the
    boot. A unit that is not installed yet could turn out to be such a unit.
    """
    found, later = {}, _later_units(host, names)
    for name, unit in zip(names, systemd.show(host, names, "LoadState")):
        if unit["LoadState"] != "loaded":
            found[name] = f"{name} is not installed, or is masked; run `epyc-tune apply` when it is there"
        elif unit["Id"] != name:
            found[name] = f"{name} is only an alias, so it gets no placement; name {unit['Id']} in `units`"
        elif not _reached(later, name).isdisjoint([systemd.UNIT, systemd.TUNED]):
            found[name] = f"{name} starts before TuneD, so at a boot it cannot wait for its huge pages and IRQs"
    return found


def _later_units(host: Host, names: List[str]) -> Dict[str, List[str]]:
    """The Before= of each of the units, and of every unit that follows one of them."""
    later: Dict[str, List[str]] = {}
    while names:
        for name, unit in zip(names, systemd.show(host, names, "Before")):
            # Newer versions of systemctl quote a name that has a backslash.
            later[name] = [word.strip('"').replace("\\\\", "\\") for word in unit["Before"].split()]
        names = sorted({name for followers in later.values() for name in followers} - set(later))
    return later


def _reached(later: Dict[str, List[str]], name: str) -> Set[str]:
    seen: Set[str] = set()
    todo = [name]
    while todo:
        new = set(later[todo.pop()]) - seen
        seen |= new
        todo += new
    return seen
