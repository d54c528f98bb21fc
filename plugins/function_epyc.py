"""The TuneD function ${f:epyc:...}: plans the machine while the profile loads."""

from typing import List

# The module, not the class: TuneD takes the first subclass of Function that it finds here.
from tuned.profiles.exceptions import InvalidProfileException
from tuned.profiles.functions import base


class epyc(base.Function):
    def __init__(self) -> None:
        """The base's arguments differ between TuneD versions, and nothing that it sets is needed."""

    def execute(self, args: List[str]) -> str:
        """Any other exception would kill the daemon, and a failed import would let ${f:...} text reach GRUB."""
        try:
            from tuned_epyc.bridge import hooks

            return hooks.call(args)
        except Exception as error:
            raise InvalidProfileException(str(error) or repr(error)) from error
