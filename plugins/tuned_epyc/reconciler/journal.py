"""The original of every value that we changed, saved before the change so that a kill at any point can be undone."""

import contextlib
import fcntl
import json
import os
from typing import Dict, Iterator, NamedTuple, Optional, Set

from tuned_epyc import files
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.reconciler.knobs import Key

PATH = RUN_FOLDER + "/journal.json"
SCHEMA_VERSION = 1


class Entry(NamedTuple):
    original: str
    written: Optional[str]  # As read back. None while a write is under way: the value may then be anything.


class Journal:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.entries: Dict[Key, Entry] = {}
        self.fixed: Set[Key] = set()
        if host.exists(PATH):
            self._load()
        self._saved = self._text()

    def _load(self) -> None:
        try:
            data = json.loads(self._host.read(PATH))
            if data["schema_version"] > SCHEMA_VERSION:
                raise UserError(f"{PATH} is from a newer tuned-profiles-epyc", "Install that version again, or reboot.")
            self.entries = {tuple(e["knob"]): Entry(e["original"], e["written"]) for e in data["entries"]}
            self.fixed = set(map(tuple, data["fixed"]))
        except FileNotFoundError:
            pass  # A restore has just ended, and this reader holds no lock.
        except (ValueError, KeyError, TypeError) as error:
            fix = "Reboot, which puts every value back; or delete the file to keep the present values."
            raise UserError(f"{PATH} is damaged ({error!r})", fix) from None

    def _text(self) -> str:
        if not self.entries and not self.fixed:
            return ""
        entries = [{"knob": key, **entry._asdict()} for key, entry in self.entries.items()]
        return json.dumps({"schema_version": SCHEMA_VERSION, "entries": entries, "fixed": sorted(self.fixed)}) + "\n"

    def save(self) -> None:
        text = self._text()
        if text == self._saved:
            return
        if text:
            self._host.save(PATH, text)
        else:
            self._host.remove(PATH)
        self._saved = text


@contextlib.contextmanager
def locked(host: Host) -> Iterator[Journal]:
    files.make_folder(host.path(RUN_FOLDER))
    # Closed to other users, who could otherwise hold the lock for ever.
    descriptor = os.open(host.path(RUN_FOLDER + "/lock"), os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield Journal(host)
    finally:
        os.close(descriptor)
