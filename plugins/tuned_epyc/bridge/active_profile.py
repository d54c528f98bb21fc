"""Which profile is active, which was before ours, and what TuneD's own loader makes of one. Loading changes nothing."""

import contextlib
import logging
import os
import re
from types import SimpleNamespace
from typing import Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cmdline
from tuned_epyc.bridge import last_good
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import full_name, settings_path
from tuned_epyc.planning.settings import Settings

ACTIVE = "/etc/tuned/active_profile"
POST_LOADED = "/etc/tuned/post_loaded_profile"
_PREVIOUS = "/var/lib/tuned-epyc/previous-profile"  # Active before ours. TuneD forgets it, and `reset` names it.

NEVER = "(?!)"  # The uname_regex with which epyc-common turns off TuneD's boot loader plugin.
_NOT_OPTIONS = ("priority", "uname_regex")  # TuneD 2.10 leaves these among a section's options.

Options = Dict[str, str]


class Section(NamedTuple):
    plugin: str
    devices: str
    options: Options


class Active(NamedTuple):
    names: List[str]
    is_ours: bool = False
    error: Optional[UserError] = None  # Why the profile does not load.
    plan: Optional[Plan] = None  # Made afresh, from the settings and the machine as they are now.
    sections: Tuple[Section, ...] = ()  # In TuneD's order.
    has_daemon: bool = True
    refusal: Optional[UserError] = None  # Why `plan` is made from the last good settings, and not from the file.

    def options(self, plugin: str) -> Options:
        """Merges the options of all the plugin's sections. A later section overrides an earlier one."""
        return {key: value for name, _, options in self.sections if name == plugin for key, value in options.items()}


class _Foreign(Exception):
    """Stops the loader before it runs the functions of a profile that is not ours, since some of them create files."""


def names(host: Host) -> List[str]:
    return f"{host.get(ACTIVE) or ''} {host.get(POST_LOADED) or ''}".split()


def forget(host: Host) -> None:
    """Leaves TuneD's files as `tuned-adm off` does."""
    if names(host):
        host.save("/etc/tuned/profile_mode", "manual\n")
        host.save(ACTIVE, "")
        host.save(POST_LOADED, "")


def remember_previous(host: Host, replaced: str) -> None:
    """A boot, a restart and a switch between two profiles of ours all keep the record."""
    if replaced == host.get(ACTIVE) or is_ours_or_gone(host, replaced):
        return
    if replaced:
        host.save(_PREVIOUS, replaced + "\n")
    else:
        host.remove(_PREVIOUS)


def is_ours_or_gone(host: Host, chosen: str) -> bool:
    try:
        return "epyc_plan" in variables_of(host, chosen.split())
    except Exception as error:
        # The loader raises whatever its parser does, and some stock profiles load only when they are expanded.
        return any(f"Cannot find profile '{name}'" in str(error) for name in chosen.split())


def way_back(host: Host) -> List[str]:
    """We only name the previous profile, since its own boot arguments and tuning would come as a surprise."""
    previous = host.get(_PREVIOUS)
    if not previous:
        return ["no profile is active now; `tuned-adm auto_profile` activates the one that TuneD recommends"]
    return [f"no profile is active now; `tuned-adm profile {previous}` brings back the one before ours"]


def load(host: Host) -> Active:
    active = names(host)
    if not active:
        return Active(active)
    try:
        with _without_logging():
            return _load(host, active)
    except ImportError as error:
        raise UserError(f"TuneD cannot be loaded: {error}", "Install tuned, and use the system's Python.") from None


@contextlib.contextmanager
def _without_logging() -> Iterator[None]:
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _load(host: Host, active: List[str]) -> Active:
    from tuned import consts, profiles

    seen = []

    class Variables(profiles.variables.Variables):  # type: ignore[misc]
        def add_from_cfg(self, cfg: Options) -> None:
            if not cfg:  # From 2.26, TuneD also calls this for a profile that has no variables.
                return
            if "epyc_plan" not in cfg:
                raise _Foreign
            seen.append(cfg)
            super().add_from_cfg(cfg)

    folders: List[str] = []
    try:
        config, variables = _config(host), Variables()
        folders = _folders(config)
        units = _units(host, active, config, variables)
        if not seen:
            raise _Foreign
        sections = _sections(units, variables)
        plan, _, refusal, _ = last_good.unpack(variables.expand("${epyc_plan}"))
    except _Foreign:
        return Active(active)
    except Exception as error:  # Whatever a profile makes the loader raise, `reset` must still work.
        return Active(active, bool(seen), _explain(host, str(error), folders))
    return Active(active, True, None, plan, sections, config.get_bool(consts.CFG_DAEMON, True), refusal)


def variables_of(host: Host, chosen: List[str], expand: Callable[[str], str] = str) -> Options:
    """The merged [variables] of some profiles, as they are written. Without `expand`, no profile's functions run."""
    found: Options = {}
    _units(host, chosen, _config(host), SimpleNamespace(expand=expand, add_from_cfg=found.update))
    return found


def options_in_daemon(host: Host, plugin: str, expand: Callable[[str], str]) -> Options:
    """For our plugin, which cannot see other sections: the merged options of another plugin's sections, a child
    profile's included. It uses the variables that the daemon has, so that no second plan is made."""
    variables, active = SimpleNamespace(expand=expand, add_from_cfg=lambda _: None), names(host)
    units = _units(host, active, _config(host), variables) if active else []
    if not any(unit.type == "epyc" for unit in units):
        problem = f"TuneD could not write {ACTIVE}, so the boot entry stays as it is"
        raise UserError(problem, "Make room on that file system, and choose the profile again with tuned-adm")
    units = [unit for unit in units if unit.type == plugin]
    options = Active(active, sections=_sections(units, variables)).options(plugin)
    if units and plugin == "bootloader":
        options["uname_regex"] = getattr(units[-1], "uname_regex", None) or ""
    return options


def tuned_version() -> Tuple[int, int]:
    from tuned import version

    return version.TUNED_VERSION_MAJOR, version.TUNED_VERSION_MINOR


def replays_sysctls(host: Host) -> bool:
    return bool(_config(host).get_bool("reapply_sysctl", True))


def boot_arguments(options: Options, planned: Sequence[str], instead: Sequence[str]) -> List[str]:
    """Merges the cmdline options by TuneD's rules, with `instead` where the options have the `planned` arguments."""
    found: List[str] = []
    for key, value in options.items():
        if key == "cmdline_epyc" and value == " ".join(planned):
            found += instead
        elif key.startswith("cmdline") and value.startswith("-"):
            # TuneD subtracts before it expands variables, so a leading - cannot remove the plan's arguments.
            found = [word for word in found if word in instead or word not in value[1:].split()]
        elif key.startswith("cmdline"):
            found += cmdline.WORD.findall(re.sub(r'^[+\\]|^"(.*)"$', r"\1", value).replace("\\$", "$"))
    return found


def _config(host: Host) -> Any:
    from tuned import consts
    from tuned.utils.global_config import GlobalConfig

    # In SLES 15's TuneD 2.10, GlobalConfig takes no path.
    return GlobalConfig(host.path(consts.GLOBAL_CONFIG_FILE)) if host.root else GlobalConfig()


def _units(host: Host, active: List[str], config: Any, variables: Any) -> List[Any]:
    from tuned import profiles

    locator = profiles.Locator([host.path(folder) for folder in _folders(config)])
    loader = profiles.Loader(locator, profiles.Factory(), profiles.Merger(), config, variables)
    return list(loader.load(active).units.values())


def _folders(config: Any) -> List[str]:
    from tuned import consts

    if hasattr(consts, "CFG_PROFILE_DIRS"):  # TuneD 2.23 made the folders configurable.
        return list(config.get_list(consts.CFG_PROFILE_DIRS, consts.CFG_DEF_PROFILE_DIRS))
    return list(consts.LOAD_DIRECTORIES)


def _sections(units: Iterable[Any], variables: Any) -> Tuple[Section, ...]:
    def priority(unit: Any) -> int:
        return int(getattr(unit, "priority", None) or unit.options.get("priority", 0))

    def section(unit: Any) -> Section:
        options = {key: variables.expand(value) for key, value in unit.options.items() if key not in _NOT_OPTIONS}
        return Section(unit.type, unit.devices, options)

    return tuple(map(section, sorted(filter(_applies, units), key=priority)))


def _applies(unit: Any) -> bool:
    """Whether TuneD would use this section of the profile. The two conditions came with TuneD 2.13."""
    uname, cpuinfo = getattr(unit, "uname_regex", None), getattr(unit, "cpuinfo_regex", None)
    if unit.type == "bootloader" and uname == NEVER:  # We apply this section in TuneD's place.
        uname = None
    if not unit.enabled or (uname and not re.search(uname, " ".join(os.uname()), re.MULTILINE)):
        return False
    return not cpuinfo or bool(re.search(cpuinfo, Host().read("/proc/cpuinfo"), re.MULTILINE))


def _explain(host: Host, message: str, folders: List[str]) -> UserError:
    missing = re.match(r"Cannot find profile '([^']*)'", message)
    if missing and host.exists(f"/etc/tuned/{missing.group(1)}/tuned.conf"):
        name = missing.group(1)
        fix = f"Move /etc/tuned/{name} into {folders[-1]}, where this TuneD looks."
        return UserError(f"TuneD cannot find the profile {name}", fix)
    problem, _, fix = message.partition("\n")
    return UserError(problem, fix or "Mend the profile, or choose another with tuned-adm.")


def base_of(host: Host, name: str) -> Optional[Tuple[str, Warnings]]:
    """The profile of ours that a child includes, and warnings. None if TuneD has no profile of this name."""
    try:
        with _without_logging():
            variables = variables_of(host, [name])
    except Exception as error:  # The loader raises whatever its parser does, and TuneD may not be installed.
        if not any(host.exists(f"/etc/tuned/{folder}{name}/tuned.conf") for folder in ("", "profiles/")):
            return None
        raise UserError(f"TuneD cannot load the profile {name}: {error}", "Mend it, or name one of ours.") from None
    match = re.fullmatch(r"\$\{f:epyc:plan:([\w-]+)\}", variables.get("epyc_plan", ""))
    if not match:
        raise UserError(f"the profile {name} includes no epyc profile", "Add include=epyc-lowlatency to its [main].")
    base = full_name(match.group(1))
    return base, ignored_settings(host, base, variables)


def ignored_settings(host: Host, profile: str, variables: Options) -> Warnings:
    """Stock profiles take settings from [variables], or from a file that it includes, so people put ours there."""
    ours, included = settings_path(profile), os.path.normpath(variables.get("include", ""))
    text = host.get(included) if os.path.isabs(included) and included != ours else None
    found = [(key, value, "[variables]") for key, value in variables.items()]
    found += [(key, value, included) for key, value in re.findall(r"(?m)^\s*(\w+)\s*=(.*)", text or "")]
    return Warnings(
        f"{key} in the profile's {where} has no effect on the plan. Set it in {ours}."
        for key, value, where in found
        if key in Settings._fields and "epyc_plan" not in value  # A value that comes from the plan agrees with it.
    )
