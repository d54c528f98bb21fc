"""A workload's CPUs and huge pages, as arguments for DPDK's EAL and as settings for Open vSwitch."""

from typing import Iterator, List, Tuple

from tuned_epyc import units
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.planning.hugepages import SIZES
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads.model import Placed

_MOST_LCORES = 128  # DPDK's usual RTE_MAX_LCORE. A mask or a plain list can name no CPU from this number on.
_MOST_NODES = 8  # RTE_MAX_NUMA_NODES in RHEL's build. DPDK refuses a longer list of sockets, even one of zeros.


def eal(plan: Plan, placed: Placed) -> Tuple[str, Warnings]:
    """Returns the arguments and any warnings. Each lcore is mapped to its CPU, so that any CPU's number will do."""
    main, polling = _lcores(plan, placed)
    pairs = ",".join(f"{lcore}@{cpu}" for lcore, cpu in enumerate([main, *polling]))
    memory = f" --socket-mem {_socket_memory(plan, placed)}" if placed.pages else ""
    alone = None if polling else f"{placed.name} has one CPU, so there is only the main lcore. Give it more cores."
    return f"--lcores {pairs} --main-lcore 0{memory}", Warnings(alone, _about_memory(placed))


def ovs(plan: Plan, placed: Placed) -> Tuple[str, Warnings]:
    """Returns the arguments for `ovs-vsctl set Open_vSwitch .`, and any warnings."""
    main, polling = _lcores(plan, placed)
    if not polling:
        fix = "Give it two cores or more, or set other_threads = housekeeping."
        raise UserError(f"{placed.name} has no CPU for a polling thread beside that of its other threads", fix)
    found = {"pmd-cpu-mask": hex(sum(1 << cpu for cpu in polling)), "dpdk-lcore-mask": hex(1 << main)}
    found.update({"dpdk-socket-mem": _socket_memory(plan, placed)} if placed.pages else {})
    text = " ".join(f"other_config:{key}={value}" for key, value in found.items())
    return text, Warnings(_about_ovs_threads(placed, main), _about_memory(placed))


def _about_ovs_threads(placed: Placed, main: int) -> Iterator[str]:
    if main >= _MOST_LCORES:
        yield (
            f"The main thread of {placed.name} is on CPU {main}, and Open vSwitch does not start if its DPDK takes "
            f"only lcores below {_MOST_LCORES}, as most builds do. Use a node with lower CPUs, or set other_threads = "
            "housekeeping with isolation = boot."
        )
    # DPDK gives its control threads each CPU that the process starts on and that is no lcore, and a PMD's CPU is none.
    if placed.workload.other_threads != "housekeeping":
        yield f"DPDK's control threads will share the polling CPUs of {placed.name}. Set other_threads = housekeeping."


def _lcores(plan: Plan, placed: Placed) -> Tuple[int, List[int]]:
    """The CPU of the main thread, which sets up and then mostly sleeps, and the CPUs of the polling threads."""
    low = frozenset(cpu for cpu in plan.housekeeping if cpu < _MOST_LCORES)
    home = placed.start_cpus(plan.topology.nearest(placed.node, low or plan.housekeeping))
    main = min(home - {plan.topology.boot_cpu} or home)
    others = home if placed.workload.other_threads == "housekeeping" else {main}
    return main, sorted(placed.cpus - others)


def _socket_memory(plan: Plan, placed: Placed) -> str:
    """Megabytes for each NUMA node, which DPDK calls a socket, up to the workload's. Later nodes get none."""
    size = placed.pages * SIZES[plan.settings.hugepage_size] // units.MIB
    return "0," * placed.node + str(size)


def _about_memory(placed: Placed) -> Iterator[str]:
    if not placed.pages:
        yield f"{placed.name} has no hugepages, so no socket memory is given."
    if placed.node >= _MOST_NODES:
        yield (
            f"{placed.name} is on node {placed.node}, and some builds of DPDK, RHEL's among them, know only nodes 0 to "
            f"{_MOST_NODES - 1}. With such a build, give it a lower node, or have the firmware make fewer nodes."
        )
