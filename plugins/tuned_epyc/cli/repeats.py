"""Says so when an option's later value replaces an earlier one, which argparse does in silence.

It is a warning and not an error, because scripts override a default by giving the option again.
"""

import argparse
import sys
from typing import Any, Optional

from tuned_epyc.errors import quoted

_GIVEN = "given_values"


def watch(parser: argparse.ArgumentParser) -> None:
    """Applies to each option of one value that is added from now on."""
    parser.register("action", None, _Store)


def warn(option: str, earlier: object, later: object) -> None:
    both = f"{quoted(str(later))} replaces {quoted(str(earlier))}"
    print(f"warning: {option} is given more than once, so {both}. Give it once.", file=sys.stderr)


class _Store(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, option: Optional[str] = None
    ) -> None:
        given = vars(args).setdefault(_GIVEN, {})
        if given.get(self.dest, value) != value:
            warn(str(option), given[self.dest], value)
        given[self.dest] = value
        setattr(args, self.dest, value)
