"""What the parts of each guest's definition held before we changed them."""

import json
from typing import Any, Dict, Iterator, List, NamedTuple, Optional

from tuned_epyc import stored_json
from tuned_epyc.errors import NO_WARNINGS, Warnings, quoted
from tuned_epyc.hypervisors import guest_files
from tuned_epyc.vm import changes
from tuned_epyc.vm.changes import Change, Source
from tuned_epyc.vm.life.manager import Manager

FOLDER = "/var/lib/tuned-epyc/guests"
SCHEMA_VERSION = 1


class Part(NamedTuple):
    name: str
    original: Optional[str]  # None if the definition did not have this part.
    written: List[Optional[str]]  # We save a value before we write it, so after a kill the one before it may hold.


class Undoing(NamedTuple):
    change: Change
    warnings: Warnings
    failure: str = ""  # Why the originals cannot go back. They are then kept.


def _path(source: Source) -> str:
    return f"{FOLDER}/{source.key}.json"


def read(manager: Manager, source: Source) -> Dict[str, Part]:
    """Empty for a guest that --apply has not changed on this host."""

    def build(data: Any) -> Dict[str, Part]:
        stored_json.check_version(data, SCHEMA_VERSION)
        parts = {part.name: part for part in stored_json.field(data, "parts", List[Part])}
        return parts if stored_json.field(data, "identity", str) == manager.identity(source) else {}

    text = manager.host.read_if_present(_path(source))
    fix = "Restore it from a backup, or delete it and give up what --undo would put back."
    return {} if text is None else stored_json.load(text, build, _path(source), "guest's originals", fix)


def _is_ours(manager: Manager, part: Part, now: Optional[str]) -> bool:
    return manager.is_placement(part.name) or any(manager.has(now, written) for written in part.written)


def save(manager: Manager, source: Source, text: str) -> None:
    """Call this before the definition becomes `text`. A part keeps its first original while it holds what we wrote."""
    parts, before, after = read(manager, source), manager.parts(source.stored), manager.parts(text)
    for name in (name for name in {**before, **after} if before.get(name) != after.get(name)):
        known = parts.get(name)
        if known is None or not _is_ours(manager, known, before.get(name)):
            known = Part(name, before.get(name), [])
        parts[name] = known._replace(written=[*([before.get(name)] if known.written else []), after.get(name)])
    data = {
        "schema_version": SCHEMA_VERSION,
        "guest": source.domain.name,
        "identity": manager.identity(source),
        "parts": [p._asdict() for p in parts.values()],
    }
    manager.host.save(_path(source), json.dumps(data, indent=1) + "\n", 0o600)


def undoing(manager: Manager, source: Source) -> Undoing:
    """A part that somebody else has changed since is theirs, and stays. If the originals no longer go with those parts,
    the guest is only released from our hooks."""
    name, parts, now = quoted(source.domain.name), read(manager, source), manager.parts(source.stored)
    ours = [part for part in parts.values() if _is_ours(manager, part, now.get(part.name))]
    back = {part.name: manager.put_back(now.get(part.name), part.original, part.written[-1]) for part in ours}
    theirs = [part.name for part in parts.values() if part.name not in back and now.get(part.name) != part.original]
    pins = {key: text for key, text in back.items() if manager.is_placement(key)}
    moved, text = (manager.released(manager.with_parts(source.stored, each)) for each in (pins, back))
    obstacle = next(_obstacles(manager, source, text, theirs), "")
    if obstacle:
        text = manager.released(source.stored)
        fix = f"It is only released from our hooks. Revert that edit and undo again, or see {_path(source)}."
        failure = f"{name} was edited after --apply, and with its originals back, {obstacle}. {fix}"
        return Undoing(changes.change_to(manager.plan.topology, source._replace(text=text), text), NO_WARNINGS, failure)
    kept = f"{name}: {', '.join(theirs)} changed after --apply, and is not put back."
    unknown = (
        f"{name} has no originals on this host, as after a migration or cloning. It is only released from our hooks."
    )
    change = changes.change_to(manager.plan.topology, source._replace(text=moved), text)
    return Undoing(change, Warnings(kept if theirs else None, None if parts else unknown))


def _obstacles(manager: Manager, source: Source, text: str, theirs: List[str]) -> Iterator[str]:
    known, now, after = set(manager.flaws(source.stored)), manager.parts(source.stored), manager.parts(text)
    yield from (flaw for flaw in manager.flaws(text) if flaw not in known)
    yield from (f"{part} would be lost" for part in theirs if after.get(part) != now.get(part))
    new, old = guest_files.parse(text, source.key, manager.plan.topology), source.domain
    if theirs and (len(new.allowed), new.memory) != (len(old.allowed), old.memory):
        yield "its size would change"


def forget(manager: Manager, source: Source) -> None:
    manager.host.remove(_path(source))
