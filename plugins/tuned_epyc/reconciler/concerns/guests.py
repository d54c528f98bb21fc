"""Installs our hook in libvirt, and keeps Proxmox's containers off the guests' CCXs."""

import os
from typing import Iterator, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.errors import Warnings
from tuned_epyc.host import cgroups
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import libvirt_xml, stored
from tuned_epyc.message import Name, counted, safe, say
from tuned_epyc.owners import containers
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns import slices
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want

HOOK = "/etc/libvirt/hooks/qemu.d/tuned-epyc"

_MARK = libvirt_xml.ADOPTED_NAMESPACE
_HOOK_TEXT = f"""#!/bin/sh
# Written by epyc-tune. It places a guest that `epyc-tune vm --apply` has adopted, and touches no other.
# A failure would stop the guest, so on any error this prints nothing and exits 0.
exec 2>/dev/null
xml=$(cat)
case $2 in migrate | restore | started) ;; *) exit 0 ;; esac
printf '%s\\n' "$xml" | grep -qs {_MARK} - "{stored.LIBVIRT}/$1.xml" || exit 0
placed=$(printf '%s\\n' "$xml" | timeout -s KILL 60 /usr/bin/epyc-tune hook libvirt "$2") && printf '%s' "$placed"
exit 0
"""
_PARENT = f"{cgroups.MOUNT}/{containers.PROXMOX}"


class HookKnob(Knob):
    """The hook outlasts a boot, since libvirt may start guests before the unit has run."""

    kind = "libvirt-hook"
    is_journaled = False

    def __str__(self) -> str:
        return safe(HOOK)

    def read(self, host: Host) -> Optional[str]:
        return host.read_exactly(HOOK) if os.access(host.path(HOOK), os.X_OK) else ""

    def write(self, host: Host, value: str) -> None:
        if not value:
            host.remove(HOOK)
            return
        host.save(HOOK, value, 0o755)
        for daemon in ("libvirtd", "virtqemud"):  # Each looks for hooks only when it starts or is reloaded.
            host.run("systemctl", "--no-block", "reload", daemon + ".service")

    def show(self, value: str) -> str:
        return say("our hook") if value == _HOOK_TEXT else say("another text") if value else say("absent")


class ContainersKnob(Knob):
    """pvestatd keeps rewriting each container's own cpuset, but never that of their parent, which bounds them all."""

    kind = "container-cpus"

    def __str__(self) -> str:
        return say("Proxmox's containers")

    def read(self, host: Host) -> Optional[str]:
        return cpulist.to_text(cgroups.own_cpus(host, containers.PROXMOX) or host.cpus("online"))

    def write(self, host: Host, value: str) -> None:
        os.makedirs(host.path(_PARENT), exist_ok=True)  # The first container must find the limit in place.
        host.write(cgroups.MOUNT + "/cgroup.subtree_control", "+cpuset")
        host.write(_PARENT + "/cpuset.cpus", value)

    def show(self, value: str) -> str:
        return say("CPUs {}", cpulist.parse(value))


def state(context: Context) -> List[Statement]:
    return [*_hook(context), *_containers(context)]


def _hook(context: Context) -> Iterator[Statement]:
    """Under epyc-kvm-host an adopted guest may arrive at any time. Elsewhere the hook comes with the first of them."""
    host, knob = context.host, HookKnob()
    is_needed = any(_MARK in (host.get(path) or "") for path in host.glob(stored.LIBVIRT + "/*.xml"))
    if is_needed or (context.plan.profile == profiles.KVM_HOST and host.exists(stored.LIBVIRT)):
        actual = knob.read(host) or ""
        want = Want(knob, actual, actual == _HOOK_TEXT, [_HOOK_TEXT])
        yield Statement("guests.hook", say("libvirt has our hook"), [want], strict=is_needed)


def _containers(context: Context) -> Iterator[Statement]:
    host, plan, knob = context.host, context.plan, ContainersKnob()
    if not (plan.isolated and stored.is_proxmox_node(host) and slices.is_unified(host)):
        return
    expected, actual = say("Proxmox's containers off the guests' CCXs"), knob.read(host) or ""
    if not stored.can_read_proxmox(host):
        kept = Want(knob, actual, True, [actual])  # Without a want, the knob would be restored.
        yield Statement("guests.lxc", expected, [kept], say("Proxmox's files cannot be read now"))
        return
    closed = containers.closed_cpus(plan, stored.proxmox_guests(host, plan.topology)[0])
    closed = closed.union(*(placed.held for placed in context.workloads.ready)) - plan.reserved
    if closed:
        target = cpulist.to_text(context.online - closed)
        complies = actual == target if context.is_ours(knob, actual) else closed.isdisjoint(cpulist.parse(actual))
        cut = Warnings(_cut_short(context, closed))
        yield Statement("guests.lxc", expected, [Want(knob, actual, complies, [target])], warnings=cut)


def _cut_short(context: Context, closed: cpulist.CpuSet) -> Iterator[str]:
    """For `cores`, pvestatd picks among all CPUs. The container gets those of them that are open, or else all open."""
    for name in filter(str.isdigit, context.host.names(_PARENT)):
        own = cgroups.own_cpus(context.host, f"{containers.PROXMOX}/{name}")
        if own & closed and own - closed and not own >= context.online:
            counts = len(own - closed), counted(len(own), "CPU")
            yield say(
                "the container {} has only {} of its {}. Give it `cpulimit` in place of `cores`.", Name(name), *counts
            )
