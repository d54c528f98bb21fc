"""Checks that the plan's boot arguments are in the default boot entry and on the running kernel's command line."""

from typing import List, NamedTuple

from tuned_epyc.bootloader import boot_record, grub_mkconfig, loaders, tuned_variable
from tuned_epyc.bootloader.interface import Damaged, Entry, Hidden, Loader, Unknown
from tuned_epyc.errors import FAULTS, one_line
from tuned_epyc.host.system import Host
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify.arguments import faults as faults_of
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, PENDING, Check, unavailable

_ENTRY, _RUNNING = "boot.entry", "boot.cmdline"


class Boot(NamedTuple):
    checks: List[Check]
    is_pending: bool  # The running kernel has the wrong arguments, and a reboot will correct them.


def check(host: Host, plan: Plan) -> Boot:
    """`plan.boot_args` must include the arguments of a child profile."""
    loader, entry_arguments = loaders.find(host), []
    try:
        entry = loader.default_entry()
        in_entry, entry_arguments = _entry_check(plan, loader, entry), entry.arguments
    except FAULTS as error:
        in_entry = _unread_entry_check(loader, plan, error)
    running = _running_check(host, plan, in_entry.status != FAILED, entry_arguments)
    return Boot([in_entry, running, *_defaults_advice(loader, plan)], running.status == PENDING)


def damage(host: Host) -> List[Check]:
    """For a run that has no plan to check. The full disk that cost TuneD its profile may have cost more."""
    try:
        loaders.find(host).default_entry()
    except FAULTS as error:
        if isinstance(error, Damaged):
            return [_damaged(error)]
    return []


def _damaged(error: Damaged) -> Check:
    return Check(_ENTRY, FAILED, "a boot configuration that is whole", f"{error.problem}: do not reboot", error.fix)


def _entry_check(plan: Plan, loader: Loader, entry: Entry) -> Check:
    stale = [f"{word} is not in the plan" for word in entry.installed if word not in plan.boot_args]
    faults = list(dict.fromkeys(faults_of(plan, entry.arguments) + stale))
    if not faults:
        return Check(_ENTRY, PASSED, _expected(plan), f"all in {entry.path}")
    if stale or not set(plan.boot_args) <= set(entry.arguments):
        fix = loader.how_to_add(list(plan.boot_args))
    else:
        fix = f"Remove the argument that is in the way by hand, from {loader.where_to_edit}. We remove only our own."
    return Check(_ENTRY, FAILED, _expected(plan), f"in {entry.path}, {'; '.join(faults)}", fix)


def _unread_entry_check(loader: Loader, plan: Plan, error: Exception) -> Check:
    """An entry that was not read never passes. It fails if anything else shows that a reboot would not tune."""
    host, expected = loader.host, _expected(plan)
    if isinstance(error, Damaged):
        return _damaged(error)
    if isinstance(error, (Hidden, PermissionError)):
        try:
            faults = faults_of(plan, loader.asked_for())
        except PermissionError:
            faults = []
        if faults:
            actual = f"in {tuned_variable.TUNED_FILE}, {'; '.join(faults)}"
            return Check(_ENTRY, FAILED, expected, actual, "Run `systemctl restart tuned`.")
        reason = error.problem if isinstance(error, Hidden) else "only root can read the boot loader's files"
        return unavailable(_ENTRY, expected, reason)
    if not isinstance(error, Unknown):
        return Check(_ENTRY, FAILED, expected, one_line(error), "Do not reboot until that file can be read.")
    if faults_of(plan, host.command_line()):
        return Check(_ENTRY, FAILED, expected, error.problem, error.fix)
    return unavailable(_ENTRY, expected, error.problem)


def _running_check(host: Host, plan: Plan, entry_is_right: bool, in_entry: List[str]) -> Check:
    running, record = host.command_line(), boot_record.read(host)
    surplus = [word for word in running if word in record.earlier and word not in (*plan.boot_args, *in_entry)]
    faults = list(dict.fromkeys(faults_of(plan, running) + [f"{word} is not in the plan" for word in surplus]))
    if not faults:
        return Check(_RUNNING, PASSED, _expected(plan), "all in the running kernel")
    actual = "; ".join(faults)
    if not entry_is_right:
        return Check(_RUNNING, FAILED, _expected(plan), actual, f"Mend {_ENTRY}, then reboot.")
    if record.changed_in != host.boot_id():
        fix = "The machine has rebooted since the arguments changed, but lacks them. Reboot into the default entry."
        damage = [f"Reboot, unless you already have: {message}" for message in boot_record.damage(host)]
        return Check(_RUNNING, FAILED, _expected(plan), actual, damage[0] if damage else fix)
    change = f" The machine went from {record.earlier_machine} to {record.machine}, which takes two boots to tune."
    return Check(_RUNNING, PENDING, _expected(plan), actual, "Reboot." + (change if record.earlier_machine else ""))


def _expected(plan: Plan) -> str:
    return " ".join(plan.boot_args) or "no boot arguments"


def _defaults_advice(loader: Loader, plan: Plan) -> List[Check]:
    """Activation puts our line after every assignment of the command line, but one can be added later."""
    culprit = grub_mkconfig.dropping_file(loader.host) if plan.boot_args and loader.uses_grub_defaults() else None
    fix = f"Run `systemctl restart tuned`. If that does not help, end the value in {culprit} with \\$tuned_params"
    actual = f"{culprit} will make update-grub drop the boot arguments"
    return [Check("boot.grub_defaults", ADVICE, "update-grub keeps the arguments", actual, fix)] if culprit else []
