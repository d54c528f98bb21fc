"""Divides a domain's XML into parts, and puts parts back. A part is one element's attributes and text, without its
children. Its name is its path, which stays the same when other elements come and go."""

import json
import re
from collections import Counter
from typing import Dict, Iterator, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.vm import xmledit
from tuned_epyc.vm.life.manager import Parts
from tuned_epyc.vm.xmledit import Element

# The attributes that tell an element from its siblings, for the elements that a retune changes.
_KEYS = {
    "vcpupin": ("vcpu",),
    "iothreadpin": ("iothread",),
    "vcpusched": ("vcpus",),
    "memnode": ("cellid",),
    "cell": ("id",),
    "sibling": ("id",),
    "feature": ("name",),
    "vcpu": ("id",),
    "controller": ("type", "index"),
}
# Users add children of their own to these, so one that we have added goes only if it is empty.
_HOLDERS = ("metadata", "memtune", "memoryBacking", "cputune", "features", "kvm", "cpu")


def parts(text: str) -> Dict[str, Optional[str]]:
    return {path: _own(element) for path, _, element in _walk(_parsed(text).child("domain"), "")}


def with_parts(text: str, wanted: Parts) -> str:
    document = _parsed(text)
    root = document.child("domain")
    found = {path: (parent, element) for path, parent, element in _walk(root, "")}
    found[""] = document, root
    for path, own in sorted(wanted.items(), key=lambda part: part[0].count("/")):
        above = path.rpartition("/")[0]
        if own is not None and above in found:  # A device that has been removed since stays away.
            (tag, attributes, content), parent = json.loads(own), found[above][1]
            element = found[path][1] if path in found else parent.add(tag)
            element.set(**{**dict.fromkeys(element.attributes), **attributes}).write(content)
            found[path] = parent, element
    for path in sorted((path for path in found if wanted.get(path, "") is None), reverse=True):
        parent, element = found[path]
        parent.remove([] if element.tag in _HOLDERS and element.all() else [element])
    return str(document)


def has(now: Optional[str], written: Optional[str]) -> bool:
    """libvirt adds attributes with their default values to what we write."""
    if now is None or written is None:
        return now == written
    (_, attributes, content), (_, ours, our_content) = json.loads(now), json.loads(written)
    return bool(content == our_content and ours.items() <= attributes.items())


def put_back(now: Optional[str], original: Optional[str], written: Optional[str]) -> Optional[str]:
    """An attribute that the user has added stays. libvirt adds `migratable` itself, to the host's CPU."""
    if now is None or original is None or written is None:
        return original
    (tag, first, content), present, ours = json.loads(original), json.loads(now)[1], json.loads(written)[1]
    added = {key: value for key, value in present.items() if key not in ours and key != "migratable"}
    return json.dumps([tag, {**first, **added}, content], sort_keys=True)


def _parsed(text: str) -> Element:
    """libvirt saves a <vcpusched> for each vCPU, so one that names several is divided in the same way."""
    document = xmledit.parse(text)
    for tune in document.child("domain").all("cputune"):
        for sched in tune.all("vcpusched"):
            first, *rest = sorted(cpulist.parse(sched.get("vcpus") or "0"))
            for vcpu in rest:
                tune.add("vcpusched").set(**{**sched.attributes, "vcpus": vcpu})
            sched.set(vcpus=first)
    return document


def _own(element: Element) -> str:
    return json.dumps([element.tag, element.attributes, element.text], sort_keys=True)


def _walk(parent: Element, above: str) -> Iterator[Tuple[str, Element, Element]]:
    seen: Dict[str, int] = Counter()
    for element in parent.all():
        name = " ".join([element.tag, *(re.sub(r"[/ ]", "_", key) for key in _identity(element))])
        seen[name] += 1
        path = f"{above}/{name}" + (f" #{seen[name]}" if seen[name] > 1 else "")
        yield path, parent, element
        yield from _walk(element, path)


def _identity(element: Element) -> Iterator[str]:
    yield from filter(None, map(element.get, _KEYS.get(element.tag, ())))
    if element.tag == "disk":
        yield from (target.get("dev") or "" for target in element.all("target"))
    elif element.tag == "interface":
        yield from (mac.get("address") or "" for mac in element.all("mac"))
    elif element.tag == "hostdev":
        yield from (
            key for each in element.all("source") for at in each.all("address") for key in at.attributes.values()
        )
