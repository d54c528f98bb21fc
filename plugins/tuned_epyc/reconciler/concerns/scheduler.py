"""The scheduler's knobs in debugfs: the fair server, the cost of a migration, and cache-aware scheduling."""

from typing import List

from tuned_epyc.message import safe, say
from tuned_epyc.reconciler.knobs import Context, Statement, files_statement, why_denied

_DEBUGFS = "/sys/kernel/debug"
FAIR_SERVER = _DEBUGFS + "/sched/fair_server"
CACHE_AWARE = _DEBUGFS + "/sched/llc_balancing/enabled"
# Linux 5.13 moved this knob from sysctl to debugfs.
_MIGRATION_COST = ("/proc/sys/kernel/sched_migration_cost_ns", _DEBUGFS + "/sched/migration_cost_ns")


def state(context: Context) -> List[Statement]:
    host, settings, found = context.host, context.plan.settings, []
    if settings.fair_server == "off" and context.plan.isolated:
        cpus = context.plan.isolated & context.online
        paths = [f"{FAIR_SERVER}/cpu{cpu}/runtime" for cpu in sorted(cpus)]
        expected = say("no fair server on CPUs {}", cpus)
        absent = _why_absent(context, say("the kernel has no fair server"))
        found.append(
            files_statement(context, "sched.fair_server", expected, list(filter(host.exists, paths)), "0", absent)
        )
    if settings.migration_cost_ns is not None:
        cost, paths = str(settings.migration_cost_ns), list(filter(host.exists, _MIGRATION_COST))[:1]
        absent = _why_absent(context, say("the kernel does not offer it"))
        expected = say("a migration cost of {} ns", settings.migration_cost_ns)
        found.append(files_statement(context, "sched.migration_cost", expected, paths, cost, absent))
    return found + _cache_aware(context)


def _cache_aware(context: Context) -> List[Statement]:
    """Linux 7.2 brought this. On an earlier kernel there is nothing to report, unless it has a backport."""
    host, wish = context.host, context.plan.settings.cache_aware
    paths = list(filter(host.exists, [CACHE_AWARE]))
    if wish == "default" or not (paths or host.kernel_release() >= [7, 2]):
        return []
    expected = say("cache-aware scheduling {}", safe(wish))
    absent = _why_absent(context, say("the kernel does not offer it"))
    return [files_statement(context, "sched.cache_aware", expected, paths, "1" if wish == "on" else "0", absent)]


def _why_absent(context: Context, otherwise: str) -> str:
    if context.host.names(_DEBUGFS):
        return otherwise
    return say("debugfs is not mounted") if context.host.is_root() else why_denied(context.host)
