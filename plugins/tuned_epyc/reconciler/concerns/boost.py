"""Core performance boost. TuneD has an option for it only from 2.24, and only for newer kernels."""

import errno
from typing import List

from tuned_epyc.host import boost
from tuned_epyc.message import safe, say
from tuned_epyc.reconciler.knobs import Context, FileKnob, Statement, Want

_ABSENT = say("no cpufreq driver offers boost; it may be off in the firmware")
_REFUSED = say(
    "the kernel refuses to switch boost, which is off in the firmware. To have it, enable Core Performance Boost"
)


class _Switch(FileKnob):
    # With boost off in the firmware, amd-pstate gives EINVAL, or on Linux 6.12 EOPNOTSUPP for a policy.
    refusals = (errno.EINVAL, errno.EOPNOTSUPP)


def state(context: Context) -> List[Statement]:
    setting = context.plan.settings.boost
    if setting == "default":
        return []
    switches = boost.read(context.host)
    wants = _on(switches) if setting == "on" else _off(switches)
    wrong = {want.knob.key for want in wants if not want.complies}
    unavailable = _ABSENT if not wants else _REFUSED if wrong and wrong <= context.kernel_managed else ""
    # Without a want, an offline policy would be restored, which fails, or its refusal would be forgotten.
    known = {*context.entries, *context.kernel_managed}
    wants += [Want(knob, "", True, []) for knob in map(_Switch, switches.offline) if knob.key in known]
    return [Statement("cpu.boost", say("boost {}", safe(setting)), wants, unavailable, if_refused=_REFUSED)]


def _on(switches: boost.Switches) -> List[Want]:
    """Turning the machine's switch on turns on every policy. If it is on already, Linux 6.12 ignores the write."""
    values = {} if switches.machine is None else {boost.MACHINE: switches.machine}
    values.update({} if switches.machine == "0" else switches.policies)
    return [Want(_Switch(path), value, value == "1", ["1"]) for path, value in values.items()]


def _off(switches: boost.Switches) -> List[Want]:
    if switches.machine is None:
        return [Want(_Switch(path), value, value == "0", ["0"]) for path, value in switches.policies.items()]
    # If no policy boosts, nothing is written. The firmware may be the cause, and the write would then fail and, on
    # Linux 6.12, leave the first policy reading 1.
    return [Want(_Switch(boost.MACHINE), switches.machine, not any(switches.in_effect), ["0"])]
