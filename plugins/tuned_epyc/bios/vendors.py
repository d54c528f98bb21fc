"""Reads the table of vendors' names, and finds the section that knows a dump."""

import configparser
import os
import re
from fnmatch import fnmatchcase
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import files
from tuned_epyc.bios.dump import Dump, Value, plain_name
from tuned_epyc.bios.wants import AUTO, CONCEPTS
from tuned_epyc.errors import UserError, located, quoted, suggest
from tuned_epyc.planning import settings_file

OWN_TABLE = os.path.join(os.path.dirname(__file__), "vendors.conf")
USERS_TABLE = "/etc/tuned/epyc-bios.conf"
SWITCH = "switch"  # The state of an attribute that lets the later attributes of its concept take effect.

_OTHER_KEYS = ("like", "title", "known_by", "maker", "uri", "also", "locks", "labels", "shown")
_FORMAT = "docs/bios.md describes the format."
_OF_INTEL = re.compile(r"hyperthreading|subnuma|uncore|dcustreamer|^intel(txt|proc|vt)|^procc1e$|^processors(snc|upi)")
_OF_AMD = re.compile(r"amd|smt|determinism|numanodesper|ccx|^(rome|milan|genoa|turin|cbs)")


class Attribute(NamedTuple):
    names: List[str]
    values: Dict[str, List[str]]  # By state. A value may be a glob.

    def state_of(self, value: Value) -> Optional[str]:
        if str(value).lower().endswith(AUTO):
            return AUTO
        return next((state for state, values in self.values.items() if _is_among(value, values)), None)


class Vendor(NamedTuple):
    title: str = ""
    known_by: Sequence[List[Tuple[str, str]]] = ()  # Each line of it is enough, if all its attributes fit.
    makers: Sequence[str] = ()  # As in the DMI of such a server.
    uri: str = ""
    also: str = ""  # What else the BMC needs.
    locks: Sequence[str] = ()  # The concepts that a preset may lock.
    labels: Sequence[Tuple[str, str]] = ()  # For each numbered key, the name that a registry would give.
    shown: Sequence[Tuple[str, str]] = ()  # Each attribute's plain name with a value that is known to exist.
    concepts: Dict[str, List[Attribute]] = {}  # noqa: RUF012

    def may_have_made(self, dmi_text: str) -> bool:
        return not (self.makers and dmi_text) or any(maker.lower() in dmi_text.lower() for maker in self.makers)


def load(users_table: str) -> List[Vendor]:
    """The user's sections come first, so that they can replace ours."""
    own = _sections(OWN_TABLE)
    users = _sections(users_table) if os.path.lexists(users_table) else {}
    built: Dict[str, Vendor] = {}
    for name in reversed(list(own)):
        built[name] = _vendor(name, own[name], built, is_vouched=False)
    ours = [built[name] for name in own]
    for name, section in users.items():
        with located(f"{users_table}, [{name}]"):
            built[name] = _vendor(name, section, built, is_vouched=True)
    return [built[name] for name in users] + ours


def of(dump: Dump, labels: Dict[str, str], table: Sequence[Vendor]) -> Vendor:
    """`labels` are the registry's."""
    values = {plain_name(name): value for key, value in dump.values.items() for name in (key, labels.get(key, key))}
    brand = str(values.get("proc1brand", ""))
    if re.search("Intel|Xeon", brand) or (any(map(_OF_INTEL.search, values)) and not any(map(_OF_AMD.search, values))):
        raise UserError(f"{dump.path} is from a server with Intel's processors", "The advice is for AMD EPYC only.")
    for vendor in table:
        for line in vendor.known_by:
            if all(name in values and _is_among(values[name], pattern.split("|")) for name, pattern in line):
                return vendor
    if not labels and sum(bool(re.fullmatch(r"[A-Za-z]+[0-9]{3,4}", key)) for key in dump.values) > len(values) / 2:
        fix = "Save its registry too, which /redfish/v1/Registries lists, and give that to `firmware --registry`."
        raise UserError(f"{dump.path} has numbered attributes, which mean nothing without the BIOS's registry", fix)
    if not dump.is_marked:
        raise UserError(f"{dump.path} is not a BIOS dump, or is from an unknown vendor", _unknown_vendor())
    raise UserError(f"{dump.path} is from a vendor whose attributes are not known", _unknown_vendor())


def _unknown_vendor() -> str:
    return f"Save the resource /redfish/v1/Systems/ID/Bios. To add a vendor, write {USERS_TABLE}. {_FORMAT}"


def _is_among(value: Value, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(str(value).strip().lower(), pattern.lower()) for pattern in patterns)


def _sections(path: str) -> Dict[str, Dict[str, str]]:
    parser = configparser.ConfigParser(delimiters=["="], inline_comment_prefixes=["#"], interpolation=None)
    text = settings_file.decode(files.read_limited(path, "table of vendors", settings_file.LIMIT_MB), path)
    try:
        parser.read_file(settings_file.lines(text), path)
    except configparser.Error as error:
        raise UserError(" ".join(str(error).split()), f"Mend that line of {path}. {_FORMAT}") from None
    return {name: dict(parser[name]) for name in parser.sections()}


def _vendor(name: str, section: Dict[str, str], built: Dict[str, Vendor], is_vouched: bool) -> Vendor:
    """With `is_vouched`, each value that the section itself gives counts as shown."""
    base = built[_one_of(section["like"], list(built), "section")] if "like" in section else Vendor()
    concepts = {}
    for key, text in section.items():
        if _one_of(key, [*_OTHER_KEYS, *CONCEPTS], "key") in CONCEPTS:
            concepts[key] = [_attribute(key, line) for line in _lines(text)]
    known_by = [
        [(plain_name(key), value or "*") for key, value in _pairs(line)] for line in _lines(section.get("known_by", ""))
    ]
    if not known_by:
        raise UserError("known_by is missing", "Name attributes that only such a server's dump has.")
    shown = _pairs(section.get("shown", ""))
    for each in (each for attributes in concepts.values() for each in attributes if is_vouched):
        shown += [(key, value) for key in each.names for values in each.values.values() for value in values]
    return Vendor(
        section.get("title", name),
        known_by,
        _split(section["maker"], ",") if "maker" in section else base.makers,
        section.get("uri", base.uri),
        " ".join(section.get("also", base.also).split()),
        [*base.locks, *(_one_of(key, list(CONCEPTS), "concept") for key, _ in _pairs(section.get("locks", "")))],
        [*base.labels, *_pairs(section.get("labels", ""))],
        [*base.shown, *((plain_name(key), value) for key, value in shown)],
        {**base.concepts, **concepts},
    )


def _attribute(concept: str, line: str) -> Attribute:
    names, colon, rest = line.partition(":")
    pairs = _pairs(rest)
    if not colon or not all(value for _, value in pairs):
        raise UserError(f"{concept}: cannot read {quoted(line)}", "Write it as in `SmtMode: on=Enabled, off=Disabled`.")
    states = [*CONCEPTS[concept].states, SWITCH, AUTO]
    values = {_one_of(key.lower(), states, f"state of {concept}"): _split(text, "|") for key, text in pairs}
    return Attribute([plain_name(name) for name in _split(names, "|")], values)


def _one_of(word: str, valid: Sequence[str], what: str) -> str:
    if word not in valid:
        raise UserError(f"{quoted(word)} is no {what}", suggest(word, valid))
    return word


def _split(text: str, separator: str) -> List[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _lines(text: str) -> List[str]:
    return _split(text, "\n")


def _pairs(text: str) -> List[Tuple[str, str]]:
    parts = (part.partition("=") for part in _split(text.replace("\n", ","), ","))
    return [(key.strip(), value.strip().strip("\"'")) for key, _, value in parts]
