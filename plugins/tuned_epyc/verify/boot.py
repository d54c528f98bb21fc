"""Checks that the plan's boot arguments are in GRUB's default entry and on the running kernel's command line."""

import re
from typing import List, NamedTuple, Optional

from tuned_epyc.bootloader import boot_entry, boot_record
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.host.system import Host
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify.arguments import faults as faults_of
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, PENDING, Check, unavailable

_ENTRY, _RUNNING = "boot.entry", "boot.cmdline"
_BY_HAND = "Remove the argument by hand from /etc/default/grub and the boot entry: TuneD removes only its own."


class Boot(NamedTuple):
    checks: List[Check]
    is_pending: bool  # The running kernel has the wrong arguments, and a reboot will correct them.


def expected_arguments(plan: Plan, active: Active) -> List[str]:
    """The published plan's arguments, merged with a child profile's cmdline options by TuneD's rules."""
    found: List[str] = []
    for key, value in active.options("bootloader").items():
        if key == "cmdline_epyc" and active.plan and value == " ".join(active.plan.boot_args):
            found += plan.boot_args
        elif key.startswith("cmdline") and value.startswith("-"):
            # TuneD subtracts before it expands variables, so a leading - cannot remove the plan's arguments.
            found = [word for word in found if word in plan.boot_args or word not in value[1:].split()]
        elif key.startswith("cmdline"):
            found += re.sub(r"^[+\\]", "", value).strip('"').split()
    return found


def check(host: Host, plan: Plan) -> Boot:
    """The caller must set `plan.boot_args` to the result of expected_arguments()."""
    try:
        entry = boot_entry.default_entry(host)
        in_entry = _entry_check(host, plan, entry)
        entry_arguments = entry.arguments if entry else []
    except PermissionError:
        in_entry, entry_arguments = _unreadable_entry_check(host, plan), []
    running = _running_check(host, plan, in_entry.status != FAILED, entry_arguments)
    return Boot([in_entry, running, *_defaults_advice(host, plan)], running.status == PENDING)


def _entry_check(host: Host, plan: Plan, entry: Optional[boot_entry.Entry]) -> Check:
    expected = _expected(plan)
    if entry is None:
        # We can read only GRUB's entries. Under another boot loader, go by the running kernel's command line.
        if not faults_of(plan, host.command_line()):
            return unavailable(_ENTRY, expected, "no GRUB was found")
        fix = "Add the output of `epyc-tune plan --format cmdline` to your boot loader's entry, and reboot."
        return Check(_ENTRY, FAILED, expected, "no GRUB was found, so no argument was installed", fix)
    installed = boot_entry.tuned_arguments(host)
    stale = [
        f"{word} is not in the plan" for word in installed if word in entry.arguments and word not in plan.boot_args
    ]
    faults = list(dict.fromkeys(faults_of(plan, entry.arguments) + stale))
    if not faults:
        return Check(_ENTRY, PASSED, expected, f"all in {entry.path}")
    if stale or not set(plan.boot_args) <= set(entry.arguments):
        fix = "Run `systemctl restart tuned`. If that does not help, check that the entry uses $tuned_params."
    else:
        fix = _BY_HAND
    return Check(_ENTRY, FAILED, expected, f"in {entry.path}, {'; '.join(faults)}", fix)


def _unreadable_entry_check(host: Host, plan: Plan) -> Check:
    try:
        faults = faults_of(plan, boot_entry.tuned_arguments(host))
    except PermissionError:
        faults = []
    if faults:
        actual = f"in {boot_entry.TUNED_FILE}, {'; '.join(faults)}"
        return Check(_ENTRY, FAILED, _expected(plan), actual, "Run `systemctl restart tuned`.")
    return unavailable(_ENTRY, _expected(plan), "only root can read GRUB's files")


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
        fix = "The machine has rebooted since the arguments changed, but lacks them. Boot the default GRUB entry."
        damage = [f"Reboot, unless you already have: {message}" for message in boot_record.damage(host)]
        return Check(_RUNNING, FAILED, _expected(plan), actual, damage[0] if damage else fix)
    change = f" The machine went from {record.earlier_machine} to {record.machine}, which takes two boots to tune."
    return Check(_RUNNING, PENDING, _expected(plan), actual, "Reboot." + (change if record.earlier_machine else ""))


def _expected(plan: Plan) -> str:
    return " ".join(plan.boot_args) or "no boot arguments"


def _defaults_advice(host: Host, plan: Plan) -> List[Check]:
    """Cloud images overwrite GRUB_CMDLINE_LINUX_DEFAULT, so the next kernel update drops TuneD's arguments."""
    culprit = ""
    for path in host.glob("/etc/default/grub.d/*.cfg") if plan.boot_args else []:
        for value in re.findall(r"^\s*GRUB_CMDLINE_LINUX_DEFAULT=(.*)", host.get(path) or "", re.MULTILINE):
            if "tuned_params" in value:
                culprit = ""
            elif "GRUB_CMDLINE_LINUX_DEFAULT" not in value:
                culprit = path
    fix = f"In {culprit}, end the value of GRUB_CMDLINE_LINUX_DEFAULT with \\$tuned_params"
    actual = f"{culprit} will make update-grub drop the boot arguments"
    return [Check("boot.grub_defaults", ADVICE, "update-grub keeps the arguments", actual, fix)] if culprit else []
