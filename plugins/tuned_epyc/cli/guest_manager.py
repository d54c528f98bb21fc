"""Opens the hypervisor whose defined guests a command changes."""

import contextlib
from typing import Iterator, Optional

from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import libvirt_daemon, stored
from tuned_epyc.planning.plan import Plan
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
