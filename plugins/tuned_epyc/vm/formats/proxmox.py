"""Writes the lines for a guest's /etc/pve/qemu-server/VMID.conf, and retunes such a file."""

import re
from typing import Dict, Iterator, List, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import union
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.hypervisors import hookscripts, wishes
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.proxmox_conf import Conf, properties, with_property
from tuned_epyc.hypervisors.proxmox_guests import CELL_KEYS, SEV_TYPES, names_no_device, shape_of
from tuned_epyc.hypervisors.wishes import Cpu, Mode
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.guest import Guest

_MOST_DEVICES = 16
_DEFAULT_MODEL = "kvm64"

# Why a retune changes a key that the administrator has set.
_REASONS = {
    "cpu": "so the guest can migrate only to identical hosts",
    "sockets": "to match the guest's place on the host",
    "vcpus": "so that the guest starts with all of its new vCPUs",
    "balloon": "since it does not go with the guest's new size or with huge pages",
    "hugepages": "to match the pages that the guest was planned with",
    "amd-sev": "to match --sev or the host's setting",
}


class Proxmox(Hypervisor):
    suffix = ".conf"
    shares_host_with_libvirt = False
    pins_each_vcpu = False
    shows_topology = False

    def documents(self, result: Result) -> List[str]:
        return [retune(result.originals[g.name], g) if result.originals else config(g) for g in result.guests]

    def moved(self, text: str, domain: Domain, topology: Topology) -> str:
        """Only a guest with NUMA can have its memory bound, and turning that on would show it a cell."""
        conf = Conf(text, f"{domain.name}.conf")
        changes = {"affinity": cpulist.to_text(domain.cpus)}
        if conf.is_on("numa") and "memory" not in conf.values.get("hotplug", ""):
            for key, bank in zip([key for key in CELL_KEYS if key in conf.values] or CELL_KEYS, domain.banks):
                usual = f"cpus={cpulist.to_text(bank.vcpus)},memory={bank.memory // units.MIB}"
                cell, nodes = properties(conf.values.get(key, usual)), cpulist.to_text(bank.nodes).replace(",", ";")
                if nodes and nodes != cell.get("hostnodes"):
                    cell.update(hostnodes=nodes, policy="bind")
                    changes[key] = ",".join(f"{name}={value}" for name, value in cell.items())
        return conf.edited(changes, wishes.as_comment(domain.wishes))

    def warnings(self, topology: Topology, guest: Guest, original: Optional[str] = None) -> Warnings:
        if original is None:
            return Warnings(_limits(topology, guest, has_hookscript=False))
        conf = Conf(original, f"{guest.name}.conf")
        limits = _limits(topology, guest, hookscripts.is_ours(conf.values.get("hookscript", "")))
        return Warnings(limits, _changed(conf, _changes(conf, guest)), _kept(conf, guest))


def config(guest: Guest) -> str:
    settings = {"cpu": "host", "balloon": "0", **_placement(guest)}
    if len(guest.devices) > _MOST_DEVICES:
        raise UserError(f"Proxmox gives a guest at most {_MOST_DEVICES} PCI devices", "Pass fewer devices through.")
    settings.update({f"hostpci{number}": device.address for number, device in enumerate(guest.devices)})
    if guest.wishes.sev != Sev.OFF:
        settings.update({"machine": "q35", "bios": "ovmf", "amd-sev": _sev(guest, None)})
    # A line break would end the comment, and Proxmox would decode %0A to one.
    title = "# Guest " + re.sub(r"\s", " ", guest.name).replace("%", "%25")
    lines = [title, *wishes.as_comment(guest.wishes), *(f"{key}: {value}" for key, value in settings.items())]
    return "\n".join(lines) + "\n"


def _placement(guest: Guest) -> Dict[str, str]:
    """Proxmox has one affinity list for all of a guest's threads, and shows the guest no SMT siblings."""
    _check_cells(guest)
    settings = {
        # The kernel would put two vCPUs on one core if the list had the siblings that are to stay idle.
        "affinity": cpulist.to_text(union(guest.allowed) if guest.wishes.threads == 1 else guest.cpus),
        "sockets": str(guest.shape.sockets),
        "cores": str(len(guest.pins) // guest.shape.sockets),
        "memory": str(guest.memory // units.MIB),
        # NUMA is on even for one node: Proxmox can bind memory only through a cell, and needs NUMA for huge pages.
        "numa": "1",
    }
    for key, cell in zip(CELL_KEYS, guest.cells):
        place = f"hostnodes={cell.node},memory={cell.memory // units.MIB},policy=bind"
        settings[key] = f"cpus={cpulist.to_text(cell.vcpus)},{place}"
    if guest.page_bytes:
        # Without keephugepages, starting a guest frees the huge pages beyond those on the kernel command line.
        settings.update(hugepages=str(guest.page_bytes // units.MIB), keephugepages="1")
    return settings


def _check_cells(guest: Guest) -> None:
    """Both limits are in qemu-server's Memory.pm: MAX_NUMA, and a pattern of one digit in hugepages_topology."""
    name, highest = quoted(guest.name), max(cell.node for cell in guest.cells)
    fewer = "or give the host fewer nodes with NPS and L3 as NUMA in the firmware."
    if len(guest.cells) > len(CELL_KEYS):
        problem = f"{name} needs {len(guest.cells)} NUMA nodes, and Proxmox has only numa0 to numa7"
        raise UserError(problem, f"Make the guest smaller, {fewer}")
    if guest.page_bytes and highest > 9:
        problem = f"{name} is on node {highest}, and Proxmox takes huge pages only from nodes 0 to 9"
        raise UserError(problem, f"Use --node 0-9 or --page-size 4K, {fewer}")


def _sev(guest: Guest, old: Optional[str]) -> str:
    kind = SEV_TYPES[guest.wishes.sev]
    return with_property(old, "type", kind) if old else f"type={kind},no-debug=1,no-key-sharing=1"


def retune(text: str, guest: Guest) -> str:
    conf = Conf(text, f"{guest.name}.conf")
    changes = _changes(conf, guest)
    _check_retunable(conf, guest, changes)
    return conf.edited(changes, wishes.as_comment(guest.wishes))


def _changes(conf: Conf, guest: Guest) -> Dict[str, Optional[str]]:
    """The new value of each key that a retune decides, or None for a key that must go."""
    old, shape = conf.values, shape_of(conf)
    changes: Dict[str, Optional[str]] = {**_placement(guest)}
    changes.update({key: None for key in ("smp", "hugepages", *conf.numbered("numa")) if key not in changes})
    changes["memory"] = with_property(old.get("memory", ""), "current", str(guest.memory // units.MIB))
    changes["amd-sev"] = None if guest.wishes.sev == Sev.OFF else _sev(guest, old.get("amd-sev"))
    if guest.wishes.cpu == Cpu.HOST:
        changes["cpu"] = with_property(old.get("cpu", ""), "cputype", "host")
    if len(guest.pins) != shape.sockets * shape.cores:
        changes["vcpus"] = None
    if conf.read("balloon", _amount, "0") * units.MIB > (0 if guest.page_bytes else guest.memory):
        changes["balloon"] = "0"
    return changes


def _amount(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]*)?", text):
        raise UserError(f"{quoted(text)} is not a number", "Write a number, or remove the line.")
    return float(text)


def _check_retunable(conf: Conf, guest: Guest, changes: Dict[str, Optional[str]]) -> None:
    def refusal(key: str, problem: str, fix: str) -> UserError:
        return UserError(f"{conf.place(key)}: {problem}", fix)

    for key in conf.pending:
        if key in changes or key in ("cpu", "vcpus", "balloon"):
            fix = f"Stop and start the guest to apply the change, or drop it with `qm set VMID --revert {key}`."
            raise refusal(key, f"the pending change of {key} would override the retune", fix)
    if "lock" in conf.values:
        problem = f"the guest has the lock {quoted(conf.values['lock'])}"
        raise refusal("lock", problem, "Wait for that task to end, or resume the guest if it is suspended.")
    if "memory" in conf.values.get("hotplug", ""):
        raise refusal("hotplug", "Proxmox cannot bind memory that has hotplug", "Take memory out of the hotplug list.")
    option = re.search(r"(?<![\w-])--?(smp|numa|m)(?![\w=-])", conf.values.get("args", ""))
    if option:
        problem = f"-{option.group(1)} in args would override the retune"
        raise refusal("args", problem, "Take that option out of args.")
    if guest.wishes.sev != Sev.OFF and conf.values.get("bios") != "ovmf":
        raise refusal("bios", "SEV needs `bios: ovmf`", "Convert the guest to UEFI first, or use --sev off.")


def _limits(topology: Topology, guest: Guest, has_hookscript: bool) -> Iterator[str]:
    fix = "`epyc-tune vm --defined VMID --apply` adds a hookscript that can."
    if len(guest.cells) > 1 and not has_hookscript:
        yield f"Proxmox cannot pin a vCPU to the node that has its memory. {fix}"
    if guest.wishes.realtime:
        yield "Proxmox cannot give a vCPU a real-time priority, so the guest is not real-time."
    if guest.wishes.mode == Mode.FLOATING and len(topology.ccxs_in(guest.cpus)) > 1 and not has_hookscript:
        yield f"Proxmox has one affinity list for a guest, and so cannot keep each vCPU in one CCX. {fix}"


def _changed(conf: Conf, changes: Dict[str, Optional[str]]) -> Iterator[str]:
    before = {"cpu": _DEFAULT_MODEL, "sockets": str(shape_of(conf).sockets), **conf.values}
    for key, reason in _REASONS.items():
        old, new = before.get(key), changes.get(key, before.get(key))
        if old != new and (old or key == "amd-sev"):
            change = f"changes `{key}` from {old or 'off'} to {new}" if new else f"removes `{key}: {old}`"
            yield f"The retune {change}, {reason}."
    cells = [properties(conf.values[key]) for key in conf.numbered("numa")]
    if any(not changes[key] for key in conf.numbered("numa")) or any(c.get("policy", "bind") != "bind" for c in cells):
        yield "The retune replaces the numaN lines with one cell for each host node, bound to that node."


def _kept(conf: Conf, guest: Guest) -> Iterator[str]:
    """The settings that stay, though they work against the placement."""
    vcpus, model = len(guest.pins), properties(conf.values.get("cpu", ""), "cputype").get("cputype", _DEFAULT_MODEL)
    if guest.wishes.cpu == Cpu.KEEP and model not in ("host", "max"):
        yield (
            f"the CPU stays {quoted(model)}, so the guest can migrate as before. It may lack instructions of this "
            "host. --cpu host gives up migration for those."
        )
    if 0 < conf.read("cpulimit", _amount, "0") < vcpus:
        yield f"`cpulimit: {conf.values['cpulimit']}` stays, and throttles the guest's {vcpus} vCPUs."
    for option in sorted(set(re.findall(r"(?<![\w-])-?(-cpu|vfio-pci|host-nodes)\b", conf.values.get("args", "")))):
        yield f"`args` stays, and its {option} takes effect though the retune has not taken it into account."
    if hookscripts.theirs(conf.values.get("hookscript", "")):
        yield "`hookscript` stays. If the script pins the guest's threads, it overrides the new affinity."
    for key in conf.numbered("(net|scsi)"):
        if conf.read(key, lambda text: _amount(properties(text).get("queues", "0"))) > vcpus:
            yield f"`{key}` has more queues than the guest's {vcpus} vCPUs can use."
    for key in conf.numbered("hostpci"):
        if names_no_device(conf.values[key]):
            yield f"`{key}` is a mapping or a mediated device, which does not guide the placement. Use --node for that."
