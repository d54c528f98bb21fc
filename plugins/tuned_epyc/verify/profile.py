"""Checks that an epyc profile is active, and that the published plan still fits its settings and the machine."""

from typing import List, Optional

from tuned_epyc.bootloader import boot_record
from tuned_epyc.bridge import last_good, published
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.host import ppd, systemd
from tuned_epyc.host.system import Host
from tuned_epyc.message import ErrorText, as_names, safe, say, why
from tuned_epyc.planning import profiles, settings
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify import arguments
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, Check, judged, unavailable

ACTIVE, PUBLISHED = "profile.active", "profile.published"

_RELOAD = say("Run `systemctl restart tuned`.")
_ENABLE = say("Run `systemctl enable --now tuned`.")


def active_check(host: Host, active: Active) -> Check:
    expected, names = say("an epyc profile is active"), as_names(" ".join(active.names))
    if active.error:
        fix = say("{} Then run `systemctl restart tuned`.", active.error.fix)
        fix += say(" Or take all tuning out with `epyc-tune reset`.")
        actual = say("the profile {} did not load: {}", names, ErrorText(active.error.problem))
        return Check(ACTIVE, FAILED, expected, actual, fix)
    if active.refusal:
        fix = say("{} Then run `tuned-adm profile {}`.", active.refusal.fix, names)
        expected += say(", with its settings file")
        return Check(ACTIVE, FAILED, expected, ErrorText(last_good.about(active.refusal)), fix)
    if active.is_ours:
        return Check(ACTIVE, PASSED, expected, names)
    actual = say("the active profile, {}, is not one of ours", names) if names else say("TuneD has no active profile")
    first = ppd.warning(host) if names else []
    choose = say("Run `tuned-adm profile epyc-lowlatency`, or epyc-hpc, epyc-kvm-host or epyc-eda.")
    fix = say(" ").join([*map(safe, first), choose])
    if boot_record.is_installed(host):
        fix += say(" An epyc profile's boot arguments are still installed; `epyc-tune reset` removes them.")
    return Check(ACTIVE, FAILED, expected, actual, fix)


def published_check(host: Host, plan: Optional[Plan]) -> Check:
    expected = say("TuneD has published the plan")
    if plan:
        return Check(PUBLISHED, PASSED, expected, safe(plan.profile))
    refusal = (host.get(published.REFUSED) or "").partition("\n")[0]
    if refusal:
        actual = say("the profile did not load when TuneD started: {}", ErrorText(refusal))
        return Check(PUBLISHED, FAILED, expected, actual, _RELOAD)
    if systemd.is_active(host, systemd.TUNED):
        fix = _RELOAD + say(" `journalctl -u tuned` may say why.")
        return Check(PUBLISHED, FAILED, expected, say("there is no plan"), fix)
    return Check(PUBLISHED, FAILED, expected, say("TuneD is not running"), _ENABLE)


def plan_checks(plan: Plan, fresh: Plan) -> List[Check]:
    """Compares the published plan with a fresh plan.

    Devices, memory sizes and warnings are ignored, because they change on a healthy host.
    """
    same_machine = _layout(plan) == _layout(fresh) or plan.settings.ccx_map != fresh.settings.ccx_map
    fix = say("Bring offline CPUs back online, or run `systemctl restart tuned` to plan for the machine as it is now.")
    machine = judged("plan.topology", same_machine, _shape(plan), _shape(fresh), fix)
    was, now = ({"profile": p.profile, **settings.to_text(p.settings)} for p in (plan, fresh))
    changes = [say("{} is '{}', and was '{}'", safe(key), now[key], was[key]) for key in now if now[key] != was[key]]
    if not changes and same_machine and (plan.housekeeping, plan.boot_args) != (fresh.housekeeping, fresh.boot_args):
        changes = [say("the same settings now give {}, and gave {}", _outcome(fresh, plan), _outcome(plan, fresh))]
    expected = say("the plan follows {}", safe(profiles.settings_path(fresh.profile)))
    actual = say("; ").join(changes) or say("as expected")
    return [judged("plan.settings", not changes, expected, actual, _RELOAD), machine]


def _outcome(plan: Plan, other: Plan) -> str:
    own = arguments.listed([word for word in plan.boot_args if word not in other.boot_args])
    return say("housekeeping CPUs {}", plan.housekeeping) + (say(" with {}", own) if own else "")


def _layout(plan: Plan) -> object:
    topology = plan.topology
    return topology.sockets, topology.ccxs, topology.cores, [node.cpus for node in topology.nodes if node.cpus]


def _shape(plan: Plan) -> str:
    topology = plan.topology
    counts = map(len, (topology.cores, topology.ccxs, topology.nodes))
    return say("CPUs {} in {} cores, {} CCXs and {} nodes", topology.online, *counts)


def unit_checks(host: Host, active: Active) -> List[Check]:
    try:
        unit, tuned = systemd.show(host, [systemd.UNIT, systemd.TUNED], "ActiveState", "LoadState", "UnitFileState")
    except OSError as error:
        return [unavailable("services.tuned", say("TuneD runs"), why(error))]
    good = (tuned["ActiveState"] == "active" or not active.has_daemon) and tuned["UnitFileState"] != "disabled"
    actual = say("{}, {}", safe(tuned["ActiveState"]), safe(tuned["UnitFileState"]))
    # A failed unit is only advice, because the other checks fail for any work that it left undone.
    ran = unit["LoadState"] == "loaded" and unit["ActiveState"] != "failed"
    state = say("{}, {}", safe(unit["LoadState"]), safe(unit["ActiveState"]))
    fix = say("See `journalctl -u epyc-tune`; unmask the unit if need be, and run `systemctl restart epyc-tune`.")
    fix += say(" If you have edited the workloads file, run `epyc-tune apply` first.")
    found = [judged("services.tuned", good, say("TuneD runs, and starts at boot"), actual, _ENABLE)]
    found.append(judged("services.unit", ran, say("{} ran", safe(systemd.UNIT)), state, fix, ADVICE))
    if ppd.can_switch(host):
        found.append(Check("services.ppd", ADVICE, say("tuned-ppd is off"), safe(ppd.PROBLEM), safe(ppd.FIX)))
    return found
