"""--help, the man pages and the completions."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from machines import ROOT, epyc_tune
from tuned_epyc.cli.main import COMMANDS, build_parser
from tuned_epyc.planning import profiles
from tuned_epyc.planning.settings import Settings


def output(*command, **environment):
    done = subprocess.run(
        command, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin", **environment}, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    output(sys.executable, f"{ROOT}/tools/manual.py", folder, PYTHONPATH=f"{ROOT}/plugins")
    return folder


def page(manual, name):
    """The man page as the reader sees it. A warning from the formatter fails the test."""
    return output(
        "man",
        "--warnings",
        "--nh",
        "--nj",
        "-l",
        manual / f"man/man{name[-1]}/{name}",
        LC_ALL="C.UTF-8",
        MANWIDTH="100",
    )


def examples(command):
    """The arguments of each epyc-tune or epyc-verify call in the command's example, up to a shell operator."""
    text = epyc_tune(command, "--help").stdout.partition("\nexample:\n")[2].replace("\\\n", "")
    calls = re.findall(r"epyc-(?:tune |(?=verify))((?:'[^']*'|\"[^\"]*\"|[^'\"|;&<>)#\n])*)", text)
    return [shlex.split(call) for call in calls]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_the_parser_accepts(command):
    found = [arguments for arguments in examples(command) if arguments[0] == command]
    assert found
    for arguments in found:
        assert "handler" in build_parser([command]).parse_args(arguments)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_man_page_has_each_option_and_the_example(manual, command):
    section = page(manual, "epyc-tune.8").split(f"COMMAND 'epyc-tune {command}'")[1].split("\nCOMMAND ")[0]
    usage, _, example = epyc_tune(command, "--help").stdout.partition("\nexample:\n")
    assert set(re.findall(r"--[a-z-]+", usage)) - {"--help"} <= set(re.findall(r"--[a-z-]+", section))
    assert example.splitlines()[0].strip() in section


def test_the_verify_page_is_under_its_own_name(manual):
    assert re.search(r"SYNOPSIS\s+epyc-verify .*--format", page(manual, "epyc-verify.8"), re.DOTALL)


def test_the_settings_page_has_every_setting(manual):
    words = set(re.findall(r"\w+", page(manual, "epyc-variables.conf.5")))
    assert set(Settings._fields) - words == set()


@pytest.mark.parametrize("profile", profiles.DEFAULTS)
def test_each_profile_has_a_page(manual, profile):
    text = page(manual, f"tuned-profiles-{profile}.7")
    assert profile in text.partition("DESCRIPTION")[2].partition("SEE ALSO")[0]
    assert "| ---" not in text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("epyc-tune pl", ["plan"]),
        ("epyc-tune plan --top", ["--topology"]),
        ("epyc-tune plan --profile kv", ["kvm-host"]),
        ("epyc-tune plan --format c", ["cmdline"]),
        (f"epyc-tune plan --config {ROOT}/LIC", [f"{ROOT}/LICENSE"]),
        ("epyc-verify --format p", ["prometheus"]),
    ],
)
def test_bash_completes(manual, line, expected):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        function=$(complete -p "$1" | sed 's/.*-F //; s/ .*//');
        $function 2>/dev/null; printf '%s\\n' "${COMPREPLY[@]}" """
    words = line.split(" ", 3)
    assert output("bash", "-c", script, manual / "bash" / words[0], *words).split("\n")[:-1] == expected


@pytest.mark.parametrize("program", ["epyc-tune", "epyc-verify"])
def test_zsh_registers_the_completion(manual, program):
    script = "fpath=($0 $fpath); autoload -U compinit; compinit -uD; autoload +X $_comps[$1]; print $_comps[$1]"
    assert output("zsh", "-fc", script, manual / "zsh", program) == f"_{program}\n"
    assert "prometheus" in Path(manual, "zsh", f"_{program}").read_text()
