"""What lstopo says on stderr when it ignores part of a machine and goes on."""

import re
from typing import Tuple

# hwloc frames a serious complaint in asterisks, and ends it with advice that is meant for its own users.
_FRAMED = re.compile(r"^\*{4,}\n(.*?)^\*{4,}$", re.MULTILINE | re.DOTALL)
_ADVICE = re.compile(r"The following FAQ entry.*|Please check that your input.*")
# lstopo says these of every snapshot, and of a description with no NUMA level. They say nothing about the machine.
_HARMLESS = re.compile("HWLOC_COMPONENTS|^Inserting a NUMA level")


def parse(stderr: str) -> Tuple[str, ...]:
    """One line for each complaint, without repeats."""
    lines = _FRAMED.sub(lambda frame: _one_line(frame.group(1)), stderr).splitlines()
    return tuple(dict.fromkeys(line.strip() for line in lines if line.strip() and not _HARMLESS.search(line)))


def _one_line(framed: str) -> str:
    return _ADVICE.sub("", " ".join(re.sub(r"(?m)^\*", "", framed).split()))
