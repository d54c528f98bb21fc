"""Huge pages that the kernel does not reserve at boot."""

import errno
from typing import List, Optional

from tuned_epyc import units
from tuned_epyc.host.system import Host
from tuned_epyc.message import say, sized
from tuned_epyc.planning.hugepages import SIZES
from tuned_epyc.reconciler.knobs import Context, Entry, FileKnob, Statement, Want
from tuned_epyc.workloads.model import pages_by_node

_NODES = "/sys/devices/system/node"


class PagesKnob(FileKnob):
    kind = "hugepages"
    compacts = True

    def write(self, host: Host, value: str) -> None:
        path = self.arguments[0]
        if int(value) > int(host.read(path)):
            self._grow(host, path, int(value))
        else:
            _shrink(host, path, int(value))

    def _grow(self, host: Host, path: str, count: int) -> None:
        compact = path.partition("/hugepages/")[0] + "/compact"
        if self.compacts and host.exists(compact):
            host.write(compact, "1")
        host.write(path, str(count))
        # The write succeeds however few pages the kernel finds.
        if int(host.read(path)) < count:
            found = f"the kernel found {host.read(path)} of {count} pages. Reboot, or ask for fewer."
            raise OSError(errno.ENOMEM, found)


def _shrink(host: Host, path: str, count: int) -> None:
    """Never goes below the pages in use. Linux 6.1 would mark those as surplus, and then add their count to whatever is
    next written for another node."""
    free, size = path.replace("nr_hugepages", "free_hugepages"), path.split("/")[-2]
    # A page that a program has mapped but not yet touched counts as free, and is reserved on no node in particular.
    all_free = sum(int(host.read(each)) for each in host.glob(f"{_NODES}/node*/hugepages/{size}/free_hugepages"))
    spare = all_free - int(host.read(f"/sys/kernel/mm/hugepages/{size}/resv_hugepages"))
    in_use = int(host.read(path)) - min(int(host.read(free)), spare)
    host.write(path, str(max(count, in_use)))
    if in_use > count:
        problem = f"programs are using {units.count(in_use, 'page')}. Stop them and run `epyc-tune apply`, or reboot."
        raise OSError(errno.EBUSY, problem)


def path_of(node: int, page_bytes: int, name: str = "nr_hugepages") -> str:
    return f"{_NODES}/node{node}/hugepages/hugepages-{page_bytes // units.KIB}kB/{name}"


def state(context: Context) -> List[Statement]:
    plan, workloads = context.plan, context.workloads.placement.workloads
    by_node, check_id = pages_by_node(plan, workloads), "memory.hugepages"
    if plan.hugepages and plan.hugepages.at_boot:  # Only the nodes on which a workload adds pages need a write.
        by_node, check_id = {node: by_node[node] for node in pages_by_node(None, workloads)}, "workloads.hugepages"
    if not by_node:
        return []
    size = SIZES[plan.settings.hugepage_size]
    counts = {path_of(node, size): count for node, count in by_node.items()}
    added = {path_of(node, size): count for node, count in pages_by_node(None, workloads).items()}
    wants = context.each(lambda path: _want(context, path, counts[path], added.get(path, 0)), counts)
    listed = say(", ").join(say("{} on node {}", count, node) for node, count in sorted(by_node.items()))
    return [Statement(check_id, say("pages of {}: {}", sized(size), listed), wants)]


def _want(context: Context, path: str, count: int, added: int) -> Want:
    """`added` is the workloads' part of `count`."""
    knob, actual = PagesKnob(path), context.host.read(path)
    theirs = _theirs(context.entries.get(knob.key), int(actual))
    if added:  # No workload can count on pages that someone else has reserved.
        count = max(count, theirs + added)
    is_ours = context.is_ours(knob, actual)
    # Compact only on the first try. After a shortfall, each new device would otherwise compact under the workload.
    knob.compacts = not is_ours
    # More pages than the plan's comply if someone else, such as libvirt or DPDK, has added them.
    complies = int(actual) == count or (int(actual) > count and not is_ours)
    return Want(knob, actual, complies, [str(count)], original=str(theirs) if added else None)


def _theirs(entry: Optional[Entry], actual: int) -> int:
    """The pages that were there before we came, with those that others have added or taken away since our write."""
    return max(int(entry.original) + actual - int(entry.written or actual), 0) if entry else actual
