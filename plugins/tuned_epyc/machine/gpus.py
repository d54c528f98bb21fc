"""The GPUs that programs compute on, their numbers in CUDA or ROCm, and the network adapter that suits each."""

import functools
import math
import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.machine.model import Device, DeviceKind, Topology

_NVIDIA, _AMD = "10de", "1002"
_VARIABLES = {_NVIDIA: "CUDA_VISIBLE_DEVICES", _AMD: "ROCR_VISIBLE_DEVICES"}
# The display chips inside EPYC 4004 and 4005. ROCm gives them a number, but no job wants them.
_BUILT_IN = ("1002:164e", "1002:13c0")
# The names that tell ROCm's order, which is the order in which the kernel found the GPUs, and not that of PCI.
_ROCM_NAMES = (r"rsmi(\d+)", r"opencl\d+d(\d+)", r"renderD(\d+)")
_INFINIBAND = ("0207", "0c06")
# An adapter's name is written into a line for the shell.
_PLAIN_NAME = re.compile(r"[\w.-]+", re.ASCII)


class Gpu(NamedTuple):
    device: Device
    number: int  # As its runtime counts.
    adapter: Optional[Device] = None
    port: str = "1"

    @property
    def variable(self) -> str:
        return _VARIABLES[self.device.vendor]

    @property
    def nic(self) -> Optional[str]:
        return _name(self.adapter) if self.adapter else None

    @property
    def variables(self) -> Dict[str, str]:
        # By default CUDA numbers the fastest GPU first.
        found = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if self.device.vendor == _NVIDIA else {}
        found[self.variable] = str(self.number)
        if self.adapter:
            # UCX names an RDMA device with its port, and a plain interface without.
            found["UCX_NET_DEVICES"] = _name(self.adapter) + (f":{self.port}" if self.adapter.rdma else "")
        return found


def of(topology: Topology) -> List[Gpu]:
    """Only NVIDIA's and AMD's count, which leaves out the display chips of management controllers and hypervisors."""
    found = [Gpu(device, n) for vendor in _VARIABLES for n, device in enumerate(_in_order(topology, vendor)[0])]
    found = [gpu for gpu in found if gpu.device.pci_id not in _BUILT_IN]
    if not found:
        fix = "Choose another --ranks-per. A capture shows GPUs only if it was made with `lstopo --whole-io`."
        raise UserError("this topology has no GPU of NVIDIA or AMD; a display chip does not count", fix)
    return found


def is_display(device: Device) -> bool:
    """Whether the device only drives a console."""
    return device.pci_id in _BUILT_IN or (device.pci_class.startswith("03") and device.kind != DeviceKind.GPU)


def near_cpus(topology: Topology) -> CpuSet:
    """The CPUs that are local to a GPU."""
    return union(d.cpus for d in topology.devices if d.kind == DeviceKind.GPU and not is_display(d))


def with_adapters(topology: Topology, gpus: Sequence[Gpu], allowed: str) -> List[Gpu]:
    """Pairs by NUMA distance, then evenly, then by PCI address: devices on one PCIe switch have close addresses."""
    adapters = _fabric(topology, allowed)
    if not adapters:
        return list(gpus)
    fair = math.ceil(len(gpus) / len(adapters))
    paired: List[Gpu] = []

    def cost(gpu: Gpu, adapter: Device) -> Tuple[int, bool, int]:
        is_full = sum(other.adapter == adapter for other in paired) >= fair
        return topology.gap(gpu.device.cpus, adapter.cpus), is_full, abs(_position(gpu.device) - _position(adapter))

    for gpu in gpus:
        adapter = min(adapters, key=functools.partial(cost, gpu))
        port = re.search(rf"(?:^|,){re.escape(adapter.rdma)}:([0-9]+)", allowed)
        paired.append(gpu._replace(adapter=adapter, port=port.group(1) if port else gpu.port))
    return paired


def warnings(topology: Topology, gpus: Sequence[Gpu]) -> Warnings:
    found = []
    if len(topology.nodes_of(topology.online)) > 1 and any(gpu.device.cpus == topology.online for gpu in gpus):
        found.append("The machine does not say which NUMA node each GPU is on, so a rank may be far from its GPU.")
    if not _in_order(topology, _AMD)[1]:
        found.append("No driver names the AMD GPUs, so they are numbered in PCI order. Compare `rocm-smi --showbus`.")
    if not gpus[0].adapter:
        found.append("No network adapter is known, so UCX_NET_DEVICES is not set.")
    elif not gpus[0].adapter.rdma:
        found.append("No RDMA adapter is known, so UCX_NET_DEVICES names interfaces, over which UCX uses TCP.")
    return Warnings(found)


def _in_order(topology: Topology, vendor: str) -> Tuple[List[Device], bool]:
    """One maker's GPUs in the order of its runtime, and whether that order is certain."""
    devices = [device for device in topology.devices if device.kind == DeviceKind.GPU and device.vendor == vendor]
    if vendor == _NVIDIA or len(devices) < 2:
        return devices, True
    for pattern in _ROCM_NAMES:
        matches = ((device, re.fullmatch(pattern, name)) for device in devices for name in device.names)
        numbers = {device: int(match.group(1)) for device, match in matches if match}
        if len(numbers) == len(devices):
            return sorted(devices, key=numbers.__getitem__), True
    return devices, False


def _fabric(topology: Topology, allowed: str) -> List[Device]:
    """The adapters of one model, so that all ranks are on one network: InfiniBand, else RDMA, else the commonest.

    `allowed` is a value of UCX_NET_DEVICES: a list of adapters to use or, after a ^, to avoid.
    """
    nics = (device for device in topology.devices if device.kind == DeviceKind.NETWORK)
    usable = [d for d in nics if d.address and _PLAIN_NAME.fullmatch(_name(d))]
    names = {entry.partition(":")[0].strip() for entry in allowed.lstrip("^").split(",")} - {"", "all"}
    named = [device for device in usable if names & set(device.names)]
    if allowed.startswith("^"):
        usable = [device for device in usable if device not in named]
    elif named:
        return named
    elif names:
        fix = f"Unset it, or choose from: {', '.join(map(_name, usable)) or 'none'}."
        raise UserError("UCX_NET_DEVICES names no adapter of this machine", fix)
    models = [[other for other in usable if other.pci_id == device.pci_id] for device in usable]
    return max(models, key=lambda same: (same[0].pci_class in _INFINIBAND, bool(same[0].rdma), len(same)), default=[])


def _name(adapter: Device) -> str:
    return adapter.rdma or "".join(adapter.names[:1])


def _position(device: Device) -> int:
    return int(re.sub(r"[^0-9a-f]", "", device.address) or "0", 16)
