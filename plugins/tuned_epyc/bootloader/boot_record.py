"""When the boot arguments last changed. TuneD rewrites the entry at every start, so its age says nothing."""

import json
from typing import List, NamedTuple

from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology

PATH = "/var/lib/tuned-epyc/boot.json"
SCHEMA_VERSION = 1


class Record(NamedTuple):
    arguments: List[str]
    changed_in: str  # A boot id.
    withdrawn_in: str  # The boot in which TuneD took them out again; empty while they are installed.
    earlier: List[str]  # Arguments of earlier plans that the running kernel still had.
    machine: str
    earlier_machine: str  # Set when a change of the machine came with the change of arguments.


def read(host: Host) -> Record:
    """A lost or damaged record costs only the telling of a pending reboot from a fault."""
    try:
        data = json.loads(host.read(PATH))
        return Record(*(data[field] for field in Record._fields))
    except (OSError, ValueError, KeyError, TypeError):
        return Record([], "", "", [], "", "")


def note_installed(host: Host, arguments: List[str], topology: Topology) -> None:
    old, boot = read(host), host.boot_id()
    machine = f"{len(topology.online)} CPUs in {len(topology.nodes)} NUMA nodes"
    new = old._replace(withdrawn_in="", machine=machine)
    # Taken out and put in again within one boot, as by a restart of TuneD, is no change.
    if arguments != old.arguments or old.withdrawn_in not in ("", boot) or not old.changed_in:
        earlier = sorted(set(old.arguments + old.earlier) & set(host.command_line()))
        new = Record(arguments, boot, "", earlier, machine, old.machine if old.machine != machine else "")
    _write(host, old, new)


def note_withdrawn(host: Host) -> None:
    old = read(host)
    if old.changed_in and not old.withdrawn_in:
        _write(host, old, old._replace(withdrawn_in=host.boot_id()))


def is_installed(host: Host) -> bool:
    record = read(host)
    return bool(record.changed_in) and not record.withdrawn_in


def _write(host: Host, old: Record, new: Record) -> None:
    if new != old:
        host.save(PATH, json.dumps({"schema_version": SCHEMA_VERSION, **new._asdict()}, indent=1) + "\n")
