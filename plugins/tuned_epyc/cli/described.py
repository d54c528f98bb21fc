"""Removes the values that hwloc invents for a synthetic description given to --topology."""

import os
from typing import Optional

from tuned_epyc.machine.model import Topology


def without_made_up_memory(topology: Topology, source: Optional[str]) -> Topology:
    """Marks memory as unknown when the description gives no size, since hwloc then reports 1 GB on each node."""
    if source is None or os.path.exists(source) or "memory" in source.lower():
        return topology
    return topology._replace(nodes=tuple(node._replace(memory=None) for node in topology.nodes))
