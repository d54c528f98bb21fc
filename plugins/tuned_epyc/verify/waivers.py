"""Checks that a site has chosen to accept. They still show, but no longer decide the exit status."""

import re
from typing import Dict, List, Sequence

from tuned_epyc import files
from tuned_epyc.errors import UserError, quoted, suggest
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, say
from tuned_epyc.verify import profile
from tuned_epyc.verify.check import ADVICE, PASSED, Check

PATH = "/etc/tuned/epyc-waivers.conf"

_OPTION = "--waive"
_UNUSED = "waivers.unused"
_ID = "Give a check's whole id, such as firmware.smt; `epyc-verify -v` lists them."
_LINE = re.compile(r"([a-z]+\.[^\s=]+?):?(?:(?:\s*=\s*|\s+)(.*))?", re.IGNORECASE)


def read(host: Host, from_options: Sequence[str] = ()) -> Dict[str, str]:
    """Check ids with their reasons: from lines of `id = reason`, and from --waive."""
    data = files.read_limited(host.path(PATH), "waivers file", 1) if host.exists(PATH) else b""
    lines = data.decode("utf-8-sig", "replace").splitlines()
    given = [(f"{PATH}, line {number}", line.strip()) for number, line in enumerate(lines, 1)]
    waivers = {}
    for place, line in given + [(_OPTION, option) for option in from_options]:
        if not line or line.startswith("#"):
            continue
        match = _LINE.fullmatch(line)
        if not match:
            fix = _ID if place == _OPTION else f"{_ID} Follow the id with = and the reason, and save the file as UTF-8."
            raise UserError(f"{place}: {quoted(line)} is not a waiver", fix)
        if match.group(1).lower() in (profile.ACTIVE, profile.PUBLISHED):
            fix = "Remove the waiver: while that check fails, no other check can run."
            raise UserError(f"{place}: {match.group(1)} cannot be waived", fix)
        waivers[match.group(1).lower()] = (match.group(2) or "").strip("#\"' ") or "no reason given"
    return waivers


def applied(checks: List[Check], waivers: Dict[str, str]) -> List[Check]:
    marked = [c if c.status == PASSED else c._replace(waiver=waivers.get(c.id.lower(), "")) for c in checks]
    ids = [check.id.lower() for check in checks]
    unused = sorted(set(waivers) - {*ids, _UNUSED})
    if not unused:
        return marked
    actual = say("no check is called {}", say(", ").join(map(Name, unused)))
    fix = suggest(unused[0], ids)
    expected = say("each waiver names a check")
    return [*marked, Check(_UNUSED, ADVICE, expected, actual, fix, waiver=waivers.get(_UNUSED, ""))]
