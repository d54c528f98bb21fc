"""The log of a run of `apply`, `reset`, `lend` or `reclaim`, which goes on after a step has failed."""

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
