"""The parts of a self-contained HTML page with no scripts. ElementTree escapes every text."""

import re
from typing import Tuple
from xml.etree.ElementTree import Element, SubElement, tostring

from tuned_epyc.render import terminal

_STYLE = """
:root { color-scheme: light dark; --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: .2em } h2 { font-size: 1.15em; margin: 1.8em 0 .4em }
p { margin: .3em 0 } .note { opacity: .7 } div { overflow-x: auto }
.passed, .failed, .warning { border-left: 4px solid; padding: .3em .7em; margin-top: .7em }
.passed { border-color: #2e9e5b } .failed { border-color: #d33 } .warning { border-color: #c9a400 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25em .6em; border-bottom: 1px solid var(--rule); text-align: right; vertical-align: top }
th, td { white-space: pre } tr :first-child { text-align: left }"""


def page(title: str, style: str) -> Tuple[Element, Element]:
    """The page and its empty body. `style` is added to the common style sheet."""
    root = Element("html", lang="en")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", title)
    SubElement(head, "style").text = _STYLE + style
    return root, body


def to_text(root: Element) -> str:
    return "<!DOCTYPE html>\n" + tostring(root, encoding="unicode", method="html")


def add(parent: Element, tag: str, text: str, style: str = "") -> None:
    """Text between two backticks is a command, and is set as code."""
    element = SubElement(parent, tag, {"class": style} if style else {})
    element.text, *rest = re.split("`([^`]+)`", terminal.printable(text))
    for command, after in zip(rest[::2], rest[1::2]):
        code = SubElement(element, "code")
        code.text, code.tail = command, after


def table(body: Element, title: str, rows: terminal.Table, style: str = "figures") -> None:
    if len(rows) < 2:
        return
    add(body, "h2", title)
    element = SubElement(SubElement(body, "div"), "table", {"class": style})
    for number, row in enumerate(rows):
        line = SubElement(element, "tr")
        for cell in row:
            add(line, "td" if number else "th", cell)
