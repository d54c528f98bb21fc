"""What the unit does while TuneD starts: the work that waits on systemd, and that no plugin of TuneD's touches."""

from typing import Dict, List, NamedTuple, Optional

from tuned_epyc.errors import UserError
from tuned_epyc.host import concerns, early_masks, journal, own_plan, published, reconcile, systemd
from tuned_epyc.host.concerns import Settled, irqbalance, services
from tuned_epyc.host.journal import Entry, Journal
from tuned_epyc.host.knobs import Key, Want
from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan


class HeadStart(NamedTuple):
    changes: List[str]
    notes: List[str]
    plan: Optional[Plan]
    settled: Settled
    entries: Dict[Key, Entry]  # The journal as it was left.

    def settled_for(self, plan: Optional[Plan], locked: Journal) -> Settled:
        """Nothing, unless TuneD published the same plan and no other run came between."""
        same = plan and self.plan and _basis(plan) == _basis(self.plan)
        return self.settled if same and locked.entries == self.entries else {}


def _basis(plan: Plan) -> object:
    """What the early concerns read of it. The whole has a count of IRQs, which changes as drivers load."""
    cpus = (plan.housekeeping, plan.isolated, plan.topology.offline)
    return cpus, plan.settings.trim_services, plan.settings.irq_keep


NONE = HeadStart([], [], None, {}, {})


def run(host: Host) -> HeadStart:
    """The run that follows corrects this by the published plan, and reports what fails."""
    notes: List[str] = []
    try:
        with journal.locked(host) as locked:
            untouched = not locked.entries and not host.exists(published.PLAN)
            notes = early_masks.take_over(host, locked)
            # By name, since loading a child profile to see what it includes would take as long as TuneD does.
            profile = host.get(profiles.ACTIVE) or ""
            # A boot with TuneD masked must stay untuned.
            if untouched and profile in profiles.DEFAULTS and systemd.is_starting(host, systemd.TUNED):
                return _enforce(host, own_plan.make(host, profile), locked)._replace(notes=notes)
    except (UserError, OSError):
        pass
    return NONE._replace(notes=notes)


def _enforce(host: Host, plan: Plan, locked: Journal) -> HeadStart:
    trim, keep = plan.settings.trim_services, plan.settings.irq_keep
    safe = plan._replace(settings=plan.settings._replace(trim_services=trim.safe_part))
    context = concerns.context(host, safe, locked, with_tasks=False)
    changes: List[str] = []
    settled: Settled = {}
    # A kept IRQ may be banned by its number, and more can appear while TuneD starts.
    for concern, is_final in ((services, trim == trim.safe_part), (irqbalance, not keep)):
        statements, errors = concerns.statements(context, [concern])
        outcome = reconcile.enforce(host, statements, locked)
        changes += outcome.changes
        if is_final and not errors and not outcome.failures:
            settled[concern] = [statement._replace(wants=_met(statement.wants)) for statement in statements]
    return HeadStart(changes, [], plan, settled, dict(locked.entries))


def _met(wants: List[Want]) -> List[Want]:
    return [want._replace(complies=True) for want in wants]
