"""Reads from slurm.conf what slurmd counts as a socket on one node."""

import os
import re
from typing import Dict, Iterator, NamedTuple, Optional

from tuned_epyc.host.system import Host

_CONFIGLESS = "/run/slurm/conf/slurm.conf"  # In configless mode, slurmd keeps the controller's file here.
_INCLUDE_DEPTH = 5


class Parameters(NamedTuple):
    cluster: str = ""  # SlurmdParameters, which applies to every node.
    node: str = ""  # Parameters on the node's own line, which Slurm has from 25.11.

    @property
    def socket(self) -> str:
        """If both kinds are set, slurmd takes the L3."""
        text = ",".join(self).lower()
        return next((kind for kind in ("l3cache", "numa_node") if f"{kind}_as_socket" in text), "package")


def parameters(host: Host, name: str) -> Parameters:
    path = os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")
    cluster = default = ""
    own: Optional[str] = None
    for line in _lines(host, path if host.get(path) else _CONFIGLESS, _INCLUDE_DEPTH):
        cluster = line.get("slurmdparameters", cluster)
        if line.get("nodename", "").upper() == "DEFAULT":
            default = line.get("parameters", default)
        elif "nodename" in line and any(_lists(line.get(key, ""), name) for key in ("nodename", "nodehostname")):
            own = line.get("parameters", default)
    return Parameters(cluster, default if own is None else own)


def _lines(host: Host, path: str, depth: int) -> Iterator[Dict[str, str]]:
    """The keys and values of each line, with those of included files in their place."""
    text = re.sub(r"\\\s*\n", "", re.sub(r"#.*", "", host.get(path) or ""))
    for line in text.splitlines():
        included = re.match(r"\s*include\s+(\S+)", line, re.I)
        if included and depth:
            yield from _lines(host, os.path.join(os.path.dirname(path), included.group(1)), depth - 1)
        yield {key.lower(): value.strip('"') for key, value in re.findall(r'(\w+)\s*=\s*("[^"]*"|\S+)', line)}


def _lists(hostlist: str, name: str) -> bool:
    """Whether a list such as `n[01-16,20],rack[1-2]gpu[1-4]` has the name."""
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,\[])+", hostlist):
        pieces = re.split(r"\[([^\]]*)\]", entry)
        match = re.fullmatch("([0-9]+)".join(map(re.escape, pieces[::2])), name)
        if match and all(map(_in_ranges, pieces[1::2], match.groups())):
            return True
    return False


def _in_ranges(ranges: str, digits: str) -> bool:
    number = int(digits)
    return any(
        int(low) <= number <= int(high or low) and digits == str(number).zfill(len(low))
        for low, high in re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges)
    )
