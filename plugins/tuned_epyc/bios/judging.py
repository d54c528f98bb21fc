"""Sets each attribute of a dump against what the profile wants."""

import json
import re
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence

from tuned_epyc.bios.dump import Dump, Value, plain_name
from tuned_epyc.bios.registry import Registry
from tuned_epyc.bios.vendors import SWITCH, Attribute, Vendor
from tuned_epyc.bios.wants import AUTO, CONCEPTS, OFF, PRESET, Known, Want
from tuned_epyc.errors import Warnings
from tuned_epyc.words import Word


class Status(Word):
    RIGHT = "right"
    WRONG = "wrong"
    AUTO = "auto"  # The dump does not decide it.
    ABSENT = "absent"


class Item(NamedTuple):
    """One attribute. A concept may have several, such as a switch and the value that it enables."""

    want: Want
    status: Status
    attribute: Optional[str] = None  # The dump's own key.
    value: Optional[Value] = None
    wanted: Optional[Value] = None  # None unless the value is known to exist.
    note: str = ""
    hides_next: bool = False  # The attribute that this switch enables is not in the dump.

    @property
    def is_settled(self) -> bool:
        """Whether there is nothing to change in this attribute, though its concept may wait for another."""
        return self.status in (Status.RIGHT, Status.ABSENT) or self.wanted == self.value


class Dmi(NamedTuple):
    """What a machine says it is. A field is empty if it is not known."""

    makers: str = ""
    model: str = ""
    serial: str = ""


class Bios:
    """A dump, with what its vendor's table and its registry say about it."""

    def __init__(self, dump: Dump, vendor: Vendor, registry: Optional[Registry]) -> None:
        self.dump, self.vendor, self.registry = dump, vendor, registry
        labels = registry.labels if registry else dict(vendor.labels)
        self._names = {key: (plain_name(key), plain_name(labels.get(key, key))) for key in dump.values}

    def keys(self, attribute: Attribute) -> List[str]:
        """Labels count only if no key has the name, since they are not unique."""
        by_key, by_label = ([key for key, both in self._names.items() if both[n] in attribute.names] for n in (0, 1))
        return by_key or by_label

    def doubts(self) -> Warnings:
        path, named, registry = self.dump.path, self.dump.registry, self.registry
        is_staged = re.search(r"(?i)/(settings|pending|sd)/?$", self.dump.uri)
        is_other = registry and named and registry.id and named.lower() != registry.id.lower()
        return Warnings(
            f"{path} holds the settings that wait for the next boot, and not those in force." if is_staged else None,
            f"{path} names a registry of another version, whose values and locks may differ." if is_other else None,
            f"The numbered attributes of {path} are read as on another board. Give --registry to be sure of them."
            if self.vendor.labels and not registry
            else None,
        )

    def differences(self, known: Known, dmi: Dmi) -> List[str]:
        """What the dump states and Linux sees otherwise."""
        values = self.dump.values
        pairs = {
            "the serial number": (values.get("SystemServiceTag") or values.get("SerialNumber"), dmi.serial),
            "the model": (values.get("SystemModelName"), dmi.model),
        }
        found = [what for what, (saved, own) in pairs.items() if saved and own and str(saved).strip() != own.strip()]
        found += [] if self.vendor.may_have_made(dmi.makers) else ["the maker"]
        for concept in ("smt", "nps", "l3_as_numa", "iommu"):
            attributes = self.vendor.concepts.get(concept, [])
            states = {each.state_of(self.dump.values[key]) for each in attributes for key in self.keys(each)}
            if concept in known.states and states - {AUTO, None, known.states[concept]}:
                found.append(CONCEPTS[concept].title)
        return found

    def value_for(self, key: str, attribute: Attribute, states: Sequence[str]) -> Optional[Value]:
        """The first value for these states that is known to exist. It is never a guess."""
        words = [word for state in states for word in attribute.values.get(state, ["Auto"] * (state == AUTO))]
        allowed = self.dump.allowed.get(key) or (self.registry.allowed.get(key) if self.registry else None)
        if allowed:
            return next((value for word in words for value in allowed if str(value).lower() == word.lower()), None)
        now = self.dump.values[key]
        for word in words:
            if str(now).lower() == word.lower():
                return now
            if any((name, word) in self.vendor.shown for name in attribute.names) and not set(word) & set("*?["):
                is_literal = not isinstance(now, str) and (word.isdecimal() or word.lower() in ("true", "false"))
                return json.loads(word.lower().lstrip("0") or "0") if is_literal else word
        return None


def judge(bios: Bios, wants: Dict[str, Want], seen: Dict[str, str]) -> List[Item]:
    """`seen` has the states that Linux saw. A preset is judged later, by what it locks."""
    items = [item for want in wants.values() for item in _concept(bios, want, seen.get(want.concept))]
    return _with_capped_boost(items)


def _concept(bios: Bios, want: Want, seen: Optional[str]) -> List[Item]:
    attributes = bios.vendor.concepts.get(want.concept, [])
    items: List[Item] = []
    closed = ""  # A switch that keeps the later attributes from taking effect.
    for attribute in attributes:
        found = list(_attribute(bios, want, attribute, seen))
        if closed:
            note = f"It has no effect until {closed} is changed."
            found = [item._replace(status=Status.AUTO, note=note) for item in found]
        if SWITCH in attribute.values:
            closed = closed or next((item.attribute or "" for item in found if item.status != Status.RIGHT), "")
            if found and not bios.keys(attributes[-1]):
                found = [_without_next(item) for item in found]
        items += found
    return items or [Item(want, Status.ABSENT)]


def _without_next(item: Item) -> Item:
    if item.status != Status.RIGHT:
        return item._replace(hides_next=True)
    return item._replace(status=Status.AUTO, wanted=None, note="The dump lacks the attribute that this one enables.")


def _attribute(bios: Bios, want: Want, attribute: Attribute, seen: Optional[str]) -> Iterator[Item]:
    keys, states = bios.keys(attribute), (SWITCH,) if SWITCH in attribute.values else want.states
    for key in keys:
        value = bios.dump.values[key]
        state, note = attribute.state_of(value), ""
        wanted = None if want.is_by_hand else bios.value_for(key, attribute, states)
        if state == AUTO and seen and states and AUTO not in states:
            state, note = seen, f"Linux sees {'NPS' * seen.isdecimal()}{seen}."
        if state in states or not (states or want.waits_for):
            status, wanted = Status.RIGHT, value
        elif want.concept == PRESET or (states and state != AUTO and (state or wanted is not None)):
            status = Status.WRONG
        else:
            status, note = Status.AUTO, "" if state else "This value is not in the table of vendors."
        if keys[1:] and status != Status.RIGHT:
            wanted, note = None, "Several attributes have this name."
        yield Item(want, status, key, value, wanted, note)


def _with_capped_boost(items: List[Item]) -> List[Item]:
    """Where both are advised, a limit on boost and no boost at all serve alike, so either one is enough."""
    both = [item for item in items if item.want.concept in ("boost", "boost_limit")]
    loose = {item.want.concept for item in both if item.status != Status.RIGHT}
    if len({item.want.concept for item in both}) != 2 or len(loose) != 1 or both[0].want.states != (OFF,):
        return items
    note = "Boost has a limit, which serves as well." if "boost" in loose else "Boost is off."
    return [
        item._replace(status=Status.RIGHT, wanted=item.value, note=note)
        if item in both and not item.is_settled
        else item
        for item in items
    ]
