"""What a run of `apply` or `reset` has to tell the user."""

import contextlib
from typing import Iterator, List, NamedTuple

from tuned_epyc.errors import FAULTS, one_line


class Outcome(NamedTuple):
    changes: List[str]
    notes: List[str]
    failures: List[str]

    @contextlib.contextmanager
    def attempt(self, step: str) -> Iterator[None]:
        """Records a failure of the block, and lets the code after the block go on."""
        try:
            yield
        except FAULTS as error:
            self.failures.append(f"cannot {step}: {one_line(error)}")
