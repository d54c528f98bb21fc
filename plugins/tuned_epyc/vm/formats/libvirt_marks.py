"""Writes our elements in a domain's <metadata>: the guest's wishes, and that it is adopted."""

from typing import Dict, Optional
from xml.etree import ElementTree

from tuned_epyc.hypervisors import libvirt_xml, wishes
from tuned_epyc.hypervisors.wishes import Wishes
from tuned_epyc.vm import xmledit
from tuned_epyc.vm.xmledit import Element

PREFIXES = {libvirt_xml.NAMESPACE: "epyc", libvirt_xml.ADOPTED_NAMESPACE: "epyc-life"}


def attributes(tree: ElementTree.Element, wished: Wishes) -> Dict[str, str]:
    """Windows gets no dies unless they are asked for, so its mark says `on` too."""
    return {**({"dies": "on"} if libvirt_xml.is_windows(tree) else {}), **wishes.marks(wished)}


def write_wishes(root: Element, tree: ElementTree.Element, wished: Wishes) -> None:
    marks = attributes(tree, wished)
    mark = _provide(root, tree, libvirt_xml.MARK, bool(marks))
    if mark:
        mark.set(**{key: marks.get(key) for key in wishes.KEYS})


def with_adoption(text: str, is_adopted: bool) -> str:
    document = xmledit.parse(text)
    _provide(document.child("domain"), ElementTree.fromstring(text.lstrip()), libvirt_xml.ADOPTED, is_adopted)
    return str(document)


def _provide(root: Element, tree: ElementTree.Element, tag: str, is_wanted: bool) -> Optional[Element]:
    """Other tools rename prefixes and move their declarations, so `tree`, which knows namespaces, finds our element."""
    entries = [(data, each) for data in root.all("metadata") for each in data.all()]
    ours = [entry for entry, twin in zip(entries, tree.findall("metadata/*")) if twin.tag == tag]
    if not is_wanted:
        for data, each in ours:
            data.remove([each])
        return None
    if ours:
        return ours[0][1]
    namespace, _, name = tag[1:].partition("}")
    prefix = PREFIXES[namespace]
    return root.child("metadata", ("memory",)).add(f"{prefix}:{name}").set(**{f"xmlns:{prefix}": namespace})
