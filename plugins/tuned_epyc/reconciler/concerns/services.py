"""Masks and stops the services of `trim_services`, for this boot only."""

import os
from typing import Dict, List, Optional, Sequence

from tuned_epyc.errors import Warnings
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Properties
from tuned_epyc.message import Name, as_names, safe, say
from tuned_epyc.planning import trimming
from tuned_epyc.reconciler.concerns.service_use import in_use
from tuned_epyc.reconciler.knobs import Context, Key, Knob, Statement, Want

_MASKS = "/run/systemd/system"
_TRIMMED = "masked stopped"
# Version 1.3.0 masked some units before the boot could start them, and its journals give this as their original.
_NEVER_STARTED = "unmasked unstarted"
_DEPENDANTS = ("RequiredBy", "BoundBy", "ConsistsOf")
_PROPERTIES = ("LoadState", "ActiveState", "Job", "TriggeredBy", *_DEPENDANTS)


class UnitKnob(Knob):
    """The arguments are the unit and its owner, which is the name in the settings that led to the unit. The journal
    needs the owner because systemd no longer shows which socket or timer belongs to a service once they are masked."""

    kind = "unit"
    is_atomic = False

    def read(self, host: Host) -> Optional[str]:
        return _value(host, self.arguments[0], _status(host, self.arguments[0]))

    @staticmethod
    def prepare(host: Host, wants: Sequence[Want]) -> None:
        """Masks or unmasks all the units with one reload. Unmasking all first also matters, because systemd starts no
        socket, path or timer whose service is masked, and no unit that needs a masked unit."""
        names = [want.knob.arguments[0] for want in wants if want.values[0] == _TRIMMED]
        if names:
            _trim(host, names)
        names = [want.knob.arguments[0] for want in wants if want.values[0].startswith("unmasked")]
        if names:
            _set_masks(host, "unmask", names)

    def write(self, host: Host, value: str) -> None:
        if value == _TRIMMED:
            _finish_trimming(host, self.arguments[0])
        else:
            _put_back(host, self.arguments[0], value)

    def normalise(self, host: Host, value: str) -> object:
        """Only the mask must match. We do not wait for a start, and a unit can start or finish by itself."""
        return value.split()[0]

    def show(self, value: str) -> str:
        return safe("as at boot" if value == _NEVER_STARTED else value.replace("unmasked ", "").replace(" ", " and "))


def _trim(host: Host, names: Sequence[str]) -> None:
    try:
        systemd.control(host, "mask", "--runtime", "--no-reload", "--", *names)
    finally:
        # Stop the units before the reload, which makes systemd forget a masked unit's ExecStop=.
        masked = [name for name in names if _is_masked(host, name)]
        if masked:
            systemd.control(host, "stop", "--", *masked)
    systemd.control(host, "daemon-reload")


def _set_masks(host: Host, verb: str, names: Sequence[str]) -> None:
    systemd.control(host, verb, "--runtime", "--no-reload", "--", *names)
    systemd.control(host, "daemon-reload")


def _finish_trimming(host: Host, name: str) -> None:
    unit = _status(host, name)
    if unit["LoadState"] != "masked" or not _is_masked(host, name):
        _trim(host, [name])
        unit = _status(host, name)
    if systemd.is_running(unit):  # The unit's socket started it again before the reload.
        systemd.control(host, "stop", "--", name)


def _put_back(host: Host, name: str, value: str) -> None:
    mask, activity = value.split()
    unit = _status(host, name)
    if mask == "masked" or _is_masked(host, name) or unit["LoadState"] == "masked":
        _set_masks(host, "mask" if mask == "masked" else "unmask", [name])
        unit = _status(host, name)
    should_run = _is_wanted(host, name) if value == _NEVER_STARTED else activity == "running"
    if should_run and unit["LoadState"] == "loaded":
        # Do not wait for the start, since the unit may be ordered after epyc-tune.service.
        systemd.control(host, "start", "--no-block", "--", name)


def _is_wanted(host: Host, name: str) -> bool:
    """Whether the boot would have started the unit."""
    wanters = systemd.show(host, [name], "WantedBy")[0]["WantedBy"].split()
    return any(map(systemd.is_running, systemd.show(host, wanters, "ActiveState", "Job")))


def _status(host: Host, name: str) -> Properties:
    return systemd.show(host, [name], "LoadState", "ActiveState", "Job")[0]


def _is_masked(host: Host, name: str) -> bool:
    return os.path.realpath(host.path(f"{_MASKS}/{name}")) == os.devnull


def _value(host: Host, name: str, unit: Properties) -> str:
    masked = _is_masked(host, name)
    return f"{'masked' if masked else 'unmasked'} {'running' if systemd.is_running(unit) else 'stopped'}"


def state(context: Context) -> List[Statement]:
    host, trim = context.host, context.plan.settings.trim_services
    named = list(trim.units(context.plan.profile))
    if not named:
        return []
    journaled = [key for key in context.entries if key[0] == UnitKnob.kind]
    owners = _show(host, named)
    groups = _groups(journaled, trim, owners)
    names = sorted({name for group in groups.values() for name in group})
    known = {unit["Id"]: unit for unit in owners.values()}
    known.update(_show(host, [name for name in names if name not in known]))
    units = {name: known[name] for name in names}
    skipped = _skipped(host, trim, groups, units)
    wants: Dict[str, Want] = {}
    for owner, group in groups.items():
        for name in [] if owner in skipped else group:
            actual = _value(host, name, units[name])
            complies = actual == _TRIMMED or (units[name]["LoadState"] == "masked" and actual.endswith("stopped"))
            wants.setdefault(name, Want(UnitKnob(name, owner), actual, complies, [_TRIMMED]))
    warnings = Warnings(say("{} is not trimmed: {}", Name(owner), reason) for owner, reason in skipped.items())
    expected = say("services trimmed ({})", as_names(str(trim)))
    return [Statement("services.trimmed", expected, list(wants.values()), warnings=warnings)]


def _show(host: Host, names: List[str]) -> Dict[str, Properties]:
    return dict(zip(names, systemd.show(host, names, *_PROPERTIES)))


def _groups(journaled: Sequence[Key], trim: trimming.Trim, owners: Dict[str, Properties]) -> Dict[str, List[str]]:
    """Maps each installed owner to its group: its own unit, and the sockets, paths and timers that would start it."""
    groups = {}
    for owner, unit in owners.items():
        found = [] if unit["LoadState"] == "not-found" else [unit["Id"], *unit["TriggeredBy"].split()]
        ours = sorted(key[1] for key in journaled if key[2] == owner)
        if (found or ours) and unit["Id"] not in trim.kept:
            groups[owner] = list(dict.fromkeys(found + ours))
    return groups


def _skipped(
    host: Host, trim: trimming.Trim, groups: Dict[str, List[str]], units: Dict[str, Properties]
) -> Dict[str, str]:
    """The owners that must keep running, each with the reason. Stopping a unit would stop every unit that needs it."""
    needers = {name: {d for link in _DEPENDANTS for d in unit[link].split()} for name, unit in units.items()}
    others = _show(host, sorted(set().union(*needers.values()) - set(units)))
    running = {name for name, unit in {**units, **others}.items() if systemd.is_running(unit)}
    skipped = {owner: _own_reason(host, owner, group, trim) for owner, group in groups.items()}
    for _ in groups:  # A service that is spared may itself need another, so repeat once for each group.
        going = {name for owner, group in groups.items() if not skipped[owner] for name in group}
        for owner, group in groups.items():
            blockers = sorted((set().union(*(needers[name] for name in group)) & running) - going)
            skipped[owner] = skipped[owner] or (say("{} needs it", Name(blockers[0])) if blockers else "")
    return {owner: reason for owner, reason in skipped.items() if reason}


def _own_reason(host: Host, owner: str, group: List[str], trim: trimming.Trim) -> str:
    if any(map(trimming.is_protected, group)):
        return say("it is {}, which the machine needs", Name(group[0]))
    return "" if owner in trim.added else safe(in_use(host, owner))
