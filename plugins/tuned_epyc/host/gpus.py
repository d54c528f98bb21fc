"""The GPUs of this machine, as their drivers list them for CUDA and ROCm."""

import os
import re
from typing import List, Optional

from tuned_epyc.host.system import Host
from tuned_epyc.machine import gpus
from tuned_epyc.machine.gpus import AMD, NVIDIA, Gpu
from tuned_epyc.machine.model import Topology

_NVIDIA_GPUS = "/proc/driver/nvidia/gpus"
_KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"
# KFD puts a partition's number in the bits of the PCI function, or in some kernels above the bus.
_BUS_AND_DEVICE = 0xFFF8


def listed(host: Host, topology: Topology) -> List[Gpu]:
    """In the order of each runtime. Where no driver lists them, the topology must tell."""
    found = {NVIDIA: _of_nvidia(host, topology), AMD: _of_amd(host, topology)}
    return [gpu for maker, own in found.items() for gpu in (gpus.of_maker(topology, maker) if own is None else own)]


def open_to_us(host: Host, found: List[Gpu]) -> List[Gpu]:
    """A runtime numbers only the GPUs that it may open. access() obeys a job's cgroup, and wakes no GPU."""

    def is_open(gpu: Gpu) -> bool:
        # The first program that uses CUDA may be the one that makes the device files.
        is_unmade = gpu.device.vendor == NVIDIA and not host.exists("/dev/nvidiactl")
        return not gpu.file or is_unmade or os.access(host.path(gpu.file), os.R_OK | os.W_OK)

    return gpus.renumbered(list(filter(is_open, found)))


def hides_some(host: Host) -> bool:
    """KFD does not describe a GPU that our cgroup may not use."""
    return any(host.get(f"{_KFD_NODES}/{node}/properties") is None for node in host.names(_KFD_NODES))


def _of_nvidia(host: Host, topology: Topology) -> Optional[List[Gpu]]:
    if not host.exists(_NVIDIA_GPUS):
        return None
    found: List[Gpu] = []
    for device in filter(None, map(topology.device, host.names(_NVIDIA_GPUS))):
        text = host.get(f"{_NVIDIA_GPUS}/{device.address}/information") or ""
        about = dict(re.findall(r"(?m)^([\w ]+):\s*(\S+)", text))
        if "Device Minor" in about and about.get("GPU Excluded") != "Yes":
            found.append(Gpu(device, len(found), f"/dev/nvidia{about['Device Minor']}", about.get("GPU UUID", "")))
    return found


def _of_amd(host: Host, topology: Topology) -> Optional[List[Gpu]]:
    """KFD has a node for each GPU that ROCm counts, so a partitioned device has several."""
    if not host.exists(_KFD_NODES):
        return None
    found: List[Gpu] = []
    for node in sorted(map(int, host.names(_KFD_NODES))):
        text = host.get(f"{_KFD_NODES}/{node}/properties") or ""
        about = {name: int(value) for name, value in re.findall(r"(?m)^(\w+) ([0-9]+)$", text)}
        place = about.get("location_id", 0) & _BUS_AND_DEVICE
        device = topology.device(f"{about.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.0")
        if about.get("simd_count"):
            if device is None:
                raise gpus.unknown_numbers(f"node {node} of AMD's driver is not among this machine's PCI devices")
            file, uuid = f"/dev/dri/renderD{about.get('drm_render_minor')}", f"GPU-{about.get('unique_id', 0):016x}"
            found.append(Gpu(device, len(found), file, uuid))
    return found
