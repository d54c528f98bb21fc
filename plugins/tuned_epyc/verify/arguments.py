"""Judges a command line against the plan's boot arguments."""

from typing import List, Sequence

from tuned_epyc.planning import boot_args, kernel_args
from tuned_epyc.planning.plan import Plan

# These arguments may repeat, and every value takes effect. For any other argument, the last value wins.
_CUMULATIVE = ("console", "hugepagesz", "hugepages", "memmap", "pci", "modprobe.blacklist", "rd.driver.blacklist")


def faults(plan: Plan, arguments: Sequence[str]) -> List[str]:
    """Compares whole words, because the kernel misses an argument that has no space before it."""
    found = [f"{word} is missing" for word in plan.boot_args if word not in arguments]
    last = {kernel_args.name(word): word for word in arguments}
    planned = {kernel_args.name(word): word for word in plan.boot_args}
    for name, word in planned.items():
        if word in arguments and last[name] != word and name not in _CUMULATIVE:
            found.append(f"{last[name]} overrides {word}")
    for word in arguments:
        if boot_args.breaks_snp(plan.settings, word):
            found.append(f"{word} disables SEV-SNP")
        elif kernel_args.name(word) in kernel_args.ISOLATING and word not in plan.boot_args:
            found.append(f"{word} is not in the plan")
    return found
