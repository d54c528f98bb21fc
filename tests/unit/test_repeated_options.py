"""No option of any command drops a repeated value in silence."""

import argparse

import pytest

from machines import M32_TEXT, epyc_tune
from tuned_epyc.cli.main import COMMANDS, build_parser


def options():
    commands = next(action.choices for action in build_parser()._actions if action.choices)
    for name in COMMANDS:
        for action in commands[name]._actions:
            if action.option_strings and action.nargs != 0:
                yield pytest.param(commands[name], action, id=f"{name} {action.option_strings[-1]}")


@pytest.mark.parametrize(("parser", "action"), list(options()))
def test_both_values_are_kept_or_the_loss_is_named(parser, action, capsys):
    args, option = argparse.Namespace(), action.option_strings[-1]
    for value in ("first", "second"):
        action(parser, args, value, option)
    if getattr(args, action.dest) != ["first", "second"]:
        assert f"{option} is given more than once, so 'second' replaces 'first'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("--cpus 0-7 --cpus 8-15", "--cpus is given more than once, so '8-15' replaces '0-7'"),
        (
            "--set boost=off --set housekeeping=none --set boost=on",
            "--set boost is given more than once, so 'on' replaces 'off'",
        ),
        ("--cpus 0-7 --cpus 0-7 --set boost=on --set boost=on", ""),
    ],
)
def test_the_command_still_runs(words, warning):
    done = epyc_tune("pin", "--topology", M32_TEXT, "--profile", "hpc", *words.split())
    assert (done.returncode, done.stderr) == (0, warning and f"warning: {warning}. Give it once.\n")
