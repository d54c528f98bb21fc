"""Keeps irqbalance off isolated CPUs, without touching the administrator's files."""

import re
from typing import Dict, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.host import systemd
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.message import Name, say
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want

UNIT = "irqbalance.service"
# The package's drop-in for irqbalance names this file, so writing it needs no reload of systemd.
ENVIRONMENT = RUN_FOLDER + "/irqbalance.env"
# Version 1.0 wrote that drop-in here at run time. After an upgrade it can still be there until the next boot.
DROP_IN = f"/run/systemd/system/{UNIT}.d/zz-tuned-epyc.conf"

_MASK, _LIST, _ARGUMENTS = "IRQBALANCE_BANNED_CPUS", "IRQBALANCE_BANNED_CPULIST", "IRQBALANCE_ARGS"


class BanKnob(Knob):
    """The value is the text of our environment file, or empty if there is no such file."""

    kind = "irqbalance"
    is_atomic = False

    def __str__(self) -> str:
        return say("irqbalance")

    def read(self, host: Host) -> Optional[str]:
        return host.read_if_present(ENVIRONMENT) or ""

    def write(self, host: Host, value: str) -> None:
        if value:
            host.save(ENVIRONMENT, value + "\n")
        else:
            host.remove(DROP_IN)
            host.remove(ENVIRONMENT)
        unit = systemd.show(host, [UNIT], "ActiveState", "Job", "NeedDaemonReload", "EnvironmentFiles")[0]
        # Older versions of systemd do not notice a new drop-in folder, as after `make install`.
        if unit["NeedDaemonReload"] == "yes" or (value and ENVIRONMENT not in unit["EnvironmentFiles"]):
            systemd.control(host, "daemon-reload")
        if systemd.is_running(unit):
            systemd.control(host, "try-restart", UNIT)

    def show(self, value: str) -> str:
        return say("banned from CPUs {}", Name(_variables(value)[_LIST])) if value else say("no ban of ours")


def state(context: Context) -> List[Statement]:
    if not context.plan.isolated:
        return []
    host = context.host
    unit = systemd.show(host, [UNIT], "LoadState", "MainPID", "EnvironmentFiles")[0]
    if unit["LoadState"] != "loaded":
        return []
    paths = [line.rpartition(" (")[0] for line in unit["EnvironmentFiles"].splitlines()]
    theirs = {path: _variables(host.get(path) or "") for path in paths if path != ENVIRONMENT}
    value, knob = _environment(context, theirs), BanKnob()
    actual = knob.read(host) or ""
    override = _override(context, unit["MainPID"], theirs) if actual == value else ""
    expected = say("irqbalance banned from CPUs {}", context.plan.isolated)
    return [
        Statement("irq.irqbalance", expected, [Want(knob, actual, actual == value and not override, [value], override)])
    ]


def _variables(text: str) -> Dict[str, str]:
    return {name: value.strip().strip("\"'") for name, value in re.findall(r"^\s*(\w+)=(.*)", text, re.MULTILINE)}


def _environment(context: Context, theirs: Dict[str, Dict[str, str]]) -> str:
    """Bans every CPU that is not a target, because any ban turns off irqbalance's own detection of isolated CPUs."""
    topology = context.plan.topology
    banned = topology.present - context.targets
    lines = [f"{_MASK}={cpulist.to_mask(banned)}", f"{_LIST}={cpulist.to_text(banned)}"]
    bans = _kept_irqs(context)
    if bans:
        given = [variables[_ARGUMENTS] for variables in theirs.values() if _ARGUMENTS in variables][-1:]
        lines.append(f"{_ARGUMENTS}={' '.join(given + bans).strip()}")
    return "\n".join(lines)


def _kept_irqs(context: Context) -> List[str]:
    """--banmod takes part of an IRQ's name, and so also covers IRQs that do not exist yet, such as a new guest's."""
    keep = [*context.plan.settings.irq_keep, *(p for placed in context.workloads.ready for p in placed.workload.irqs)]
    parts = [part for part in (pattern.strip("*") for pattern in keep) if re.fullmatch(r"[\w.:@/-]+", part)]
    others = (irq for irq in context.irqs if irq.matches(keep) and not any(part in irq.name for part in parts))
    return [f"--banmod={part}" for part in parts] + [f"--banirq={irq.number}" for irq in others]


def _override(context: Context, pid: str, theirs: Dict[str, Dict[str, str]]) -> str:
    """Returns a warning if the running irqbalance was started with another ban than ours."""
    environment = context.host.get(f"/proc/{pid}/environ")
    # Between fork and exec, the daemon's process still has systemd's environment.
    if not environment or context.host.get(f"/proc/{pid}/comm") != "irqbalance":
        return ""
    running = _variables(environment.replace("\0", "\n"))
    wanted = _variables(context.host.get(ENVIRONMENT) or "")
    if all(running.get(name) == wanted[name] for name in (_MASK, _LIST)):
        return ""
    culprits = [path for path, variables in theirs.items() if _MASK in variables or _LIST in variables]
    return say("the running irqbalance has another ban") + (say(", from {}", Name(culprits[-1])) if culprits else "")
