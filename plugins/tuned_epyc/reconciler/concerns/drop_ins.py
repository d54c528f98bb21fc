"""Gives each service of a workload a drop-in. It lies under /etc, so that it holds from the first moment of a boot."""

import hashlib
import os
import re
import shlex
from typing import Dict, List, Optional, Sequence

from tuned_epyc import cpulist
from tuned_epyc.errors import Warnings
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Properties
from tuned_epyc.message import Name, safe, say
from tuned_epyc.owners import isolation
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns import unit_order
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want
from tuned_epyc.workloads import file
from tuned_epyc.workloads.model import Placed

_PATH = "/etc/systemd/system/{}.d/zz-tuned-epyc-workload.conf"
# A service keeps the settings that it started with. If it is running when its drop-in changes, this last line names
# that run and the settings, so that every later run of ours can tell whether it must restart.
_STARTED_WITH = "\n# The run {} started with the settings {}."
_MARK = re.compile(_STARTED_WITH.format(r"(\w+)", r"(\w+)"))


class DropInKnob(Knob):
    """The argument is the unit. The value is the drop-in's text, or empty if there is no drop-in."""

    kind = "drop-in"
    is_atomic = False
    is_journaled = False

    def read(self, host: Host) -> Optional[str]:
        return host.read_if_present(_PATH.format(self)) or ""

    @staticmethod
    def prepare(host: Host, wants: Sequence[Want]) -> None:
        """Writes all the files before one reload, which is slow."""
        for want in wants:
            _save(host, _PATH.format(want.knob), want.values[0])
        systemd.control(host, "daemon-reload")

    def write(self, host: Host, value: str) -> None:
        path = _PATH.format(self)
        _save(host, path, value)
        if host.exists("/run/systemd/system"):  # In a chroot, as when an image is built, there is nothing to reload.
            unit = systemd.show(host, self.arguments, "LoadState", "NeedDaemonReload", "DropInPaths")[0]
            is_loaded = os.path.basename(path) in unit["DropInPaths"]
            if unit["LoadState"] == "loaded" and (unit["NeedDaemonReload"] == "yes" or is_loaded != bool(value)):
                systemd.control(host, "daemon-reload")

    def show(self, value: str) -> str:
        name, cpus = re.search(r"EPYC_WORKLOAD=(\S+)", value), re.search(r"CPUAffinity=(\S+)", value)
        if not name or not cpus:
            return say("a drop-in without CPUs") if value else say("no drop-in")
        return say("in {}, starting on CPUs {} (settings {})", Name(name[1]), Name(cpus[1]), safe(_digest(value)))


def _save(host: Host, path: str, text: str) -> None:
    if text and host.get(path) != text:
        host.save(path, text + "\n")
    elif not text and host.exists(path):
        host.remove(path)
        host.remove_if_empty(os.path.dirname(path))


def installed(host: Host) -> List[str]:
    """The units that have a drop-in of ours."""
    return [os.path.basename(os.path.dirname(path))[: -len(".d")] for path in host.glob(_PATH.format("*.service"))]


def state(context: Context) -> List[Statement]:
    host, workloads = context.host, context.workloads
    owners = {unit: placed for placed in workloads.placement.workloads for unit in placed.workload.units}
    units = _show(host, list(dict.fromkeys([*owners, *installed(host)])))
    if not units:
        return []
    unordered, wants, stale = unit_order.unordered(host, list(owners)), [], []
    for name, unit in units.items():
        # An alias gets no drop-in. systemd would apply it to the real unit, which may be one of the system's own.
        placed = owners.get(name) if unit["Id"] == name else None
        if placed is None and not host.exists(_PATH.format(name)):
            continue
        knob, text = DropInKnob(name), _text(context, placed, name not in unordered) if placed else ""
        actual = knob.read(host) or ""
        started_with = _started_with(unit, actual)
        is_stale = started_with not in (None, _digest(text))
        mark = _STARTED_WITH.format(unit["InvocationID"], started_with) if text and is_stale else ""
        wants.append(Want(knob, actual, bool(text) and _MARK.sub("", actual) == text, [text + mark]))
        stale += [name] if is_stale and (placed is None or placed in workloads.ready) else []
    warnings = Warnings(unordered.values(), say("to finish, run: {}", restart_command(stale)) if stale else None)
    return [Statement("workloads.units", say("each workload's units have their drop-in"), wants, warnings=warnings)]


def must_restart(host: Host, names: List[str]) -> List[str]:
    found = ((name, unit, DropInKnob(name).read(host) or "") for name, unit in _show(host, names).items())
    return [name for name, unit, text in found if _started_with(unit, text) not in (None, _digest(text))]


def restart_command(names: Sequence[str]) -> str:
    return say("systemctl restart ") + say(" ").join(Name(shlex.quote(name)) for name in names)


def _show(host: Host, names: List[str]) -> Dict[str, Properties]:
    return dict(zip(names, systemd.show(host, names, "ActiveState", "InvocationID")))


def _digest(text: str) -> str:
    """Covers only the [Service] section, since a change in the order of units needs no restart."""
    return hashlib.sha256(_MARK.sub("", text).partition("[Service]")[2].encode()).hexdigest()[:8]


def _started_with(unit: Properties, drop_in: str) -> Optional[str]:
    """The digest of the settings that the unit's present run started with, or None if it is not running."""
    if unit["ActiveState"] not in ("active", "activating", "reloading") or not unit["InvocationID"]:
        return None
    mark = _MARK.search(drop_in)
    return mark.group(2) if mark and mark.group(1) == unit["InvocationID"] else _digest(drop_in)


def _text(context: Context, placed: Placed, is_ordered: bool) -> str:
    lines = [f"# epyc-tune writes this file from {file.PATH}. Make changes there.", "[Unit]"]
    lines += [f"After={systemd.UNIT}"] if is_ordered else []
    lines += [f"Wants={systemd.THREADS.format('%n')}"] if placed.threads else []
    in_partition = isolation.has_partitions(context.host, context.plan)
    lines += systemd.reclaim_first(placed.name) if in_partition else []
    lines += ["[Service]", "LimitMEMLOCK=infinity", "LimitRTPRIO=99"]
    if placed in context.workloads.ready:
        # epyc-kvm-host confines system.slice to housekeeping CPUs, and leaves every other top-level slice open.
        lines += ["Slice=epyc.slice"] if context.plan.profile == profiles.KVM_HOST else []
        lines += [f"Slice={placed.slice}"] if in_partition else []
        # AllowedCPUs= would turn on the cpuset controller, which before Linux 6.2 widens other services to all CPUs.
        # Without the empty line, systemd would add our CPUs to those of the unit's own CPUAffinity=.
        lines += ["CPUAffinity=", f"CPUAffinity={cpulist.to_text(placed.start_cpus(context.targets))}"]
        lines += ["NUMAPolicy=preferred", "NUMAMask=", f"NUMAMask={placed.node}"]
        lines += [f"Environment={name}={value}" for name, value in placed.variables(context.targets).items()]
    return "\n".join(lines)
