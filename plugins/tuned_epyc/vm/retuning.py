"""Places several defined guests again, as one whole. A guest moves only if it must, or if there is a better place."""

import contextlib
from typing import Dict, Generic, List, Mapping, Optional, Sequence, Tuple, TypeVar

from tuned_epyc.cpulist import NO_CPUS
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.vm import guest, guest_warnings, kept_shape, packing, sizes
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.pool import Claim, Hold, Pool
from tuned_epyc.vm.request import Request

Place = TypeVar("Place")


def reshaped(
    pool: Pool, olds: Sequence[Domain], running: Mapping[str, Domain], asked: Sequence[Request]
) -> List[Guest]:
    """Each guest gets the shape that suits its place. `pool` has the cores and the memory of all these guests free."""
    guests = guest.from_claims(pool, _Reshaping(pool, olds, running, asked).places())
    return [_in_old_order(pool, old, new) for old, new in zip(olds, guests)]


def with_shapes_kept(pool: Pool, olds: Sequence[Domain], running: Mapping[str, Domain]) -> List[Domain]:
    return _Keeping(pool, olds, running, [kept_shape.request_of(pool.topology, old) for old in olds]).places()


def _in_old_order(pool: Pool, old: Domain, new: Guest) -> Guest:
    if not guest.is_renumbering(pool.topology, old, new.allowed, (cell.vcpus for cell in new.cells)):
        return new
    return new._replace(
        allowed=old.allowed, pins=guest.of_domain(pool.topology, old).pins if not new.floating else new.pins
    )


class _Batch(Generic[Place]):
    """A running guest keeps its present cores from the others, since it may stay on them until its next start."""

    def __init__(
        self, pool: Pool, olds: Sequence[Domain], running: Mapping[str, Domain], requests: Sequence[Request]
    ) -> None:
        self.pool, self.olds = pool, {old.name: old for old in olds}
        self.requests = {request.name: request for request in requests}
        self._running = {name: pool.held_by(running[name]) for name in self.olds if name in running}
        self._places: Dict[str, Place] = {}
        self._holds: Dict[str, Hold] = {}

    def hold(self, place: Place) -> Hold:
        raise NotImplementedError

    def staying(self, pool: Pool, name: str) -> Optional[Place]:
        raise NotImplementedError

    def alone(self, pool: Pool, name: str, present: Optional[Place]) -> Place:
        """The guest's best place. Raises UserError if there is none."""
        raise NotImplementedError

    def together(self, names: List[str]) -> None:
        for name in names:
            self.take(name, self.alone(self.pool_for(name), name, None))

    def places(self) -> List[Place]:
        queue = sorted(self.olds, key=lambda name: packing.turn(self.pool, self.requests[name]))
        pinned = [name for name in queue if self.olds[name].is_pinned(self.pool.topology)]
        running = [name for name in pinned if name in self._running]
        layouts: List[Tuple[int, Dict[str, Place]]] = []
        with contextlib.suppress(UserError):
            layouts.append(self._lay_out(queue, pinned))
        # Guests that are shut off make way if that saves another guest a node, and running ones only if all else fails.
        if running != pinned and not any(nodes == len(queue) for nodes, _ in layouts):
            with contextlib.suppress(UserError):
                layouts.append(self._lay_out(queue, running))
        _, best = min(layouts or [self._lay_out(queue, [])], key=lambda layout: layout[0])
        return [best[name] for name in self.olds]

    def _lay_out(self, queue: List[str], staying: List[str]) -> Tuple[int, Dict[str, Place]]:
        """Places the `staying` guests first. Returns the sum of the guests' counts of nodes, and their places."""
        self._places, self._holds = {}, {}
        for name in staying:
            place = self.staying(self.pool_for(name), name)
            if place is not None and self.hold(place).cpus <= self.pool.held_by(self.olds[name]).cpus:
                self.take(name, place)
        # By itself a running guest prefers its present nodes, within which it can move live.
        for name in (name for name in staying if name in self._running and name not in self._places):
            with contextlib.suppress(UserError):
                self.take(name, self.alone(self.pool_for(name), name, None))
        self._all([name for name in queue if name not in self._places])
        moved = queue
        while moved:  # Each move lowers a guest's cost, and may open a better place for another.
            moved = [name for name in queue if self._improves(name)]
        return sum(len(hold.memory) for hold in self._holds.values()), self._places

    def _all(self, names: List[str]) -> None:
        try:
            self.together(names)
        except UserError as error:
            hints = [guest_warnings.about_unplugged(self.olds[name]) for name in names]
            hints = [f"{name!r} {hint}" for name, hint in zip(names, hints) if hint and repr(name) in error.problem]
            if len(self.olds) > 1 and any(hold.cpus for hold in self._running.values()):
                hints.append("A running guest keeps its cores until it stops, so shut some down first.")
            raise UserError(error.problem, " ".join([*hints, error.fix])) from None

    def _improves(self, name: str) -> bool:
        before = self._holds[name].cpus
        self.take(name, self.alone(self.pool_for(name), name, self._places[name]))
        return self._holds[name].cpus != before

    def take(self, name: str, place: Place) -> None:
        self._places[name], self._holds[name] = place, self.hold(place)

    def pool_for(self, name: str) -> Pool:
        """What this guest may take. Cores that it runs on count even if another guest runs there too."""
        own = self._running[name].cpus if name in self._running else NO_CPUS
        holds = [hold for other, hold in self._holds.items() if other != name]
        for other, now in self._running.items():
            later = self._holds.get(other)
            if other != name and now != later:
                cpus = now.cpus if now.sharing else now.cpus - own
                holds.append(Hold(cpus, now.memory - later.memory if later else now.memory, now.sharing))
        return self.pool.less(holds)


class _Reshaping(_Batch[Claim]):
    def hold(self, place: Claim) -> Hold:
        return self.pool.hold_of(place)

    def staying(self, pool: Pool, name: str) -> Optional[Claim]:
        return packing.staying(pool, self.requests[name], self.olds[name].cpus)

    def alone(self, pool: Pool, name: str, present: Optional[Claim]) -> Claim:
        return packing.repack(pool, self.requests[name], (present or self.olds[name]).cpus)

    def together(self, names: List[str]) -> None:
        if len(names) <= 1:
            super().together(names)
            return
        asked = [request for name, request in self.requests.items() if name in names]
        for claim in packing.pack(self.pool_for(""), asked):
            self.take(claim.request.name, claim)


class _Keeping(_Batch[Domain]):
    def hold(self, place: Domain) -> Hold:
        return self.pool.held_by(place)

    def staying(self, pool: Pool, name: str) -> Optional[Domain]:
        return kept_shape.staying(pool, self.olds[name])

    def alone(self, pool: Pool, name: str, present: Optional[Domain]) -> Domain:
        domain = present or self.olds[name]
        found = kept_shape.best(pool, domain, [domain.cpus if domain.is_pinned(pool.topology) else NO_CPUS])
        if found is None:
            error = sizes.refusal(pool, self.requests[name], 0)
            fix = "With its shape kept, a guest needs room for each of its cells and, unless it sees SMT siblings or "
            raise UserError(error.problem, fix + "you give --threads 2, a core for each vCPU. " + error.fix)
        return found
