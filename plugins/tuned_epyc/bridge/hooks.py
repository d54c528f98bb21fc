"""What our TuneD function and plugin do. This code runs inside the daemon, which keeps its loaded modules across an
upgrade of our package. So it imports everything at once, which keeps two versions from mixing, and caches nothing."""

import base64
import functools
import json
import zlib
from typing import Callable, Dict, List

from tuned_epyc.bootloader import boot_entry, boot_record
from tuned_epyc.bridge import published
from tuned_epyc.cpulist import to_text
from tuned_epyc.errors import UserError, suggest
from tuned_epyc.host import systemd
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.planning import plan as planner
from tuned_epyc.planning import profiles, settings, settings_file, stored
from tuned_epyc.planning.plan import Plan

NO_LATENCY_LIMIT = 2000000000  # The kernel's default for cpu_dma_latency, in microseconds.

_DIRTY_LIMITS = [f"/proc/sys/vm/dirty_{name}" for name in ("ratio", "bytes", "background_ratio", "background_bytes")]


def call(arguments: List[str]) -> str:
    """${f:epyc:plan:PROFILE} gives a packed plan, and ${f:epyc:FIELD:PACKED} one field of it."""
    if len(arguments) != 2:
        raise UserError("${f:epyc} takes two arguments", "Write, for example, ${f:epyc:isolated:${epyc_plan}}.")
    host, (verb, subject) = Host(), arguments
    if verb == "plan":
        return pack(_plan(host, profiles.full_name(subject)))
    if verb not in _FIELDS:
        raise UserError(f"${{f:epyc}} has no field '{verb}'", suggest(verb, _FIELDS))
    return _FIELDS[verb](host, unpack(subject))


def _plan(host: Host, profile: str) -> Plan:
    entries = settings_file.read_if_present(host.path(profiles.settings_path(profile)))
    chosen = settings.build(profile, entries)
    return planner.make(host.topology(), profile, chosen)


def pack(plan: Plan) -> str:
    """Encodes the plan as base64, because TuneD would take JSON's braces and colons for its own syntax."""
    return base64.b64encode(zlib.compress(json.dumps(stored.to_json(plan)).encode())).decode()


def unpack(packed: str) -> Plan:
    try:
        return stored.from_json(json.loads(zlib.decompress(base64.b64decode(packed)).decode()))
    except (ValueError, zlib.error):
        fix = "Use or include epyc-lowlatency, epyc-hpc, epyc-kvm-host or epyc-eda; epyc-common does not work alone."
        raise UserError("the variable epyc_plan holds no plan", fix) from None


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


_FIELDS: Dict[str, Callable[[Host, Plan], str]] = {
    "housekeeping": lambda _, plan: to_text(plan.housekeeping),
    "isolated": lambda _, plan: to_text(plan.isolated),
    "cmdline": lambda _, plan: " ".join(plan.boot_args),
    "latency": _latency,
    "grub_config": lambda host, _: boot_entry.grub_config(host) or boot_entry.NO_GRUB,
    # A pattern that always or never matches. uname_regex is TuneD's only way to make a section conditional.
    "if_hugepages": lambda _, plan: "." if plan.hugepages else "(?!)",
}


def activate(packed: str) -> List[str]:
    """Publishes the plan once TuneD's own plugins have run, and returns what the user should be told."""
    host, plan = Host(), unpack(packed)
    published.publish(host, plan)
    messages = [*plan.warnings, *_queue_unit(host), *boot_record.damage(host)]
    installed = boot_entry.tuned_arguments(host)
    messages += _attempt(
        "record the boot arguments", lambda: boot_record.note_installed(host, installed, plan.topology)
    )
    entry = boot_entry.default_entry(host)
    if not set(plan.boot_args) <= set(entry.arguments if entry else []):
        where = f"are not in {entry.path}" if entry else "were not installed, as no GRUB was found"
        messages.append(f"The boot arguments {where}. Add those of `epyc-tune plan --format cmdline` by hand.")
    elif not set(installed) <= set(host.command_line()):
        messages.append("Reboot to finish, then run epyc-verify.")
    return messages


def deactivate() -> List[str]:
    host = Host()
    messages = _attempt("withdraw the plan", lambda: published.withdraw(host))
    messages += _attempt("record that the boot arguments are gone", lambda: boot_record.note_withdrawn(host))
    return messages + _queue_unit(host)


def _attempt(step: str, action: Callable[[], None]) -> List[str]:
    """Returns a failure as a message, so that the steps after this one still run."""
    try:
        action()
    except OSError as error:
        return [f"Cannot {step}: {error}"]
    return []


def _queue_unit(host: Host) -> List[str]:
    """Never waits for the unit. The unit is ordered after TuneD, so waiting here would deadlock the boot."""
    result = host.run("systemctl", "--no-block", "restart", systemd.UNIT)
    return [f"Cannot start {systemd.UNIT}: {result.err} Run `epyc-tune apply`."] if result.status else []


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
