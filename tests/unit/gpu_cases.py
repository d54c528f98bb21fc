"""Made-up machines with cards in them, and the rules that every layout for GPUs must keep."""

import subprocess

from tuned_epyc.jobs import layout
from tuned_epyc.jobs.layout import Request

# Each is a PCI class and the ids of a vendor and a device.
H200, MI50, MI300 = "0302 [10de:2335]", "0380 [1002:66a1]", "1200 [1002:74a1]"
BMC, BUILT_IN = "0300 [1a03:2000]", "0300 [1002:13c0]"
INFINIBAND, ROCE, ETHERNET = "0207 [15b3:1021]", "0200 [15b3:101f]", "0200 [8086:1533]"


def capture(folder, description, *cards):
    """An hwloc file. A card is its NUMA node (None for unknown), its PCI bus, its model, and then its names."""
    path = folder / "cards.xml"
    text = subprocess.check_output(["lstopo-no-graphics", "-i", description, "--of", "xml"], encoding="utf-8")
    # The file is edited as text, since hwloc needs its own order of attributes.
    for node, bus, model, *names in cards:
        card = f'<object type="PCIDev" pci_busid="0000:{bus:02x}:00.0" pci_type="{model} [0000:0000] 00">'
        for name in names:
            kind = "3" if name.startswith("mlx") else "2" if model.startswith("02") else "1"
            card += f'<object type="OSDev" name="{name}" osdev_type="{kind}"/>'
        at = text.rindex("</object>" if node is None else f'<object type="NUMANode" os_index="{node}"')
        text = f"{text[:at]}{card}</object>{text[at:]}"
    path.write_text(text)
    return path


def check_gpu_layout(topology, pool, addresses, smt=False):
    made = layout.make(topology, pool, Request(smt=smt, ranks_per="gpu"))
    assert sorted(rank.gpu.device.address for rank in made.ranks) == sorted(addresses)
    assert made.cpus <= pool
    assert len({len(rank.places) for rank in made.ranks}) == 1
    cores = [core for rank in made.ranks for core in topology.cores if core & rank.cpus]
    assert len(cores) == len(set(cores))
    for rank in made.ranks:
        near = rank.gpu.device.cpus & pool
        assert rank.cpus <= near if near else "no core beside GPU" in " ".join(made.warnings)
    ccxs = [ccx for rank in made.ranks for ccx in rank.ccxs]
    assert (len(ccxs) > len(set(ccxs))) == any("divide a CCX" in text for text in made.warnings)
    homes = [rank.gpu.device.cpus & pool for rank in made.ranks]
    whole = [sum(ccx <= home for ccx in topology.ccxs_in(pool)) for home in homes]
    if all(home and count >= sum(other <= home for other in homes) for home, count in zip(homes, whole)):
        assert len(ccxs) == len(set(ccxs))
    return made
