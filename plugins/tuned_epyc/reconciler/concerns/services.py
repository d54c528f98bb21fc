"""Masks and stops the services of `trim_services`, for this boot only."""

import os
from typing import Dict, List, Optional, Sequence

from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Properties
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
    """Known by its unit, and by the name in the settings that led to it: once masked, a trigger shows no link."""

    kind = "unit"
    is_atomic = False

    def read(self, host: Host) -> Optional[str]:
        return _value(host, self.arguments[0], _status(host, self.arguments[0]))

    @staticmethod
    def prepare(host: Host, wants: Sequence[Want]) -> Dict[Key, str]:
        """The boot waits for each call of systemctl, and longest for a reload, so all units share them."""
        names = [want.knob.arguments[0] for want in wants]
        _trim(host, names)
        units = _show(host, names)
        done = {name for name, unit in units.items() if _has_mask(host, name, unit) and not systemd.is_running(unit)}
        return {want.knob.key: _TRIMMED for want, name in zip(wants, names) if name in done}

    @staticmethod
    def prepare_restore(host: Host, originals: Dict[Key, str]) -> None:
        """systemd starts no socket, path or timer whose service is masked, and no unit that needs a masked one."""
        names = [key[1] for key, original in originals.items() if original.startswith("unmasked")]
        if names:
            systemd.control(host, "unmask", "--runtime", "--no-reload", "--", *names)
            systemd.control(host, "daemon-reload")

    def write(self, host: Host, value: str) -> None:
        if value == _TRIMMED:
            _finish_trimming(host, self.arguments[0])
        else:
            _put_back(host, self.arguments[0], value)

    def show(self, value: str) -> str:
        return "as at boot" if value == _NEVER_STARTED else value.replace("unmasked ", "").replace(" ", " and ")


def _trim(host: Host, names: Sequence[str]) -> None:
    try:
        systemd.control(host, "mask", "--runtime", "--no-reload", "--", *names)
    finally:
        # Before any reload, after which systemd has forgotten a masked unit's ExecStop=.
        masked = [name for name in names if _is_masked(host, name)]
        if masked:
            systemd.control(host, "stop", "--", *masked)
    systemd.control(host, "daemon-reload")


def _finish_trimming(host: Host, name: str) -> None:
    unit = _status(host, name)
    if not _has_mask(host, name, unit):
        _trim(host, [name])
        unit = _status(host, name)
    if systemd.is_running(unit):  # Its socket started it again before the reload.
        systemd.control(host, "stop", "--", name)


def _put_back(host: Host, name: str, value: str) -> None:
    mask, activity = value.split()
    unit = _status(host, name)
    if mask == "masked" or _is_masked(host, name) or unit["LoadState"] == "masked":
        systemd.control(host, "mask" if mask == "masked" else "unmask", "--runtime", "--no-reload", "--", name)
        systemd.control(host, "daemon-reload")
        unit = _status(host, name)
    is_due = _is_wanted(host, name) if value == _NEVER_STARTED else activity == "running"
    if is_due and unit["LoadState"] == "loaded":
        # Without waiting: it may be ordered after us.
        systemd.control(host, "start", "--no-block", "--", name)


def _is_wanted(host: Host, name: str) -> bool:
    """Whether the boot would have started it."""
    wanters = systemd.show(host, [name], "WantedBy")[0]["WantedBy"].split()
    return any(map(systemd.is_running, systemd.show(host, wanters, "ActiveState", "Job")))


def _status(host: Host, name: str) -> Properties:
    return systemd.show(host, [name], "LoadState", "ActiveState", "Job")[0]


def _is_masked(host: Host, name: str) -> bool:
    return os.path.realpath(host.path(f"{_MASKS}/{name}")) == os.devnull


def _has_mask(host: Host, name: str, unit: Properties) -> bool:
    """Ours, and systemd has seen it."""
    return unit["LoadState"] == "masked" and _is_masked(host, name)


def _value(host: Host, name: str, unit: Properties) -> str:
    masked = _is_masked(host, name)
    return f"{'masked' if masked else 'unmasked'} {'running' if systemd.is_running(unit) else 'stopped'}"


def state(context: Context) -> List[Statement]:
    host, trim = context.host, context.plan.settings.trim_services
    if not trim.units:
        return []
    held = [key for key in context.held if key[0] == UnitKnob.kind]
    owners = _show(host, list(trim.units))
    groups = _groups(held, trim, owners)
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
    notes = [f"{owner} is not trimmed: {reason}" for owner, reason in skipped.items()]
    return [Statement("services.trimmed", f"services trimmed ({trim})", list(wants.values()), notes=notes)]


def _show(host: Host, names: List[str]) -> Dict[str, Properties]:
    return systemd.show_by_name(host, names, *_PROPERTIES)


def _groups(held: Sequence[Key], trim: trimming.Trim, owners: Dict[str, Properties]) -> Dict[str, List[str]]:
    """For each installed unit: itself, then the sockets, paths and timers that would start it again."""
    groups = {}
    for owner, unit in owners.items():
        found = [] if unit["LoadState"] == "not-found" else [unit["Id"], *unit["TriggeredBy"].split()]
        ours = sorted(key[1] for key in held if key[2] == owner)
        if (found or ours) and unit["Id"] not in trim.kept:
            groups[owner] = list(dict.fromkeys(found + ours))
    return groups


def _skipped(
    host: Host, trim: trimming.Trim, groups: Dict[str, List[str]], units: Dict[str, Properties]
) -> Dict[str, str]:
    """The owners that must stay, with the reason. Stopping a unit also stops all that requires it."""
    needers = {name: {d for link in _DEPENDANTS for d in unit[link].split()} for name, unit in units.items()}
    others = _show(host, sorted(set().union(*needers.values()) - set(units)))
    running = {name for name, unit in {**units, **others}.items() if systemd.is_running(unit)}
    skipped = {owner: _own_reason(host, owner, group, trim) for owner, group in groups.items()}
    for _ in groups:  # One that stays may hold another.
        going = {name for owner, group in groups.items() if not skipped[owner] for name in group}
        for owner, group in groups.items():
            blockers = sorted((set().union(*(needers[name] for name in group)) & running) - going)
            skipped[owner] = skipped[owner] or (f"{blockers[0]} needs it" if blockers else "")
    return {owner: reason for owner, reason in skipped.items() if reason}


def _own_reason(host: Host, owner: str, group: List[str], trim: trimming.Trim) -> str:
    if any(map(trimming.is_protected, group)):
        return f"it is {group[0]}, which the machine needs"
    return "" if owner in trim.added else in_use(host, owner)
