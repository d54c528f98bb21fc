"""What lstopo says on stderr when it ignores part of a machine and goes on."""

import re
from typing import Tuple

# hwloc frames a serious complaint in asterisks, and ends it with advice that is meant for its own users.
_FRAMED = re.compile(r"^\*{4,}\n(.*?)^\*{4,}$", re.MULTILINE | re.DOTALL)
_ADVICE = re.compile(r"The following FAQ entry.*|Please check that your input.*")


def parse(stderr: str) -> Tuple[str, ...]:
    """One line for each complaint, without repeats."""
    lines = _FRAMED.sub(lambda frame: _one_line(frame.group(1)), stderr).splitlines()
    # For every snapshot, lstopo remarks that we have set HWLOC_COMPONENTS. That says nothing about the machine.
    return tuple(dict.fromkeys(line.strip() for line in lines if line.strip() and "HWLOC_COMPONENTS" not in line))


def _one_line(framed: str) -> str:
    return _ADVICE.sub("", " ".join(re.sub(r"(?m)^\*", "", framed).split()))
