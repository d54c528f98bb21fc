"""A BIOS's attribute registry: the values that each attribute allows, and what locks it."""

import operator
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Set

from tuned_epyc import files
from tuned_epyc.bios import dump
from tuned_epyc.bios.dump import Dump, Value
from tuned_epyc.errors import UserError

_SAVE = "Save the registry that the dump names under AttributeRegistry, as docs/bios.md shows."
_LOCKS = ("ReadOnly", "GrayOut", "Hidden", "Immutable")
_ORDERS: Dict[str, Callable[[float, float], bool]] = {
    "GTR": operator.gt,
    "GEQ": operator.ge,
    "LSS": operator.lt,
    "LEQ": operator.le,
}
# A BIOS has a few attributes that its own registry lacks, and another generation's BIOS has many.
_MOST_UNLISTED = 0.05


class _Term(NamedTuple):
    attribute: str
    condition: str
    value: Any

    def holds(self, values: Dict[str, Value]) -> bool:
        if self.attribute not in values:
            return False
        value = values[self.attribute]
        if self.condition not in _ORDERS:
            return _same(value, self.value) == (self.condition == "EQU")
        try:
            return _ORDERS[self.condition](float(value), float(self.value))
        except (TypeError, ValueError, OverflowError):
            return True  # A lock that cannot be worked out is taken to hold.


class _Dependency(NamedTuple):
    terms: List[_Term]
    needs_all: bool
    forced: Any  # The value that it sets, or None if it only locks.


class Registry(NamedTuple):
    id: str
    labels: Dict[str, str]
    allowed: Dict[str, List[Value]]  # Of the attributes that have a list of values.
    read_only: Set[str]
    dependencies: Dict[str, List[_Dependency]]  # By the attribute that they act on.

    def holders(self, key: str, values: Dict[str, Value]) -> Set[str]:
        """The attributes that, in a BIOS with these values, lock this one or force it to another value."""
        found: Set[str] = set()
        for terms, needs_all, forced in self.dependencies.get(key, ()):
            true = [term for term in terms if term.holds(values)]
            if (len(true) == len(terms) or not needs_all) and (forced is None or not _same(forced, values[key])):
                found.update(term.attribute for term in true)
        return found - {key}


def read(path: Optional[str], described: Dump) -> Optional[Registry]:
    if path is None:
        return None
    root = dump.load_json(dump.decode(files.read_limited(path, "registry", dump.LIMIT_MB)), path, "registry", _SAVE)
    resource = next(dump.objects_with("RegistryEntries", root), None)
    if resource is None:
        points = next(dump.objects_with("Location", root), None)
        fix = "It only points to the registry. Save the URI under its Location." if points else _SAVE
        raise UserError(f"{path} is not a BIOS registry: it has no RegistryEntries", fix)
    try:
        registry = _build(resource)
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged: its RegistryEntries are not in Redfish's form", _SAVE) from None
    unlisted = len(set(described.values) - set(registry.labels))
    if unlisted > max(_MOST_UNLISTED * len(described.values), 1):
        counts = f"it lacks {unlisted} of the {len(described.values)} attributes"
        raise UserError(f"{path} is not the registry of {described.path}: {counts}", _SAVE)
    return registry


def _build(resource: Dict[str, Any]) -> Registry:
    entries = resource["RegistryEntries"]
    attributes = {str(each["AttributeName"]): each for each in entries["Attributes"]}
    dependencies: Dict[str, List[_Dependency]] = {}
    for rule in (each["Dependency"] for each in entries.get("Dependencies") or ()):
        sources, forces = rule["MapFrom"], rule["MapToProperty"] == "CurrentValue"
        if forces or (rule["MapToProperty"] in _LOCKS and _same(rule["MapToValue"], True)):
            terms = [
                _Term(str(s["MapFromAttribute"]), str(s["MapFromCondition"]), s.get("MapFromValue")) for s in sources
            ]
            needs_all = all(source.get("MapTerms") != "OR" for source in sources)
            dependency = _Dependency(terms, needs_all, rule["MapToValue"] if forces else None)
            dependencies.setdefault(rule["MapToAttribute"], []).append(dependency)
    return Registry(
        str(resource.get("Id", "")),
        {key: str(each.get("DisplayName") or key) for key, each in attributes.items()},
        {key: [value["ValueName"] for value in each["Value"]] for key, each in attributes.items() if each.get("Value")},
        {key for key, each in attributes.items() if any(_same(each.get(lock), True) for lock in _LOCKS)},
        dependencies,
    )


def _same(one: Any, other: Any) -> bool:
    """AMI's registries write true as "true", and 1 as "1"."""
    return str(one).lower() == str(other).lower()
