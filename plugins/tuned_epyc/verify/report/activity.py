"""What runs and has run: verify's result, interrupts, the owners of cores, and the unit's log."""

import json
import re
import time
from typing import Any, Dict

from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host, output_of
from tuned_epyc.message import ErrorText
from tuned_epyc.planning import profiles
from tuned_epyc.verify import output
from tuned_epyc.verify.check import Check
from tuned_epyc.verify.report.scrub import REMOVED, Scrubber
from tuned_epyc.verify.run import Result

_LOG_LINES = 2000
_MICROSECONDS = 10**6


def verdict(result: Result, scrubber: Scrubber) -> Dict[str, Any]:
    active = [name if name in profiles.DEFAULTS else scrubber.name(name) for name in result.active]
    return output.to_json(result._replace(active=active, checks=[_check(check, scrubber) for check in result.checks]))


def _check(check: Check, scrubber: Scrubber) -> Check:
    # A profile chooses the ids of these two areas. All other ids are our own.
    check_id = scrubber.show(check.id) if check.id.startswith(("sysctl.", "sysfs.")) else check.id
    expected, actual, fix, *details = map(scrubber.show, (check.expected, check.actual, check.fix, *check.details))
    return Check(check_id, check.status, expected, actual, fix, tuple(details), check.waiver and REMOVED)


def interrupts(host: Host, scrubber: Scrubber) -> str:
    """Single spaces part the columns. With the kernel's padding, a large host's table would fill the archive."""
    header, *rows = host.read("/proc/interrupts").split("\n")
    cpus = re.findall(r"CPU[0-9]+", header)
    return "\n".join([" ".join(["IRQ", *cpus]), *(_interrupt(row, len(cpus), scrubber) for row in rows)]) + "\n"


def _interrupt(row: str, cpus: int, scrubber: Scrubber) -> str:
    words = row.split()
    if re.match(r"\s*[A-Z]{3}: ", row):  # The kernel alone names a row such as LOC or CAL.
        return " ".join(words)
    counted = 1 + cpus if re.match(r"\s*[0-9]+: ", row) else 0
    return " ".join([*words[:counted], scrubber.text(" ".join(words[counted:]))])


def status(data: Dict[str, Any], scrubber: Scrubber) -> Any:
    """`data` is what `status --format json` prints."""
    owners = [{**owner, "differences": []} for owner in data["owners"]]
    safe = scrubber.tree({**data, "warnings": [], "owners": owners}, "profile", "kind")
    for shown, owner in zip(safe["owners"], data["owners"]):
        shown["differences"] = list(map(scrubber.show, owner["differences"]))
    return {**safe, "warnings": [scrubber.show(ErrorText(warning)) for warning in data["warnings"]]}


def log(host: Host, scrubber: Scrubber) -> str:
    """Takes only the time and the message of each entry. The other fields name the host and its processes."""
    options = (f"--unit={systemd.UNIT}", f"--lines={_LOG_LINES}", "--output=json", "--all", "--quiet", "--no-pager")
    entries = [json.loads(line) for line in output_of(host, "journalctl", *options).split("\n") if line]
    if not entries:
        raise OSError(f"the journal shows this user nothing of {systemd.UNIT}")
    return "".join(_log_line(entry, scrubber) for entry in entries)


def _log_line(entry: Dict[str, Any], scrubber: Scrubber) -> str:
    moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(int(entry["__REALTIME_TIMESTAMP"]) // _MICROSECONDS))
    message = entry.get("MESSAGE")  # journalctl gives a message that is not printable text as a list of bytes.
    return f"{moment} {' '.join(scrubber.line(message).split()) if isinstance(message, str) else REMOVED}\n"
