"""Place a guest that `vm --apply` has adopted, when it starts or arrives. Our hooks in libvirt and
Proxmox run this, and so does epyc-guest@.service. `journalctl -t epyc-guest` shows each move."""

import argparse
import re
import sys
import syslog
from typing import List

from tuned_epyc.cli import guest_sources, outcomes
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, FAULTS, UserError, one_line, quoted
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import libvirt_xml, proxmox_guests, stored
from tuned_epyc.hypervisors.proxmox_conf import Conf
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.render.terminal import printable
from tuned_epyc.vm.life import arrivals, proxmox_threads

EXAMPLE = "epyc-tune hook proxmox 200"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("caller", choices=("libvirt", "proxmox", "unit"), help="who runs this")
    parser.add_argument("what", help="libvirt's operation, with the domain on standard input; or a VMID or a UUID")


def run(args: argparse.Namespace) -> int:
    host = Host()
    outcomes.require_root(host, "hook")
    syslog.openlog("epyc-guest")
    try:
        plan = arrivals.plan_in_force(host)
        step = {"libvirt": _libvirt, "proxmox": _proxmox, "unit": _unit}[args.caller]
        lines = step(host, plan, args.what) if plan else []
    except FAULTS as error:
        syslog.syslog(syslog.LOG_ERR, printable(f"{args.caller} {args.what}: no guest was placed: {one_line(error)}"))
        print(f"epyc-tune: {error}", file=sys.stderr)
        return EXIT_FAILED
    for line in lines:
        syslog.syslog(printable(line))
    return EXIT_OK


def _libvirt(host: Host, plan: Plan, operation: str) -> List[str]:
    xml = sys.stdin.buffer.read().decode("utf-8")
    if operation != "started":
        text, lines = arrivals.arrive(host, plan, xml, is_restored=operation == "restore")
        sys.stdout.write(text)
        return lines
    root = libvirt_xml.parse_xml(xml, "domain", "the started domain", libvirt_xml.DUMP)
    host.remove(f"{stored.ARRIVALS}/{root.findtext('name')}.xml")
    return _queue_unit(host, root.findtext("uuid", ""))


def _proxmox(host: Host, plan: Plan, vmid: str) -> List[str]:
    """Until a migration ends, the guest's file is in the folder of the node that it comes from."""
    paths = host.glob(f"/etc/pve/nodes/*/qemu-server/{_checked(vmid)}.conf") or [f"{stored.PROXMOX}/{vmid}.conf"]
    domain = proxmox_guests.domain_of(Conf(host.read(paths[0]), paths[0], with_pending=False), plan.topology)
    pid = proxmox_guests.pid_of(host, vmid)
    if not (domain.is_adopted and pid):
        return []
    proxmox_threads.pin(host, plan, domain, pid)
    return _queue_unit(host, vmid)


def _queue_unit(host: Host, key: str) -> List[str]:
    """The hypervisor still holds the guest's lock, so the hook must not wait for the unit."""
    systemd.control(host, "--no-block", "restart", f"epyc-guest@{_checked(key)}.service")
    return []


def _unit(host: Host, plan: Plan, key: str) -> List[str]:
    outcome = Outcome([], [], [])
    with guest_sources.opened(host, plan, None, is_proxmox=_checked(key).isdigit()) as manager:
        lines = arrivals.settle(manager, key)
    if key.isdigit():
        life_cycle.follow_guests(host, outcome)
    return [*lines, *outcome.changes, *outcome.failures]


def _checked(key: str) -> str:
    if not re.fullmatch(r"[0-9a-f-]{1,36}", key):
        raise UserError(f"{quoted(key)} is neither a VMID nor a UUID", "Give the guest's VMID or UUID.")
    return key
