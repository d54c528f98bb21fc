"""The settings: their types, how each is read, and their one canonical spelling."""

from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence, Tuple, Union

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, located, quoted, suggest
from tuned_epyc.machine.model import CpuSets
from tuned_epyc.planning import hugepages, kernel_args, modules, profiles, trimming, values
from tuned_epyc.words import Word


class Isolation(Word):
    BOOT = "boot"
    DYNAMIC = "dynamic"


class Idle(Word):
    C1 = "c1"
    POLL = "poll"
    DEFAULT = "default"


class Switch(Word):
    ON = "on"
    OFF = "off"
    DEFAULT = "default"


class Guests(Word):
    SHARED = "shared"
    DEDICATED = "dedicated"


class Sev(Word):
    OFF = "off"
    SEV = "sev"
    ES = "sev-es"
    SNP = "snp"

    def protects_more_than(self, other: "Sev") -> bool:
        return list(Sev).index(self) > list(Sev).index(other)


class Settings(NamedTuple):
    housekeeping: Union[str, CpuSet] = "auto"
    isolated_cores: Optional[CpuSet] = None
    isolation: Isolation = Isolation.BOOT
    nic: Tuple[str, ...] = ()
    nic_queues: str = "default"
    ccx_map: CpuSets = ()
    load_balance: bool = True
    idle: Idle = Idle.C1
    boost: Switch = Switch.DEFAULT
    boost_limit: values.Boost = values.Boost()
    power_limit: str = "default"
    fair_server: Switch = Switch.ON
    migration_cost_ns: Optional[int] = None
    cache_aware: Switch = Switch.DEFAULT
    hugepages: "hugepages.Request" = hugepages.Request()
    hugepage_size: str = "2M"
    irq_keep: Tuple[str, ...] = ()
    trim_services: trimming.Trim = trimming.Trim()
    preload_modules: Tuple[str, ...] = ()
    guests: Guests = Guests.SHARED
    sev: Sev = Sev.OFF
    boot_args_add: Tuple[str, ...] = ()
    boot_args_drop: Tuple[str, ...] = ()


class Entry(NamedTuple):
    key: str
    text: str  # Empty for the default.
    place: str  # For messages: a file and line, or an option.
    is_cut: bool = False  # A # in the middle of a word has ended the text.


CPU_KEYS = ("isolated_cores", "housekeeping", "ccx_map")

_READERS: Dict[str, Callable[[str], Any]] = {
    "housekeeping": values.policy_or_cpus,
    "isolated_cores": values.cpus,
    "isolation": values.choice(*Isolation),
    "nic": values.words,
    "nic_queues": values.queues,
    "ccx_map": values.cpu_groups,
    "load_balance": values.switch,
    "idle": values.choice(*Idle),
    "boost": values.choice(*Switch),
    "boost_limit": values.parse_boost,
    "power_limit": values.parse_power,
    "fair_server": values.choice(Switch.ON, Switch.OFF),
    "migration_cost_ns": values.nanoseconds,
    "cache_aware": values.choice(*Switch),
    "hugepages": hugepages.parse,
    "hugepage_size": hugepages.parse_size,
    "irq_keep": values.patterns,
    "preload_modules": modules.parse,
    "guests": values.choice(*Guests),
    "sev": values.choice(*Sev),
    "boot_args_add": kernel_args.parse_additions,
    "boot_args_drop": kernel_args.parse,
}
_ONLY_IN = {"guests": profiles.KVM_HOST, "sev": profiles.KVM_HOST, "isolation": profiles.LOWLATENCY}
_FROM_OTHER_PROFILES = {
    "netdev_queue_count": "Use nic_queues, and name the NICs in nic.",
    "no_balance_cores": "Take it out: load_balance = false keeps the scheduler off all isolated CPUs.",
    "isolate_managed_irq": "Take it out: managed IRQs are always kept off isolated CPUs.",
    "max_power_state": "Use idle = c1, poll or default.",
}


def build(profile: str, entries: Sequence[Entry] = ()) -> Settings:
    """The profile's default settings, overridden by the entries."""
    defaults = {key: _read(profile, key, text) for key, text in profiles.DEFAULTS[profile].items()}
    read = {entry.key: read_entry(profile, entry) for entry in entries}
    places = {entry.key: entry.place for entry in entries if entry.text}
    chosen = {key: read[key] for key in places}
    if "housekeeping" in chosen and "isolated_cores" in chosen:
        both = f"housekeeping ({places['housekeeping']}) and isolated_cores ({places['isolated_cores']})"
        raise UserError(f"{both} are both set", "Keep only one of the two: the remaining CPUs form the other set.")
    if chosen.get("nic_queues", "default") != "default" and not chosen.get("nic"):
        fix = "Name the NICs in nic, or write nic_queues = default."
        raise UserError(f"{places['nic_queues']}: nic_queues is set, but no NIC is named", fix)
    return Settings(**{**defaults, **chosen})


def spelled_out(entry: Entry, present: CpuSet) -> Entry:
    """The entry with numbers for `N` and `all`, so that it can be read without the machine."""
    return entry._replace(text=cpulist.spell_out(entry.text, present)) if entry.key in CPU_KEYS else entry


def read_entry(profile: str, entry: Entry) -> Any:
    """The entry's value, or None if it is empty."""
    if entry.key not in Settings._fields:
        fix = _FROM_OTHER_PROFILES.get(entry.key) or suggest(entry.key, Settings._fields)
        raise UserError(f"{entry.place}: unknown setting {quoted(entry.key)}", fix)
    with located(f"{entry.place}: {entry.key}"):
        return _read(profile, entry.key, entry.text) if entry.text else None


def _read(profile: str, key: str, text: str) -> Any:
    if "${" in text:
        instead = "For one core on each socket write housekeeping = core-per-socket; for whole CCXs take the line out."
        fix = instead if key == "isolated_cores" else "Write the value itself."
        raise UserError("TuneD's ${...} is not expanded in this file", fix)
    if key == "trim_services":
        return trimming.parse(text, profiles.DEFAULTS[profile].get(key, "none"))
    value = _READERS[key](text)
    if _ONLY_IN.get(key, profile) != profile and value != getattr(Settings(), key):
        raise UserError(f"only {_ONLY_IN[key]} has this setting", "Take it out, or use that profile.")
    if profile == profiles.KVM_HOST and key == "load_balance" and not value:
        raise UserError("without load balancing a guest's vCPUs pile up on one CPU", "Use guests = dedicated instead.")
    return value


def to_text(settings: Settings) -> Dict[str, str]:
    """Every setting, spelled so that `build` reads back the same settings."""
    texts = {key: _spell(value) for key, value in settings._asdict().items()}
    texts["ccx_map"] = "; ".join(map(cpulist.to_text, settings.ccx_map))
    texts["irq_keep"] = texts["irq_keep"] or "none"
    texts["preload_modules"] = texts["preload_modules"] or "none"
    texts["migration_cost_ns"] = texts["migration_cost_ns"] or "default"
    if settings.isolated_cores:
        texts["housekeeping"] = ""
    return texts


def _spell(value: object) -> str:
    if isinstance(value, frozenset):
        return cpulist.to_text(value)
    if isinstance(value, bool):
        return str(value).lower()
    if type(value) is tuple:
        return " ".join(map(str, value))
    return "" if value is None else str(value)
