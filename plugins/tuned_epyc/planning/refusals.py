"""Adds to the refusal of a setting where that setting stands and, for CPUs, a value that works on this machine."""

import contextlib
from typing import Iterator, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, to_text, union
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import boot_args, split
from tuned_epyc.planning.settings import CPU_KEYS, Entry, Settings

# The boot arguments hold a list up to five times, and must still fit.
_LONGEST_LIST = boot_args.SOFT_LIMIT // 5


class Blame:
    def __init__(self, topology: Topology, profile: str, entries: Sequence[Entry]) -> None:
        self.topology, self.profile = topology, profile
        self.entries = {entry.key: entry for entry in entries if entry.text}

    @contextlib.contextmanager
    def on(self, *keys: str) -> Iterator[None]:
        """Blames an error on the first of the keys that is set. If none is, the machine is the cause."""
        try:
            yield
        except UserError as error:
            entry = next((self.entries[key] for key in keys if key in self.entries), None)
            raise (error if entry is None else self.with_value(entry, error.at(entry.place))) from None

    def with_value(self, entry: Entry, error: UserError) -> UserError:
        if entry.key not in CPU_KEYS:
            return error
        return UserError(error.problem, f"{error.fix} This would work: {self._working(entry)}")

    def _working(self, entry: Entry) -> str:
        """The line that works and is nearest to what was written: the default housekeeping CPUs, and the user's."""
        online = self.topology.online
        if entry.key == "ccx_map":
            return "ccx_map = " + "; ".join(map(to_text, self.topology.ccxs))
        policies = split.workable_policies(self.topology, self.profile, Settings())
        if not policies:
            return "housekeeping = none"
        policy, kept = policies[0]
        written = _written(entry.text)
        wanted = written if entry.key == "isolated_cores" or not written else online - written
        isolated = union(core for core in self.topology.cores if core & wanted) - kept
        if len(to_text(isolated)) > _LONGEST_LIST:
            isolated = NO_CPUS
        if entry.key == "isolated_cores":
            return f"isolated_cores = {to_text(isolated or online - kept)}"
        return f"housekeeping = {to_text(online - isolated) if isolated and written & online else policy}"


def _written(text: str) -> CpuSet:
    try:
        return cpulist.parse(text)
    except UserError:
        return NO_CPUS
