"""Finds the definitions of the guests that a command changes: in files, or with their hypervisor."""

import argparse
import contextlib
from typing import Dict, Iterator, List, Optional, Tuple

from tuned_epyc.cli import guest_retune
from tuned_epyc.cli.guest_retune import GuestError
from tuned_epyc.errors import UserError, quoted, suggest
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import guest_files, libvirt_daemon, stored
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm.changes import Source
from tuned_epyc.vm.life.libvirt import Libvirt
from tuned_epyc.vm.life.manager import Manager
from tuned_epyc.vm.life.proxmox import Proxmox


@contextlib.contextmanager
def opened(host: Host, plan: Plan, uri: Optional[str], is_proxmox: bool) -> Iterator[Manager]:
    if not is_proxmox:
        # Only a connection that may write gives a definition with its passwords.
        with libvirt_daemon.connected(uri or libvirt_daemon.DEFAULT_URI, read_only=False) as connection:
            yield Libvirt(host, plan, connection)
    elif stored.can_read_proxmox(host):
        yield Proxmox(host, plan)
    else:
        raise UserError(f"cannot read {stored.PROXMOX}", "Start pve-cluster, and run as root.")


def from_files(args: argparse.Namespace, plan: Plan) -> List[Source]:
    """Without --domain, --defragment moves the guests of --existing."""
    found: Dict[str, Source] = {}
    for path in (path for group in args.domain or args.existing or [] for path in group):
        text, domain = guest_files.read(path, plan.topology)
        if domain.is_container and args.domain:
            raise UserError(
                f"{path} is a container's file, and only a guest can be retuned", "Give it with --existing."
            )
        if domain.name in found:
            problem = f"{found[domain.name].key} and {path} both define {quoted(domain.name)}"
            raise UserError(problem, "Give one file for each guest.")
        found.update({} if domain.is_container else {domain.name: Source(path, text, text, domain)})
    if not found:
        raise UserError("with --topology there are no guests to move", "Name their files with --domain.")
    if len({source.domain.hypervisor for source in found.values()}) > 1:
        raise UserError(
            "the files are of different hypervisors", "Retune one kind, and name the others with --existing."
        )
    return list(found.values())


def from_hypervisor(args: argparse.Namespace, manager: Manager) -> Tuple[List[Source], List[GuestError]]:
    keys, sources, unread = manager.keys(), [], []
    names = list(dict.fromkeys(name for group in args.defined or [] for name in group))
    for name in names or keys:
        if name not in keys:
            fix = suggest(name, keys) if keys else "Define it first."
            raise UserError(f"no guest named {quoted(name)} is defined", fix)
        try:
            with guest_retune.about(name):
                sources.append(manager.source(keys[name]))
        except GuestError as error:
            unread.append(error)
    if unread and (names or not sources):
        raise unread[0]
    if not keys:
        raise UserError("no guest is defined", "Work as root: another user's virsh may talk to qemu:///session.")
    return sources, unread
