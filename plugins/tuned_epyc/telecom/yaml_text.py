"""Writes YAML, for which the system's Python may have no library. Each string is quoted, so none changes its type."""

import json
from typing import Any, Dict, Iterator, Sequence


def document(comments: Sequence[str], data: Dict[str, Any]) -> str:
    return "\n".join([*(f"# {comment}" for comment in comments), *_lines(data, "")])


def _lines(data: Dict[str, Any], indent: str) -> Iterator[str]:
    """Leaves out a key whose value is None, or an empty mapping or list."""
    for key, value in data.items():
        if isinstance(value, dict):
            yield from [f"{indent}{key}:", *_lines(value, indent + "  ")] if value else []
        elif isinstance(value, list):
            yield from [f"{indent}{key}:", *(f"{indent}  - {json.dumps(item)}" for item in value)] if value else []
        elif value is not None:
            yield f"{indent}{key}: {json.dumps(value)}"
