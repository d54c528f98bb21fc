"""The guests that a user asks for."""

import itertools
import math
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

from tuned_epyc import units
from tuned_epyc.errors import UserError, quoted, suggest
from tuned_epyc.hypervisors import devices, wishes
from tuned_epyc.hypervisors.domain import MAX_COUNT, number
from tuned_epyc.hypervisors.wishes import Wishes
from tuned_epyc.machine.model import Device, Topology

_KEYS = ("name", "vcpus", "memory", "count", "device", *wishes.KEYS)
_EXAMPLE = "Write, for example, --guest name=db,vcpus=16,memory=64G,count=2."


class Request(NamedTuple):
    name: str
    vcpus: int
    memory: int  # Bytes.
    devices: Tuple[Device, ...]
    wishes: Wishes

    def threads(self, topology: Topology) -> int:
        """vCPUs per core. Every guest core has the same number of threads, so an odd count gets a core per vCPU."""
        return self.wishes.threads or math.gcd(self.vcpus, topology.threads_per_core)

    def idles_threads(self, topology: Topology) -> bool:
        """Whether this count of vCPUs leaves SMT threads unused. A single vCPU cannot avoid that, and is exempt."""
        is_chosen = self.wishes.threads or self.wishes.is_shared
        return not is_chosen and self.vcpus > 1 and self.threads(topology) < topology.threads_per_core


class Order(NamedTuple):
    """One or more guests of the same size, as given on the command line."""

    vcpus: int
    memory: int
    copies: int
    name: Optional[str]
    devices: Tuple[str, ...]
    wishes: Wishes


def memory(text: str) -> int:
    size = units.parse_size(text)
    if size < units.MIB:
        raise UserError(f"{quoted(text)} is too little memory for a guest", "Write a size such as 512M or 16G.")
    return size


def parse_order(text: str, usual: Wishes) -> Order:
    """Parses the value of one --guest option. Its keys override the `usual` wishes."""
    fields: Dict[str, str] = {}
    passed = []
    for item in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        key = key.replace("_", "-")
        if key in fields or not (equals or key in wishes.SWITCHES):
            raise UserError(f"{quoted(item)} {'repeats a key' if key in fields else 'is not KEY=VALUE'}", _EXAMPLE)
        if key not in _KEYS:
            raise UserError(f"unknown key {quoted(key)} in --guest", suggest(key, _KEYS))
        if key == "device":
            passed.append(value)
        else:
            fields[key] = value if equals else "on"
    wished = wishes.parse({key: value for key, value in fields.items() if key in wishes.KEYS}, usual)
    if "vcpus" not in fields or "memory" not in fields:
        raise UserError(f"the guest {quoted(text)} needs both vcpus and memory", _EXAMPLE)
    vcpus, copies = number(fields["vcpus"], "vcpus"), number(fields.get("count", "1"), "count")
    return Order(vcpus, memory(fields["memory"]), copies, fields.get("name"), tuple(passed), wished)


def expand(orders: Sequence[Order], topology: Topology, defined: Iterable[str] = ()) -> List[Request]:
    """Makes one request for each guest, with a name that no other new or defined guest has."""
    if sum(order.copies for order in orders) > MAX_COUNT:
        raise UserError(f"the request is over the limit of {MAX_COUNT:,} guests", "Ask for fewer.")
    in_use = set(defined)
    given = [_claim_names(order, in_use) for order in orders]
    spare = (name for name in (f"guest-{n}" for n in itertools.count(1)) if name not in in_use)
    requests = []
    for order, names in zip(orders, given):
        passed = tuple(devices.require(topology, device) for device in order.devices)
        for name in names or itertools.islice(spare, order.copies):
            requests.append(Request(name, order.vcpus, order.memory, passed, order.wishes))
    addresses = [device.address for request in requests for device in request.devices]
    for address in addresses:
        if addresses.count(address) > 1:
            raise UserError(f"the device {address} is passed through twice", "Give each --guest a device of its own.")
    return requests


def _claim_names(order: Order, in_use: Set[str]) -> List[str]:
    if order.name is None:
        return []
    check_name(order.name)
    names = [order.name] if order.copies == 1 else [f"{order.name}-{n + 1}" for n in range(order.copies)]
    for name in names:
        if name in in_use:
            fix = "Choose another name, or retune a defined guest with --domain."
            raise UserError(f"there is already a guest named {quoted(name)}", fix)
        in_use.add(name)
    return names


def check_name(name: str) -> None:
    if not name.strip() or "/" in name or not name.isprintable():
        raise UserError(f"{quoted(name)} cannot name a guest", "Use printable characters other than /.")
