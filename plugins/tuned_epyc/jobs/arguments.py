"""Command-line arguments that pin, run and sweep share."""

import argparse
import os
import re
import shutil
from typing import List

from tuned_epyc.errors import UserError, quoted

# Defaults for the options that options.plan_in_force reads, in a command that works only on this machine.
THIS_MACHINE = {"topology": None, "profile": None, "config": None, "set": (), "workloads": None}


def positive(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or not int(text):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a whole number from 1 to 999999999")
    return int(text)


def add_near(parser: argparse.ArgumentParser) -> None:
    meaning = "only cores near this interface, adapter or PCI address; repeatable"
    parser.add_argument("--near", metavar="DEVICE", action="append", default=[], help=meaning)


def add_command(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help=meaning)


def command(args: argparse.Namespace) -> List[str]:
    words: List[str] = args.command
    return words[1:] if words[:1] == ["--"] else words


def runnable(words: List[str]) -> List[str]:
    if not words:
        raise UserError("there is no command to run", "Give it after --, as in `-- ./solver input.dat`.")
    if not shutil.which(words[0]):
        raise UserError(f"cannot run {quoted(words[0])}", _why_not(words[0]))
    return words


def _why_not(program: str) -> str:
    if os.path.isfile(program):
        return "Make it executable." if "/" in program else f"It is not on the PATH; write ./{program}."
    if re.search(r"[\s=]", program):
        return "Do not quote the whole command. Use `sh -c` for shell syntax, and `env` to set a variable."
    return "There is no such program. Check its name and the PATH."
