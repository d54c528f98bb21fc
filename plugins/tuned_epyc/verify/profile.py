"""Checks that an epyc profile is active, and that the published plan still fits its settings and the machine."""

from typing import List, Optional

from tuned_epyc import cpulist
from tuned_epyc.bootloader import boot_record
from tuned_epyc.bridge import last_good, published
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.host import ppd, systemd
from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles, settings
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, Check, judged, unavailable

ACTIVE, PUBLISHED = "profile.active", "profile.published"

_RELOAD = "Run `systemctl restart tuned`."


def active_check(host: Host, active: Active) -> Check:
    expected, names = "an epyc profile is active", " ".join(active.names)
    if active.error:
        fix = f"{active.error.fix} Then run `systemctl restart tuned`. Or take all tuning out with `epyc-tune reset`."
        return Check(ACTIVE, FAILED, expected, f"the profile {names} did not load: {active.error.problem}", fix)
    if active.refusal:
        fix = f"{active.refusal.fix} Then run `tuned-adm profile {names}`."
        return Check(ACTIVE, FAILED, expected + ", with its settings file", last_good.about(active.refusal), fix)
    if active.is_ours:
        return Check(ACTIVE, PASSED, expected, names)
    actual = f"the active profile, {names}, is not one of ours" if names else "TuneD has no active profile"
    first = ppd.warning(host) if names else []
    fix = " ".join([*first, "Run `tuned-adm profile epyc-lowlatency`, or epyc-hpc, epyc-kvm-host or epyc-eda."])
    if boot_record.is_installed(host):
        fix += " An epyc profile's boot arguments are still installed; `epyc-tune reset` removes them."
    return Check(ACTIVE, FAILED, expected, actual, fix)


def published_check(host: Host, plan: Optional[Plan]) -> Check:
    expected = "TuneD has published the plan"
    if plan:
        return Check(PUBLISHED, PASSED, expected, plan.profile)
    refusal = (host.get(published.REFUSED) or "").partition("\n")[0]
    if refusal:
        return Check(PUBLISHED, FAILED, expected, f"the profile did not load when TuneD started: {refusal}", _RELOAD)
    if systemd.is_active(host, systemd.TUNED):
        return Check(PUBLISHED, FAILED, expected, "there is no plan", _RELOAD + " `journalctl -u tuned` may say why.")
    return Check(PUBLISHED, FAILED, expected, "TuneD is not running", "Run `systemctl enable --now tuned`.")


def plan_checks(plan: Plan, fresh: Plan) -> List[Check]:
    """Compares the published plan with a fresh plan.

    Devices, memory sizes and warnings are ignored, because they change on a healthy host.
    """
    same_machine = _layout(plan) == _layout(fresh) or plan.settings.ccx_map != fresh.settings.ccx_map
    fix = "Bring offline CPUs back online, or run `systemctl restart tuned` to plan for the machine as it is now."
    machine = judged("plan.topology", same_machine, _shape(plan), _shape(fresh), fix)
    was, now = ({"profile": p.profile, **settings.to_text(p.settings)} for p in (plan, fresh))
    changes = [f"{key} is '{now[key]}', and was '{was[key]}'" for key in now if now[key] != was[key]]
    if not changes and same_machine and (plan.housekeeping, plan.boot_args) != (fresh.housekeeping, fresh.boot_args):
        changes = ["the same settings now give another plan"]
    expected = f"the plan follows {profiles.settings_path(fresh.profile)}"
    return [judged("plan.settings", not changes, expected, "; ".join(changes) or "as expected", _RELOAD), machine]


def _layout(plan: Plan) -> object:
    topology = plan.topology
    return topology.sockets, topology.ccxs, topology.cores, [node.cpus for node in topology.nodes if node.cpus]


def _shape(plan: Plan) -> str:
    topology = plan.topology
    return (
        f"CPUs {cpulist.to_text(topology.online)} in {len(topology.cores)} cores, "
        f"{len(topology.ccxs)} CCXs and {len(topology.nodes)} nodes"
    )


def unit_checks(host: Host, active: Active) -> List[Check]:
    try:
        unit, tuned = systemd.show(host, [systemd.UNIT, systemd.TUNED], "ActiveState", "LoadState", "UnitFileState")
    except OSError as error:
        return [unavailable("services.tuned", "TuneD runs", str(error))]
    good = (tuned["ActiveState"] == "active" or not active.has_daemon) and tuned["UnitFileState"] != "disabled"
    actual = f"{tuned['ActiveState']}, {tuned['UnitFileState']}"
    # A failed unit is only advice, because the other checks fail for any work that it left undone.
    ran = unit["LoadState"] == "loaded" and unit["ActiveState"] != "failed"
    fix = "See `journalctl -u epyc-tune`; unmask the unit if need be, and run `systemctl restart epyc-tune`."
    return [
        judged("services.tuned", good, "TuneD runs, and starts at boot", actual, "Run `systemctl enable --now tuned`."),
        judged("services.unit", ran, f"{systemd.UNIT} ran", f"{unit['LoadState']}, {unit['ActiveState']}", fix, ADVICE),
        *([Check("services.ppd", ADVICE, "tuned-ppd is off", ppd.PROBLEM, ppd.FIX)] if ppd.can_switch(host) else []),
    ]
