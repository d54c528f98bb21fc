"""Completes a guest's wishes from the host's settings and the guest's own file, and refuses those that clash."""

from typing import Optional

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError, located, quoted
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.wishes import NONE, Mode, Wishes
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.request import Request


def defaults(plan: Plan, old: Optional[Domain] = None, is_in_place: bool = True) -> Wishes:
    """What holds unless an option or a key of --guest says otherwise. `old` is the guest that is being retuned.

    `is_in_place` says that the guest's own file is edited, which may keep its schedulers and its encryption. A file
    in another format has to be told of both.
    """
    page = plan.hugepages.page_bytes if plan.hugepages else None
    sev = plan.settings.sev
    if old is None:
        return NONE._replace(sev=sev, page_size=page)
    is_kept = is_in_place and hypervisors.named(old.hypervisor).keeps_own_settings
    if old.wishes.sev.protects_more_than(sev):
        sev = Sev.OFF if is_kept else old.wishes.sev
    return old.wishes._replace(
        realtime=old.wishes.realtime or bool(old.realtime_vcpus and not is_kept),
        sev=sev,
        page_size=page or old.page_bytes,
        dies=old.wishes.dies and not old.would_count_dies,
    )


def settled(topology: Topology, request: Request, old: Optional[Domain] = None) -> Request:
    wishes = request.wishes
    # A domain may have made its vCPUs real-time by itself. They stay so, unless --realtime off undoes our own setting.
    is_realtime = wishes.realtime or bool(old and old.realtime_vcpus and not old.wishes.realtime)
    if is_realtime and wishes.threads is None:
        wishes = wishes._replace(threads=1)
    sev = wishes.sev
    if old and sev == Sev.OFF and hypervisors.named(old.hypervisor).keeps_own_settings:
        sev = old.wishes.sev
    if sev == Sev.SNP:  # Private memory comes from guest_memfd, which has no huge pages.
        wishes = wishes._replace(page_size=None)
    with located(f"the guest {quoted(request.name)}"):
        _check_mode(wishes, is_realtime)
        _check_host(topology, request.vcpus, wishes)
    return request._replace(wishes=wishes)


def check_kept(topology: Topology, domain: Domain) -> None:
    """For a guest that keeps its shape, and may have new wishes about where it runs."""
    _check_mode(domain.wishes, bool(domain.wishes.realtime or domain.realtime_vcpus))
    _check_host(topology, len(domain.allowed), domain.wishes._replace(sev=Sev.OFF))


def _check_mode(wishes: Wishes, is_realtime: bool) -> None:
    if is_realtime and wishes.mode != Mode.PINNED:
        problem = f"in the {wishes.mode} mode, real-time vCPUs could keep each other off a CPU for good"
        raise UserError(problem, "Use --mode pinned, or take the real-time scheduler out of the guest.")
    if wishes.is_shared and (wishes.threads or wishes.exclusive_l3):
        problem = f"a shared guest cannot have {'cores' if wishes.threads else 'an L3'} of its own"
        raise UserError(problem, "Use --mode pinned, or --threads auto and --exclusive-l3 off.")


def _check_host(topology: Topology, vcpus: int, wishes: Wishes) -> None:
    nodes = {zone.id for zone in zones_of(topology)}
    if wishes.node - nodes:
        problem = f"the host has no node {cpulist.to_text(wishes.node - nodes)} with both CPUs and memory"
        raise UserError(problem, f"Choose from {cpulist.to_text(nodes)}, or give --node any.")
    if (wishes.threads or 1) > topology.threads_per_core:
        raise UserError("the host has no SMT, so a core has one thread", "Use --threads 1, or turn SMT on.")
    if vcpus % (wishes.threads or 1):
        problem = f"{units.count(vcpus, 'vCPU')} cannot fill cores of {wishes.threads} threads"
        raise UserError(problem, "Use an even count, or --threads 1.")
    lacking = generations.lacks_sev(topology.processor, wishes.sev)
    if lacking:
        raise UserError(lacking, "Choose a mode that it has, with --sev or the sev setting.")
