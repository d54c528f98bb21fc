"""Advice on a machine that has less than was fitted: a narrow PCIe link, or memory that is offline."""

from collections import Counter
from typing import List

from tuned_epyc.host import pcie
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.message import Name, say, sized
from tuned_epyc.verify.check import ADVICE, Check, none_of, unavailable

_MEMORY = "/sys/devices/system/memory"


def checks(host: Host, topology: Topology) -> List[Check]:
    return [_links(host, topology), _offline_memory(host)]


def _links(host: Host, topology: Topology) -> Check:
    """A link's speed is not judged, since an idle GPU lowers it to save power."""
    check_id, expected = "hardware.pcie_links", say("each NIC and GPU has all the lanes that it and its slot allow")
    links = pcie.links(host, topology)
    if not links:
        return unavailable(check_id, expected, say("no NIC or GPU shows the width of its link"))
    faults = [
        say("the link to {} has {} of {} lanes", Name(link.address), link.width, link.most)
        for link in links
        if link.width < link.most
    ]
    fix = say("Reseat the card and its riser, and check the slot's bifurcation in the firmware. ")
    return none_of(check_id, expected, faults, fix + say("If the slot is wired so, waive this check."), ADVICE)


def _offline_memory(host: Host) -> Check:
    check_id, expected = "hardware.offline_memory", say("all memory is online")
    block = host.get(f"{_MEMORY}/block_size_bytes")
    if not block:
        return unavailable(check_id, expected, say("this kernel does not list its blocks of memory"))
    folders = (f"{_MEMORY}/{name}" for name in host.names(_MEMORY) if name.startswith("memory"))
    offline = Counter(_node_of(host, folder) for folder in folders if host.get(f"{folder}/online") == "0")
    faults = [say("{} is offline{}", sized(count * int(block, 16)), node) for node, count in sorted(offline.items())]
    fix = say("Find out why in `dmesg`. `lsmem` lists the blocks, and `chmem --enable` brings them back.")
    return none_of(check_id, expected, faults, fix, ADVICE)


def _node_of(host: Host, block: str) -> str:
    nodes = [int(name[len("node") :]) for name in host.names(block) if name.startswith("node")]
    return say(" on node {}", nodes[0]) if nodes else ""
