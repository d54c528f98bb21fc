"""The report's copy of verify's result. Some checks repeat a child profile's values or the kernel's arguments."""

import re
from typing import Any, Dict

from tuned_epyc.planning import profiles
from tuned_epyc.verify import output
from tuned_epyc.verify.check import UNAVAILABLE, Check
from tuned_epyc.verify.report.scrub import REMOVED, Scrubber
from tuned_epyc.verify.run import Result

# These hold sizes, times and switches. Any other sysctl or file may hold a key, a command or an address.
_TUNABLE = re.compile(
    r"sysctl\.(?:vm\.\w+|net\.core\.(?:busy_\w+|[rw]mem_\w+|netdev_(?:budget\w*|max_backlog)|somaxconn)"
    r"|net\.ipv4\.(?:(?:tcp|udp)_[rw]?mem\w*|tcp_(?:fastopen|low_latency|sack|timestamps))"
    r"|kernel\.(?:(?:sched|hung_task|numa_balancing|watchdog|nmi_watchdog)\w*|timer_migration))"
    r"|sysfs\.(?:kernel\.mm|devices\.system|bus\.workqueue|devices\.virtual\.workqueue)\..*"
)
# The kernel chooses the last part of such a name. Deeper folders are named after interfaces and the like.
_KERNELS_SYSCTL = re.compile(r"sysctl\.(?:fs|kernel|vm|net\.(?:core|ipv[46](?:\.(?:conf|neigh)\..+)?))\.(\w+)")
# What the boot checks say around arguments. They print a quoted argument without its quotes.
_AROUND_ARGUMENTS = re.compile(
    r"(^in /\S*, |; | is missing| is not in the plan| overrides | undoes | disables SEV-SNP"
    r"| comes after --, so the kernel leaves it to init)"
)
_WITHOUT_ARGUMENTS = ("no boot arguments", "a boot configuration that is whole")


def to_json(result: Result, scrubber: Scrubber) -> Dict[str, Any]:
    active = [name if name in profiles.DEFAULTS else scrubber.name(name) for name in result.active]
    return output.to_json(result._replace(active=active, checks=[_check(check, scrubber) for check in result.checks]))


def _check(check: Check, scrubber: Scrubber) -> Check:
    area, dot, name = check.id.partition(".")
    if area in ("sysctl", "sysfs"):
        known = _KERNELS_SYSCTL.fullmatch(check.id)
        if known and check.status != UNAVAILABLE:
            scrubber.allow(known.group(1))
        check = (check if _TUNABLE.fullmatch(check.id) else _without_values(check))._replace(
            id=area + dot + scrubber.text(name)
        )
    elif check.id in ("boot.entry", "boot.cmdline"):
        check = _with_safe_arguments(check, scrubber)
    expected, actual, fix, *details = map(scrubber.text, (check.expected, check.actual, check.fix, *check.details))
    return Check(check.id, check.status, expected, actual, fix, tuple(details), check.waiver and REMOVED)


def _without_values(check: Check) -> Check:
    setter = re.search(r", set by /(?:etc|run)/sysctl\S*\.conf\Z", check.actual)
    actual = check.actual if check.status == UNAVAILABLE else REMOVED + (setter.group() if setter else "")
    return check._replace(expected=REMOVED, actual=actual, fix=check.fix and REMOVED, details=())


def _with_safe_arguments(check: Check, scrubber: Scrubber) -> Check:
    def arguments(text: str) -> str:
        return " ".join(map(scrubber.argument, text.split()))

    parts = _AROUND_ARGUMENTS.split(check.actual)
    if any(phrase.startswith(" ") for phrase in parts[1::2]):  # Otherwise `actual` lists no faults, and is a sentence.
        parts[::2] = map(arguments, parts[::2])
    expected = check.expected if check.expected in _WITHOUT_ARGUMENTS else arguments(check.expected)
    return check._replace(expected=expected, actual="".join(parts))
