"""The GPUs that programs compute on, their numbers in CUDA or ROCm, and the network adapter that suits each."""

import functools
import math
import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.machine.model import Device, DeviceKind, Topology

NVIDIA, AMD = "10de", "1002"
VARIABLES = {NVIDIA: "CUDA_VISIBLE_DEVICES", AMD: "ROCR_VISIBLE_DEVICES"}
# The display chips inside EPYC 4004 and 4005. ROCm gives them a number, but no job wants them.
_BUILT_IN = ("1002:164e", "1002:13c0")
# These names have ROCm's number in them. A device that is partitioned has one such name for each of its GPUs.
_ROCM_NAMES = (r"rsmi(\d+)", r"opencl\d+d(\d+)")
# The MI300 and MI350 families, in which one PCI device can be up to eight GPUs.
_PARTITIONABLE = ("1002:74a", "1002:74b", "1002:75a", "1002:75b")
_MOST_PARTITIONS, _FIRST_RENDER_NODE = 8, 128
_INFINIBAND = ("0207", "0c06")
# An adapter's name is written into a line for the shell.
_PLAIN_NAME = re.compile(r"[\w.-]+", re.ASCII)


class Gpu(NamedTuple):
    device: Device
    number: int  # As its runtime counts.
    file: str = ""  # Its device file, if that is known.
    uuid: str = ""
    reset: Tuple[str, ...] = ()  # Variables of the job that would pick again from the one GPU that a rank sees.
    adapter: Optional[Device] = None
    port: str = "1"
    turn: int = 0  # Tells apart the ranks that share the GPU.

    @property
    def variable(self) -> str:
        return VARIABLES[self.device.vendor]

    @property
    def nic(self) -> Optional[str]:
        return _name(self.adapter) if self.adapter else None

    @property
    def variables(self) -> Dict[str, str]:
        # By default CUDA numbers the fastest GPU first.
        found = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if self.device.vendor == NVIDIA else {}
        found[self.variable] = str(self.number)
        found.update(dict.fromkeys(self.reset, "0"))
        if self.adapter:
            # UCX names an RDMA device with its port, and a plain interface without.
            found["UCX_NET_DEVICES"] = _name(self.adapter) + (f":{self.port}" if self.adapter.rdma else "")
        return found


def of(topology: Topology) -> List[Gpu]:
    """Only NVIDIA's and AMD's count, which leaves out the display chips of management controllers and hypervisors."""
    return [gpu for maker in VARIABLES for gpu in of_maker(topology, maker)]


def of_maker(topology: Topology, maker: str) -> List[Gpu]:
    """In the order of the maker's runtime, as far as the topology tells it."""
    devices = [device for device in topology.devices if device.kind == DeviceKind.GPU and device.vendor == maker]
    ordered = devices if maker == NVIDIA else _in_rocms_order(devices)
    renders = {device: _numbers(device, r"renderD(\d+)") for device in devices if ordered.count(device) == 1}
    files = {device: f"/dev/dri/renderD{own[0]}" for device, own in renders.items() if own and maker == AMD}
    return [Gpu(device, number, files.get(device, "")) for number, device in enumerate(ordered)]


def renumbered(gpus: Sequence[Gpu]) -> List[Gpu]:
    makers = [gpu.device.vendor for gpu in gpus]
    return [gpu._replace(number=makers[:place].count(gpu.device.vendor)) for place, gpu in enumerate(gpus)]


def computing(gpus: Sequence[Gpu]) -> List[Gpu]:
    return [gpu for gpu in gpus if gpu.device.pci_id not in _BUILT_IN]


def required(gpus: Sequence[Gpu]) -> List[Gpu]:
    if not computing(gpus):
        fix = "Check that their driver is loaded. A capture shows GPUs only if it was made with `lstopo --whole-io`."
        raise UserError("this topology has no GPU of NVIDIA or AMD; a display chip does not count", fix)
    return computing(gpus)


def usual_file(gpu: Gpu, gpus: Sequence[Gpu]) -> str:
    """AMD's driver keeps a render node for each partition that a device could have."""
    if gpu.device.vendor == NVIDIA:
        return f"/dev/nvidia{gpu.number}"
    devices = [other.device for other in gpus if other.device.vendor == AMD]
    earlier = set(devices[: devices.index(gpu.device)])
    kept = sum(_MOST_PARTITIONS if device.pci_id.startswith(_PARTITIONABLE) else 1 for device in earlier)
    partition = [other for other in gpus if other.device == gpu.device].index(gpu)
    return f"/dev/dri/renderD{_FIRST_RENDER_NODE + kept + partition}"


def unknown_numbers(cause: str) -> UserError:
    fix = "Run this on the node, with AMD's driver loaded. Or capture it with an hwloc that has the RSMI plugin."
    return UserError(f"ROCm's numbers for the GPUs are not known: {cause}", fix)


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
    if not gpus[0].adapter:
        found.append("No network adapter is known, so UCX_NET_DEVICES is not set.")
    elif not gpus[0].adapter.rdma:
        found.append("No RDMA adapter is known, so UCX_NET_DEVICES names interfaces, over which UCX uses TCP.")
    return Warnings(found)


def _in_rocms_order(devices: List[Device]) -> List[Device]:
    """A device for each GPU. ROCm goes by the order in which the kernel found them, and not by that of PCI."""
    for pattern in _ROCM_NAMES:
        named = sorted((n, place) for place, device in enumerate(devices) for n in _numbers(device, pattern))
        if len({place for _, place in named}) == len(devices) and [n for n, _ in named] == list(range(len(named))):
            return [devices[place] for _, place in named]
    if any(device.pci_id.startswith(_PARTITIONABLE) for device in devices):
        raise unknown_numbers("each of these devices can be several GPUs, and the topology does not say how many")
    renders = {device: _numbers(device, r"renderD(\d+)") for device in devices}
    if all(renders.values()):
        return sorted(devices, key=renders.__getitem__)
    if len({(device.cpus, device.pci_id) for device in devices}) > 1:
        raise unknown_numbers("no driver names them in the topology")
    return devices


def _numbers(device: Device, pattern: str) -> List[int]:
    return [int(match.group(1)) for match in (re.fullmatch(pattern, name) for name in device.names) if match]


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
