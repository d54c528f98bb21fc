"""Reads the CPUs that an LXC container's file gives it, in Proxmox's form or in LXC's own."""

import itertools
import os
import re

from tuned_epyc import cpulist
from tuned_epyc.errors import located
from tuned_epyc.hypervisors import wishes
from tuned_epyc.hypervisors.domain import Bank, Domain, HypervisorName, Shape

_OWN_KEY = re.compile(r"(rootfs:|[ \t]*lxc\.[\w.]+[ \t]*[:=])")
_CPUS = re.compile(r"[ \t]*lxc\.cgroup2?\.cpuset\.cpus[ \t]*[:=](.*)")


def is_container(text: str) -> bool:
    return any(map(_OWN_KEY.match, text.splitlines()))


def parse(text: str, source: str) -> Domain:
    """A container's memory is a limit and no reservation, so it counts as none."""
    # Proxmox keeps snapshots in further sections.
    lines = itertools.takewhile(lambda line: not line.startswith("["), text.splitlines())
    lists = [match[1].strip() for match in map(_CPUS.match, lines) if match]
    with located(source):
        cpus = cpulist.parse("".join(lists[-1:]))
    folder, name = os.path.split(os.path.abspath(source))
    return Domain(
        hypervisor=HypervisorName.PROXMOX,
        name=os.path.basename(folder) if name == "config" else re.sub(r"(?<=.)\.conf$", "", name),
        memory=0,
        allowed=(cpus,),
        shape=Shape(1, 1, 1, 1),
        banks=(Bank(frozenset([0]), 0, frozenset()),),
        devices=(),
        wishes=wishes.NONE,
        is_container=True,
    )
