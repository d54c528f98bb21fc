"""The original of every value that we changed, saved before the change so that a kill at any point can be undone."""

import contextlib
import json
from typing import Any, Dict, Iterator, List, Set

from tuned_epyc import files, stored_json
from tuned_epyc.host.system import JOURNAL, RUN_FOLDER, Host
from tuned_epyc.reconciler.knobs import Entry, Key, from_key

PATH = JOURNAL
SCHEMA_VERSION = 1


class Journal:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.entries: Dict[Key, Entry] = {}
        # The knobs that the kernel would not let us change, such as managed IRQs. The file calls them "fixed".
        self.kernel_managed: Set[Key] = set()
        text = host.read_if_present(PATH)
        if text is not None:
            fix = "Reboot, which puts every value back; or delete the file to keep the present values."
            stored_json.load(text, self._fill, PATH, "journal", fix)
        self._saved = self._text()

    def _fill(self, data: Any) -> None:
        stored_json.check_version(data, SCHEMA_VERSION)
        for entry in stored_json.field(data, "entries", list):
            self.entries[_key(stored_json.field(entry, "knob", list))] = stored_json.typed(entry, "entries", Entry)
        self.kernel_managed = set(map(_key, stored_json.field(data, "fixed", list)))

    def _text(self) -> str:
        if not self.entries and not self.kernel_managed:
            return ""
        entries = [{"knob": key, **entry._asdict()} for key, entry in self.entries.items()]
        return json.dumps({"schema_version": SCHEMA_VERSION, "entries": entries, "fixed": sorted(self.kernel_managed)})

    def save(self) -> None:
        text = self._text()
        if text == self._saved:
            return
        if text:
            self._host.save(PATH, text + "\n")
        else:
            self._host.remove(PATH)
        self._saved = text


def _key(stored: Any) -> Key:
    key = tuple(stored_json.typed(stored, "knob", List[str]))
    try:
        str(from_key(key))  # Every message about a knob needs its name, so find out now if it has none.
    except IndexError:
        raise ValueError(f"the knob {stored} is incomplete") from None
    return key


@contextlib.contextmanager
def locked(host: Host) -> Iterator[Journal]:
    with files.locked(host.path(RUN_FOLDER + "/lock")):
        yield Journal(host)
