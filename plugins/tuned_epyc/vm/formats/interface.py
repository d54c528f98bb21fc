"""What every hypervisor offers, and how they differ. No other code asks which hypervisor it is dealing with."""

from typing import List, Mapping, NamedTuple, Optional, Sequence

from tuned_epyc.errors import NO_WARNINGS, Warnings
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.sev import Launch


class Result(NamedTuple):
    plan: Plan
    guests: List[Guest]
    others: List[Domain]  # The guests that are already defined.
    owners: Sequence[Owner]
    originals: Mapping[str, str] = {}  # By name: each file that is retuned, if it is in the format that is written.
    launches: Mapping[Sev, Launch] = {}  # For each mode that the guests use, if the hypervisor needs them.


class Hypervisor:
    """By itself, this class stands for KVM in general, which the text, JSON and SVG formats describe."""

    suffix: Optional[str] = None  # Of a guest's file, or None if the guests get no files of their own.
    file_mode = 0o644
    configures_host = False  # Its output has settings for the host, and so is of use without any guest.
    shares_host_with_libvirt = True  # New guests must keep off the guests that libvirt has defined.
    pins_each_vcpu = True  # Otherwise one list of CPUs holds for all of a guest's threads.
    shows_topology = True  # It can show a guest its SMT siblings and L3 caches.
    keeps_own_settings = False  # A retune leaves the schedulers and the encryption that the guest's file has.
    needs_launch = False  # An encrypted guest's file holds the launch parameters of SEV.
    reports_launch = False  # The running host's libvirt is asked for those parameters, even without --connect.

    def documents(self, result: Result) -> List[str]:
        """With a `suffix`, the text of each guest's file."""
        raise NotImplementedError

    def moved(self, text: str, domain: Domain, topology: Topology) -> str:
        """The guest's file with the pins, the nodes and the marks of `domain`. What the guest sees stays the same."""
        raise NotImplementedError

    def warnings(self, topology: Topology, guest: Guest, original: Optional[str] = None) -> Warnings:
        """What the hypervisor cannot do for the guest, and what a retune changes in the `original` file."""
        if guest.whole_ccxs:
            return NO_WARNINGS
        fix = " A guest of whole CCXs sees that." if guest.wishes.dies and not guest.floating else ""
        seen = "QEMU's size for it, usually 16 MiB, and not the true size"
        return Warnings(f"the L3 is emulated, so the guest sees {seen}.{fix}")
