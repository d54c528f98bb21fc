"""The real command, with an output stream that is closed or full."""

import os
import subprocess
import sys

import pytest

from machines import EPYC_7702_TEXT, M32_TEXT, ROOT, SCRIPT

COMMANDS = [
    ["--version"],
    ["plan", "--help"],
    ["plan", "--profile", "hpc", "--topology", M32_TEXT],
    ["plan", "--profile", "hpc", "--topology", EPYC_7702_TEXT, "--format", "svg"],  # Larger than the buffer.
]
# `reset` on a made-up host, where it has one change to print and one failure.
RESET = f"""
import sys
sys.path.insert(0, {os.path.join(ROOT, "plugins")!r})
from tuned_epyc.cli import main, reset
from tuned_epyc.reconciler.outcome import Outcome
reset.outcomes.require_root = lambda *_: None
reset.life_cycle.reset = lambda _: Outcome(["a change"], [], ["a failure"])
sys.exit(main.start(["reset"]))
"""


def run(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", check=False)


@pytest.mark.parametrize(("redirection", "cause"), [(">&-", "Bad file descriptor"), (">/dev/full", "No space left")])
@pytest.mark.parametrize("arguments", COMMANDS, ids=lambda words: words[-1])
def test_output_that_cannot_be_written_gets_one_message(redirection, cause, arguments):
    done = run(redirection, SCRIPT, *arguments)
    problem, _ = [line for line in done.stderr.splitlines() if not line.startswith("warning")]
    assert problem.startswith(f"epyc-tune: cannot write to standard output: {cause}")
    assert done.returncode == 2


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_reset_still_does_its_work_and_shows_its_failures(redirection):
    done = run(redirection, "-c", RESET)
    assert done.stderr.splitlines()[0] == "error: a failure"
    assert "cannot write to standard output" in done.stderr


def test_with_standard_error_closed_messages_stay_out_of_the_output():
    done = run("2>&-", SCRIPT, "plan", "--profile", "none-such")
    assert (done.returncode, done.stdout) == (2, "")


def test_a_reader_that_has_gone_gets_no_message():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, SCRIPT, *COMMANDS[2]], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
