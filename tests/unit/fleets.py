"""Reports of made-up nodes, built from the product's own parts, each with noise and perhaps with a fault."""

import json
import random
import re

from fake_meter import measured
from planner import lstopo
from tuned_epyc import stored_json
from tuned_epyc.host.pcie import Link
from tuned_epyc.machine import hwloc
from tuned_epyc.measure import peers
from tuned_epyc.planning import plan, stored
from tuned_epyc.units import GIB
from tuned_epyc.verify import output
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, Check
from tuned_epyc.verify.report import archive
from tuned_epyc.verify.report.machine import Dimm, Hardware
from tuned_epyc.verify.run import Result

NIC, GPU = "0000:41:00.0", "0000:c3:00.0"
PROCESSOR = {"CPUModel": "AMD EPYC 9654 96-Core Processor", "CPUFamilyNumber": 25, "CPUModelNumber": 17}
SERVER = {"DMIProductName": "R7625", "DMIBIOSVersion": "1.14.1"}
DEVICES = f"""<object type="PCIDev" pci_busid="{NIC}" pci_type="0207 [15b3:1021] [15b3:0055] 00" \
pci_link_speed="63.015385"/>
<object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[c2-c3]" pci_busid="0000:c1:00.0" \
pci_type="0604 [1022:14a0] [0000:0000] 00" pci_link_speed="31.507693">
<object type="PCIDev" pci_busid="{GPU}" pci_type="0380 [1002:740f] [1002:0c34] 00" pci_link_speed="31.507692"/>
</object>
"""


def capture(ccxs=8, cores=2, nps=4, threads=2):
    """Counts are per socket and per CCX."""
    xml = lstopo(f"pack:2 group:{nps} [numa(memory={384 * GIB // nps})] l3:{ccxs // nps} core:{cores} pu:{threads}")
    for kind, facts in (("Machine", SERVER), ("Package", PROCESSOR)):
        info = "".join(f'\n<info name="{name}" value="{value}"/>' for name, value in facts.items())
        xml = re.sub(f'<object type="{kind}"[^>]*>', lambda match, info=info: match.group() + info, xml)
    head, _, tail = xml.rpartition("</object>")
    return f"{head}{DEVICES}</object>{tail}"


def members(xml):
    """A healthy node's report. Each JSON member is data, and not yet text."""
    topology = hwloc.from_export(xml, "")
    made = plan.from_entries(topology, "epyc-hpc", [])
    checks = [Check(f"sysctl.vm.key{number}", PASSED, "1", "1") for number in range(60)]
    checks += [Check("firmware.checklist", ADVICE, "", ""), Check("irq.affinity", PASSED, "", "")]
    hardware = Hardware(["0xa101148"], [Dimm(32 * GIB, 2, 4800)] * 24, [Link(NIC, 16, 16), Link(GPU, 16, 16)])
    summary = {"schema_version": 1, "profile": "epyc-hpc", "irqs": 900, "cgroup_v1": False}
    return {
        archive.TOPOLOGY: xml,
        archive.SUMMARY: {**summary, "versions": {"kernel": "6.12.0"}, "arguments": ["iommu=pt", "quiet"]},
        archive.HARDWARE: stored_json.plain(hardware),
        archive.PLAN: stored.to_json(made),
        archive.VERIFY: output.to_json(Result(["epyc-hpc"], made, checks)),
        archive.MEASUREMENT: peers.to_json(measured(topology._replace(devices=()))),
    }


def node(healthy, seed, noise=0.02):
    """Every measured figure gets normal noise. A node's memory, its pressure and its placeholders vary too."""
    chance, found = random.Random(seed), json.loads(json.dumps(healthy))
    data = found[archive.MEASUREMENT]
    for entry in (*data["bandwidth"], *data["latency"], *data["clocks"], data["core_to_core"]):
        entry.update({k: v * chance.gauss(1, noise) for k, v in entry.items() if re.search("(_s|ns|hz)$", k)})
    found[archive.TOPOLOGY] = re.sub(
        r'(?<=local_memory=")\d+',
        lambda size: str(int(size.group()) - chance.randrange(GIB // 2)),
        found[archive.TOPOLOGY],
    )
    found[archive.PLAN]["settings"]["nic"] = f"name{chance.randrange(1, 5)}"
    found[archive.VERIFY]["checks"].append({"id": "memory.pressure", "status": chance.choice([PASSED, ADVICE])})
    return found


def save(path, found):
    texts = {name: data if isinstance(data, str) else json.dumps(data, indent=2) for name, data in found.items()}
    path.write_bytes(archive.pack(texts))
    return path


def _in_xml(old, new):
    return lambda found: found.update({archive.TOPOLOGY: re.sub(old, new, found[archive.TOPOLOGY], count=1)})


def _set(member, *way, to):
    def change(found):
        inner = found[member]
        for key in way[:-1]:
            inner = inner[key]
        inner[way[-1]] = to(inner[way[-1]]) if callable(to) else to

    return change


# What `compare` must say, and the fault that it is about.
FAULTS = {
    "memory of node 0": _in_xml(r'local_memory="\d+"', f'local_memory="{64 * GIB}"'),
    "DIMMs": _set(archive.HARDWARE, "dimms", to=lambda dimms: dimms[1:]),
    "DIMM rank": _set(archive.HARDWARE, "dimms", 5, "rank", to=1),
    "DIMM speed in MT/s": _set(archive.HARDWARE, "dimms", 5, "speed", to=4400),
    f"PCIe link of {NIC}": _in_xml("63.015385", "7.876923"),
    f"PCIe link of {GPU}": _in_xml("31.507693", "15.753846"),
    f"PCIe width of {GPU}": _set(archive.HARDWARE, "links", 1, "width", to=8),
    f"device at {NIC}": _in_xml(f'<object type="PCIDev" pci_busid="{NIC}".*', ""),
    "measurement": _set(archive.MEASUREMENT, "faults", to=["In measuring CCX 3, read gave a wrong result."]),
    "BIOS": _in_xml("1.14.1", "1.9.2"),
    "microcode": _set(archive.HARDWARE, "microcode", to=["0xa101144"]),
    "kernel": _set(archive.SUMMARY, "versions", "kernel", to="6.1.0"),
    "kernel argument iommu": _set(archive.SUMMARY, "arguments", to=["quiet"]),
    "kernel argument mitigations": _set(archive.SUMMARY, "arguments", to=["iommu=pt", "quiet", "mitigations=off"]),
    "profile": _set(archive.SUMMARY, "profile", to="epyc-eda"),
    "setting boost": _set(archive.PLAN, "settings", "boost", to="off"),
    "check irq.affinity": _set(archive.VERIFY, "checks", 61, "status", to=FAILED),
    "triad bandwidth of CCX 3": _set(archive.MEASUREMENT, "bandwidth", 3, "triad_bytes_per_s", to=lambda v: v * 0.8),
    "triad bandwidth of the machine": _set(
        archive.MEASUREMENT, "bandwidth", -1, "triad_bytes_per_s", to=lambda v: v * 0.8
    ),
    "memory latency of node 0": _set(archive.MEASUREMENT, "latency", 0, "ns", to=lambda v: v * 1.25),
    "clock of CCX 1": _set(archive.MEASUREMENT, "clocks", 1, "hz", to=lambda v: v * 0.8),
    "core-to-core latency between sockets": _set(archive.MEASUREMENT, "core_to_core", "between_sockets_ns", to=300),
}
