"""Reads a BIOS's settings from what a Redfish client has saved, or from Dell's export.

A dump holds serial numbers and password fields, so no message quotes it.
"""

import html
import json
import re
from typing import Any, Dict, Iterator, List, NamedTuple, Union

from tuned_epyc import files
from tuned_epyc.errors import UserError
from tuned_epyc.units import MIB

LIMIT_MB = 16

Value = Union[str, int, float, bool]

_SAVE = "Save the resource /redfish/v1/Systems/ID/Bios, as docs/bios.md shows."
_DELL_BIOS = "BIOS.Setup.1-1"
# A client may print a banner, a reply's headers, or `host | SUCCESS => ` before the JSON.
_START = re.compile(r"(?m)(?:^[ \t]*|=> )(?=\{|\[\s*[\[{])")


class Dump(NamedTuple):
    path: str
    values: Dict[str, Value]
    allowed: Dict[str, List[Value]]  # Only a Cray's dump lists them.
    is_marked: bool = True  # False for bare attributes, which look like any other JSON.
    uri: str = ""  # Its own.
    settings_uri: str = ""  # Where it takes changes.
    registry: str = ""  # The id of the registry that describes it.


def read(path: str) -> Dump:
    return parse(files.read_limited(path, "BIOS dump", LIMIT_MB), path)


def parse(data: bytes, path: str) -> Dump:
    if len(data) > LIMIT_MB * MIB:
        raise UserError(f"the BIOS dump {path} is over the limit of {LIMIT_MB} MB", "Check that it is the right file.")
    text = decode(data)
    root = _from_xml(text, path) if "<SystemConfiguration" in text[:1000] else load_json(text, path, "BIOS dump", _SAVE)
    found = [each for each in _resources(root, path) if each.values]
    if not found and next(objects_with("RegistryEntries", root), None):
        raise UserError(f"{path} is a registry, and not a BIOS dump", f"Give it to --registry. {_SAVE}")
    if any(each.values != found[0].values for each in found):
        raise UserError(
            f"{path} holds {len(found)} sets of attributes", "Save one server's Bios resource in each file."
        )
    if found:
        return found[0]
    if not isinstance(root, dict) or not root or "@odata.id" in root or "SystemConfiguration" in root:
        raise UserError(f"{path} is not a BIOS dump: it has no BIOS attributes", _SAVE)
    return _dump(root, path)._replace(is_marked=False)


def plain_name(name: str) -> str:
    """One attribute is SMTControl, SMTControl_00CB, SMTControl#0037 or `SMT Control`, by the BIOS's version."""
    return re.sub(r"[^a-z0-9]", "", without_suffix(name).lower())


def without_suffix(name: str) -> str:
    return re.sub(r"[_#][0-9A-F]{4}$", "", name)


def decode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def load_json(text: str, path: str, what: str, fix: str) -> Any:
    """Refuses a BMC's error reply, which a client saves as it would the resource."""
    start = _START.search(text)
    if not start:
        kind = "empty" if not text.strip() else "compressed" if text.startswith("\x1f") else "not JSON"
        raise UserError(f"{path} is not a {what}: it is {kind}", "Unpack it." if kind == "compressed" else fix)
    try:
        root, end = json.JSONDecoder().raw_decode(text, start.end())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is cut off or damaged, or is not a {what}: {error}", fix) from None
    if _START.search(text, end):
        raise UserError(f"{path} holds more than one reply", "Save one reply of one server in each file.")
    if isinstance(root, dict) and (root.get("error") or root.get("failed") is True):
        code = re.findall(r'"(?:MessageId|code)": "(?:\w+\.)+([A-Za-z]+[0-9]{0,4})"', json.dumps(root)[:100000])
        names = ", ".join(list(dict.fromkeys(code))[:3])
        problem = f"{path} is a Redfish error reply{names and f' ({names})'}, and not a {what}"
        raise UserError(problem, f"Check the URI and the account, and save it again. {fix}")
    return root


def objects_with(key: str, root: Any) -> Iterator[Dict[str, Any]]:
    """Clients wrap a resource in results, lists and paths of their own."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and key in node:
            yield node
        elif isinstance(node, (dict, list)):
            waiting.extend(node.values() if isinstance(node, dict) else node)


def _resources(root: Any, path: str) -> Iterator[Dump]:
    for resource in objects_with("Attributes", root):
        attributes = resource["Attributes"]
        if isinstance(attributes, dict):
            settings = next(objects_with("@odata.id", resource.get("@Redfish.Settings")), {})
            texts = (resource.get("@odata.id"), settings.get("@odata.id"), resource.get("AttributeRegistry"))
            uri, settings_uri, registry = (text if isinstance(text, str) else "" for text in texts)
            yield _dump(attributes, path)._replace(uri=uri, settings_uri=settings_uri, registry=registry)
        elif resource.get("FQDD") == _DELL_BIOS:
            named = {str(each["Name"]): each.get("Value") for each in objects_with("Name", attributes)}
            model = next(objects_with("Model", root), {}).get("Model")
            yield _dump({"SystemModelName": model, **named}, path)
    # Ansible's redfish_info pairs each system's URI with its attributes.
    for result in objects_with("entries", root):
        for entry in result["entries"] if isinstance(result["entries"], list) else ():
            if isinstance(entry, list) and len(entry) == 2 and isinstance(entry[1], dict):
                yield _dump(entry[1], path)


def _dump(attributes: Dict[str, Any], path: str) -> Dump:
    objects = {key: value for key, value in attributes.items() if isinstance(value, dict)}
    values = {**attributes, **{key: value.get("current_value") for key, value in objects.items()}}
    allowed = {key: value.get("AllowableValues") for key, value in objects.items()}
    return Dump(
        path,
        {key: value for key, value in values.items() if isinstance(value, (str, int, float))},
        {key: value for key, value in allowed.items() if isinstance(value, list)},
    )


def _from_xml(text: str, path: str) -> Dict[str, Any]:
    """Gives Dell's XML export the form of its JSON export. No XML parser will do: locked attributes are comments."""
    if "</SystemConfiguration>" not in text:
        raise UserError(f"{path} is cut off", "Export the configuration again.")
    component = text.partition(f'<Component FQDD="{_DELL_BIOS}">')[2].partition("</Component>")[0]
    pairs = re.findall(r'<Attribute Name="([^"<]*)">([^<]*)<', component)
    model = re.search(r'Model="([^"]*)"', text)
    bios = {"FQDD": _DELL_BIOS, "Attributes": [{"Name": name, "Value": html.unescape(value)} for name, value in pairs]}
    return {"SystemConfiguration": {"Model": model and model.group(1), "Components": [bios]}}
