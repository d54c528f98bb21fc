"""Warnings about what xl.cfg cannot express, and about what a retune changes or leaves."""

from typing import Iterator

from tuned_epyc import cpulist
from tuned_epyc.errors import quoted
from tuned_epyc.hypervisors import xen_domain
from tuned_epyc.hypervisors.xen_file import File
from tuned_epyc.machine.model import Topology
from tuned_epyc.vm.guest import Guest

_SIZES = {"vcpus": xen_domain.vcpus, "memory": xen_domain.memory}
# We cannot tell what these keys should become when a guest's size changes.
_SIZED_KEYS = ("cap", "shadow_memory", "max_event_channels")


def about_format(topology: Topology, guest: Guest, new: File) -> Iterator[str]:
    if any(len(cpulist.ranges(core)) > 1 for core in topology.cores):
        yield "The output has Linux's CPU numbers, but Xen may number siblings consecutively. Check with `xl info -n`."
    if guest.wishes.realtime:
        yield "xl.cfg has no real-time priority. Put the guest in a cpupool with the null or the rtds scheduler."
    if guest.page_bytes:
        yield "xl.cfg has no page size, and Xen does not use dom0's huge pages. Reserve none in dom0."
    if len(guest.cells) > 1 and "vnuma" not in new:
        yield (
            f"Only an HVM guest can have vnuma, so the guest does not see its {len(guest.cells)} nodes. "
            f"An HVM guest has at most {xen_domain.MOST_HVM_VCPUS} vCPUs."
        )


def about_changes(old: File, new: File) -> Iterator[str]:
    if "cpus_soft" in old and "cpus_soft" not in new:
        yield "cpus_soft is removed, because cpus now places each vCPU."
    if "cpus" in old and "cpus" not in new:
        yield "cpus is removed, because a cpupool and cpus_soft now place the guest."
    if "vnuma" in old and "vnuma" not in new:
        yield "vnuma is removed, because only an HVM guest in several nodes can use it."
    pool = xen_domain.pool(old)
    if xen_domain.in_our_pool(old) and pool != xen_domain.pool(new):
        yield f"The guest leaves the cpupool {pool}. Return the CPUs that no shared guest uses to Pool-0."
    for key, size in _SIZES.items():
        if size(old).start < size(old).most and size(new).start == size(new).most:
            yield f"The guest started below its maximum, and now starts at its full size: {key} = {size(new).most}."


def about_kept(old: File, new: File, guest: Guest) -> Iterator[str]:
    if xen_domain.in_foreign_pool(old):
        cpus = cpulist.to_text(cpulist.union(guest.allowed))
        yield f"The guest stays in the cpupool {quoted(xen_domain.pool(old))}, which must hold CPUs {cpus}."
    resized = any(size(old).most != size(new).most for size in _SIZES.values())
    for key in _SIZED_KEYS:
        if resized and key in old:
            yield f"{key} is kept, though the guest's size changes. Check its value."
    for key in ("device_model_args", "device_model_args_hvm"):
        if {"-smp", "-numa", "-m"} & set(map(str, old.get(key, list, []))):
            yield f"{key} gives QEMU its own -smp, -numa or -m. Check that it agrees with the guest's size and cells."
    for device in filter(xen_domain.is_named, xen_domain.pci(old)):
        yield f"The item {quoted(device)} of pci has no address, so the guest is not placed near that device."
    if "\r\n" in old.text:
        yield "The file has DOS line endings, which xl refuses. Convert it with dos2unix."
