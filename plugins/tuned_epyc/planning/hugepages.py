"""From the `hugepages` setting to a count of pages on each node."""

import re
from typing import Dict, NamedTuple, Optional, Tuple

from tuned_epyc import units
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings, quoted
from tuned_epyc.machine.model import Node, Topology

SIZES = {"2M": 2 * units.MIB, "1G": units.GIB}

_MOST_PERCENT = 95
_EXAMPLE = "Write a count, a size or a percentage: 512, 64G or 75%; or for each node: node0:512, node1:8G."


class Request(NamedTuple):
    amounts: Tuple[Tuple[Optional[int], str], ...] = ()  # Pairs of node and amount. None is the whole machine.

    def __str__(self) -> str:
        parts = [amount if node is None else f"node{node}:{amount}" for node, amount in self.amounts]
        return ", ".join(parts) or "none"


class Reservation(NamedTuple):
    page_bytes: int
    pages: Tuple[Tuple[int, int], ...]  # Pairs of node and page count.
    at_boot: bool  # True if a boot argument reserves the pages; False if epyc-tune.service does.

    @property
    def total(self) -> int:
        return sum(count for _, count in self.pages)


def parse_size(text: str) -> str:
    size = units.exact_size(units.parse_size(text))
    if size not in SIZES:
        raise UserError(f"{quoted(text)} is not a huge page size", "Use 2M or 1G.")
    return size


def parse(text: str) -> Request:
    tight = re.sub(r" (?=[:=%]|[kmgt]i?b?\b)|(?<=[:=]) |(?<=node) ", "", " ".join(text.lower().split()))
    if tight == "none":
        return Request()
    if re.fullmatch(r"[^:=, ]+", tight):
        return Request(((None, _amount(tight)),))
    parts = [re.fullmatch(r"(?:node)?([0-9]{1,4})[:=](.+)", part) for part in re.split(r"[,; ]+", tight) if part]
    amounts = {int(part.group(1)): _amount(part.group(2)) for part in parts if part}
    if not amounts or len(amounts) != len(parts):
        raise UserError(f"{quoted(text)} is neither a single amount nor a list of amounts by node", _EXAMPLE)
    return Request(tuple(sorted(amounts.items())))


def _amount(text: str) -> str:
    if re.fullmatch(r"[0-9]{1,12}|[0-9]{1,3}(\.[0-9]{1,3})?%", text):
        return text
    try:
        return units.exact_size(units.parse_size(text))
    except UserError:
        raise UserError(f"{quoted(text)} is not an amount", _EXAMPLE) from None


def reserve(topology: Topology, request: Request, size: str) -> Optional[Reservation]:
    if not request.amounts:
        return None
    page = SIZES[size]
    memory = {n.id: n.memory for n in topology.nodes if n.id is not None and n.cpus and n.memory != 0}
    node, amount = request.amounts[0]
    at_boot = node is None and size == "1G"
    if node is None:
        pages = _over_all_nodes(amount, page, memory, at_boot)
    else:
        pages = {n: _count(amount, page, _memory_of(n, memory)) for n, amount in request.amounts if n is not None}
    for node, count in pages.items():
        _check_room(node, count, size, memory[node])
    return Reservation(page, tuple(sorted(pages.items())), at_boot) if any(pages.values()) else None


def _over_all_nodes(amount: str, page: int, memory: Dict[int, Optional[int]], at_boot: bool) -> Dict[int, int]:
    if not memory:
        raise UserError("hugepages: no node has both CPUs and memory", "Leave hugepages out.")
    if amount.endswith("%") and not at_boot:
        return {node: _count(amount, page, size) for node, size in memory.items()}
    # At boot the kernel spreads pages evenly over the nodes, so a percentage must be taken of the smallest node.
    smallest = min(size or 0 for size in memory.values())
    total = _count(amount, page, smallest) * (len(memory) if amount.endswith("%") else 1)
    each, extra = divmod(total, len(memory))
    return {node: each + (index < extra) for index, node in enumerate(sorted(memory))}


def _memory_of(node: int, memory: Dict[int, Optional[int]]) -> Optional[int]:
    if node not in memory:
        fix = f"Use nodes {', '.join(map(str, sorted(memory)))}."
        raise UserError(f"hugepages: node {node} does not exist, or lacks memory or CPUs", fix)
    return memory[node]


def _count(amount: str, page: int, memory: Optional[int]) -> int:
    if amount.isdecimal():
        return int(amount)
    if amount.endswith("%"):
        if not memory:
            fix = "Write a count or a size, such as 1G."
            raise UserError("hugepages: the topology does not give the size of memory", fix)
        count = int(memory * float(amount[:-1]) / 100) // page
        if not count and float(amount[:-1]):
            fix = "Write hugepages = 1, or use 2M pages."
            raise UserError(f"hugepages: {amount} of a node is less than one page", fix)
        return count
    count, rest = divmod(units.parse_size(amount), page)
    if rest:
        fix = f"Write {units.exact_size((count + 1) * page)}, or a count of pages."
        raise UserError(f"hugepages: {amount} is not a whole number of {units.exact_size(page)} pages", fix)
    return count


def more(amount: str, size: str, node: Node, taken: int) -> int:
    """The count of pages for an amount that a node must hold beside the `taken` pages."""
    count = _count(amount, SIZES[size], node.memory)
    left = count if node.memory is None else max(_most(node.memory, size) - taken, 0)
    if count > left:
        problem = f"hugepages: {amount} more would leave {node.name} less than {100 - _MOST_PERCENT}% of its memory"
        raise UserError(problem, f"What would fit: hugepages = {units.exact_size(left * SIZES[size]) if left else 0}.")
    return count


def _most(memory: int, size: str) -> int:
    return memory * _MOST_PERCENT // 100 // SIZES[size]


def _check_room(node: int, count: int, size: str, memory: Optional[int]) -> None:
    if memory is None:
        return
    most = _most(memory, size)
    if count > most:
        raise UserError(
            f"hugepages: {units.count(count, size + ' page')} would leave node {node} less than "
            f"{100 - _MOST_PERCENT}% of its {units.human_size(memory)}",
            f"That node holds at most {most}. Ask for less, or give each node its own amount, as in node{node}:{most}.",
        )


def warnings(topology: Topology, reservation: Optional[Reservation]) -> Warnings:
    if reservation and any(node.memory is None for node in topology.nodes):
        return Warnings("The topology does not give the size of memory, so the huge pages may not fit.")
    if reservation and not reservation.at_boot and reservation.page_bytes == units.GIB:
        return Warnings("1G pages for single nodes are reserved at run time, which may fail except soon after a boot.")
    return NO_WARNINGS
