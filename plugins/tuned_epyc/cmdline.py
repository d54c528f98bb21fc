"""Reads a kernel command line as the kernel's next_arg() does."""

import re
from typing import List, Sequence

END = "--"  # The kernel hands every later word to init.

# Only double quotes hold a word together, and a quote that is never closed takes in the rest of the line.
WORD = re.compile(r'(?:"[^"]*"?|[^\s"])+', re.ASCII)


def split(line: str) -> List[str]:
    """All the words of the line, without their quotes."""
    return [word.replace('"', "") for word in WORD.findall(line)]


def for_kernel(words: Sequence[str]) -> List[str]:
    return list(words[: words.index(END)] if END in words else words)
