"""Runs every check, and works out the exit status."""

from typing import Dict, List, NamedTuple, Optional, Sequence

from tuned_epyc import cmdline
from tuned_epyc.bridge import active_profile, published, waiting
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, EXIT_REBOOT
from tuned_epyc.host.system import Host
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler import concerns
from tuned_epyc.reconciler.journal import Journal
from tuned_epyc.verify import (
    boot,
    edits,
    firmware,
    guests,
    hardware,
    irqs,
    kernel,
    kubelet,
    modules,
    power,
    profile,
    run_time,
    sharing,
    strays,
    sysctls,
    waivers,
    workloads,
)
from tuned_epyc.verify.check import FAILED, PENDING, Check, made_strict


class Result(NamedTuple):
    active: List[str]  # TuneD's profile names.
    plan: Optional[Plan]
    checks: List[Check]
    is_strict: bool = False

    @property
    def exit_status(self) -> int:
        statuses = {check.status for check in self.checks if not check.waiver}
        if FAILED in statuses:
            return EXIT_FAILED
        return EXIT_REBOOT if PENDING in statuses else EXIT_OK


def verify(host: Host, waive: Sequence[str] = (), is_strict: bool = False) -> Result:
    result = _run(host, waivers.read(host, waive))
    return result._replace(checks=list(map(made_strict, result.checks)), is_strict=True) if is_strict else result


def _run(host: Host, waived: Dict[str, str]) -> Result:
    had_plan, deadline = host.exists(published.PLAN), host.clock() + waiting.SECONDS
    # `tuned-adm profile` returns before the unit has run. Wait, so as not to check a half-applied profile.
    waiting.for_jobs(host)
    active = active_profile.load(host)
    checks = [profile.active_check(host, active)]
    if active.plan is None:
        return Result(active.names, None, checks + boot.damage(host))
    if not had_plan:
        waiting.for_first_plan(host, deadline - host.clock())
    plan = published.read_plan(host)
    checks.append(profile.published_check(host, plan))
    if plan is None:
        return Result(active.names, None, checks + boot.damage(host))
    checks += profile.plan_checks(plan, active.plan) + profile.unit_checks(host, active)
    return Result(active.names, plan, waivers.applied(checks + _machine_checks(host, plan, active), waived))


def _machine_checks(host: Host, published_plan: Plan, active: Active) -> List[Check]:
    assert active.plan is not None
    arguments = active_profile.boot_arguments(
        active.options("bootloader"), active.plan.boot_args, published_plan.boot_args
    )
    plan = published_plan._replace(boot_args=tuple(cmdline.split(" ".join(arguments))))
    checks, pending = boot.check(host, plan)
    # The unit never sees a child profile's boot arguments, so its work is checked against the published plan.
    in_force, unapplied = edits.in_force(host, published_plan)
    context = concerns.context(host, published_plan, Journal(host), in_force)
    return [
        *checks,
        *kernel.checks(context._replace(plan=plan), pending),
        *{check.id: check for check in [*run_time.checks(context), *unapplied]}.values(),
        *irqs.checks(context),
        *strays.checks(context, pending),
        *sharing.crowding(context),
        *workloads.checks(context, pending),
        *guests.checks(context),
        *modules.checks(context),
        *kubelet.checks(context),
        *sysctls.checks(host, active, pending),
        *power.checks(host, active),
        *kernel.memory_pressure(host, plan),
        *hardware.checks(host, active.plan.topology),  # This topology has the devices that came after the boot.
        *firmware.checks(host, plan),
    ]
