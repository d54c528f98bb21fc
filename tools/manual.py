"""manual.py FOLDER: write the man pages and the shell completions, from the parser and from docs/."""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Dict, Iterator, List, Match, Tuple

import shtab
from argparse_manpage.manpage import Manpage  # type: ignore[import-untyped]

from tuned_epyc import VERSION
from tuned_epyc.cli.main import COMMANDS, build_parser
from tuned_epyc.planning import profiles

PROJECT = "tuned-profiles-epyc"
DOCS = Path(__file__).resolve().parents[1] / "docs"
DATE = time.strftime("%Y-%m-%d", time.gmtime(int(os.environ.get("SOURCE_DATE_EPOCH", time.time()))))
_TABLE = re.compile(r"^(\|.*)\n\|[-:| ]+\n((?:\|.*\n?)+)", re.MULTILINE)


def subcommands(parser: argparse.ArgumentParser) -> Dict[str, argparse.ArgumentParser]:
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return {name: command for group in groups for name, command in group.choices.items()}


def walk(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    yield parser
    for command in subcommands(parser).values():
        yield from walk(command)


def programs() -> List[Tuple[argparse.ArgumentParser, str]]:
    """Fresh parsers of the two programs, each with its summary."""
    verify = subcommands(build_parser())["verify"]
    verify.prog = "epyc-verify"
    return [(build_parser(), "plan, apply and prove Linux tuning for AMD EPYC"), (verify, COMMANDS["verify"])]


def documents() -> Dict[str, Tuple[Path, str]]:
    """Maps each man page's file name to its source and summary. The names follow those of TuneD's own profile pages."""
    pages = {"epyc-variables.conf.5": (DOCS / "settings.md", "settings of the TuneD profiles for AMD EPYC")}
    pages["epyc-workloads.conf.5"] = (DOCS / "workloads.md", "named workloads, which own their CCXs")
    for path in sorted(DOCS.glob("profiles/*.md")):
        name = re.sub("^epyc-", "", path.stem)
        pages[f"{PROJECT}-{name}.7"] = (path, f"TuneD profiles for AMD EPYC: {name}")
    return pages


def see_also(page: str) -> str:
    others = [name for name in ("epyc-tune.8", "epyc-verify.8", *documents(), "tuned-adm.8") if name != page]
    links = ",\n".join(".BR {} ({})".format(*name.rsplit(".", 1)) for name in others)
    return f".SH SEE ALSO\n.ad l\n.nh\n{links}\n.PP\nThe whole manual is among the package's documents.\n"


def command_page(parser: argparse.ArgumentParser, summary: str) -> str:
    for command in walk(parser):
        # argparse-manpage drops a subcommand's epilog, which holds the example, so move it into the description.
        command.description = f"{command.description or ''}\n.PP\n.nf\n{command.epilog or ''}\n.fi"
        command.formatter_class, command.epilog = argparse.RawDescriptionHelpFormatter, None
    page = Manpage(parser)
    page.section, page.date, page.description = 8, DATE, summary
    page.source, page.manual = f"{PROJECT} {VERSION}", "System Administration"
    return str(page)


def _as_list(table: Match[str]) -> str:
    """A wide table does not fit a terminal, so each row becomes a term with its other cells below it."""
    head, *rows = (
        [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line.strip())[1:-1]]
        for line in [table.group(1), *table.group(2).splitlines()]
    )
    labels = [f"*{title}:* " if title and len(head) > 2 else "" for title in head[1:]]
    bodies = ("  \n    ".join(label + cell for label, cell in zip(labels, row[1:]) if cell) for row in rows)
    return "".join(f"{row[0] or '-'}\n:   {body or '-'}\n\n" for row, body in zip(rows, bodies))


def _promoted(heading: Match[str]) -> str:
    return heading.group(1).upper() if heading.group(1).startswith("# ") else heading.group(1)


def document_page(page: str, markdown: str, summary: str) -> str:
    name, section = page.rsplit(".", 1)
    text = re.sub(r"\A# .*", f"## Name\n\n{name} - {summary}\n\n## Description", markdown)
    text = re.sub(r"^#(#+ .*)", _promoted, _TABLE.sub(_as_list, text), flags=re.MULTILINE)
    metadata = {"title": name.upper(), "section": section, "date": DATE, "source": f"{PROJECT} {VERSION}"}
    options = ["-s", "-tman", "--out-no-smarty", "--nroff-nolinks", "--parse-no-metadata", "--parse-no-super"]
    options += [f"-M{key}={value}" for key, value in metadata.items()]
    roff = subprocess.check_output(["lowdown", *options], input=text, encoding="utf-8")
    # A terminal has no font C, and groff 1.23 warns of that.
    return re.sub(r"\\f(C|\(C[BI])", r"\\fB", roff)


def completion(parser: argparse.ArgumentParser, shell: str) -> str:
    for action in (action for command in walk(parser) for action in command._actions):
        if "--profile" in action.option_strings:
            action.choices = [re.sub("^epyc-", "", name) for name in profiles.DEFAULTS]
        elif action.metavar in ("FILE", "DIR", "FOLDER"):
            action.complete = shtab.FILE  # type: ignore[attr-defined]
    return shtab.complete(parser, shell, root_prefix=parser.prog)


def files() -> Iterator[Tuple[str, str]]:
    for parser, summary in programs():
        yield f"man/man8/{parser.prog}.8", command_page(parser, summary) + see_also(f"{parser.prog}.8")
    for page, (path, summary) in documents().items():
        yield f"man/man{page[-1]}/{page}", document_page(page, path.read_text("utf-8"), summary) + see_also(page)
    for parser, _ in programs():
        yield f"bash/{parser.prog}", completion(parser, "bash")
        yield f"zsh/_{parser.prog}", completion(parser, "zsh")


def main(folder: Path) -> None:
    # argparse wraps at the terminal's width, which must not change the pages.
    os.environ["COLUMNS"] = "10000"
    for name, text in files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
