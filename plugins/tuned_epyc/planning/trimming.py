"""Which services `trim_services` names."""

import re
from typing import NamedTuple, Tuple

from tuned_epyc.errors import UserError, quoted
from tuned_epyc.planning import profiles, values

_SAFE = "avahi-daemon bluetooth ModemManager cups cups-browsed libstoragemgmt ksm ksmtuned rhnsd rhsmcertd packagekit"
_STRICT = (
    "cron crond postfix dnsmasq wpa_supplicant libvirtd virtlogd iprdump iprinit iprupdate mcelog mdmonitor"
    " lvm2-monitor rpcbind nfs-client.target"
)
# These profiles turn KSM off, and these services would turn it on again.
_WITHOUT_KSM = (profiles.LOWLATENCY, profiles.KVM_HOST)
_KSM = "ksm ksmtuned"
_LEVELS = {"none": "", "safe": _SAFE, "strict": f"{_SAFE} {_STRICT}"}
_PROTECTED = re.compile(
    r"(dbus|dbus-broker|messagebus|systemd-(journald|udevd|logind|networkd)(-.*)?|udev|tuned|epyc-tune|sshd?"
    r"|NetworkManager|network-manager|networking|network|ifup|wicked.*|connman|user|(serial-)?getty)(@.*)?\.[a-z]+",
    re.IGNORECASE,
)
_STOPPABLE = (".service", ".socket", ".timer", ".path", "nfs-client.target")
_OTHER_TYPES = (".target", ".mount", ".automount", ".swap", ".slice", ".scope", ".device")


class Trim(NamedTuple):
    level: str = "none"
    added: Tuple[str, ...] = ()
    kept: Tuple[str, ...] = ()  # Units that the user spared with -NAME.

    def units(self, profile: str) -> Tuple[str, ...]:
        always = _KSM if profile in _WITHOUT_KSM else ""
        named = [_unit(name) for name in f"{_LEVELS[self.level]} {always}".split()] + list(self.added)
        kept = set(self.kept)
        return tuple(dict.fromkeys(unit for unit in named if unit not in kept))

    def __str__(self) -> str:
        return " ".join([self.level, *("+" + unit for unit in self.added), *("-" + unit for unit in self.kept)])


def parse(text: str, default_level: str) -> Trim:
    words = values.words(text)
    levels = [_level(word) for word in words if word[0] not in "+-"]
    if len(levels) > 1:
        raise UserError(f"{' and '.join(levels)} are both levels", "Keep one, as in: safe +cron -cups")
    added, kept = (tuple(sorted({_unit(word[1:]) for word in words if word[0] == sign})) for sign in "+-")
    both = set(added) & set(kept)
    for unit in added:
        if is_protected(unit):
            raise UserError(f"{unit} cannot be trimmed: the machine needs it to run or be reached", "Take it out.")
        if unit in both:
            raise UserError(f"{unit} has both + and -", "Keep one of the two.")
    return Trim(levels[0] if levels else default_level, added, kept)


def is_protected(unit: str) -> bool:
    return bool(_PROTECTED.fullmatch(unit)) or not unit.endswith(_STOPPABLE)


def _level(word: str) -> str:
    try:
        return values.choice(*_LEVELS)(word)
    except UserError as error:
        raise UserError(error.problem, error.fix + " A unit needs + or - before it.") from None


def _unit(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:@-]{0,200}", name):
        raise UserError(f"{quoted(name)} is not a unit name", "Write the sign and the name together, as in +cron.")
    return name if name.endswith(_STOPPABLE + _OTHER_TYPES) else name + ".service"
