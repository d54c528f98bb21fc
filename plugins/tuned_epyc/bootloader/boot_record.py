"""Records in which boot our arguments last changed. Kernel upgrades rewrite the entry, so its age says nothing."""

import json
from typing import Any, List, NamedTuple, Set

from tuned_epyc import stored_json
from tuned_epyc.errors import FAULTS, NO_WARNINGS, Warnings, one_line
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology

PATH = "/var/lib/tuned-epyc/boot.json"
SCHEMA_VERSION = 1


class Record(NamedTuple):
    arguments: List[str]
    changed_in: str  # The id of the boot in which the arguments last changed.
    withdrawn_in: str  # The id of the boot in which they were taken out again, or empty while they are installed.
    earlier: List[str]  # Arguments of earlier plans that the running kernel still had.
    machine: str
    earlier_machine: str  # What the machine was before, if it changed together with the arguments.


_NONE = Record([], "", "", [], "", "")


def read(host: Host) -> Record:
    """Treats a damaged record as absent, since tuning and undoing must go on without it. `damage` gives the message."""
    return _NONE if damage(host) else _load(host)


def damage(host: Host) -> Warnings:
    """Warns if the record cannot be read."""
    try:
        _load(host)
    except FAULTS as error:
        return Warnings(one_line(error))
    return NO_WARNINGS


def _load(host: Host) -> Record:
    text, fix = host.read_if_present(PATH), "It is ignored, and written anew whenever TuneD applies an epyc profile."
    return _NONE if text is None else stored_json.load(text, _from_json, PATH, "boot record", fix)


def _from_json(data: Any) -> Record:
    stored_json.check_version(data, SCHEMA_VERSION)
    record: Record = stored_json.typed(data, "record", Record)
    return record


def note_installed(host: Host, arguments: List[str], topology: Topology) -> None:
    old, boot = read(host), host.boot_id()
    machine = f"{len(topology.online)} CPUs in {len(topology.nodes)} NUMA nodes"
    new = old._replace(withdrawn_in="", machine=machine)
    # Arguments that are taken out and put in again within one boot, as by `tuned-adm profile`, have not changed.
    if arguments != old.arguments or old.withdrawn_in not in ("", boot) or not old.changed_in:
        earlier_machine = old.machine if old.machine != machine else ""
        new = Record(arguments, boot, "", sorted(still_running(host)), machine, earlier_machine)
    _write(host, old, new)


def note_withdrawn(host: Host) -> None:
    old = read(host)
    if old.changed_in and not old.withdrawn_in:
        _write(host, old, old._replace(withdrawn_in=host.boot_id()))


def is_installed(host: Host) -> bool:
    record = read(host)
    return bool(record.changed_in) and not record.withdrawn_in


def still_running(host: Host) -> Set[str]:
    """The arguments of our plans, present or earlier, that the running kernel has. A chroot may have no /proc."""
    record = read(host)
    return set(record.arguments + record.earlier) & set((host.get("/proc/cmdline") or "").split())


def _write(host: Host, old: Record, new: Record) -> None:
    if new != old:
        host.save(PATH, json.dumps({"schema_version": SCHEMA_VERSION, **new._asdict()}, indent=1) + "\n")
