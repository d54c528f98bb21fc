"""Judges a command line against the plan's boot arguments, as Linux 6.1 and 6.12 parse them."""

import re
from typing import List, NamedTuple, Optional, Sequence

from tuned_epyc import cmdline
from tuned_epyc.message import Argument, say
from tuned_epyc.planning import boot_args, kernel_args
from tuned_epyc.planning.plan import Plan

# These arguments may repeat, and their values add up. Where two of their values do conflict, _CONFLICTS says so.
_CUMULATIVE = (
    *("console", "hugepagesz", "hugepages", "memmap", "pci", "modprobe.blacklist", "rd.driver.blacklist"),
    *("tsc", "idle", "iommu", "amd_iommu", "nmi_watchdog", "mce", "systemd.mask", "systemd.wants"),
)
# The kernel keeps the first value of this argument. For any other argument, the last value wins.
_DEFAULT_PAGE_SIZE = "default_hugepagesz"
# systemd and the initrd read all of /proc/cmdline, and do not stop at --.
_FOR_USER_SPACE = ("systemd.", "rd.")

# The kernel's kstrtobool() looks at no more than two letters.
_TRUE, _FALSE = "([1yYtT]|[oO][nN]).*", "([0nNfF]|[oO][fF]).*"


class _Conflict(NamedTuple):
    """Each field is a pattern for a whole argument."""

    planned: str
    undone_by: str
    restored_by: str = ""  # A later argument that cancels the conflict. Without a pattern, the order does not matter.


_CONFLICTS = (
    _Conflict("nohz_full=.*", f"nohz={_FALSE}", f"nohz={_TRUE}"),
    # A kernel that distrusts the TSC needs the tick to keep the scheduler's clock.
    _Conflict("nohz_full=.*|tsc=nowatchdog", "notsc|tsc=unstable"),
    _Conflict(
        "iommu=pt",
        rf"iommu=(.*,)?nopt(,.*)?|iommu\.passthrough={_FALSE}",
        rf"iommu=(.*,)?pt(,.*)?|iommu\.passthrough={_TRUE}",
    ),
    _Conflict("nmi_watchdog=0", "nmi_watchdog=(.*,)?1(,.*)?", "nmi_watchdog=(.*,)?0(,.*)?"),
    # The kernel then applies no policy, and each link keeps the power saving that the firmware gave it.
    _Conflict(r"pcie_aspm\.policy=.*", "pcie_aspm=off"),
    _Conflict(r"kvm_amd\.sev=1", rf"kvm_amd\.npt={_FALSE}", rf"kvm_amd\.npt={_TRUE}"),
)


def faults(plan: Plan, words: Sequence[str]) -> List[str]:
    """`words` is a whole command line, with any -- and what follows it."""
    planned, heard = _heard(plan.boot_args), _heard(words)
    absent = [word for word in plan.boot_args if not _has(heard if word in planned else words, word)]
    found = [_why_absent(word, words) for word in absent]
    for word in {kernel_args.name(word): word for word in planned if _has(heard, word)}.values():
        winner = _winner(word, heard)
        found += [say("{} overrides {}", Argument(winner), Argument(word))] if not _has(planned, winner) else []
    found += filter(None, (_conflict(conflict, planned, heard) for conflict in _CONFLICTS))
    found += _page_counts(planned, heard)
    for word in heard:
        if boot_args.breaks_snp(plan.settings, word):
            found.append(say("{} disables SEV-SNP", Argument(word)))
        elif kernel_args.name(word) in kernel_args.ISOLATING and not _has(planned, word):
            found.append(not_planned(word))
    return found


def listed(words: Sequence[str]) -> str:
    return say(" ").join(map(Argument, words))


def not_planned(word: str) -> str:
    return say("{} is not in the plan", Argument(word))


def _page_counts(planned: Sequence[str], heard: Sequence[str]) -> List[str]:
    """The kernel takes only the first hugepagesz of each size, with the count that follows it."""
    found: List[str] = []
    for pair in (group for group in cmdline.groups(planned) if len(group) == 2 and all(w in heard for w in group)):
        first = next(group for group in cmdline.groups(heard) if _has(group[:1], pair[0]))
        found += [say("{} overrides {}", listed(first), listed(pair))] if first[1:] != pair[1:] else []
    return found


def _heard(words: Sequence[str]) -> List[str]:
    """The words that reach the program for which they are meant."""
    for_kernel = cmdline.for_kernel(words)
    return for_kernel + [word for word in words[len(for_kernel) :] if word.startswith(_FOR_USER_SPACE)]


def _spelling(word: str) -> str:
    """One spelling for all the words that the kernel takes to mean the same."""
    name, (_, sign, value) = kernel_args.name(word), word.partition("=")
    if name in (_DEFAULT_PAGE_SIZE, "hugepagesz"):
        value = value.upper().rstrip("B")
    elif "." in name:  # The parameter of a module.
        value = {"y": "1", "on": "1", "n": "0", "off": "0"}.get(value.lower(), value)
    return name + sign + value


def _has(words: Sequence[str], word: str) -> bool:
    """Compares whole words, because the kernel misses an argument that has no space before it."""
    return _spelling(word) in map(_spelling, words)


def _why_absent(word: str, words: Sequence[str]) -> str:
    reason = say("comes after --, so the kernel leaves it to init") if _has(words, word) else say("is missing")
    return say("{} {}", Argument(word), reason)


def _winner(word: str, heard: Sequence[str]) -> str:
    """Of the arguments with this word's name, the argument that takes effect."""
    name = kernel_args.name(word)
    rivals = [other for other in heard if kernel_args.name(other) == name]
    return word if name in _CUMULATIVE else rivals[0 if name == _DEFAULT_PAGE_SIZE else -1]


def _conflict(conflict: _Conflict, planned: Sequence[str], heard: Sequence[str]) -> Optional[str]:
    ours = _matching(conflict.planned, planned)
    deciding = _matching(f"{conflict.undone_by}|{conflict.restored_by}", heard)[-1:]
    # An argument that the site has put in the plan is the site's decision.
    culprits = [word for word in _matching(conflict.undone_by, deciding) if not _has(planned, word)]
    return say("{} undoes {}", Argument(culprits[0]), Argument(ours[0])) if ours and culprits else None


def _matching(pattern: str, words: Sequence[str]) -> List[str]:
    return [word for word in words if word and re.fullmatch(pattern, _spelling(word))]
