"""The manual's commands and links."""

import re
import shlex
from pathlib import Path

import pytest

from machines import ROOT, epyc_tune
from tuned_epyc.cli.main import build_parser

PAGES = [Path(ROOT, "README.md"), *sorted(Path(ROOT, "docs").rglob("*.md"))]
# These need only a description of a machine.
PORTABLE = ("topology", "plan", "pin", "vm")
MACHINE = "pack:2 [numa(memory=549755813888)] l3:16 core:4 pu:2"
# With one of these, an example needs a file, a device or a daemon of the reader's.
READERS_OWN = re.compile(r"--(dom|existing|defined|all|defragment|undo|audit|connect|near|config)|device|gpu|gres")


def code_blocks(page):
    return "\n".join(re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)).replace("\\\n", "")


def examples():
    for page in PAGES:
        for command in re.findall(r"(?:^(?:\$ |sudo )?|\$\()epyc-(tune .*|verify.*)", code_blocks(page), re.MULTILINE):
            # Up to a pipe, a redirection, a comment or the end of a substitution.
            words = shlex.split(re.match(r"""(?:'[^']*'|"[^"]*"|[^|>#;&)'"])*""", command).group())
            yield pytest.param(words[1:] if words[0] == "tune" else words, id=f"{page.name}: {' '.join(words)}")


@pytest.mark.parametrize("words", list(examples()))
def test_each_example_parses_and_runs_where_it_needs_no_special_machine(words, tmp_path):
    args = build_parser(words[:1]).parse_args(words)
    if "--exec" in words:
        # The layout and the line are checked, and the reader's program is not started.
        own = words[: words.index("--exec")]
        words = own if "--format" in own else [*own, "--format", "openmpi"]
    if words[0] in PORTABLE and not READERS_OWN.search(" ".join(words)) and re.search("[ :]", args.topology or ":"):
        # The steps for a Kubernetes node follow the one that puts this in its settings.
        settings = ["--set", "isolation=dynamic"] if "--kubernetes-version" in words else []
        done = epyc_tune(words[0], "--topology", MACHINE, *settings, *words[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [*PAGES, Path(ROOT, "CHANGELOG.md")], ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text()
        headings = [re.sub(r"[^\w -]", "", title.lower()) for title in re.findall(r"^#+ (.*)", target, re.MULTILINE)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (path, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
