"""What our TuneD function and plugin do. This code runs inside the daemon, and caches nothing.

An upgrade does not restart TuneD, since a restart would replay /etc/sysctl.d and lift the idle limit for a moment. The
daemon goes on with the release that it loaded, and two rules keep that safe:
- Everything that runs in the daemon is imported at once, so that two releases never mix.
- The profiles use only fields that earlier releases answer too, since the daemon may load the new profiles.
"""

import os
import sys
import traceback
from typing import Callable, Dict, List, NamedTuple

from tuned_epyc.bootloader import boot_record, loaders
from tuned_epyc.bridge import active_profile, last_good, limits_driver, published, sysctl_files
from tuned_epyc.cpulist import to_text
from tuned_epyc.errors import FAULTS, NO_WARNINGS, UserError, Warnings, one_line, suggest
from tuned_epyc.host import ppd, systemd
from tuned_epyc.host.system import CPU_FOLDER, JOURNAL, RUN_FOLDER, Host, output_of
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Idle

NO_LATENCY_LIMIT = 2000000000  # The kernel's default for cpu_dma_latency, in microseconds.

_DIRTY_LIMITS = [f"/proc/sys/vm/dirty_{name}" for name in ("ratio", "bytes", "background_ratio", "background_bytes")]
# The D-Bus methods behind `tuned-adm profile`, `auto_profile` and `off`, in every version of TuneD.
_CHOOSING_METHODS = ("switch_profile", "auto_profile", "disable")


class Originals(NamedTuple):
    """What was in force before our profile, and TuneD does not remember."""

    profile: str
    dirty_limits: Dict[str, str]  # By path. Setting a ratio zeroes its bytes and the reverse, which TuneD cannot undo.


def call(arguments: List[str]) -> str:
    """${f:epyc:plan:PROFILE} gives a packed plan, and ${f:epyc:FIELD:PACKED} one field of it."""
    if len(arguments) != 2:
        raise UserError("${f:epyc} takes two arguments", "Write, for example, ${f:epyc:isolated:${epyc_plan}}.")
    host, (verb, subject) = Host(), arguments
    if verb == "plan":
        # A user who chooses the profile is there to read a refusal. At a boot or a restart nobody is.
        return last_good.load(host, profiles.full_name(subject), may_stand_in=not _is_user_choosing()).packed()
    if verb not in _FIELDS:
        raise UserError(f"${{f:epyc}} has no field '{verb}'", suggest(verb, _FIELDS))
    return _FIELDS[verb](host, last_good.unpack(subject).plan)


def _is_user_choosing() -> bool:
    """Whether this process is TuneD, and is serving a user's choice of a profile. TuneD tells that to no plugin. A
    rollback runs in another thread than the method that waits for it, so this looks at the calls of every thread."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(
        frame.f_code.co_name in _CHOOSING_METHODS and frame.f_globals.get("__name__") == "tuned.daemon.controller"
        for frame in frames
    )


def _latency(host: Host, plan: Plan) -> str:
    """The cpu plugin's force_latency. Without a value, TuneD's dynamic tuning would change the limit by load."""
    if plan.settings.idle == Idle.POLL:
        return "0"
    if plan.settings.idle == Idle.DEFAULT:
        # SLES 15's TuneD 2.10 does not know None, so it gets the kernel's default as a number.
        return "None" if active_profile.tuned_version() >= (2, 13) else str(NO_LATENCY_LIMIT)
    # State 0 polls. Some firmware gives C1 a latency of 0, and a limit of 0 would make every idle CPU poll.
    return str(max(int(host.get(CPU_FOLDER + "/cpu0/cpuidle/state1/latency") or 1), 1))


def _grub_config(host: Host, plan: Plan) -> str:
    """The file for TuneD's boot loader plugin to edit. It needs a path even with no GRUB, and may create the file.
    Where we install the arguments ourselves, the answer /dev/null makes epyc-common turn that plugin off."""
    return RUN_FOLDER + "/no-grub.cfg" if loaders.find(host).is_left_to_tuned else os.devnull


_FIELDS: Dict[str, Callable[[Host, Plan], str]] = {
    "housekeeping": lambda _, plan: to_text(plan.housekeeping),
    "isolated": lambda _, plan: to_text(plan.isolated),
    "cmdline": lambda _, plan: " ".join(plan.boot_args),
    "latency": _latency,
    "grub_config": _grub_config,
    # A pattern that always or never matches. uname_regex is TuneD's only way to make a section conditional.
    "if_hugepages": lambda _, plan: "." if plan.hugepages else active_profile.NEVER,
}


def read_originals() -> Originals:
    """Runs while TuneD makes the plugins' instances, which is before it writes the new profile's name."""
    host = Host()
    limits = {path: host.get(path) or "0" for path in _DIRTY_LIMITS}
    in_force = {path: value for path, value in limits.items() if value != "0"}
    return Originals(host.get(active_profile.ACTIVE) or "", in_force)


def activate(packed: str, expand: Callable[[str], str], originals: Originals) -> Warnings:
    """Publishes the plan and installs its arguments. `expand` puts the daemon's variables in a text."""
    host, loaded = Host(), last_good.unpack(packed)
    plan = loaded.plan
    published.publish(host, plan)
    if loaded.is_chosen:
        host.save(published.CHOSEN, "")
    refused = f"{last_good.about(loaded.refusal)}. {loaded.refusal.fix}" if loaded.refusal else None
    about_plan = Warnings(refused, plan.warnings, ppd.warning(host), boot_record.damage(host))
    not_copied = _attempt("keep a copy of the settings", last_good.keep, host, loaded)
    try:
        options = active_profile.options_in_daemon(host, "bootloader", expand)
        not_set = sysctl_files.undo_vendor_replay(host, expand)
        arguments = active_profile.boot_arguments(options, plan.boot_args, plan.boot_args)
        not_recorded = _attempt("record the boot arguments", boot_record.note_installed, host, arguments, plan.topology)
    finally:
        # The unit comes after the record, which it reads, and does not wait for a boot loader's slow tools.
        not_queued = _queue_unit(host)
    is_skipped = options.get("skip_grub_config", "").lower() in ("1", "y", "yes", "t", "true")
    variables = active_profile.variables_of(host, active_profile.names(host), expand)
    ignored = active_profile.ignored_settings(host, plan.profile, variables)
    about_profile = Warnings(ignored, limits_driver.warning(host, plan), _unapplied(options))
    about_entry = loaders.install(host, [] if is_skipped else arguments)
    unsaved = _attempt("record the previous profile", active_profile.remember_previous, host, originals.profile)
    return Warnings(about_plan, not_copied, not_set, not_recorded, not_queued, about_profile, about_entry, unsaved)


def _unapplied(options: Dict[str, str]) -> Warnings:
    """Names a child profile's options that only TuneD's own boot loader plugin could apply."""
    has_file = options.get("grub2_cfg_file", os.devnull) != os.devnull
    if has_file and options.get("uname_regex") != active_profile.NEVER:
        return NO_WARNINGS
    names = [key for key in options if key.startswith("initrd_add") or (has_file and key == "grub2_cfg_file")]
    return Warnings(f"[bootloader] {name} is not applied. See 'Child profiles' in operating.md." for name in names)


def deactivate() -> Warnings:
    host = Host()
    warnings = _attempt("withdraw the plan", published.withdraw, host)
    # TuneD also rolls back when it is stopped, restarted, reloaded or timed out. The profile then stays chosen, so the
    # next boot must stay tuned. If TuneD's files turn out to name another profile, the unit does what is skipped here.
    if _is_user_choosing():
        warnings = Warnings(warnings, _withdraw_arguments(host))
        warnings = Warnings(warnings, _attempt("remove the copy of the settings", last_good.forget, host))
    return Warnings(warnings, _queue_unit(host))


def _withdraw_arguments(host: Host) -> Warnings:
    """After a failure the record stays as it is, so that the unit tries again."""
    failure = NO_WARNINGS
    if not loaders.find(host).is_left_to_tuned:
        failure = _attempt("take the arguments out of the boot entry", loaders.clear, host, False)
    return failure or _attempt("record that the boot arguments are gone", boot_record.note_withdrawn, host)


def _attempt(step: str, action: Callable[..., object], *arguments: object) -> Warnings:
    """Returns a failure as a warning, so that the steps after this one still run."""
    try:
        action(*arguments)
    except FAULTS as error:
        return Warnings(f"Cannot {step}: {one_line(error)}")
    return NO_WARNINGS


def _queue_unit(host: Host) -> Warnings:
    """Never waits for the unit. The unit is ordered after TuneD, so waiting here would deadlock the boot."""
    result = host.run("systemctl", "--no-block", "restart", systemd.UNIT)
    return Warnings(f"Cannot start {systemd.UNIT}: {result.err} Run `epyc-tune apply`." if result.status else None)


def finish_rollback(originals: Originals) -> Warnings:
    """Runs after every plugin has rolled back."""
    host, warnings = Host(), NO_WARNINGS
    for path, value in originals.dirty_limits.items():
        if host.get(path) == "0":
            warnings = Warnings(warnings, _attempt(f"restore {path}", host.write, path, value))
    # Without D-Bus, a profile is chosen by writing its name and restarting. The new daemon never loads us.
    chosen = " ".join(active_profile.names(host))
    is_leaving = chosen and not active_profile.is_ours_or_gone(host, chosen)
    return Warnings(warnings, hand_over() if is_leaving else None)


def hand_over() -> Warnings:
    """Puts our originals back before another profile is applied. This runs as its own process, so that the journal is
    read by the release that wrote it. It does not use the unit, which systemd may be holding back for TuneD."""
    host = Host()
    if not host.exists(JOURNAL):
        return NO_WARNINGS
    return _attempt("put back all original values", output_of, host, "epyc-tune", "apply", "--hand-over")


def verify() -> List[str]:
    """Returns epyc-verify's faults for TuneD's log. It runs as its own process, so that it loads the profile anew."""
    result = Host().run("epyc-verify")
    return (result.out + result.err).splitlines() or ["epyc-verify failed"] if result.status else []
