"""What a workload asks for, and what it gets."""

import zlib
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import NO_WARNINGS, Warnings
from tuned_epyc.host import systemd
from tuned_epyc.machine.model import CpuSets
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Entry
from tuned_epyc.words import Word

NAME_VARIABLE = "EPYC_WORKLOAD"
SLICE_PREFIX = "epyc_workload_"
_LONGEST_SLICE = 253  # systemd keeps the slice's CPUs in the folder NAME.d, and a file's name has up to 255 bytes.


class Siblings(Word):
    IDLE = "idle"
    USE = "use"


class OtherThreads(Word):
    """Where the threads run that the file does not name."""

    HOUSEKEEPING = "housekeeping"
    WORKLOAD = "workload"


class NamedThread(NamedTuple):
    pattern: str
    priority: int  # The FIFO priority, or 0 to leave the thread's scheduling as the program set it.
    count: int = 0  # type: ignore[assignment]  # The N of :xN, or 0 without one. It hides tuple.count.

    @property
    def cores(self) -> int:
        return self.count or 1


class Workload(NamedTuple):
    name: str
    place: str  # For messages: the file and line of its section.
    entries: Tuple[Entry, ...]  # Its lines as they were written.
    cores: int = 0  # Exactly one of cores and ccxs is not 0.
    ccxs: int = 0
    near: str = ""
    node: Optional[int] = None
    share_l3: bool = False
    siblings: Siblings = Siblings.IDLE
    units: Tuple[str, ...] = ()  # NAME@*.service stands for every instance of a template.
    containers: Tuple[str, ...] = ()  # The exact names of podman or Docker containers.
    users: Tuple[str, ...] = ()  # Names or uids, as they were written.
    threads: Tuple[NamedThread, ...] = ()
    other_threads: OtherThreads = OtherThreads.WORKLOAD
    irqs: Tuple[str, ...] = ()
    hugepages: str = ""
    in_partition: bool = False  # Set this only through `partitioned`.

    @property
    def extra_cores(self) -> int:
        """A partition has no housekeeping CPU, so the threads that would run on one get a core of the workload's."""
        return int(self.in_partition and self.other_threads == OtherThreads.HOUSEKEEPING)

    def partitioned(self, in_partition: bool) -> "Workload":
        changed = self._replace(in_partition=in_partition)
        return changed._replace(cores=self.cores and self.cores - self.extra_cores + changed.extra_cores)

    @property
    def fewest_cores(self) -> int:
        """Each named thread needs a core, and the other threads need one more if they run beside them."""
        named = sum(thread.cores for thread in self.threads)
        return max(named + (self.other_threads == OtherThreads.WORKLOAD), 1) + self.extra_cores

    @property
    def demand(self) -> object:
        """Everything that decides which cores would do. While this is unchanged, the workload keeps its cores."""
        return self.cores, self.ccxs, self.near, self.node, self.share_l3, bool(self.irqs), self.hugepages

    def has_unit(self, unit: str) -> bool:
        return unit in self.units or systemd.all_instances(unit) in self.units

    def place_of(self, *keys: str) -> str:
        """The line of the first of these keys that is set, or else the line of the section."""
        return next((entry.place for key in keys for entry in self.entries if entry.key == key), self.place)


class Placed(NamedTuple):
    workload: Workload
    node: int
    cores: CpuSets
    irq_core: CpuSet  # Empty without `irqs`.
    held: CpuSet  # The isolated CPUs of every CCX that it has a core in. No job or guest is put on them.
    threads: Dict[str, int]  # From the pattern of each named thread to its first CPU.
    pages: int  # The count of huge pages that it adds to its node.
    pools: Dict[str, List[int]] = {}  # noqa: RUF012  # From each pattern that has a count to all its CPUs.

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def cpus(self) -> CpuSet:
        """The isolated CPUs that its threads may run on."""
        return union(self.cores) if self.workload.siblings == Siblings.USE else frozenset(map(min, self.cores))

    @property
    def occupied(self) -> CpuSet:
        """Its whole cores, with their idle siblings and the core for its IRQs."""
        return union(self.cores) | self.irq_core

    def reserved(self, pattern: str) -> List[int]:
        """The CPUs that are kept for the threads that match, one for each core."""
        return list(self.pools.get(pattern) or [self.threads[pattern]])

    @property
    def spare(self) -> CpuSet:
        """Those of its CPUs that are not on the core of a named thread."""
        named = {cpu for pattern in self.threads for cpu in self.reserved(pattern)}
        return self.cpus - union(core for core in self.cores if core & named)

    def start_cpus(self, housekeeping: CpuSet) -> CpuSet:
        """The affinity that its processes start with."""
        if self.workload.extra_cores:
            return self.spare & next(core for core in reversed(self.cores) if core & self.spare)
        return self.spare if self.workload.other_threads == OtherThreads.WORKLOAD else housekeeping

    @property
    def slice(self) -> str:
        """Empty outside a partition. A dash is escaped, because it would make the slice a child of another."""
        if not self.workload.in_partition:
            return ""
        name = SLICE_PREFIX + self.name.replace("-", "\\x2d") + ".slice"
        if len(name) <= _LONGEST_SLICE:
            return name
        return f"{SLICE_PREFIX}{self.name.replace('-', '_')}_{zlib.crc32(self.name.encode()):08x}.slice"

    @property
    def partition(self) -> CpuSet:
        """The CPUs that its slice keeps from all other tasks."""
        if not self.workload.in_partition:
            return NO_CPUS
        return self.occupied if self.workload.share_l3 else self.held

    def variables(self, housekeeping: CpuSet) -> Dict[str, str]:
        housekeeping = self.start_cpus(housekeeping) if self.workload.in_partition else housekeeping
        cpus = {"EPYC_CPUS": cpulist.to_text(self.cpus), "EPYC_HOUSEKEEPING": cpulist.to_text(housekeeping)}
        return {NAME_VARIABLE: self.name, **cpus}


class Obstacles(NamedTuple):
    """What a workload that needs new cores must keep away from."""

    guests: CpuSet = NO_CPUS  # It never gets a CCX that has one of these CPUs.
    busy: CpuSet = NO_CPUS  # Other owners are on these CPUs. It gets them only if no others will do as well.
    unready: CpuSet = NO_CPUS  # These are not isolated until the next boot, and come last of all.


NO_OBSTACLES = Obstacles()


class Placement(NamedTuple):
    workloads: List[Placed]
    warnings: Warnings = NO_WARNINGS

    @property
    def held(self) -> CpuSet:
        return union(placed.held for placed in self.workloads)

    @property
    def units(self) -> List[str]:
        return [unit for placed in self.workloads for unit in placed.workload.units]


def pages_by_node(plan: Optional[Plan], workloads: Sequence[Placed]) -> Dict[int, int]:
    """The huge pages of the workloads on each node, added to those of the plan's settings."""
    pages = dict(plan.hugepages.pages) if plan and plan.hugepages else {}
    for placed in workloads:
        if placed.pages:
            pages[placed.node] = pages.get(placed.node, 0) + placed.pages
    return pages
