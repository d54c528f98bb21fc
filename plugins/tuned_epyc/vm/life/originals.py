"""What the parts of each guest's definition held before we changed them."""

import json
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc import stored_json
from tuned_epyc.errors import Warnings, quoted
from tuned_epyc.vm.changes import Source
from tuned_epyc.vm.life.manager import Manager

FOLDER = "/var/lib/tuned-epyc/guests"
SCHEMA_VERSION = 1


class Part(NamedTuple):
    name: str
    original: Optional[str]  # None if the definition did not have this part.
    written: List[Optional[str]]  # We save a value before we write it, so after a kill the one before it may hold.


def _path(source: Source) -> str:
    return f"{FOLDER}/{source.key}.json"


def exist(manager: Manager, source: Source) -> bool:
    """A file without our mark in the guest is left over: from a kill, or from a deleted guest with the same VMID."""
    return source.domain.is_adopted and manager.host.exists(_path(source))


def _read(manager: Manager, source: Source) -> Dict[str, Part]:
    def build(data: Any) -> Dict[str, Part]:
        stored_json.check_version(data, SCHEMA_VERSION)
        return {part.name: part for part in stored_json.field(data, "parts", List[Part])}

    if not exist(manager, source):
        return {}
    fix = "Restore it from a backup, or delete it and give up what --undo would put back."
    return stored_json.load(manager.host.read(_path(source)), build, _path(source), "guest's originals", fix)


def _is_ours(manager: Manager, part: Part, now: Optional[str]) -> bool:
    return manager.is_placement(part.name) or any(manager.has(now, written) for written in part.written)


def save(manager: Manager, source: Source, text: str) -> None:
    """Call this before the definition becomes `text`. A part keeps its first original while it holds what we wrote."""
    parts, before, after = _read(manager, source), manager.parts(source.stored), manager.parts(text)
    for name in (name for name in {**before, **after} if before.get(name) != after.get(name)):
        known = parts.get(name)
        if known is None or not _is_ours(manager, known, before.get(name)):
            known = Part(name, before.get(name), [])
        parts[name] = known._replace(written=[*([before.get(name)] if known.written else []), after.get(name)])
    data = {
        "schema_version": SCHEMA_VERSION,
        "guest": source.domain.name,
        "parts": [p._asdict() for p in parts.values()],
    }
    manager.host.save(_path(source), json.dumps(data, indent=1) + "\n", 0o600)


def restored(manager: Manager, source: Source) -> Tuple[str, Warnings]:
    """The definition with the originals back. A part that somebody else has changed since is theirs, and stays."""
    now, back, theirs = manager.parts(source.stored), {}, []
    for part in _read(manager, source).values():
        if _is_ours(manager, part, now.get(part.name)):
            back[part.name] = part.original
        elif now.get(part.name) != part.original:
            theirs.append(part.name)
    name = quoted(source.domain.name)
    kept = f"{name}: {', '.join(theirs)} changed after --apply, and is not put back." if theirs else None
    unknown = f"{name} was adopted on another host, which has its originals. It is only released from our hooks."
    text = manager.released(manager.with_parts(source.stored, back))
    return text, Warnings(kept, None if exist(manager, source) else unknown)


def forget(manager: Manager, source: Source) -> None:
    manager.host.remove(_path(source))
