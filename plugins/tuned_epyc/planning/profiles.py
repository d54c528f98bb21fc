"""The four profiles' names and default settings."""

from typing import Dict

from tuned_epyc.errors import UserError, quoted, suggest

LOWLATENCY, HPC, KVM_HOST, EDA = "epyc-lowlatency", "epyc-hpc", "epyc-kvm-host", "epyc-eda"
CONFINING = (LOWLATENCY, KVM_HOST)  # These keep the system's own tasks off the isolated CPUs.

# Each profile's differences from the defaults in settings.Settings, spelled as in a settings file.
DEFAULTS: Dict[str, Dict[str, str]] = {
    LOWLATENCY: {
        "load_balance": "false",
        "fair_server": "off",
        "cache_aware": "off",
        "trim_services": "safe",
        "preload_modules": "default",
    },
    HPC: {"housekeeping": "none", "boost": "on", "migration_cost_ns": "5000000", "cache_aware": "off"},
    KVM_HOST: {"irq_keep": "vfio-*"},
    EDA: {"housekeeping": "none", "boost": "on", "idle": "default", "migration_cost_ns": "10000"},
}


def full_name(name: str) -> str:
    """Takes a name with or without epyc-."""
    lower = name.strip().lower()
    full = lower if lower.startswith("epyc-") else "epyc-" + lower
    if full == EDA + "-base":
        return EDA
    if full not in DEFAULTS:
        raise UserError(f"there is no profile {quoted(name)}", suggest(full, DEFAULTS))
    return full


def settings_path(profile: str) -> str:
    return f"/etc/tuned/{profile}-variables.conf"
