"""The facts of a BIOS dump: each of its settings, and nothing that identifies the server."""

import re
from collections import Counter
from typing import Sequence

from tuned_epyc.bios import dump, vendors
from tuned_epyc.bios.dump import Value
from tuned_epyc.bios.judging import Bios
from tuned_epyc.bios.vendors import Vendor
from tuned_epyc.compare.facts import Kind, Machine, text

# These differ between like servers, or are secret. Lenovo puts an adapter's MAC address in its attributes' names.
_PRIVATE_NAME = re.compile(
    r"(?i)serial.?n|serial$|(?<!bit.)(?<!bit)tag$|asset|uuid|guid|pass(w|phrase)|pwd|secret|salt|hash|key$|cert|chap|user|admin"
    r"|name|info$|contact|phone|mail|message|addr|ipv[46](?!.*support)|gateway|dns|mask|(?-i:Ur[il]|UR[IL])|proxy|iscsi|[in]qn|wwp?n|hostid"
    r"|[0-9a-f]{12}|([0-9a-f]{2}[:_-]){5}"
)
_PRIVATE_VALUE = re.compile(r"(?i)([0-9]{1,3}\.){3}[0-9]|([0-9a-f]{0,4}[:-]){4}|://|@")
_IS_VERSION = re.compile(r"[A-Za-z]*(Version|Firmware)")
# Any other value of an attribute that we do not know could be a site's own text.
_COMMON_VALUE = re.compile(r"[A-Z][a-z][A-Za-z]*|[0-9][0-9.]{0,5}( ?[A-Za-z/]{1,4})?|x[0-9]{1,2}|0x[0-9A-F]{1,8}")
_VERSION = "SystemBiosVersion"


def of_dump(data: bytes, path: str, table: Sequence[Vendor]) -> Machine:
    saved = dump.parse(data, path)
    bios = Bios(saved, vendors.of(saved, {}, table), None)
    known = {key for attributes in bios.vendor.concepts.values() for each in attributes for key in bios.keys(each)}
    labels, short = dict(bios.vendor.labels), Counter(map(dump.without_suffix, saved.values))
    facts = text(Kind.BIOS, "BIOS", saved.values.get(_VERSION)) + text(Kind.BIOS, "BIOS registry", saved.registry)
    for key, value in saved.values.items():
        is_public = key in known or _IS_VERSION.fullmatch(key)
        is_private = _PRIVATE_NAME.search(key) or _PRIVATE_VALUE.search(str(value))
        if key != _VERSION and (is_public or not is_private):
            # Supermicro's suffixes change with the BIOS's version, so they stay only where they tell attributes apart.
            name = dump.without_suffix(key) if short[dump.without_suffix(key)] == 1 else key
            name += f" ({labels[key]})" if key in labels else ""
            facts += text(Kind.BIOS_SETTING, f"BIOS setting {name}", value if is_public else _shown(value))
    processor = str(saved.values.get("Proc1Brand", "")).strip()
    product = str(saved.values.get("SystemModelName") or bios.vendor.title)
    return Machine(processor, product, facts, is_bios=True)


def _shown(value: Value) -> str:
    """Python salts the hash of a string afresh in each process, so the mark tells values apart and reveals none."""
    word = str(value).strip()
    is_common = len(word) < 40 and _COMMON_VALUE.fullmatch(word)
    return word if is_common else f"text that is not shown (#{hash(word) % 16**6:06x})"
