"""Checks the governor, idle states and frequency limits. Never read scaling_cur_freq: that interrupts the CPU."""

import fnmatch
import re
import struct
from typing import Dict, Iterable, List, Optional, Tuple

from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.bridge.hooks import NO_LATENCY_LIMIT
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.message import ErrorText, Name, safe, say
from tuned_epyc.verify.check import ADVICE, Check, judged, none_of, unavailable

_LATENCY = "/dev/cpu_dma_latency"
_RESTART = say("Run `systemctl restart tuned`, and find what changed the setting.")
_NO_CPUFREQ = say("there is no cpufreq driver")


def checks(host: Host, active: Active) -> List[Check]:
    online = host.cpus("online")
    limit = _latency_limit(host, active.options("cpu").get("force_latency", "None"))
    found = [_governor(host, active, online), _frequency(host, online)]
    return found if limit is None else [*found, _idle(host, online, limit)]


def _per_cpu(host: Host, cpus: Iterable[int], name: str) -> Dict[int, str]:
    values = ((cpu, host.get(f"{CPU_FOLDER}/cpu{cpu}/{name}")) for cpu in cpus)
    return {cpu: value for cpu, value in values if value is not None}


def _grouped(values: Iterable[Tuple[int, str]]) -> List[str]:
    cpus: Dict[str, List[int]] = {}
    for cpu, value in values:
        cpus.setdefault(value, []).append(cpu)
    return [say("{} on CPUs {}", value, frozenset(each)) for value, each in sorted(cpus.items())]


def _governors_wanted(active: Active, cpus: CpuSet) -> Dict[int, List[str]]:
    """As in TuneD, a CPU belongs to the first [cpu] section whose `devices` matches it."""
    wanted: Dict[int, List[str]] = {}
    for plugin, devices, options in active.sections:
        rules = re.split(r"[\s,]+", devices.strip())
        excluded = [rule[1:] for rule in rules if rule.startswith("!")]
        included = [rule for rule in rules if not rule.startswith("!")] or ["*"]
        for cpu in cpus if plugin == "cpu" else ():
            if _matches(cpu, included) and not _matches(cpu, excluded):
                wanted.setdefault(cpu, options.get("governor", "").replace("|", " ").split())
    return wanted


def _matches(cpu: int, patterns: List[str]) -> bool:
    return any(fnmatch.fnmatchcase(f"cpu{cpu}", pattern) for pattern in patterns)


def _governor(host: Host, active: Active, online: CpuSet) -> Check:
    wanted = {cpu: names for cpu, names in _governors_wanted(active, online).items() if names}
    choices = _grouped((cpu, say(" or ").join(map(Name, names))) for cpu, names in wanted.items())
    expected = say("; ").join(choices) or say("any governor")
    actual = _per_cpu(host, wanted, "cpufreq/scaling_governor")
    if not actual:
        return unavailable("cpu.governor", expected, _NO_CPUFREQ if wanted else say("the profile sets no governor"))
    wrong = _grouped((cpu, Name(name)) for cpu, name in actual.items() if name not in wanted[cpu])
    return none_of("cpu.governor", expected, wrong, _RESTART)


def _frequency(host: Host, online: CpuSet) -> Check:
    expected, limits = say("one frequency limit on all CPUs"), _per_cpu(host, online, "cpufreq/scaling_max_freq")
    if not limits:
        return unavailable("cpu.frequency", expected, _NO_CPUFREQ)
    groups = _grouped((cpu, say("{} MHz", int(khz) // 1000)) for cpu, khz in limits.items())
    fix = say("Unless the limits differ on purpose, raise the lower limits with `cpupower frequency-set --max`.")
    return judged("cpu.frequency", len(groups) == 1, expected, say("; ").join(groups), fix, ADVICE)


def _latency_limit(host: Host, option: str) -> Optional[int]:
    """Evaluates TuneD's force_latency, where the first usable alternative wins. None means no limit."""
    for choice in option.split("|"):
        named = re.fullmatch(r"cstate\.(id|name)(_no_zero)?:(.*)", choice.strip())
        text = _state_latency(host, named.group(1), named.group(3)) if named else choice.strip()
        if text.lower() in ("none", str(NO_LATENCY_LIMIT)):
            return None
        if text.isdecimal() and not (named and named.group(2) and int(text) == 0):
            return int(text)
    return None


def _state_latency(host: Host, by: str, key: str) -> str:
    for state in host.glob(CPU_FOLDER + "/cpu0/cpuidle/state*"):
        if key == (state.rpartition("state")[2] if by == "id" else host.get(state + "/name")):
            return host.get(state + "/latency") or ""
    return ""


def _idle(host: Host, online: CpuSet, limit: int) -> Check:
    expected = say("no idle state slower than {} us", limit) + (say(", and C1 on") if limit else "")
    c1_disabled = _per_cpu(host, online, "cpuidle/state1/disable")
    if not c1_disabled:
        return unavailable("cpu.idle", expected, say("there is no cpuidle driver, so no deep state is used"))
    try:
        with open(host.path(_LATENCY), "rb", buffering=0) as device:
            actual = struct.unpack("i", device.read(4))[0]
    except OSError as error:
        reason = say("cannot read {}, which needs root: {}", safe(_LATENCY), ErrorText(error.strerror))
        return unavailable("cpu.idle", expected, reason)
    faults: List[str] = [say("the limit is {} us", actual)] if actual > limit else []
    faults += _grouped((cpu, say("C1 is off")) for cpu, value in c1_disabled.items() if limit and value != "0")
    return none_of("cpu.idle", expected, faults, _RESTART + say(" `cpupower idle-set -e 1` turns C1 on."))
