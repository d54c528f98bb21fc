"""The processor's feature flags, SMT, boost and core C-states."""

from typing import Iterator, Optional

from tuned_epyc.host import boost
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.message import Argument, ErrorText, Name, safe, say
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import EDA, HPC, KVM_HOST, LOWLATENCY
from tuned_epyc.verify.firmware.rule import Finding, Rule, Unseen, kernel_arguments, on_off

# The kernel's X86_FEATURE numbers: 32 * word + bit. Words 4 and 6 mirror CPUID registers, so they never change.
HYPERVISOR = 4 * 32 + 31
SVM = 6 * 32 + 2

_SMT = {LOWLATENCY: False, EDA: False, KVM_HOST: True}
_BOOST = {LOWLATENCY: False, HPC: True}
_C_STATES = {LOWLATENCY: False, HPC: True}
_HIDE_C_STATES = ("idle=poll", "idle=halt", "cpuidle.off=", "processor.max_cstate=")


def has_feature(host: Host, feature: int) -> bool:
    """Reads sysfs, because on older kernels a read of /proc/cpuinfo interrupts the other CPUs."""
    return f"{feature:04X}" in (host.get(f"{CPU_FOLDER}/modalias") or "").split(",")


def rules(host: Host, plan: Plan) -> Iterator[Rule]:
    smt = _SMT.get(plan.profile)
    expected = say("SMT as the application prefers") if smt is None else say("SMT {}", on_off(smt))
    fix = say("Enable SMT in the firmware, and boot without nosmt.") if smt else say("Disable SMT in the firmware.")
    yield Rule("firmware.smt", expected, fix, lambda: _smt(host, plan, smt))
    # An explicit boost setting is the site's decision, and replaces the profile's advice.
    fast = {"on": True, "off": False}.get(plan.settings.boost, _BOOST.get(plan.profile))
    if fast is not None:
        fix = say("Enable Core Performance Boost in the firmware.")
        if not fast:
            fix = say("Set boost = off, or in the firmware disable or cap boost (Fmax). Linux sees no cap.")
        yield Rule("firmware.boost", say("boost {}", on_off(fast)), fix, lambda: _boost(host, bool(fast)))
    if plan.profile in _C_STATES:
        deep = _C_STATES[plan.profile]
        fix = say("{} Global C-state Control in the firmware.", safe("Enable" if deep else "Disable"))
        yield Rule("firmware.c_states", say("core C-states {}", on_off(deep)), fix, lambda: _c_states(host, plan, deep))


def _smt(host: Host, plan: Plan, wanted: Optional[bool]) -> Finding:
    active = plan.topology.threads_per_core > 1
    by_kernel = not active and host.get(f"{CPU_FOLDER}/smt/control") in ("off", "forceoff")
    actual = say("SMT is off in the kernel") if by_kernel else say("SMT is {}", on_off(active))
    return Finding(wanted in (None, active), actual)


def _boost(host: Host, wanted: bool) -> Finding:
    """Ignores the cpb CPU flag: some kernels set the flag on every Zen processor, whatever the firmware says."""
    try:
        states = boost.read(host).in_effect
    except OSError as error:
        raise Unseen(say("cannot read a boost switch: {}", ErrorText(error.strerror))) from None
    if not states:
        raise Unseen(say("no cpufreq driver offers a boost switch"))
    if len(set(states)) > 1:
        return Finding(False, say("boost is on in {} of {} cpufreq policies", sum(states), len(states)))
    return Finding(states[0] == wanted, say("boost is {}", on_off(states[0])))


def _c_states(host: Host, plan: Plan, wanted: bool) -> Finding:
    for argument in kernel_arguments(host):
        if argument.startswith(_HIDE_C_STATES):
            raise Unseen(say("{} hides the firmware's C-states", Argument(argument)))
    if host.get(f"{CPU_FOLDER}/cpuidle/current_driver") is None:
        raise Unseen(say("this kernel has no cpuidle"))
    names = map(host.get, host.glob(f"{CPU_FOLDER}/cpu{plan.topology.boot_cpu}/cpuidle/state*/name"))
    deep = [Name(name) for name in names if name and name not in ("POLL", "C1")]
    offered = say(", ").join(deep) or say("no C-state below C1")
    return Finding(bool(deep) == wanted, say("the firmware offers {}", offered))
