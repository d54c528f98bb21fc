"""Which kernel modules `preload_modules` names."""

import re
from typing import Sequence, Tuple

from tuned_epyc.errors import UserError, quoted
from tuned_epyc.planning import values

# Everyday commands and the start of a container load these on demand. None of them makes an interface, or changes how
# packets or disks are handled.
_DEFAULT = (
    "inet_diag tcp_diag udp_diag raw_diag mptcp_diag unix_diag netlink_diag af_packet_diag vsock_diag xsk_diag "
    "nf_tables overlay veth tun"
)
_MOST = 200


def parse(text: str) -> Tuple[str, ...]:
    """The kernel spells every dash in a module's name as an underscore."""
    words = values.words(text)
    if len(words) > _MOST:
        raise UserError(f"there are over {_MOST} modules", "Name only those that load while a workload runs.")
    for word in words:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,54}", word):
            fix = "Write the names as `lsmod` shows them. To keep the usual ones, write default too: default sctp."
            raise UserError(f"{quoted(word)} is not the name of a module", fix)
    names = (word.lower() if word.lower() in ("default", "none") else word.replace("-", "_") for word in words)
    found = tuple(dict.fromkeys(names))
    if "none" in found and len(found) > 1:
        raise UserError("none stands beside other names", "Take none out, or the others.")
    return () if "none" in found else found


def names(setting: Sequence[str]) -> Tuple[str, ...]:
    return tuple(dict.fromkeys(name for word in setting for name in (_DEFAULT if word == "default" else word).split()))
