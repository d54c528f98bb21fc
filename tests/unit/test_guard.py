"""The guard of conftest.py. Each attempt would be harmless without it."""

import inspect
import os
import re

import pytest

from tuned_epyc import process
from tuned_epyc.host.system import Host


@pytest.mark.parametrize("root", ["", "/"])
@pytest.mark.parametrize(
    "method, arguments", [("write", ["1"]), ("save", ["1"]), ("remove", []), ("edit", [re.compile("0"), "1"])]
)
def test_a_change_through_the_real_root_fails_the_test(tmp_path, root, method, arguments):
    target = tmp_path / "value"
    target.write_text("0")
    with pytest.raises(pytest.fail.Exception, match="real machine"):
        getattr(Host(root), method)(str(target), *arguments)
    assert target.read_text() == "0"


def test_no_method_that_is_left_unguarded_calls_anything_that_changes_the_machine():
    changing = r"O_WRONLY|O_RDWR|O_CREAT|files\.\w|os\.(\w*link|rename|remove|mk\w+|make\w+|kill|sched_set\w+)| open\("
    unguarded = [method for method in vars(Host).values() if getattr(method, "__module__", "") == Host.__module__]
    assert Host.read in unguarded
    found = [m.__name__ for m in unguarded if re.search(changing, inspect.getsource(m))]
    assert found == []


def test_a_made_up_root_does_not_let_a_real_task_be_moved(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="real machine"):
        Host(str(tmp_path)).set_affinity(os.getpid(), os.sched_getaffinity(0))


@pytest.mark.parametrize("program", ["systemctl", "tuned-adm"])
def test_running_a_service_tool_fails_the_test(tmp_path, program):
    with pytest.raises(pytest.fail.Exception, match=program):
        Host(str(tmp_path)).run(str(tmp_path / program), "--version")


def test_a_made_up_root_and_other_programs_are_allowed(tmp_path):
    Host(str(tmp_path)).save("/value", "1")
    assert process.run(["cat", str(tmp_path / "value")]).out == "1"
