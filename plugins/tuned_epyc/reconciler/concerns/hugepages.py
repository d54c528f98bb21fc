"""Huge pages that the kernel does not reserve at boot."""

import errno
from typing import List

from tuned_epyc import units
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler.knobs import Context, FileKnob, Statement, Want


class PagesKnob(FileKnob):
    kind = "hugepages"
    compacts = True

    def write(self, host: Host, value: str) -> None:
        path = self.arguments[0]
        compact = path.partition("/hugepages/")[0] + "/compact"
        growing = int(value) > int(host.read(path))
        if growing and self.compacts and host.exists(compact):
            host.write(compact, "1")
        host.write(path, value)
        # The write succeeds however few pages the kernel finds.
        if growing and int(host.read(path)) < int(value):
            found = f"the kernel found {host.read(path)} of {value} pages. Reboot, or ask for fewer."
            raise OSError(errno.ENOMEM, found)


def path_of(node: int, page_bytes: int, name: str = "nr_hugepages") -> str:
    return f"/sys/devices/system/node/node{node}/hugepages/hugepages-{page_bytes // units.KIB}kB/{name}"


def state(context: Context) -> List[Statement]:
    pages = context.plan.hugepages
    if pages is None or pages.at_boot:
        return []
    wants = [_want(context, path_of(node, pages.page_bytes), count) for node, count in pages.pages]
    counts = ", ".join(f"{count} on node {node}" for node, count in pages.pages)
    return [Statement("memory.hugepages", f"pages of {units.human_size(pages.page_bytes)}: {counts}", wants)]


def _want(context: Context, path: str, count: int) -> Want:
    knob, actual = PagesKnob(path), context.host.read(path)
    is_ours = context.held.get(knob.key) == actual
    # After a shortfall, every new device would otherwise compact memory again under the workload.
    knob.compacts = not is_ours
    # Pages that libvirt or DPDK has added on top are theirs.
    return Want(knob, actual, int(actual) == count or (int(actual) > count and not is_ours), [str(count)])
