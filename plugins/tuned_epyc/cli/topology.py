"""Show the sockets, NUMA nodes, CCXs and cores of a machine, and the devices near them."""

import argparse
import sys

from tuned_epyc.cli import options
from tuned_epyc.errors import EXIT_OK
from tuned_epyc.machine import stored
from tuned_epyc.planning.warnings import about_topology
from tuned_epyc.render import layout, svg, terminal, text

EXAMPLE = "epyc-tune topology --topology 'processor=milan pack:2 l3:4 core:8 pu:2' --format svg > machine.svg"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_topology(parser)
    options.add_format(parser, "text", "json", "svg")


def run(args: argparse.Namespace) -> int:
    topology = options.topology_from(args)
    if args.format == "json":
        options.print_json(stored.to_json(topology))
    elif args.format == "svg":
        print(svg.cpu_map(topology, [], notes=layout.device_rows(topology)))
    else:
        print(text.topology_report(topology, terminal.wants_colour(sys.stdout)))
    options.warn(about_topology(topology))
    return EXIT_OK
