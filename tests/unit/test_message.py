"""A report keeps a message's template, and hides each value unless its type says that it is safe."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tuned_epyc import message
from tuned_epyc.message import Name, safe, say
from tuned_epyc.verify.check import FAILED
from tuned_epyc.verify.report.scrub import Scrubber

LIBRARY = Path(message.__file__).parent


def shown(text):
    return Scrubber([]).show(text)


def test_a_message_is_text_to_all_other_code():
    said = say("{} on CPUs {}: {:g} W, {}", "globex", frozenset([1, 2, 3]), 1.50, FAILED)
    assert json.dumps(said) == '"globex on CPUs 1-3: 1.5 W, failed"'
    assert shown(said) == "removed on CPUs 1-3: 1.5 W, failed"


def test_adding_and_joining_keep_the_type_of_each_part():
    said = say("; ").join([say("{} runs", Name("globex")), "globex", safe("{0}")]) + " 731942"
    assert (said, shown(said)) == ("globex runs; globex; {0} 731942", "name1 runs; removed; {0}removed")


@pytest.mark.parametrize("change", [lambda s: f"{s}.", str, str.upper, lambda s: "x" + s, lambda s: s[1:], Path])
def test_any_other_operation_hides_the_whole(change):
    assert shown(say("{}", change(say("pin {}", 731942)))) == "removed"


@pytest.mark.parametrize("template", ["{} (pid {}) in {} may use", "{2}' {0} is=the pid {1}", "hunter2: {}{}{}"])
def test_the_wording_does_not_change_what_is_hidden(template):
    said = say(template, Name("hunter2"), 7, "kernel 731942")
    assert shown(said) == template.format("name1", 7, "removed")


def test_a_new_string_in_the_source_widens_nothing(tmp_path):
    copy = shutil.copytree(LIBRARY, tmp_path / "tuned_epyc")
    with open(copy / "verify/check.py", "a") as source:
        source.write('NEW = say("globex")\n')
    script = (
        "from tuned_epyc.verify.check import NEW; from tuned_epyc.verify.report.scrub import Scrubber;"
        "print(Scrubber([]).name(NEW), Scrubber([]).line(NEW))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "name1 removed\n"


def computed_templates(source):
    """The lines that give `say` a template, or `counted` a noun, that is not a literal, or give `safe` an f-string."""
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func).removeprefix("message.")
        position = {"say": 0, "counted": 1}.get(name)
        if position is not None and not isinstance(call.args[position], ast.Constant):
            yield call.lineno
        if name == "safe" and isinstance(call.args[0], ast.JoinedStr):
            yield call.lineno


def test_every_template_is_a_literal():
    paths = [path for path in LIBRARY.rglob("*.py") if re.search(r"tuned_epyc(\.| import .*)message", path.read_text())]
    assert LIBRARY / "verify/boot.py" in paths
    assert [(path.name, line) for path in paths for line in computed_templates(path.read_text())] == []


@pytest.mark.parametrize("source", ['say(f"{x}")', "message.say(x)", 'say("a" + x)', "counted(1, x)", 'safe(f"{x}")'])
def test_the_check_sees_a_computed_template(source):
    assert list(computed_templates(source)) == [1]
