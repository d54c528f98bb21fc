"""Kernel arguments as text: their names, and which of them a user may add."""

import re
from typing import Iterable, Tuple

from tuned_epyc.errors import UserError, quoted

# The arguments that carry a CPU list.
ISOLATING = ("isolcpus", "nohz_full", "rcu_nocbs", "irqaffinity", "systemd.cpu_affinity")
HUGE_PAGES = ("hugepages", "hugepagesz", "default_hugepagesz")

# "__" is how name() spells a bare --, which hands all later arguments to init.
_BREAK_BOOT = ("root", "init", "rdinit", "__")


def name(argument: str) -> str:
    """The argument's name with each - as _, since the kernel treats the two alike."""
    return argument.partition("=")[0].replace("-", "_")


def disable_smt(arguments: Iterable[str]) -> bool:
    return "nosmt" in map(name, arguments)


def parse(text: str) -> Tuple[str, ...]:
    arguments = tuple(dict.fromkeys(text.split()))
    for argument in arguments:
        # A root shell later reads the arguments from TuneD's files, so no shell syntax may get through.
        if not re.fullmatch(r"[A-Za-z0-9_.,:=/+@-]+", argument):
            fix = "Use only letters, digits and _.,:=/+@- in a kernel argument, as in mce=ignore_ce."
            raise UserError(f"{quoted(argument)} has a character that is not allowed", fix)
        if argument[0] in "=," or argument[-1] == ",":
            fix = "Separate arguments by spaces alone, and put none around =, as in mce=ignore_ce rcu_nocb_poll."
            raise UserError(f"{quoted(argument)} is not a kernel argument", fix)
    return arguments


def parse_additions(text: str) -> Tuple[str, ...]:
    arguments = parse(text)
    for argument in arguments:
        if name(argument) in _BREAK_BOOT:
            raise UserError(f"{quoted(argument)} could stop the machine from booting", "Take it out.")
        if argument[0] in "+-":
            fix = "Write it with no sign. To leave out one of the profile's arguments, use boot_args_drop."
            raise UserError(f"{quoted(argument)} is not a kernel argument", fix)
        if name(argument) in ISOLATING + HUGE_PAGES:
            setting = "housekeeping or isolated_cores" if name(argument) in ISOLATING else "hugepages"
            raise UserError(f"only the plan may set {name(argument)}", f"Take it out, and set {setting}.")
    return arguments
