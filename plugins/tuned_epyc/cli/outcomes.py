"""What the commands that change the machine share."""

import sys

from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.render.terminal import printable


def require_root(host: Host, command: str) -> None:
    if not host.is_root():
        raise UserError(f"{command} changes the machine, which only root may do", f"Run `sudo epyc-tune {command}`.")


def show(outcome: Outcome) -> int:
    try:
        for change in outcome.changes or ([] if outcome.failures else ["Nothing to change."]):
            print(printable(change))
        sys.stdout.flush()
    finally:  # The user must see the failures even if standard output is closed or full.
        show_problems(outcome)
    return EXIT_FAILED if outcome.failures else EXIT_OK


def show_problems(outcome: Outcome) -> None:
    for label, lines in (("note", outcome.notes), ("error", outcome.failures)):
        for line in lines:
            print(f"{label}: {printable(line)}", file=sys.stderr)
