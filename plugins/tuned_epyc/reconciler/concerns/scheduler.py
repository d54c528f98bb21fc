"""The scheduler's knobs in debugfs: the fair server, and the cost of a migration."""

from typing import List

from tuned_epyc import cpulist
from tuned_epyc.reconciler.knobs import Context, Statement, files_statement, why_denied

_DEBUGFS = "/sys/kernel/debug"
FAIR_SERVER = _DEBUGFS + "/sched/fair_server"
# Linux 5.13 moved this knob from sysctl to debugfs.
_MIGRATION_COST = ("/proc/sys/kernel/sched_migration_cost_ns", _DEBUGFS + "/sched/migration_cost_ns")


def state(context: Context) -> List[Statement]:
    host, settings, found = context.host, context.plan.settings, []
    if settings.fair_server == "off" and context.plan.isolated:
        cpus = context.plan.isolated & context.online
        paths = [f"{FAIR_SERVER}/cpu{cpu}/runtime" for cpu in sorted(cpus)]
        expected = f"no fair server on CPUs {cpulist.to_text(cpus)}"
        absent = _why_absent(context, "the kernel has no fair server")
        found.append(
            files_statement(context, "sched.fair_server", expected, list(filter(host.exists, paths)), "0", absent)
        )
    if settings.migration_cost_ns is not None:
        cost, paths = str(settings.migration_cost_ns), list(filter(host.exists, _MIGRATION_COST))[:1]
        absent = _why_absent(context, "the kernel does not offer it")
        found.append(
            files_statement(context, "sched.migration_cost", f"a migration cost of {cost} ns", paths, cost, absent)
        )
    return found


def _why_absent(context: Context, otherwise: str) -> str:
    if context.host.names(_DEBUGFS):
        return otherwise
    return "debugfs is not mounted" if context.host.is_root() else why_denied(context.host)
