"""The judgement of a BIOS, as text and as JSON."""

from typing import Any, Dict, List, NamedTuple

from tuned_epyc.bios.change import Action, Change, Step, loss_of
from tuned_epyc.bios.judging import Bios, Status
from tuned_epyc.bios.wants import COSTS
from tuned_epyc.errors import Warnings
from tuned_epyc.render import terminal

SCHEMA_VERSION = 1

_HEADINGS = {
    Action.BODY: "In the body of --format redfish",
    Action.SECOND_ROUND: "In a second round",
    Action.GIVE_UP: "Only with --give-up",
    Action.BY_HAND: "To set or check by hand",
    Action.NONE: "Nothing to change",
}
_COLOURS = {Status.RIGHT: terminal.GREEN, Status.WRONG: terminal.RED}
_INDENT = " " * 10


class Judgement(NamedTuple):
    bios: Bios
    profile: str
    seen_by: str  # Where Linux's view comes from, or empty.
    change: Change

    def having(self, status: Status) -> int:
        return sum(step.item.status == status for step in self.change.steps)


def to_json(found: Judgement, warnings: Warnings) -> Dict[str, Any]:
    def entry(step: Step) -> Dict[str, Any]:
        item, loss = step.item, _loss(step)
        return {
            "concept": item.want.concept,
            "attribute": item.attribute,
            "value": item.value,
            "wanted": item.wanted,
            "status": item.status,
            "advice": item.want.advice,
            "reason": item.want.reason,
            "action": step.action,
            "note": _note(step),
            "give_up": loss or None,
            "cost": COSTS.get(loss),
        }

    return {
        "schema_version": SCHEMA_VERSION,
        "vendor": found.bios.vendor.title,
        "profile": found.profile,
        "items": list(map(entry, found.change.steps)),
        "uri": found.change.uri,
        "body": found.change.body,
        "warnings": list(Warnings(warnings, found.change.notes)),
    }


def to_text(found: Judgement, colour: bool) -> str:
    counts = ", ".join(f"{found.having(status)} {status}" for status in Status)
    lines = [
        terminal.paint(
            terminal.printable(f"{found.bios.vendor.title}, for {found.profile}: {counts}"), terminal.BOLD, colour
        )
    ]
    no_view = "Auto is not settled: run this on the server, or give --topology its report."
    lines += _wrapped(
        f"Auto is settled by {found.seen_by}, where Linux sees the setting." if found.seen_by else no_view
    )
    for action, heading in _HEADINGS.items():
        steps = [step for step in found.change.steps if step.action == action]
        lines += ["", terminal.paint(heading, terminal.BOLD, colour)] if steps else []
        lines += (line for step in steps for line in _item(step, colour))
    closing = [*sending(found), *found.change.notes]
    return "\n".join(lines + [""] * bool(closing) + [line for text in closing for line in _wrapped(text)])


def sending(found: Judgement) -> Warnings:
    """How to send the body, if it has anything in it."""
    steps = found.change.steps
    is_unconfirmed = any(s.action == Action.BY_HAND and s.item.status == Status.WRONG and not s.why for s in steps)
    has_lists = found.bios.registry or found.bios.dump.allowed
    how = f"Send the body with PATCH to {found.change.uri}, and reboot. {found.bios.vendor.also}".strip()
    return Warnings(
        how if found.change.body["Attributes"] else None,
        "Some items are by hand only since their values are not known. Give --registry."
        if is_unconfirmed and not has_lists
        else None,
    )


def left_out(found: Judgement) -> Warnings:
    """For a user who sees only the body."""
    lines = []
    for action in (Action.SECOND_ROUND, Action.GIVE_UP, Action.BY_HAND):
        steps = [step for step in found.change.steps if step.action == action and step.item.attribute]
        names = dict.fromkeys(_loss(s) if action == Action.GIVE_UP else s.item.want.concept for s in steps)
        lines += [f"{_HEADINGS[action]}: {', '.join(names)}."] if names else []
    return Warnings(lines, "The text format gives the reasons and the costs." if lines else None)


def _loss(step: Step) -> str:
    return "" if step.action == Action.NONE else loss_of(step.item.want)


def _note(step: Step) -> str:
    return " ".join(filter(None, [step.item.note, step.why]))


def _item(step: Step, colour: bool) -> List[str]:
    item, want, loss = step.item, step.item.want, _loss(step)
    now = f"{item.attribute} = {item.value}" if item.attribute else "not in the dump"
    wish = f"wanted {item.wanted}" if item.wanted is not None and not item.is_settled else f"advice: {want.advice}"
    status = terminal.paint(f"{item.status:<6}", _COLOURS.get(item.status, terminal.YELLOW), colour)
    first, *rest = _wrapped(f"{want.title}: {now}; {wish}", _INDENT, _INDENT + "  ")
    details = " ".join(filter(None, [want.reason, _note(step)]))
    cost = f"Cost: {COSTS[loss]}" if loss else ""
    cost += f" To accept that, add --give-up {loss}." if step.action == Action.GIVE_UP else ""
    more = [line for text in (details, cost) for line in _wrapped(text, _INDENT + "  ", _INDENT + "  ")]
    return [f"  {status}  {first.lstrip()}", *rest, *more]


def _wrapped(text: str, first: str = "", rest: str = "  ") -> List[str]:
    return terminal.wrap(terminal.printable(text), first, rest)
