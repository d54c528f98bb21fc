"""A change of one defined guest, and when it takes effect."""

from collections import Counter
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.hypervisors import guest_files
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.vm import memory
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.words import Word


class Source(NamedTuple):
    """A guest's definition."""

    key: str  # Its file's path, or the UUID or VMID by which its hypervisor knows it.
    stored: str  # The definition as it is for the next start. It is empty for a transient guest.
    text: str  # What a retune edits: the same, with whatever adoption adds.
    domain: Domain
    running: Optional[Domain] = None


class When(Word):
    UNCHANGED = "unchanged"
    LIVE = "live"
    PARTLY_LIVE = "partly-live"  # The pins move at once, and the rest waits.
    NEXT_START = "next-start"


class Change(NamedTuple):
    source: Source
    text: str
    domain: Domain
    when: When
    live: Optional[Domain]  # Where the running guest goes at once, if it can.


def source_of(key: str, stored: str, text: str, versions: Sequence[Domain]) -> Source:
    """`versions` has the guest as it runs, and then as it will next start if that differs."""
    return Source(key, stored, text, versions[-1]._replace(running=False), versions[0] if versions[0].running else None)


def is_due(change: Change) -> bool:
    return change.text != change.source.stored or change.when in (When.LIVE, When.PARTLY_LIVE)


def change_to(topology: Topology, source: Source, text: str) -> Change:
    old, now = source.domain, source.running
    new = guest_files.parse(text, f"{old.name}.conf", topology)._replace(name=old.name)
    if now is None:
        return Change(source, text, new, When.UNCHANGED if text == source.stored else When.NEXT_START, None)
    if not can_repin(topology, now, new):
        return Change(source, text, new, When.NEXT_START, None)
    moves = (now.allowed, now.emulator) != (new.allowed, new.emulator)
    if _only_moves(topology, source, new, text) and now.set_at_start == new.set_at_start:
        return Change(source, text, new, When.LIVE if moves or text != source.stored else When.UNCHANGED, new)
    return Change(source, text, new, When.PARTLY_LIVE if moves else When.NEXT_START, new)


def _only_moves(topology: Topology, source: Source, new: Domain, text: str) -> bool:
    if text == source.text or source.domain.view != new.view or not new.is_pinned(topology):
        return text == source.text
    return hypervisors.named(new.hypervisor).moved(source.text, new, topology) == text


def can_repin(topology: Topology, now: Domain, new: Domain) -> bool:
    """Whether the running guest can take the new pins: it sees the same, and its memory stays in its nodes."""
    is_alike = (now.view, now.realtime_vcpus) == (new.view, new.realtime_vcpus)
    return is_alike and _nodes(topology, now) == _nodes(topology, new)


def _nodes(topology: Topology, domain: Domain) -> List[CpuSet]:
    everywhere = frozenset(zone.id for zone in zones_of(topology))
    return [memory.nodes_of(topology, domain, bank) or everywhere for bank in domain.banks]


def in_safe_order(made: Sequence[Change]) -> List[Change]:
    """A guest moves only after the others have left its new cores. Of guests that swap places, one has to go first."""
    waiting, ordered = list(made), []
    users = Counter(place for each in made for place in _places(each.source.domain))

    def is_clear(change: Change) -> bool:
        own, kinds = _places(change.source.domain), (False,) if change.domain.wishes.is_shared else (False, True)
        return not any(users[cpu, kind] > ((cpu, kind) in own) for cpu in change.domain.cpus for kind in kinds)

    while waiting:
        ordered.append(waiting.pop(next((n for n, each in enumerate(waiting) if is_clear(each)), 0)))
        users.subtract(_places(ordered[-1].source.domain))
    return ordered


def _places(domain: Domain) -> Set[Tuple[int, bool]]:
    """Each of the guest's CPUs, with whether it shares them."""
    return {(cpu, domain.wishes.is_shared) for cpu in domain.cpus}


def differences(topology: Topology, change: Change) -> Iterator[str]:
    """The main differences between the guest as it is now and its new definition."""
    before, after = (
        _summary(topology, each) for each in (change.source.running or change.source.domain, change.domain)
    )
    yield from (f"{what}: {before[what]} -> {after[what]}" for what in after if before[what] != after[what])


def _summary(topology: Topology, domain: Domain) -> Dict[str, str]:
    return {
        "CPUs": cpulist.to_text(domain.cpus) if domain.is_pinned(topology) else "any",
        "emulator": cpulist.to_text(domain.emulator) or "any",
        "nodes": cpulist.to_text(union(bank.nodes for bank in domain.banks)) or "any",
        "memory": f"{units.human_size(domain.memory)} in {units.exact_size(domain.page_bytes or 4 * units.KIB)} pages",
        "sees": f"{domain.shape.in_words}, {units.count(len(domain.banks), 'cell')}",
        "adopted": "yes" if domain.is_adopted else "no",
    }
