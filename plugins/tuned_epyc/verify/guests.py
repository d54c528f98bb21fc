"""Checks the guests that `vm --apply` has adopted, and that containers keep off the guests' CCXs."""

import os
from typing import Iterator, List, Sequence

from tuned_epyc.cpulist import union
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import hookscripts, proxmox_guests, stored
from tuned_epyc.hypervisors.domain import Domain, HypervisorName
from tuned_epyc.hypervisors.proxmox_conf import Conf
from tuned_epyc.message import Name, say
from tuned_epyc.owners import adopted, containers, guests, snapshot
from tuned_epyc.owners.threads import Thread, container_of
from tuned_epyc.reconciler.concerns.guests import HOOK
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, Check, none_of, unavailable

_APART = say("adopted guests share no core with another owner")


def checks(context: Context) -> List[Check]:
    host, plan = context.host, context.plan
    if not host.is_root():
        has_guests = host.exists(HOOK) or stored.is_proxmox_node(host)
        return [unavailable("guests.overlap", _APART, say("only root can read the guests"))] if has_guests else []
    defined, unread = stored.guests(host, plan.topology)
    own = [versions for versions in guests.by_name(defined).values() if versions[-1].is_adopted]
    found = [*_adopted(context, own, defined)] if own else []
    if unread and (own or host.exists(HOOK)):
        fix = say("Mend the file. Until then, verify cannot see whether that guest overlaps another.")
        found.append(none_of("guests.files", say("every guest's file can be read"), unread, fix, ADVICE))
    return [*found, *_containers(context, defined)]


def _adopted(context: Context, own: List[List[Domain]], defined: Sequence[Domain]) -> Iterator[Check]:
    topology = context.plan.topology
    overlaps = adopted.overlaps(context.plan, context.workloads.ready, [each for v in own for each in v], defined)
    fix = say("Run `epyc-tune vm --defined NAME --keep-shape --apply`. To make room, see `epyc-tune vm --defragment`.")
    yield none_of("guests.overlap", _APART, overlaps, fix)
    expected = say("each vCPU of an adopted guest has a CPU, beside its memory")
    misfits = []
    for each in (each for versions in own for each in versions if each.is_pinned(topology)):
        texts = [*adopted.misfits(topology, each), *(_strays(context.host, each) if each.running else ())]
        misfits += [say("{}: {}", Name(each.name), text) for text in texts]
    misfits += [say("{}: it is not pinned", Name(v[-1].name)) for v in own if not v[-1].is_pinned(topology)]
    yield none_of("guests.placement", expected, list(dict.fromkeys(misfits)), fix)
    waiting = [say("{} does not run as it is defined", Name(v[0].name)) for v in own if _waits(v[0], v[-1])]
    restart = say("Shut the guest down, and start it. A reboot from inside is not enough.")
    yield none_of("guests.restart", say("no change of an adopted guest waits"), waiting, restart, ADVICE)
    vmids = [versions[0].name for versions in own if versions[0].hypervisor == HypervisorName.PROXMOX]
    if vmids:
        lost = [line for vmid in vmids for line in _about_hookscript(context.host, vmid)]
        expected = say("the guests name our hookscript, and every node has it")
        yield none_of("guests.hookscript", expected, lost, say("Run `epyc-tune vm --all --keep-shape --apply`."))


def _waits(now: Domain, later: Domain) -> bool:
    return (now.allowed, now.set_at_start) != (later.allowed, later.set_at_start)


def _strays(host: Host, domain: Domain) -> Iterator[str]:
    """The files say where a running guest belongs. This asks the kernel."""
    of_libvirt = host.get(f"{stored.LIBVIRT_RUNNING}/{domain.name}.pid") or "0"
    pid = int(of_libvirt) if domain.hypervisor == HypervisorName.LIBVIRT else proxmox_guests.pid_of(host, domain.name)
    masks = ((vcpu, host.affinity(tid)) for tid, vcpu in tasks.vcpus(host, pid).items() if vcpu < len(domain.allowed))
    cpus = union(mask - domain.allowed[vcpu] for vcpu, mask in masks)
    if cpus:
        yield say("its vCPU threads may use CPUs {}, against their pins", cpus)


def _about_hookscript(host: Host, vmid: str) -> Iterator[str]:
    """A node may lack the script once a lone node has formed a cluster, or a storage has been taken away."""
    path = f"{stored.PROXMOX}/{vmid}.conf"
    volume = Conf(host.read(path), path).values.get("hookscript", "")
    script = hookscripts.wanted(host, volume)
    if not hookscripts.is_ours(volume):
        yield from [say("{} does not name our hookscript", Name(vmid))] if script else []
    elif not (script and script.volume == volume and os.access(host.path(script.path), os.X_OK)):
        yield say("{} names a hookscript that a node may lack", Name(vmid))


def _containers(context: Context, defined: Sequence[Domain]) -> Iterator[Check]:
    closed = containers.closed_cpus(context.plan, defined) & context.plan.isolated

    def is_intruder(thread: Thread) -> bool:
        cgroup = thread.cgroup
        is_inside = cgroups.top_of(cgroup) == containers.PROXMOX or containers.is_system_container(cgroup)
        return not thread.workload and not thread.mask.isdisjoint(closed) and (is_inside or bool(container_of(cgroup)))

    if closed:
        found = snapshot.confirmed(
            context.host, context.workloads.ready, context.plan.isolated, context.seen, is_intruder
        )
        lines = {each.cgroup: say("{} may use CPUs {}", each, each.mask & closed) for each in reversed(found)}
        fix = say(
            "Run `epyc-tune apply`. Give a container that names its own CPUs those of `epyc-tune cpus housekeeping`."
        )
        yield none_of("guests.containers", say("no container in a guest's CCX"), list(lines.values()), fix)
