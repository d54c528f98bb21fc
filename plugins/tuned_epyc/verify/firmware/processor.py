"""The processor's feature flags, SMT, boost and core C-states."""

from typing import Iterator, Optional

from tuned_epyc.host import boost
from tuned_epyc.host.system import CPU_FOLDER, Host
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
    expected = "SMT as the application prefers" if smt is None else f"SMT {on_off(smt)}"
    fix = "Enable SMT in the firmware, and boot without nosmt." if smt else "Disable SMT in the firmware."
    yield Rule("firmware.smt", expected, fix, lambda: _smt(host, plan, smt))
    # An explicit boost setting is the site's decision, and replaces the profile's advice.
    fast = {"on": True, "off": False}.get(plan.settings.boost, _BOOST.get(plan.profile))
    if fast is not None:
        fix = "Enable Core Performance Boost in the firmware."
        fix = fix if fast else "Set boost = off, or in the firmware disable or cap boost (Fmax). Linux sees no cap."
        yield Rule("firmware.boost", f"boost {on_off(fast)}", fix, lambda: _boost(host, bool(fast)))
    if plan.profile in _C_STATES:
        deep = _C_STATES[plan.profile]
        fix = f"{'Enable' if deep else 'Disable'} Global C-state Control in the firmware."
        yield Rule("firmware.c_states", f"core C-states {on_off(deep)}", fix, lambda: _c_states(host, plan, deep))


def _smt(host: Host, plan: Plan, wanted: Optional[bool]) -> Finding:
    active = plan.topology.threads_per_core > 1
    by_kernel = not active and host.get(f"{CPU_FOLDER}/smt/control") in ("off", "forceoff")
    return Finding(wanted in (None, active), f"SMT is {on_off(active)}" + (" in the kernel" if by_kernel else ""))


def _boost(host: Host, wanted: bool) -> Finding:
    """Ignores the cpb CPU flag: some kernels set the flag on every Zen processor, whatever the firmware says."""
    try:
        states = boost.read(host).in_effect
    except OSError as error:
        raise Unseen(f"cannot read a boost switch: {error.strerror}") from None
    if not states:
        raise Unseen("no cpufreq driver offers a boost switch")
    if len(set(states)) > 1:
        return Finding(False, f"boost is on in {sum(states)} of {len(states)} cpufreq policies")
    return Finding(states[0] == wanted, f"boost is {on_off(states[0])}")


def _c_states(host: Host, plan: Plan, wanted: bool) -> Finding:
    for argument in kernel_arguments(host):
        if argument.startswith(_HIDE_C_STATES):
            raise Unseen(f"{argument} hides the firmware's C-states")
    if host.get(f"{CPU_FOLDER}/cpuidle/current_driver") is None:
        raise Unseen("this kernel has no cpuidle")
    names = map(host.get, host.glob(f"{CPU_FOLDER}/cpu{plan.topology.boot_cpu}/cpuidle/state*/name"))
    deep = [name for name in names if name and name not in ("POLL", "C1")]
    return Finding(bool(deep) == wanted, f"the firmware offers {', '.join(deep) or 'no C-state below C1'}")
