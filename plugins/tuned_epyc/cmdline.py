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


def without(words: Sequence[str], unwanted: Sequence[str]) -> List[str]:
    """Takes out the last copy of each unwanted word that the kernel gets."""
    kept = for_kernel(words)[::-1]
    for_init = words[len(kept) :]
    for word in unwanted:
        if word in kept:
            kept.remove(word)
    return [*reversed(kept), *for_init]


def groups(words: Sequence[str]) -> List[List[str]]:
    """Each word alone, except that a count of huge pages stays with the size just before it, which it depends on."""
    found: List[List[str]] = []
    for word in words:
        if word.startswith("hugepages=") and found and found[-1][-1].startswith("hugepagesz="):
            found[-1].append(word)
        else:
            found.append([word])
    return found


def lacking(wanted: Sequence[str], words: Sequence[str]) -> List[str]:
    """The wanted words that the kernel does not get from this command line."""
    present = groups(for_kernel(words))
    return [word for group in groups(wanted) if group not in present for word in group]
