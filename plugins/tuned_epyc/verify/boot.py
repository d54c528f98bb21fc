"""Checks that the plan's boot arguments are in the default boot entry and on the running kernel's command line."""

from typing import List, NamedTuple

from tuned_epyc.bootloader import boot_record, grub_mkconfig, loaders, tuned_variable
from tuned_epyc.bootloader.interface import Damaged, Entry, Hidden, Loader, Unknown
from tuned_epyc.errors import FAULTS
from tuned_epyc.host.system import Host
from tuned_epyc.message import ErrorText, Name, as_names, safe, say, why
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify import arguments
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
    actual = say("{}: do not reboot", ErrorText(error.problem))
    return Check(_ENTRY, FAILED, say("a boot configuration that is whole"), actual, error.fix)


def _entry_check(plan: Plan, loader: Loader, entry: Entry) -> Check:
    stale = [arguments.not_planned(word) for word in entry.installed if word not in plan.boot_args]
    faults = list(dict.fromkeys(arguments.faults(plan, entry.arguments) + stale))
    if not faults:
        return Check(_ENTRY, PASSED, _expected(plan), say("all in {}", Name(entry.path)))
    if stale or not set(plan.boot_args) <= set(entry.arguments):
        fix = loader.how_to_add(list(plan.boot_args))
    else:
        where = safe(loader.where_to_edit)
        fix = say("Remove the argument that is in the way by hand, from {}. We remove only our own.", where)
    return Check(_ENTRY, FAILED, _expected(plan), say("in {}, {}", Name(entry.path), say("; ").join(faults)), fix)


def _unread_entry_check(loader: Loader, plan: Plan, error: Exception) -> Check:
    """An entry that was not read never passes. It fails if anything else shows that a reboot would not tune."""
    host, expected = loader.host, _expected(plan)
    if isinstance(error, Damaged):
        return _damaged(error)
    if isinstance(error, (Hidden, PermissionError)):
        try:
            faults = arguments.faults(plan, loader.asked_for())
        except PermissionError:
            faults = []
        if faults:
            actual = say("in {}, {}", safe(tuned_variable.TUNED_FILE), say("; ").join(faults))
            return Check(_ENTRY, FAILED, expected, actual, say("Run `systemctl restart tuned`."))
        if isinstance(error, Hidden):
            return unavailable(_ENTRY, expected, ErrorText(error.problem))
        return unavailable(_ENTRY, expected, say("only root can read the boot loader's files"))
    if not isinstance(error, Unknown):
        return Check(_ENTRY, FAILED, expected, why(error), say("Do not reboot until that file can be read."))
    if arguments.faults(plan, host.command_line()):
        return Check(_ENTRY, FAILED, expected, ErrorText(error.problem), error.fix)
    return unavailable(_ENTRY, expected, ErrorText(error.problem))


def _running_check(host: Host, plan: Plan, entry_is_right: bool, in_entry: List[str]) -> Check:
    running, record = host.command_line(), boot_record.read(host)
    surplus = [word for word in running if word in record.earlier and word not in (*plan.boot_args, *in_entry)]
    faults = list(dict.fromkeys(arguments.faults(plan, running) + [arguments.not_planned(word) for word in surplus]))
    if not faults:
        return Check(_RUNNING, PASSED, _expected(plan), say("all in the running kernel"))
    actual = say("; ").join(faults)
    if not entry_is_right:
        return Check(_RUNNING, FAILED, _expected(plan), actual, say("Mend {}, then reboot.", safe(_ENTRY)))
    if record.changed_in != host.boot_id():
        fix = say("The machine has rebooted since the arguments changed, but lacks them.")
        fix += say(" Reboot into the default entry.")
        damage = [say("Reboot, unless you already have: {}", ErrorText(text)) for text in boot_record.damage(host)]
        return Check(_RUNNING, FAILED, _expected(plan), actual, damage[0] if damage else fix)
    was, now = as_names(record.earlier_machine), as_names(record.machine)
    change = say(" The machine went from {} to {}, which takes two boots to tune.", was, now) if was else ""
    return Check(_RUNNING, PENDING, _expected(plan), actual, say("Reboot.{}", change))


def _expected(plan: Plan) -> str:
    return arguments.listed(plan.boot_args) or say("no boot arguments")


def _defaults_advice(loader: Loader, plan: Plan) -> List[Check]:
    """Activation puts our line after every assignment of the command line, but one can be added later."""
    culprit = grub_mkconfig.dropping_file(loader.host) if plan.boot_args and loader.uses_grub_defaults() else None
    path = Name(culprit)
    fix = say("Run `systemctl restart tuned`. If that does not help, end the value in {} with \\$tuned_params", path)
    actual = say("{} will make update-grub drop the boot arguments", path)
    return [Check("boot.grub_defaults", ADVICE, say("update-grub keeps the arguments"), actual, fix)] if culprit else []
