"""Runs other programs."""

import os
import subprocess
from typing import Mapping, NamedTuple, Optional, Sequence

from tuned_epyc.errors import UserError

_INSTALLED = "/usr/libexec/tuned-profiles-epyc"
_IN_CHECKOUT = os.path.normpath(os.path.join(os.path.realpath(__file__), "../../../build"))


class Result(NamedTuple):
    status: int
    out: str
    err: str


NOT_FOUND = 127
TIMED_OUT = 124


def compiled(name: str) -> str:
    """The path of one of our programs in C: the sampler or the meter."""
    for folder in (_IN_CHECKOUT, _INSTALLED):
        if os.access(f"{folder}/epyc-{name}", os.X_OK):
            return f"{folder}/epyc-{name}"
    fix = "Install the package tuned-profiles-epyc-jitter; in a checkout, run `make`."
    raise UserError(f"the {name} {_INSTALLED}/epyc-{name} is not installed", fix)


def run(
    command: Sequence[str], env: Optional[Mapping[str, str]] = None, timeout: float = 120, stdin: str = ""
) -> Result:
    """Runs a program to its end, with no shell. If it is missing or hangs, the status is NOT_FOUND or TIMED_OUT."""
    try:
        done = subprocess.run(
            command,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "LC_ALL": "C", **(env or {})},
            timeout=timeout,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except FileNotFoundError:
        return Result(NOT_FOUND, "", f"{command[0]} is not installed")
    except subprocess.TimeoutExpired:
        return Result(TIMED_OUT, "", f"{command[0]} did not finish in {timeout:g} s")
    return Result(done.returncode, done.stdout, done.stderr.strip())
