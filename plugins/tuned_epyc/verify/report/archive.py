"""Writes and reads the report's tar.gz. Reading happens in memory, and unpacks nothing to disk."""

import gzip
import io
import os
import tarfile
import time
import zlib
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc import stored_json
from tuned_epyc.errors import UserError
from tuned_epyc.machine import hwloc
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import profiles, settings_file
from tuned_epyc.planning.settings import Entry
from tuned_epyc.stored_json import check_version, field
from tuned_epyc.units import MIB

SCHEMA_VERSION = 1
SUMMARY, TOPOLOGY, PLAN, VERIFY = "report.json", "topology.xml", "plan.json", "verify.json"
WORKLOADS, PLACEMENT = "epyc-workloads.conf", "workloads.json"
STATUS, INTERRUPTS, LOG = "status.json", "interrupts.txt", "epyc-tune.log"
HARDWARE, FIRMWARE, MEASUREMENT = "hardware.json", "firmware.json", "measurement.json"

_FOLDER = "epyc-report/"
AGAIN = "Make the report again with `epyc-tune report`, and copy it as a binary file."


class Report(NamedTuple):
    path: str
    topology: Topology
    profile: Optional[str]  # None if no epyc profile was active.
    members: Dict[str, bytes]

    def entries(self, profile: str) -> List[Entry]:
        name = settings_name(profile)
        return settings_file.from_bytes(self.members.get(name, b""), f"{name} in {self.path}")


class Contents(NamedTuple):
    members: Dict[str, bytes]  # SUMMARY and TOPOLOGY are always there.
    profile: Optional[str]
    facts: Dict[str, Any]  # The fields of the topology that hwloc's XML does not hold.


def settings_name(profile: str) -> str:
    return os.path.basename(profiles.settings_path(profile))


def pack(members: Dict[str, str]) -> bytes:
    """The archive's bytes. Its entries carry no user or group name."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in members.items():
            data, info = text.encode(), tarfile.TarInfo(_FOLDER + name)
            info.size, info.mtime = len(data), int(time.time())
            tar.addfile(info, io.BytesIO(data))
    return packed.getvalue()


def is_packed(data: bytes) -> bool:
    return data.startswith(b"\x1f\x8b")


def unpack(data: bytes, path: str) -> Report:
    members, profile, facts = read(data, path)
    topology = hwloc.from_capture(members[TOPOLOGY], f"{TOPOLOGY} in {path}")
    return Report(path, topology._replace(**facts), profile, members)


def read(data: bytes, path: str) -> Contents:
    try:
        members = _members(data, path)
        # The summary comes first: a newer release's report may lack the members that this release expects.
        profile, facts = stored_json.load(members[SUMMARY], _summary, path, "report", AGAIN)
        if TOPOLOGY not in members:
            raise KeyError(TOPOLOGY)
    except EOFError:
        raise UserError(f"{path} is cut off", AGAIN) from None
    except (OSError, zlib.error, tarfile.TarError, KeyError, TypeError, ValueError):
        raise UserError(f"{path} is damaged, or is not a report", AGAIN + " Unpack any other archive first.") from None
    return Contents(members, profile, facts)


def _summary(data: Any) -> Tuple[Optional[str], Dict[str, Any]]:
    check_version(data, SCHEMA_VERSION)
    profile = field(data, "profile", Optional[str])
    facts = {"irqs": field(data, "irqs", int), "cgroup_v1": field(data, "cgroup_v1", bool)}
    if "complaints" in data:
        facts["complaints"] = tuple(field(data, "complaints", List[str]))
    return profile and profiles.full_name(profile), facts


def _members(data: bytes, path: str) -> Dict[str, bytes]:
    limit = hwloc.LIMIT_MB * MIB
    plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    if len(plain) > limit:
        raise UserError(f"{path} unpacks to over the limit of {hwloc.LIMIT_MB} MB", "Check that it is the right file.")
    with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as tar:
        # Members are sliced out by offset, so that no link is followed and no sparse file is expanded.
        files = [info for info in tar if info.isfile() and not info.issparse()]
    return {os.path.basename(info.name): plain[info.offset_data : info.offset_data + info.size] for info in files}
