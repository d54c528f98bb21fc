"""The machine as planning sees it.

A core, CCX, die or socket is identified by its set of online CPUs, because the kernel's ids can repeat or be wrong.
"""

from typing import Iterable, List, NamedTuple, Optional, Tuple

from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, quoted, suggest
from tuned_epyc.words import Word

CpuSets = Tuple[CpuSet, ...]


class Node(NamedTuple):
    id: Optional[int]  # None where hwloc left out a node that has no memory.
    cpus: CpuSet  # Empty for a memory-only node, such as CXL.
    memory: Optional[int]  # Bytes; 0 for no memory, None where the capture does not say.

    @property
    def name(self) -> str:
        return "unnumbered node" if self.id is None else f"node {self.id}"


class DeviceKind(Word):
    NETWORK = "network"
    STORAGE = "storage"
    GPU = "gpu"
    OTHER = "other"
    VIRTUAL_FUNCTION = "virtual function"  # A device that the topology lacks, and that is known only by its parent.


class Device(NamedTuple):
    address: str  # PCI, as 0000:c5:00.0; empty for an interface on another bus.
    kind: DeviceKind
    names: Tuple[str, ...]  # eth0, mlx5_0, nvme0n1
    cpus: CpuSet  # The CPUs that are local to the device.
    pci_class: str = ""  # Such as 0207. This and the next two are empty in a topology that release 1.3.0 stored.
    pci_id: str = ""  # Vendor and device, as 15b3:1021.
    rdma: str = ""  # Which of the names is an RDMA device's.

    @property
    def vendor(self) -> str:
        return self.pci_id[:4]


class Processor(NamedTuple):
    name: str = ""
    family: Optional[int] = None
    model: Optional[int] = None


class Distance(NamedTuple):
    source: int  # A node's id, as is the target.
    target: int
    value: int


class Topology(NamedTuple):
    """Each tuple of sets is ordered by lowest CPU, and covers the online CPUs once."""

    sockets: CpuSets
    dies: CpuSets  # As the kernel reports them, and often empty. For placement, use dies.of().
    ccxs: CpuSets
    cores: CpuSets
    nodes: Tuple[Node, ...]  # By lowest CPU; nodes without CPUs come last.
    logical_order: Tuple[int, ...]  # CPUs in hwloc's order, which Open MPI and Slurm use to number them.
    offline: CpuSet = NO_CPUS
    l3_bytes: Optional[int] = None  # Per CCX.
    distances: Tuple[Distance, ...] = ()
    devices: Tuple[Device, ...] = ()
    processor: Processor = Processor()
    irqs: Optional[int] = None  # Device interrupts that can be moved; known only on the live machine.
    cgroup_v1: bool = False
    complaints: Tuple[str, ...] = ()  # What hwloc said was wrong with the machine as it read it.
    is_made_up: bool = False  # By --as, or from a description in words.

    @property
    def online(self) -> CpuSet:
        return frozenset(self.logical_order)

    @property
    def present(self) -> CpuSet:
        return self.online | self.offline

    @property
    def boot_cpu(self) -> int:
        return min(self.cores[0])

    @property
    def threads_per_core(self) -> int:
        return max(map(len, self.cores))

    @property
    def parked_cores(self) -> int:
        """How many whole cores are offline.

        The kernel gives no topology for an offline CPU, so this is an estimate: the offline CPUs, less the missing
        siblings of online cores, divided by the threads per core.
        """
        threads = self.threads_per_core
        if threads == 1 and len(self.offline) >= len(self.cores):
            threads = 2  # SMT was switched off in the kernel.
        siblings = threads * len(self.cores) - len(self.logical_order)
        return max(len(self.offline) - siblings, 0) // threads

    def without_siblings(self) -> "Topology":
        """The machine as a boot with nosmt leaves it: only the first thread of each core is online."""
        kept = frozenset(map(min, self.cores))
        return self._replace(
            sockets=within(self.sockets, kept),
            dies=within(self.dies, kept),
            ccxs=within(self.ccxs, kept),
            cores=within(self.cores, kept),
            nodes=tuple(node._replace(cpus=node.cpus & kept) for node in self.nodes),
            logical_order=tuple(cpu for cpu in self.logical_order if cpu in kept),
            offline=self.present - kept,
            devices=tuple(device._replace(cpus=device.cpus & kept) for device in self.devices),
        )

    def whole_cores(self, cpus: CpuSet) -> CpuSet:
        """These CPUs and their siblings."""
        return cpus.union(*(core for core in self.cores if not core.isdisjoint(cpus)))

    def cores_in(self, cpus: CpuSet) -> CpuSets:
        return within(self.cores, cpus)

    def ccxs_in(self, cpus: CpuSet) -> CpuSets:
        return within(self.ccxs, cpus)

    def whole_ccxs(self, cpus: CpuSet) -> CpuSet:
        """Every CPU that shares an L3 with any of these."""
        return union(ccx for ccx in self.ccxs if ccx & cpus)

    def nodes_of(self, cpus: CpuSet) -> List[Node]:
        return [node for node in self.nodes if node.cpus & cpus]

    def device(self, name: str) -> Optional[Device]:
        """Finds a device by interface name, or by PCI address with or without the PCI domain."""
        addresses = (name.lower(), "0000:" + name.lower())
        return next((d for d in self.devices if name in d.names or d.address in addresses), None)

    def require_device(self, name: str) -> Device:
        device = self.device(name)
        if device is None:
            names = [known for other in self.devices for known in other.names or (other.address,)]
            no_devices = "This topology has no devices; capture it with `lstopo --whole-io`."
            raise UserError(f"there is no device {quoted(name)}", suggest(name, names) if names else no_devices)
        return device

    def distance(self, one: Node, other: Node) -> int:
        """The NUMA distance from the firmware's table or, without a table, the usual distance on EPYC."""
        for source, target, distance in self.distances:
            if (source, target) == (one.id, other.id):
                return distance
        if one == other:
            return 10  # ACPI fixes a node's distance to itself at 10.
        return 12 if any(socket & one.cpus and socket & other.cpus for socket in self.sockets) else 32

    def gap(self, one: CpuSet, other: CpuSet) -> int:
        """The longest NUMA distance between two sets of CPUs."""
        return max((self.distance(a, b) for a in self.nodes_of(one) for b in self.nodes_of(other)), default=0)

    def nearest(self, node_id: int, cpus: CpuSet) -> CpuSet:
        """The members of `cpus` that are on the node. If the node has none, the members on the closest nodes."""
        home = next((node for node in self.nodes if node.id == node_id), None)
        if home is None:
            return cpus
        options = [(self.distance(home, node), node.cpus & cpus) for node in self.nodes_of(cpus)]
        closest = min((distance for distance, _ in options), default=0)
        return union(part for distance, part in options if distance == closest)


def in_order(sets: Iterable[CpuSet]) -> CpuSets:
    return tuple(sorted((cpus for cpus in set(sets) if cpus), key=min))


def within(sets: Iterable[CpuSet], cpus: CpuSet) -> CpuSets:
    """The part of each set that lies in cpus."""
    return in_order(part & cpus for part in sets if not part.isdisjoint(cpus))


def split_by(sets: Iterable[CpuSet], cpus: CpuSet) -> CpuSets:
    """The sets that lie partly in cpus and partly outside."""
    return tuple(part for part in sets if part & cpus and part - cpus)


def index_of(sets: CpuSets, cpus: CpuSet) -> int:
    """The index of the set that holds the lowest of the CPUs."""
    return [min(cpus) in part for part in sets].index(True)
