"""The plan that a profile loads with, as the value of TuneD's variable epyc_plan.

The last settings that the profile was activated with stand in for a settings file that is refused, so that a typo does
not cost a running host, or the next boot, its tuning."""

import base64
import contextlib
import json
import zlib
from typing import NamedTuple, Optional, Sequence

from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles, settings_file, stored
from tuned_epyc.planning.plan import Plan, from_entries
from tuned_epyc.planning.settings import Entry

_PATH = "/var/lib/tuned-epyc/{}-last-good.conf"


class Loaded(NamedTuple):
    plan: Plan
    settings: str  # As they were written, since a word such as `all` means other CPUs on other hardware.
    refusal: Optional[UserError]  # What is wrong with the settings file, if the last good settings stand in for it.
    is_chosen: bool = False  # A user has just chosen the profile, and TuneD is not merely starting.

    def packed(self) -> str:
        """Encodes it all as base64, because TuneD would take JSON's braces and colons for its own syntax."""
        refusal = self.refusal and [self.refusal.problem, self.refusal.fix]
        data = [stored.to_json(self.plan), self.settings, refusal, self.is_chosen]
        return base64.b64encode(zlib.compress(json.dumps(data).encode())).decode()


def unpack(packed: str) -> Loaded:
    try:
        plan, settings, refusal, is_chosen = json.loads(zlib.decompress(base64.b64decode(packed)).decode())
        return Loaded(stored.from_json(plan), settings, refusal and UserError(*refusal), is_chosen)
    except (ValueError, zlib.error):
        fix = "Use or include epyc-lowlatency, epyc-hpc, epyc-kvm-host or epyc-eda; epyc-common does not work alone."
        raise UserError("the variable epyc_plan holds no plan", fix) from None


def load(host: Host, profile: str, may_stand_in: bool) -> Loaded:
    """Plans the machine as it is now. If the last good settings do not fit it either, the file's refusal is raised."""
    topology = host.topology()
    try:
        entries = settings_file.read_if_present(host.path(profiles.settings_path(profile)))
        return Loaded(from_entries(topology, profile, entries), _text(entries), None, not may_stand_in)
    except UserError as refusal:
        if may_stand_in:
            with contextlib.suppress(UserError):
                entries = settings_file.read(host.path(_PATH.format(profile)))
                return Loaded(from_entries(topology, profile, entries), _text(entries), refusal)
        raise


def _text(entries: Sequence[Entry]) -> str:
    return "".join(f"{entry.key} = {entry.text}\n" for entry in entries)


def about(refusal: UserError) -> str:
    return f"{refusal.problem}; the last good settings are in force"


def keep(host: Host, loaded: Loaded) -> None:
    host.provide(_PATH.format(loaded.plan.profile), loaded.settings)


def forget(host: Host) -> None:
    for profile in profiles.DEFAULTS:
        host.remove(_PATH.format(profile))
