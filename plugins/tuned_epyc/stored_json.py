"""Turns records into the JSON that we store, and back. A damaged file is refused before any command acts on it."""

import enum
import json
from typing import Any, Callable, List, TypeVar, Union

from tuned_epyc import cpulist
from tuned_epyc.errors import UserError, Warnings

# A NamedTuple cannot have a field named count, so the code calls that JSON field times.
JSON_NAMES = {"times": "count"}

T = TypeVar("T")


def plain(value: Any) -> Any:
    """The JSON data from which `typed` gives the value back."""
    if hasattr(value, "_fields"):
        return {JSON_NAMES.get(name, name): plain(item) for name, item in zip(value._fields, value)}
    if isinstance(value, frozenset):
        return cpulist.to_text(value)
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def load(text: Union[str, bytes], build: Callable[[Any], T], path: str, what: str, fix: str) -> T:
    """Parses the text for `build`, which raises ValueError for damage and UserError for a value it does not know."""
    try:
        return build(json.loads(text))
    except UserError as error:
        problem = f"{path} is damaged, or comes from a newer tuned-profiles-epyc: {error.problem}"
        raise UserError(problem, f"{fix} Or install the release that wrote the file.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged, or is not a {what}: {error}", fix) from None


def check_version(data: Any, newest: int) -> None:
    if field(data, "schema_version", int) > newest:
        raise UserError(f"schema_version {data['schema_version']} is newer than {newest}", "Upgrade this package.")


def field(data: Any, name: str, kind: Any, defaults: bool = False) -> Any:
    """One field of a JSON object, checked against a type annotation such as List[str]."""
    if not isinstance(data, dict) or name not in data:
        raise ValueError(f"the field '{name}' is missing")
    return typed(data[name], name, kind, defaults)


def typed(value: Any, name: str, kind: Any, defaults: bool = False) -> Any:
    """Checks the value against a plain type, an enum, CpuSet, Optional, List or NamedTuple. `name` is for the message.

    With `defaults`, a field that has a default may be missing, as it is from a file that is older than the field.
    """
    if kind is float and type(value) in (int, float) and 0 <= value < 1 << 64:
        return value
    if kind is cpulist.CpuSet:
        return cpulist.parse(typed(value, name, str))
    if kind is Warnings:
        return Warnings(typed(value, name, List[str]))
    if isinstance(kind, enum.EnumMeta):
        return value if isinstance(value, kind) else kind(typed(value, name, str))  # A default is a member already.
    if getattr(kind, "__origin__", None) is Union:
        return None if value is None else typed(value, name, kind.__args__[0], defaults)
    if hasattr(kind, "__args__"):
        return [typed(item, name, kind.__args__[0], defaults) for item in typed(value, name, list)]
    if hasattr(kind, "_fields"):
        data = {**(kind._field_defaults if defaults else {}), **typed(value, name, dict)}
        return kind(*(field(data, JSON_NAMES.get(k, k), kind.__annotations__[k], defaults) for k in kind._fields))
    if type(value) is not kind or (kind in (int, float) and not 0 <= value < 1 << 64):
        raise ValueError(f"the field '{name}' cannot hold {json.dumps(value):.40}")
    return value
