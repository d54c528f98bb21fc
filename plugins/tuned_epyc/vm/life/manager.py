"""What libvirt and Proxmox each offer for changing the guests that they define."""

from typing import Dict, Iterator, Mapping, Optional

from tuned_epyc.errors import NO_WARNINGS, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm.changes import Source

Parts = Mapping[str, Optional[str]]  # From the name of a part of a definition to its text, or None if it is absent.


class Manager:
    def __init__(self, host: Host, plan: Plan) -> None:
        self.host, self.plan = host, plan

    def keys(self) -> Dict[str, str]:
        """From the name of each defined guest to the key by which the other methods know it."""
        raise NotImplementedError

    def source(self, key: str) -> Source:
        raise NotImplementedError

    def identity(self, source: Source) -> str:
        """Tells the guest from a deleted one that had the same key."""
        return source.key

    def is_running(self, key: str) -> bool:
        raise NotImplementedError

    def is_arriving(self, key: str) -> bool:
        """Whether the guest runs, and a migration or another task has yet to hand it over."""
        raise NotImplementedError

    def change(self, source: Source, text: str, live: Optional[Domain]) -> None:
        """Replaces the definition in one step, and gives the running guest the pins of `live`. It refuses a
        definition that somebody has changed since `source` was read."""
        raise NotImplementedError

    def released(self, text: str) -> str:
        """The definition without what adoption has added."""
        raise NotImplementedError

    def parts(self, text: str) -> Parts:
        """Divides a definition into the parts that can be put back one by one."""
        raise NotImplementedError

    def with_parts(self, text: str, parts: Parts) -> str:
        raise NotImplementedError

    def is_placement(self, part: str) -> bool:
        """Our hooks on other hosts change these parts too, so they count as ours whatever they hold."""
        raise NotImplementedError

    def has(self, now: Optional[str], written: Optional[str]) -> bool:
        """Whether a part still holds what we wrote."""
        return now == written

    def put_back(self, now: Optional[str], original: Optional[str], written: Optional[str]) -> Optional[str]:
        """The part without our change."""
        return original

    def flaws(self, text: str) -> Iterator[str]:
        """Why the parts of a definition do not go together."""
        raise NotImplementedError

    def warnings(self) -> Warnings:
        """What adoption cannot do on this host."""
        return NO_WARNINGS
