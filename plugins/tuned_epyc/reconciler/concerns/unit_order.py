"""Finds the services that cannot be ordered after our unit."""

from typing import Dict, List, Set

from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, say


def unordered(host: Host, names: List[str]) -> Dict[str, str]:
    """Maps each unit that must not be ordered after epyc-tune.service to the reason.

    If a unit is already ordered before ours, After= would close a cycle, and systemd would then drop some job of the
    boot. A unit that is not installed yet could turn out to be such a unit.
    """
    found: Dict[str, str] = {}
    members = {name: list(dict.fromkeys([systemd.sample(name), *systemd.instances(host, [name])])) for name in names}
    later = _later_units(host, [member for each in members.values() for member in each])
    for name, unit in zip(map(Name, names), systemd.show(host, list(map(systemd.sample, names)), "LoadState")):
        if unit["LoadState"] != "loaded":
            found[name] = say("{} is not installed, or is masked; run `epyc-tune apply` when it is there", name)
        elif unit["Id"] != systemd.sample(name):
            real = Name(systemd.all_instances(unit["Id"]) if "*" in name else unit["Id"])
            found[name] = say("{} is only an alias, so it gets no placement; name {} in `units`", name, real)
        elif not _reached(later, members[name]).isdisjoint([systemd.UNIT, systemd.TUNED]):
            found[name] = say("{} starts before TuneD, so at a boot it cannot wait for its huge pages and IRQs", name)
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


def _reached(later: Dict[str, List[str]], names: List[str]) -> Set[str]:
    seen: Set[str] = set()
    todo = list(names)
    while todo:
        new = set(later[todo.pop()]) - seen
        seen |= new
        todo += new
    return seen
