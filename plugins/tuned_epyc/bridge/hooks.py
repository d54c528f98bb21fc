"""What our TuneD function and plugin do. This code runs inside the daemon, which keeps its loaded modules across an
upgrade of our package. So it imports everything at once, which keeps two versions from mixing, and caches nothing."""

import functools
import os
from typing import Callable, Dict, List

from tuned_epyc.bootloader import boot_record, loaders
from tuned_epyc.bridge import (
    active_profile,
    children,
    last_good,
    limits_driver,
    previous_profile,
    published,
    sysctl_files,
    tuned_adm,
)
from tuned_epyc.bridge.packing import pack, unpack
from tuned_epyc.cpulist import to_text
from tuned_epyc.errors import FAULTS, UserError, one_line, suggest
from tuned_epyc.host import ppd, systemd
from tuned_epyc.host.system import CPU_FOLDER, JOURNAL, RUN_FOLDER, Host, output_of
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan

NO_LATENCY_LIMIT = 2000000000  # The kernel's default for cpu_dma_latency, in microseconds.

_DIRTY_LIMITS = [f"/proc/sys/vm/dirty_{name}" for name in ("ratio", "bytes", "background_ratio", "background_bytes")]


def call(arguments: List[str]) -> str:
    """${f:epyc:plan:PROFILE} gives a packed plan, and ${f:epyc:FIELD:PACKED} one field of it."""
    if len(arguments) != 2:
        raise UserError("${f:epyc} takes two arguments", "Write, for example, ${f:epyc:isolated:${epyc_plan}}.")
    host, (verb, subject) = Host(), arguments
    if verb == "plan":
        # A user who chooses the profile is there to read a refusal. At a boot or a restart nobody is.
        return pack(last_good.load(host, profiles.full_name(subject), may_stand_in=not tuned_adm.is_choosing()))
    if verb not in _FIELDS:
        raise UserError(f"${{f:epyc}} has no field '{verb}'", suggest(verb, _FIELDS))
    return _FIELDS[verb](host, unpack(subject).plan)


def _latency(host: Host, plan: Plan) -> str:
    """The cpu plugin's force_latency. Without a value, TuneD's dynamic tuning would change the limit by load."""
    if plan.settings.idle != "c1":
        return "0" if plan.settings.idle == "poll" else _no_limit()
    # State 0 polls. Some firmware gives C1 a latency of 0, and a limit of 0 would make every idle CPU poll.
    return str(max(int(host.get(CPU_FOLDER + "/cpu0/cpuidle/state1/latency") or 1), 1))


def _no_limit() -> str:
    """SLES 15's TuneD 2.10 does not know None, so it gets the kernel's default as a number."""
    from tuned import version

    return "None" if (version.TUNED_VERSION_MAJOR, version.TUNED_VERSION_MINOR) >= (2, 13) else str(NO_LATENCY_LIMIT)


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
    "if_hugepages": lambda _, plan: "." if plan.hugepages else "(?!)",
}


def activate(packed: str, expand: Callable[[str], str]) -> List[str]:
    """Publishes the plan and installs its arguments, and returns what the user should be told. `expand` puts the
    daemon's variables in a text."""
    host, loaded = Host(), unpack(packed)
    plan = loaded.plan
    published.publish(host, plan)
    messages = [f"{last_good.about(loaded.refusal)}. {loaded.refusal.fix}"] if loaded.refusal else []
    messages += [*plan.warnings, *ppd.warning(host), *boot_record.damage(host)]
    messages += _attempt("keep a copy of the settings", lambda: last_good.keep(host, loaded))
    try:
        options = active_profile.boot_options(host, expand)
        messages += sysctl_files.undo_vendor_replay(host, expand)
        arguments = active_profile.boot_arguments(options, plan.boot_args, plan.boot_args)
        messages += _attempt(
            "record the boot arguments", lambda: boot_record.note_installed(host, arguments, plan.topology)
        )
    finally:
        # The unit comes after the record, which it reads, and does not wait for a boot loader's slow tools.
        messages += _queue_unit(host)
    is_skipped = options.get("skip_grub_config", "").lower() in ("1", "y", "yes", "t", "true")
    variables = active_profile.variables_of(host, active_profile.names(host), expand)
    messages += children.ignored_settings(host, plan.profile, variables) + limits_driver.warning(host, plan)
    return messages + _unapplied(options) + loaders.install(host, [] if is_skipped else arguments)


def profile_being_replaced() -> str:
    """TuneD writes the new profile's name only after it has made the plugins' instances."""
    return Host().get(active_profile.ACTIVE) or ""


def remember(replaced: str) -> List[str]:
    return _attempt("record the previous profile", lambda: previous_profile.remember(Host(), replaced))


def _unapplied(options: Dict[str, str]) -> List[str]:
    """Names a child profile's options that only TuneD's own boot loader plugin could apply."""
    has_file = options.get("grub2_cfg_file", os.devnull) != os.devnull
    if has_file and options.get("uname_regex") != active_profile.NEVER:
        return []
    names = [key for key in options if key.startswith("initrd_add") or (has_file and key == "grub2_cfg_file")]
    return [f"[bootloader] {name} is not applied. See 'Child profiles' in operating.md." for name in names]


def deactivate() -> List[str]:
    host = Host()
    messages = _attempt("withdraw the plan", lambda: published.withdraw(host))
    # TuneD also rolls back when it is stopped, restarted, reloaded or timed out. The profile then stays chosen, so the
    # next boot must stay tuned. If TuneD's files turn out to name another profile, the unit does what is skipped here.
    if tuned_adm.is_choosing():
        messages += _withdraw_arguments(host)
        messages += _attempt("remove the copy of the settings", lambda: last_good.forget(host))
    return messages + _queue_unit(host)


def _withdraw_arguments(host: Host) -> List[str]:
    """After a failure the record stays as it is, so that the unit tries again."""
    failure = []
    if not loaders.find(host).is_left_to_tuned:
        failure = _attempt("take the arguments out of the boot entry", lambda: loaders.clear(host, False))
    return failure or _attempt("record that the boot arguments are gone", lambda: boot_record.note_withdrawn(host))


def _attempt(step: str, action: Callable[[], object]) -> List[str]:
    """Returns a failure as a message, so that the steps after this one still run."""
    try:
        action()
    except FAULTS as error:
        return [f"Cannot {step}: {one_line(error)}"]
    return []


def _queue_unit(host: Host) -> List[str]:
    """Never waits for the unit. The unit is ordered after TuneD, so waiting here would deadlock the boot."""
    result = host.run("systemctl", "--no-block", "restart", systemd.UNIT)
    return [f"Cannot start {systemd.UNIT}: {result.err} Run `epyc-tune apply`."] if result.status else []


def names_other_profile() -> bool:
    """Whether TuneD's files name a profile that is not ours."""
    host = Host()
    names = " ".join(active_profile.names(host))
    return bool(names) and not previous_profile.is_ours_or_gone(host, names)


def hand_over() -> List[str]:
    """Puts our originals back before another profile is applied. This runs as its own process, so that the journal is
    read by the release that wrote it. It does not use the unit, which systemd may be holding back for TuneD."""
    host = Host()
    if not host.exists(JOURNAL):
        return []
    return _attempt("put back all original values", lambda: output_of(host, "epyc-tune", "apply", "--hand-over"))


def dirty_limits() -> Dict[str, str]:
    """Reads the dirty limits in force. Setting a ratio zeroes its bytes and the reverse, which TuneD cannot undo."""
    host = Host()
    values = {path: host.get(path) or "0" for path in _DIRTY_LIMITS}
    return {path: value for path, value in values.items() if value != "0"}


def restore_dirty_limits(limits: Dict[str, str]) -> List[str]:
    host, messages = Host(), []
    for path, value in limits.items():
        if host.get(path) == "0":
            messages += _attempt(f"restore {path}", functools.partial(host.write, path, value))
    return messages


def verify() -> List[str]:
    """Returns epyc-verify's faults for TuneD's log. It runs as its own process, so that it loads the profile anew."""
    result = Host().run("epyc-verify")
    return (result.out + result.err).splitlines() or ["epyc-verify failed"] if result.status else []
