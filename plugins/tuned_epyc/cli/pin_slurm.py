"""The formats of `pin` that describe a whole node to Slurm."""

import argparse
import os
from typing import List, Tuple

from tuned_epyc.cli import options
from tuned_epyc.errors import UserError, Warnings, one_line
from tuned_epyc.host import gpus as drivers
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import gres_conf, slurm_conf
from tuned_epyc.jobs.slurm_conf import SocketKind
from tuned_epyc.machine import gpus
from tuned_epyc.machine.gpus import Gpu
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning.plan import Plan

FORMATS = ("slurm", "gres")


def text(args: argparse.Namespace, plan: Plan, now: Topology) -> Tuple[str, Warnings]:
    """`now` has the devices whose drivers loaded after the plan was made, and the caches that slurmd sees."""
    here = args.topology is None
    name = os.uname().nodename.partition(".")[0] if here else ""
    configured = slurm_conf.parameters(Host(), name) if here else slurm_conf.Parameters()
    kind = SocketKind(args.slurm_socket or configured.socket)
    topology = now if plan.settings.ccx_map or (args.format == "gres" and here) else plan.topology
    if args.format == "gres":
        return gres_conf.lines(topology, name, kind, gpus.required(_gpus(topology, here)))
    # Slurm before 25.11 refuses a file with Parameters, so the line has it only if it had it before, or on request.
    per_node = args.slurm_per_node or "_as_socket" in configured.node.lower()
    parameters = slurm_conf.with_socket(configured.node, kind) if per_node else configured.node
    counted = configured._replace(node=parameters).socket
    other = f"With {counted}_as_socket in slurm.conf, slurmd will count other sockets. Take it out."
    try:
        count = len(gpus.computing(_gpus(now, here)))
        about_gpus = "Gres needs GresTypes=gpu in slurm.conf, and the gres.conf of --format gres." if count else None
    except UserError as error:
        count, about_gpus = 0, f"The line has no Gres: {one_line(error)}"
    topology = options.without_made_up_memory(topology, args.topology)
    line = slurm_conf.node_line(topology, name or "DEFAULT", kind, plan.reserved, parameters, count)
    return line, Warnings(None if counted in (kind, SocketKind.PACKAGE) else other, about_gpus)


def _gpus(topology: Topology, here: bool) -> List[Gpu]:
    if here and drivers.hides_some(Host()):
        raise UserError("this process may see only some of the node's GPUs", "Run it outside any job or container.")
    return drivers.listed(Host(), topology) if here else gpus.of(topology)
