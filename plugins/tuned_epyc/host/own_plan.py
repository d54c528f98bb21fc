"""The plan of a profile for the running machine, from its settings file."""

from tuned_epyc.host.system import Host
from tuned_epyc.planning import plan, profiles, settings, settings_file


def make(host: Host, profile: str) -> plan.Plan:
    entries = settings_file.read_if_present(host.path(profiles.settings_path(profile)))
    chosen = settings.build(profile, entries)
    return plan.make(host.topology(), profile, chosen)
