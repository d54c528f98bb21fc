"""The TuneD function ${f:epyc:...}: plans the machine while the profile loads."""

from typing import List

from tuned.profiles.exceptions import InvalidProfileException

# Import the module and not its class, because TuneD takes the first subclass of Function that it finds in this file.
from tuned.profiles.functions import base


class epyc(base.Function):
    def __init__(self) -> None:
        """Skips the base class's constructor, whose arguments differ between TuneD versions. We need nothing of it."""

    def execute(self, args: List[str]) -> str:
        """Raises only InvalidProfileException, since any other exception kills the daemon. The import is in here too:
        if this file failed to load, TuneD would pass the text ${f:...} on to GRUB."""
        try:
            from tuned_epyc.bridge import hooks

            return hooks.call(args)
        except Exception as error:
            raise InvalidProfileException(str(error) or repr(error)) from error
