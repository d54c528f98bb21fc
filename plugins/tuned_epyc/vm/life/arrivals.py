"""Places an adopted guest again, with its shape kept, when it arrives or has started."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist, files
from tuned_epyc.bridge import published
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import quoted
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import libvirt_xml, stored
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.keeper import service
from tuned_epyc.owners import adopted, guests, table
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import kept_shape, memory
from tuned_epyc.vm.formats import hypervisors, libvirt_marks, libvirt_placement
from tuned_epyc.vm.life import applying, originals
from tuned_epyc.vm.life.manager import Manager
from tuned_epyc.vm.pool import Others, Pool, pool_for
from tuned_epyc.workloads import record
from tuned_epyc.workloads.model import pages_by_node


class _Room(NamedTuple):
    pool: Pool
    last_resorts: List[CpuSet]  # The cores of guests that are shut off, and then those of any guest that can share.


def plan_in_force(host: Host) -> Optional[Plan]:
    """None without a profile of ours. The keeper's copy serves while TuneD is stopped."""
    plan = published.read_plan(host) or published.read_plan(host, service.PLAN)
    return plan.once_booted() if plan else None


def _room(host: Host, plan: Plan, defined: Sequence[Domain], own: Sequence[Domain]) -> _Room:
    workloads, topology = record.read(host), plan.topology
    beside = Others(table.firm(table.live(host, plan, workloads)), pages_by_node(None, workloads))
    others = [each for each in defined if each.name != own[0].name and not each.is_container]
    busy = [each for each in others if each.running]
    promised = [each for each in busy if each.realtime_vcpus or each.wishes.exclusive_l3]
    everyones = topology.online - plan.reserved - table.held(table.of_workloads(workloads))
    taken = (table.held(guests.added(plan, owners, some)) for owners, some in ((beside.owners, busy), ([], promised)))
    return _Room(pool_for(plan, defined, host, own, beside), [everyones - cpus for cpus in taken] + [everyones])


def _told(plan: Plan, old: Domain, new: Domain, what: str) -> List[str]:
    move = (
        f"{quoted(new.name)}: {what} on CPUs {cpulist.to_text(new.cpus)}, and not {cpulist.to_text(old.cpus) or 'any'}"
    )
    misfits = [f"{quoted(new.name)}: nothing fits, so {text}" for text in adopted.misfits(plan.topology, new)]
    return ([move] if old.cpus != new.cpus else []) + misfits


def arrive(host: Host, plan: Plan, xml: str, is_restored: bool) -> Tuple[str, List[str]]:
    """The XML with which libvirt is to start a guest that migrates here or is restored, and lines for the log. The XML
    is empty for a guest that is not adopted. This reads only files, since a hook must not call libvirt."""
    guest = memory.with_page_size(plan, host, libvirt_xml.parse(xml, "the arriving domain"))
    with files.locked(host.path(stored.ARRIVALS + ".lock")):
        host.remove(f"{stored.ARRIVALS}/{guest.name}.xml")  # An earlier try may have left this.
        defined, _ = stored.guests(host, plan.topology)
        own = [each for each in defined if each.name == guest.name]
        # A saved state can be older than --apply or --undo, so the definition decides if there is one.
        if any(each.running for each in own) or not (own[0] if own and is_restored else guest).is_adopted:
            return "", []
        if own and is_restored and own[0].view == guest.view and own[0].realtime_vcpus == guest.realtime_vcpus:
            guest = guest._replace(wishes=own[0].wishes._replace(sev=guest.wishes.sev))
        homes = [each.cpus for each in [*own, guest] if each.is_pinned(plan.topology)] or [cpulist.NO_CPUS]
        pool, last_resorts = _room(host, plan, defined, [guest])
        new = kept_shape.best(pool, guest, homes) or kept_shape.squeezed(pool, guest, last_resorts)
        text = libvirt_placement.moved(libvirt_marks.with_adoption(xml, True), new, has_state=True)
        host.save(f"{stored.ARRIVALS}/{guest.name}.xml", text, 0o600)  # It may hold the console's password.
    return text, _told(plan, guest, new, "arrives")


def settle(manager: Manager, key: str) -> List[str]:
    """Moves a guest that has started on taken cores, and gives its definition the place that it runs on."""
    host, plan = manager.host, manager.plan
    while manager.is_arriving(key):
        host.sleep(2)
    with applying.locked(host):
        if not manager.is_running(key):  # A migration has failed, or the guest has stopped again.
            return []
        source = manager.source(key)
        if source.running is None or not source.domain.is_adopted or not source.running.is_pinned(plan.topology):
            return []
        now, saved = (memory.with_page_size(plan, host, each) for each in (source.running, source.domain))
        room = _room(host, plan, stored.guests(host, plan.topology)[0], [now, saved])
        live = now if _is_settled(room.pool, now) else _repinned(room, now)
        later = _next_start(room, saved, live) if source.stored else saved
        text = source.stored
        if later != saved:
            text = hypervisors.named(saved.hypervisor).moved(text, later, plan.topology)
            if originals.read(manager, source):
                originals.save(manager, source, text)
        if (live, later) != (now, saved):
            manager.change(source, text, live if live != now else None)
    return _told(plan, now, live, "runs") + (_told(plan, saved, later, "will start") if later != saved else [])


def _is_settled(pool: Pool, domain: Domain) -> bool:
    is_here = domain.is_pinned(pool.topology) and domain.cpus <= pool.topology.online - pool.reserved
    return is_here and pool.has(pool.held_by(domain)) and not any(adopted.misfits(pool.topology, domain))


def _repinned(room: _Room, now: Domain) -> Domain:
    """A guest that is on free cores moves only to a proper place. So does one with real-time vCPUs, whose scheduler
    libvirt cannot change while it runs."""
    found = kept_shape.best(room.pool, now, [now.cpus], is_bound=True)
    is_free = now.cpus.isdisjoint(room.pool.reserved) and room.pool.has(room.pool.held_by(now))
    if found or is_free or now.realtime_vcpus:
        return found or now
    return kept_shape.squeezed(room.pool, now, room.last_resorts, is_bound=True)


def _next_start(room: _Room, saved: Domain, live: Domain) -> Domain:
    """Where nothing fits, the definition changes only if it could not start on this host at all."""
    pool = room.pool
    is_alike = (saved.view, saved.page_bytes, saved.wishes) == (live.view, live.page_bytes, live.wishes)
    if is_alike and _is_settled(pool, live):
        return saved._replace(
            allowed=live.allowed, emulator=live.emulator, emulator_pinned=live.emulator_pinned, banks=live.banks
        )
    found = kept_shape.best(pool, saved, [live.cpus, saved.cpus])
    nodes = {node for bank in saved.banks for node in bank.nodes}
    if found or (saved.cpus | saved.emulator <= pool.topology.online and nodes <= {zone.id for zone in pool.zones}):
        return found or saved
    return kept_shape.squeezed(pool, saved, room.last_resorts)
