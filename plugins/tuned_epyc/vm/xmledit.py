"""Edits XML in place. Unedited text stays byte for byte, with its quotes, comments, prefixes and layout.

ElementTree and minidom rewrite every line, which would bury the changes in a diff.
"""

import html
import re
from typing import Dict, Iterable, List, Optional, Union
from xml.sax.saxutils import escape

_TOKEN = re.compile(r"""<!--.*?-->|<!\[CDATA\[.*?]]>|<\?.*?\?>|<(?:[^>"']|"[^"]*"|'[^']*')*>|[^<]+""", re.DOTALL)
_ATTRIBUTE = re.compile(r"""\s+([^\s=]+)\s*=\s*("[^"]*"|'[^']*')""")


class Element:
    def __init__(self, opening: str, margin: str) -> None:
        self.tag = re.split(r"[\s/>]", opening[1:])[0]
        self.opening, self.closing = opening, ""
        self.margin = margin  # The line break and indent before the opening tag.
        self.content: List[Union[str, Element]] = []

    def __str__(self) -> str:
        return self.opening + "".join(map(str, self.content)) + self.closing

    @property
    def attributes(self) -> Dict[str, str]:
        return {key: html.unescape(value[1:-1]) for key, value in _ATTRIBUTE.findall(self.opening)}

    def get(self, name: str) -> Optional[str]:
        return self.attributes.get(name)

    def set(self, **attributes: object) -> "Element":
        """A value of None removes the attribute."""
        for name, value in attributes.items():
            if self.get(name) != (None if value is None else str(value)):
                old = next((match for match in _ATTRIBUTE.finditer(self.opening) if match.group(1) == name), None)
                start, end = old.span() if old else (len(self.opening.rstrip("/> \t\r\n")),) * 2
                new = "" if value is None else " {}='{}'".format(name, escape(str(value), {"'": "&apos;"}))
                self.opening = self.opening[:start] + new + self.opening[end:]
        return self

    @property
    def text(self) -> str:
        plain = (part for part in self.content if isinstance(part, str) and not part.startswith("<"))
        return html.unescape("".join(plain)).strip()

    def write(self, value: object) -> "Element":
        if self.text != str(value):
            self._ensure_end_tag()
            self.content = [escape(str(value)), *(part for part in self.content if str(part).startswith("<!--"))]
        return self

    def all(self, tag: Optional[str] = None) -> List["Element"]:
        return [part for part in self.content if isinstance(part, Element) and tag in (None, part.tag)]

    def find(self, tag: str, **keys: object) -> Optional["Element"]:
        return next((e for e in self.all(tag) if all(e.get(key) == str(value) for key, value in keys.items())), None)

    def child(self, tag: str, before: Iterable[str] = (), **keys: object) -> "Element":
        """Finds the child with this tag and these attributes, or adds it."""
        return self.find(tag, **keys) or self.add(tag, before).set(**keys)

    def add(self, tag: str, before: Iterable[str] = ()) -> "Element":
        """Adds a child after any with the same tag, else ahead of the first whose tag is in `before`, else last."""
        self._ensure_end_tag()
        children, later = self.all(), list(before)
        new = Element(f"<{tag}/>", children[0].margin if children else self.margin + "  ")
        ahead = next((place for place, child in enumerate(children) if child.tag in later), len(children))
        previous = self.all(tag) or children[:ahead]
        place = self.content.index(previous[-1]) + 1 if previous else 0
        while previous and place < len(self.content) and re.match(r"<!--|[ \t]+\Z", str(self.content[place])):
            place += 1  # A comment at the end of a line stays with that line.
        self.content[place:place] = [new.margin, new] if self.content else [new.margin, new, self.margin]
        return new

    def remove(self, children: Iterable["Element"]) -> None:
        """Removes the children, but keeps any XML comments that they contain."""
        for child in list(children):
            place = self.content.index(child)
            start = place - 1 if place and str(self.content[place - 1]).isspace() else place
            comments = [token for token in _TOKEN.findall(str(child)) if token.startswith("<!--")]
            self.content[start : place + 1] = [part for text in comments for part in (child.margin, text)]

    def keyed(self, tag: str, key: str, values: Iterable[int], before: Iterable[str] = ()) -> List["Element"]:
        """Adds and removes `tag` children until there is exactly one for each of the `values` of attribute `key`."""
        present: Dict[Optional[str], Element] = {child.get(key): child for child in self.all(tag)}
        wanted = [present.get(str(value)) or self.add(tag, before).set(**{key: value}) for value in values]
        kept = set(wanted)
        self.remove(child for child in self.all(tag) if child not in kept)
        return wanted

    def _ensure_end_tag(self) -> None:
        if not self.closing:
            self.opening, self.closing = self.opening.rstrip("/> \t\r\n") + ">", f"</{self.tag}>"


def parse(text: str) -> Element:
    """Returns a wrapper whose only child is the root element. The text must be well-formed XML."""
    path = [Element("", "\n")]
    margin = "\n"
    for token in _TOKEN.findall(text):
        if token.startswith("</"):
            path.pop().closing = token
        elif token.startswith("<") and token[1] not in "!?":
            path[-1].content.append(Element(token, margin))
            path += [] if token.endswith("/>") else path[-1].all()[-1:]
        else:
            path[-1].content.append(token)
            margin = (re.findall(r"\r?\n[ \t]*", token) or [margin])[-1] if token.isspace() else margin
    return path[0]
