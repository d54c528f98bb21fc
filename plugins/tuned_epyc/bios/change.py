"""Decides what becomes of each item that is not right: the PATCH body, a second round, or the user's hand."""

import re
from typing import Dict, FrozenSet, Iterable, List, NamedTuple, Optional, Set

from tuned_epyc.bios.dump import Value, plain_name
from tuned_epyc.bios.judging import Bios, Item, Status
from tuned_epyc.bios.wants import CONCEPTS, COSTS, OFF, ON, PRESET, Want
from tuned_epyc.errors import UserError, Warnings, quoted, suggest
from tuned_epyc.words import Word

# Some BMCs name a system by its serial number, which must reach no output.
_COMMON_URI = re.compile(r"(?i)/redfish/v1/Systems/([0-9]{1,2}|Self|system|Node[0-9]|System\.Embedded\.[0-9])/[\w/]+\Z")


class Action(Word):
    NONE = "none"
    BODY = "body"
    SECOND_ROUND = "second_round"
    GIVE_UP = "give_up"
    BY_HAND = "by_hand"


class Step(NamedTuple):
    item: Item
    action: Action
    why: str = ""  # Why it is not in the body.


class Change(NamedTuple):
    steps: List[Step]
    uri: str
    notes: Warnings  # What to know before the body is sent.

    @property
    def body(self) -> Dict[str, Dict[str, object]]:
        """Presets come first, as in the advice."""
        return {"Attributes": {str(s.item.attribute): s.item.wanted for s in self.steps if s.action == Action.BODY}}


def loss_of(want: Want) -> str:
    """The name, for --give-up, of what this change would lose. It is empty if nothing is lost."""
    return CONCEPTS[want.concept].loss if want.states == (OFF,) else ""


def losses_named(words: Iterable[str]) -> FrozenSet[str]:
    """Takes a name in any case, with or without dashes, as in SR-IOV."""
    by_spelling = {plain_name(name): name for name in COSTS}
    names = [name for word in words for name in word.split(",") if name.strip()]
    for name in (name for name in names if plain_name(name) not in by_spelling):
        raise UserError(f"--give-up: there is nothing named {quoted(name)} to give up", suggest(name.lower(), COSTS))
    return frozenset(by_spelling[plain_name(name)] for name in names)


def of(bios: Bios, items: List[Item], given_up: FrozenSet[str]) -> Change:
    presets = [item for item in items if item.want.concept == PRESET]
    steps = [_step(item, given_up) for item in items if item.want.concept != PRESET]
    steps = _together(steps)
    free = {str(item.attribute): item.wanted for item in presets if not item.is_settled and item.wanted is not None}
    # Taking a change out of the body can lock another, so this repeats until nothing more leaves.
    while True:
        holding = _holding(bios, steps, presets)
        freed = {key: value for key, value in free.items() if key in holding}
        settled = _together([_past_locks(bios, step, steps, presets, freed) for step in steps])
        if settled == steps:
            break
        steps = settled
    steps = [_preset(bios, item, holding.get(str(item.attribute), [])) for item in presets] + steps
    return Change(steps, _uri(bios), _notes(steps, given_up))


def _step(item: Item, given_up: FrozenSet[str]) -> Step:
    want, loss = item.want, loss_of(item.want)
    if item.status == Status.ABSENT and want.states:
        return Step(item, Action.BY_HAND)
    if item.is_settled:
        return Step(item, Action.NONE)
    if want.waits_for:
        return Step(item, Action.SECOND_ROUND if want.states else Action.BY_HAND, want.waits_for)
    if loss and loss not in given_up:
        return Step(item, Action.GIVE_UP)
    return Step(item, Action.BODY if item.wanted is not None else Action.BY_HAND)


def _together(steps: List[Step]) -> List[Step]:
    """A concept changes whole or not at all: a switch alone would enforce whatever value stands behind it.

    SMT also waits for the IOMMU and x2APIC, since it doubles the APIC ids.
    """
    held = {step.item.want.concept: step for step in steps if step.action not in (Action.BODY, Action.NONE)}
    needed = (held[name] for name in ("iommu", "x2apic") if name in held and held[name].item.status == Status.WRONG)
    turns_smt_on = any(step.item.want.concept == "smt" and step.item.want.states == (ON,) for step in steps)
    for step in needed if turns_smt_on else ():
        held.setdefault("smt", step)

    def settled(step: Step) -> Step:
        other = held.get(step.item.want.concept)
        if step.action != Action.BODY or other is None:
            return step
        return Step(step.item, other.action, f"It must change together with {other.item.attribute}.")

    return list(map(settled, steps))


def _holders(bios: Bios, item: Item, values: Dict[str, Value], presets: List[Item]) -> Set[str]:
    """The attributes that lock the item. Without a registry, any preset that is not custom is taken to."""
    key, registry = str(item.attribute), bios.registry
    found = registry.holders(key, values) if registry else set()
    # Some registries mark an attribute as read-only for as long as a preset locks it.
    if (registry is None or key in registry.read_only) and item.want.concept in bios.vendor.locks:
        found |= {str(preset.attribute) for preset in presets if not preset.is_settled}
    return found


def _after(bios: Bios, steps: List[Step]) -> Dict[str, Value]:
    changed = (step.item for step in steps if step.action == Action.BODY)
    return {**bios.dump.values, **{str(item.attribute): item.wanted for item in changed if item.wanted is not None}}


def _holding(bios: Bios, steps: List[Step], presets: List[Item]) -> Dict[str, List[Item]]:
    """For each attribute, the items that it keeps from changing."""
    found: Dict[str, List[Item]] = {}
    after = _after(bios, steps)
    for item, action, _ in steps:
        if item.attribute and action not in (Action.NONE, Action.GIVE_UP) and not item.want.waits_for:
            values = after if item.wanted is None else {**after, item.attribute: item.wanted}
            for holder in _holders(bios, item, values, presets):
                found.setdefault(holder, []).append(item)
    return found


def _past_locks(bios: Bios, step: Step, steps: List[Step], presets: List[Item], freed: Dict[str, Value]) -> Step:
    if step.action != Action.BODY:
        return step
    holders = _holders(bios, step.item, {**_after(bios, steps), **freed}, presets)
    names = " and ".join(sorted(holders))
    if holders - {preset.attribute for preset in presets}:
        return Step(step.item, Action.BY_HAND, f"{names} locks it.")
    if holders:
        return Step(step.item, Action.SECOND_ROUND, f"The preset may lock it, so {names} must change first.")
    if bios.registry and step.item.attribute in bios.registry.read_only:
        return Step(step.item, Action.BY_HAND, "The registry marks it as read-only.")
    return step


def _preset(bios: Bios, item: Item, held: List[Item]) -> Step:
    """A preset is wrong only if it is in the way."""
    if item.is_settled:
        return Step(item, Action.NONE)
    if not held:
        is_known = bool(bios.registry or bios.vendor.locks)
        note = "" if is_known else "What it locks is not known."
        return Step(
            item._replace(status=Status.RIGHT if is_known else Status.AUTO, wanted=item.value, note=note), Action.NONE
        )
    status = Status.WRONG if any(each.status == Status.WRONG for each in held) else Status.AUTO
    note = f"It {'locks' if bios.registry else 'may lock'} {', '.join(str(each.attribute) for each in held)}."
    return Step(item._replace(status=status, note=note), Action.BY_HAND if item.wanted is None else Action.BODY)


def _uri(bios: Bios) -> str:
    named = bios.dump.settings_uri
    if not named or _COMMON_URI.match(named):
        return named or bios.vendor.uri or "the URI under @Redfish.Settings in the Bios resource"
    return "the URI under @Redfish.Settings in the dump"


def _notes(steps: List[Step], given_up: FrozenSet[str]) -> Warnings:
    lost = {loss_of(step.item.want) for step in steps if step.action == Action.BODY}
    changing = [step.item for step in steps if step.action != Action.NONE and step.item.attribute]
    reshaping = " or ".join(item.want.title for item in changing if item.want.concept in ("smt", "nps", "l3_as_numa"))
    stale = "CPU lists go stale: check those of the settings, workloads, guests and Slurm. Tuning then takes two boots."
    iommu = next(step.item.want for step in steps if step.item.want.concept == "iommu")
    is_refused = "iommu" in given_up and (iommu.states != (OFF,) or iommu.waits_for)
    why_not = iommu.waits_for if iommu.states == (OFF,) else f"{iommu.reason} {iommu.waits_for}".strip()
    return Warnings(
        _rounds(steps),
        f"A change of {reshaping} renumbers CPUs or nodes, so {stale}" if reshaping else None,
        (f"The body gives up {name}. {COSTS[name]}" for name in COSTS if name in lost),
        f"The body does not turn the IOMMU off. {why_not}" if is_refused else None,
    )


def _rounds(steps: List[Step]) -> Optional[str]:
    again = "reboot, save the settings again, and run this again."
    body = [step.item for step in steps if step.action == Action.BODY]
    presets = " and ".join(str(item.attribute) for item in body if item.want.concept == PRESET)
    hiding = " and ".join(str(item.attribute) for item in body if item.hides_next)
    if any(step.action == Action.SECOND_ROUND for step in steps):
        return f"This takes two rounds: make the first changes, {again}"
    if hiding:
        return f"This may take two rounds, since changing {hiding} should reveal another attribute. So {again}"
    refusal = "A BMC that refuses the rest as read-only needs two rounds: send only that"
    return f"The body frees {presets} first. {refusal}, {again}" if presets else None
