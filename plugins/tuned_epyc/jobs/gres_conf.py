"""Writes a node's lines for Slurm's gres.conf."""

from typing import List, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import union
from tuned_epyc.errors import Warnings
from tuned_epyc.jobs import slurm_conf
from tuned_epyc.jobs.layout import logical
from tuned_epyc.jobs.slurm_conf import SocketKind
from tuned_epyc.machine import gpus
from tuned_epyc.machine.gpus import Gpu
from tuned_epyc.machine.model import Topology


def lines(topology: Topology, name: str, kind: SocketKind, found: Sequence[Gpu]) -> Tuple[str, Warnings]:
    """Without a name, the lines hold for any node that reads the file.

    Slurm numbers cores, not threads, in hwloc's order. From 24.11 it drains a node whose Cores end inside a socket.
    """
    cores, sockets = logical(topology, topology.cores, topology.online), slurm_conf.sockets(topology, kind)
    rows: List[str] = []
    is_widened = False
    for gpu in found:
        near = union(socket for socket in sockets if socket & gpu.device.cpus)
        is_widened |= near != gpu.device.cpus
        numbers = cpulist.to_text(number for number, core in enumerate(cores) if core <= near)
        words = [f"NodeName={name}"] if name else []
        rows.append(
            " ".join([*words, "Name=gpu", f"File={gpu.file or gpus.usual_file(gpu, found)}", f"Cores={numbers}"])
        )
    assumed = "No driver names the device files, so they are the usual ones. Run this on the node to be sure of them."
    widened = (
        "Slurm takes only whole sockets as a GPU's cores. `--slurm-socket numa_node` would let it keep jobs nearer."
    )
    is_assumed = not all(gpu.file for gpu in found)
    text = "\n".join([f"# {assumed}"] * is_assumed + rows)
    return text, Warnings(assumed if is_assumed else None, widened if is_widened else None)
