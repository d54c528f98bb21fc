"""`pin --format slurm`: the line for slurm.conf that describes a whole node."""

import argparse
import os

from tuned_epyc.cli import options
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import slurm, slurm_conf
from tuned_epyc.planning.plan import Plan


def text(args: argparse.Namespace, plan: Plan) -> str:
    here = args.topology is None
    name = os.uname().nodename.partition(".")[0] if here else "DEFAULT"
    configured = slurm_conf.parameters(Host(), name) if here else slurm_conf.Parameters()
    kind = args.slurm_socket or configured.socket
    # Slurm before 25.11 refuses a file with Parameters, so the line has it only if it had it before, or on request.
    per_node = args.slurm_per_node or "_as_socket" in configured.node.lower()
    parameters = slurm.with_socket(configured.node, kind) if per_node else configured.node
    counted = configured._replace(node=parameters).socket
    if counted not in (kind, "package"):
        options.warn([f"With {counted}_as_socket in slurm.conf, slurmd will count other sockets. Take it out."])
    # slurmd sees the caches that the kernel reports, not those of ccx_map.
    topology = options.topology_from(args) if plan.settings.ccx_map else plan.topology
    topology = options.without_made_up_memory(topology, args.topology)
    return slurm.node_line(topology, name, kind, plan.reserved, parameters)
