"""The guards of guard.py. Each attempt would be harmless without them."""

import inspect
import os
import re
import shutil
import tempfile

import pytest

import guard
from tuned_epyc import files, process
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


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """Narrows the test's own tree to the working directory, and gives a folder beside it with a similar name."""
    own, other = tmp_path / "own", tmp_path / "own-not"
    (other / "empty").mkdir(parents=True)
    own.mkdir()
    for folder in (own, other):
        (folder / "file").write_text("0")
    (own / "link").symlink_to(other / "file")
    (own / "folder").symlink_to(other)
    monkeypatch.chdir(own)
    monkeypatch.setattr(guard, "own_tree", str(own))
    return other


CHANGES = {
    "files.replace": lambda outside: files.replace(f"{outside}/file", "1"),
    "files.make_folder": lambda outside: files.make_folder(f"{outside}/new"),
    "open": lambda outside: (outside / "file").write_text("1"),
    "create for reading": lambda outside: os.open(outside / "new", os.O_RDONLY | os.O_CREAT),
    "symlink": lambda outside: os.symlink("file", outside / "new"),
    "link from": lambda outside: os.link(outside / "file", "new"),
    "link to": lambda outside: os.link("file", outside / "new"),
    "rename from": lambda outside: os.rename(outside / "file", "new"),
    "rename to": lambda outside: os.replace("file", outside / "file"),
    "unlink": lambda outside: os.unlink(bytes(outside / "file")),
    "rmdir": lambda outside: os.rmdir(outside / "empty"),
    "rmtree": shutil.rmtree,
    "truncate": lambda outside: os.truncate(outside / "file", 0),
    "chmod": lambda outside: os.chmod(outside / "file", 0o600),
    "chown": lambda outside: os.chown(outside / "file", -1, -1),
    "utime": lambda outside: os.utime(outside / "file", (0, 0)),
    "setxattr": lambda outside: os.setxattr(outside / "file", "user.a", b"1"),
    "removexattr": lambda outside: os.removexattr(outside / "file", "user.a"),
    "through a link": lambda _: Host(os.getcwd()).write("/link", "1"),
    "through a linked folder": lambda _: Host(os.getcwd()).remove("/folder/file"),
    "through dots": lambda outside: Host(os.getcwd()).save(f"/../{outside.name}/file", "1"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_outside_the_tests_own_tree_fails_the_test_before_it_happens(outside, change):
    before = {path: path.stat() for path in outside.iterdir()}
    with pytest.raises(pytest.fail.Exception, match="outside its own tree"):
        CHANGES[change](outside)
    assert {path: path.stat() for path in outside.iterdir()} == before


def test_reading_outside_and_changing_a_link_that_leads_outside_are_allowed(outside):
    os.symlink(outside, "new")
    os.rename("new", "renamed")
    os.unlink("link")
    with open(os.devnull, "w") as nowhere:
        nowhere.write((outside / "file").read_text())
    assert sorted(os.listdir()) == ["file", "folder", "renamed"]


def test_the_own_tree_is_pytests_and_holds_temporary_files(tmp_path_factory):
    assert guard.own_tree == tempfile.gettempdir() == str(tmp_path_factory.getbasetemp())
