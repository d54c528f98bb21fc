"""Gives each service of a workload a drop-in. It lies under /etc, so that it holds from the first moment of a boot."""

import hashlib
import os
import re
import shlex
from typing import Iterator, List, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.errors import Warnings
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, safe, say
from tuned_epyc.owners import isolation
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns import unit_order
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want
from tuned_epyc.workloads import file
from tuned_epyc.workloads.model import Placed

_PATH = "/etc/systemd/system/{}.d/zz-tuned-epyc-workload.conf"
# A service keeps the settings that it started with. If it is running when its drop-in changes, a line at the end names
# that run and the settings, so that every later run of ours can tell whether it must restart.
_STARTED_WITH = "\n# The run {} started with the settings {}."
_MARK = re.compile(_STARTED_WITH.format(r"(\w+)", r"(\w+)"))
# The drop-ins of release 1.5.0 have this line. systemd passes over a wanted unit that is gone, so it is no fault.
_HARMLESS = "\nWants=epyc-threads@%n.service"


class DropInKnob(Knob):
    """The argument is the unit, or NAME@*.service. The value is the drop-in's text, or empty without a drop-in."""

    kind = "drop-in"
    is_atomic = False
    is_journaled = False

    def read(self, host: Host) -> Optional[str]:
        return host.read_if_present(_path(self.arguments[0])) or ""

    @staticmethod
    def prepare(host: Host, wants: Sequence[Want]) -> None:
        """Writes all the files before one reload, which is slow."""
        for want in wants:
            _save(host, _path(want.knob.arguments[0]), want.values[0])
        systemd.control(host, "daemon-reload")

    def write(self, host: Host, value: str) -> None:
        path = _path(self.arguments[0])
        _save(host, path, value)
        if host.exists("/run/systemd/system"):  # In a chroot, as when an image is built, there is nothing to reload.
            names = dict.fromkeys([systemd.sample(self.arguments[0]), *systemd.instances(host, self.arguments)])
            for unit in systemd.show(host, list(names), "LoadState", "NeedDaemonReload", "DropInPaths"):
                is_loaded = os.path.basename(path) in unit["DropInPaths"]
                if unit["LoadState"] == "loaded" and (unit["NeedDaemonReload"] == "yes" or is_loaded != bool(value)):
                    systemd.control(host, "daemon-reload")
                    return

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
    """The units that have a drop-in of ours. A template is given as NAME@*.service."""
    folders = (os.path.basename(os.path.dirname(path)) for path in host.glob(_PATH.format("*.service")))
    return [folder[: -len(".d")].replace("@.service", "@*.service") for folder in folders]


def state(context: Context) -> List[Statement]:
    host, workloads = context.host, context.workloads
    owners = {unit: placed for placed in workloads.placement.workloads for unit in placed.workload.units}
    names = list(dict.fromkeys([*owners, *installed(host)]))
    if not names:
        return []
    # An alias gets no drop-in. systemd would apply it to the real unit, which may be one of the system's own.
    shown = zip(owners, systemd.show(host, list(map(systemd.sample, owners))))
    real = {name: owners[name] for name, unit in shown if unit["Id"] == systemd.sample(name)}
    unordered, stale = unit_order.unordered(host, list(owners)), []
    texts = {name: _text(context, placed, name not in unordered) for name, placed in real.items()}
    names, marks = [name for name in names if name in real or host.exists(_path(name))], dict.fromkeys(texts, "")
    for name, run, started_with in _runs(host, names):
        source = name if name in texts else systemd.all_instances(name)
        if started_with != _digest(texts.get(source, "")):
            marks[source] = marks.get(source, "") + _STARTED_WITH.format(run, started_with)
            stale += [name] if source not in real or real[source] in workloads.ready else []
    wants = [_want(host, name, texts.get(name, ""), marks.get(name, "")) for name in names]
    warnings = Warnings(unordered.values(), say("to finish, run: {}", restart_command(stale)) if stale else None)
    return [Statement("workloads.units", say("each workload's units have their drop-in"), wants, warnings=warnings)]


def _want(host: Host, name: str, text: str, marks: str) -> Want:
    actual = DropInKnob(name).read(host) or ""
    is_right = bool(text) and _MARK.sub("", actual).replace(_HARMLESS, "") == text
    return Want(DropInKnob(name), actual, is_right, [text and text + marks])


def must_restart(host: Host, names: List[str]) -> List[str]:
    """For NAME@*.service, the result names the instances."""
    return [name for name, _, started_with in _runs(host, names) if started_with != _digest(_in_force(host, name))]


def restart_command(names: Sequence[str]) -> str:
    return say("systemctl restart ") + say(" ").join(Name(shlex.quote(name)) for name in names)


def _path(unit: str) -> str:
    return _PATH.format(unit.replace("@*.", "@."))


def _in_force(host: Host, unit: str) -> str:
    """An instance's own drop-in hides that of its template, since the two files have the same name."""
    return DropInKnob(unit).read(host) or DropInKnob(systemd.all_instances(unit)).read(host) or ""


def _digest(text: str) -> str:
    """Covers only the [Service] section, since a change in the order of units needs no restart."""
    return hashlib.sha256(_MARK.sub("", text).partition("[Service]")[2].encode()).hexdigest()[:8]


def _runs(host: Host, units: List[str]) -> Iterator[Tuple[str, str, str]]:
    """The name of each unit that is running, the id of its run, and the digest of the settings that it started with."""
    names = systemd.instances(host, units)
    for name, unit in zip(names, systemd.show(host, names, "ActiveState", "InvocationID")):
        if unit["ActiveState"] in ("active", "activating", "reloading") and unit["InvocationID"]:
            text, run = _in_force(host, name), unit["InvocationID"]
            yield name, run, dict(_MARK.findall(text)).get(run) or _digest(text)


def _text(context: Context, placed: Placed, is_ordered: bool) -> str:
    lines = [f"# epyc-tune writes this file from {file.PATH}. Make changes there.", "[Unit]"]
    lines += [f"After={systemd.UNIT}"] if is_ordered else []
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
