"""Reads a stretch of the record, and gives it the form of a watch."""

import functools
import os
import re
from decimal import Decimal
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional

from tuned_epyc.bridge import waiting
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, Warnings, quoted, suggest
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import clock
from tuned_epyc.jitter.blame.culprits import Culprits
from tuned_epyc.jitter.clock import SECOND
from tuned_epyc.jitter.history import History
from tuned_epyc.jitter.recorder import store
from tuned_epyc.jitter.recorder.store import Store, Stretch
from tuned_epyc.jitter.result import Blame, Gap, Mode, Watch

_LAG_SECONDS = 5  # A recorder that is running has saved everything that is older than this.
_ABSOLUTE = re.compile(r"@[0-9.]+|[0-9]+[:-][0-9:. -]+( UTC)?")  # date reads these as systemd does.
_PARTLY = "The sum of a storm reaches beyond these times, and is counted whole."


class Question(NamedTuple):
    since_ns: int
    until_ns: int
    cpus: Optional[CpuSet]
    workload: Optional[str]
    most_events: int


def parse_time(host: Host, text: str) -> int:
    """systemd reads it, so that whatever journalctl takes means the same here."""
    told = host.run("systemd-analyze", "timestamp", "--", text)
    if "Unknown operation" in told.err and _ABSOLUTE.fullmatch(text):
        told = host.run("date", "--date", text, "+UNIX seconds: %s.%N")  # RHEL 8's systemd lacks that command.
    seconds = re.search(r"UNIX seconds: @?([0-9.]+)", told.out)
    if not seconds:
        fix = "Write it as for journalctl: 09:31:07, '2027-01-31 09:31:07.5', '09:31 UTC', or from systemd 243, -5min."
        raise UserError(f"{quoted(text)} is not a time", fix)
    return int(Decimal(seconds[1]) * SECOND)


def ask(host: Host, question: Question) -> Watch:
    since, until = question.since_ns, min(question.until_ns, clock.time_of_day())
    text = functools.partial(clock.local_text, zone_ns=min(since, until))
    if since >= until:
        end = "--until" if until == question.until_ns else "now"
        raise UserError(f"--since is not before {end}, {text(until)}", "For another day than today, add the date.")
    with store.for_reading(host) as saved:
        if clock.time_of_day() - saved.recorded_until() < _LAG_SECONDS * SECOND:
            waiting.until(host, lambda: saved.recorded_until() >= until, _LAG_SECONDS)
        with saved.transaction():
            return _answer(saved, question._replace(until_ns=until), text)


def _answer(saved: Store, question: Question, text: Callable[[int], str]) -> Watch:
    since, until, later = question.since_ns, question.until_ns, saved.stretches(question.since_ns)
    stretches = [each for each in later if each.first_ns < until]
    cpus = _cpus(question, stretches)
    histories: Dict[int, History] = {cpu: History(since, text, question.most_events, True) for cpu in cpus}
    culprits, is_partly = Culprits(text), False
    for seen, workload in saved.events(since, until):
        if question.workload in (None, workload) and (question.cpus is None or seen.cpu in question.cpus):
            if seen.cpu not in histories:
                histories[seen.cpu] = History(since, text, question.most_events, True)
            histories[seen.cpu].recorded(seen, workload or None)
            culprits.add(seen)
            is_partly = is_partly or seen.at_ns < since or seen.at_ns + seen.span_ns > until
    gaps, setups = list(_gaps(question, later, cpus, text)), [each.setup for each in stretches]
    owners = {cpu: name for setup in setups for cpu, name in setup.workloads.items() if name}
    return Watch(
        started=text(since),
        hostname=os.uname().nodename,
        kernel=setups[-1].kernel if setups else os.uname().release,
        profile=setups[-1].profile if setups else None,
        stopped_early=False,
        duration_ns=until - since,
        cpus=[histories[cpu].result(cpu, question.workload or owners.get(cpu), []) for cpu in sorted(histories)],
        unmeasured=[],
        warnings=Warnings(*(setup.warnings for setup in setups), _PARTLY if is_partly else None),
        blame=Blame(culprits.result(), [], 0, sum(gap.lost_records for gap in gaps)),
        mode=Mode.RECORD,
        gaps=gaps,
    )


def _own(question: Question, stretch: Stretch) -> CpuSet:
    """The CPUs that were asked for, and that the stretch has."""
    found = frozenset(cpu for cpu, name in stretch.setup.workloads.items() if question.workload in (None, name))
    return found if question.cpus is None else found & question.cpus


def _cpus(question: Question, stretches: List[Stretch]) -> CpuSet:
    names = sorted({name for each in stretches for name in each.setup.workloads.values() if name})
    if names and question.workload not in (None, *names):
        problem = f"no CPU of a workload {quoted(str(question.workload))} was recorded at that time"
        raise UserError(problem, suggest(str(question.workload), names))
    return union(_own(question, each) for each in stretches)


def _gaps(question: Question, stretches: List[Stretch], cpus: CpuSet, text: Callable[[int], str]) -> Iterator[Gap]:
    """`stretches` goes on past the question's end, since a stretch tells of the records that were lost before it."""
    at_ns, until_ns = question.since_ns, question.until_ns
    for each in stretches:
        if at_ns < min(each.first_ns, until_ns):
            yield Gap(text(at_ns), text(min(each.first_ns, until_ns)), None, each.lost)
        first_ns, at_ns = max(at_ns, each.first_ns), max(at_ns, each.last_ns)
        own = _own(question, each)
        missing = NO_CPUS if question.workload else (question.cpus or cpus) - own  # A workload may have moved.
        if first_ns < min(at_ns, until_ns) and (missing or not own):
            yield Gap(text(first_ns), text(min(at_ns, until_ns)), sorted(missing) or None, 0)
    if at_ns < until_ns:
        yield Gap(text(at_ns), text(until_ns), None, 0)
