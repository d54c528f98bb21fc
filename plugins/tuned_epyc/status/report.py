"""Renders a survey as text, SVG and JSON."""

from typing import Any, Dict, List, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.keeper import moves
from tuned_epyc.machine import stored
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Kind, Owner
from tuned_epyc.owners.threads import Thread
from tuned_epyc.render import layout, svg, text
from tuned_epyc.render.layout import Group
from tuned_epyc.render.terminal import BOLD, RED, paint, printable, wrap
from tuned_epyc.status.survey import Interrupt, Survey, Vacancy
from tuned_epyc.workloads import report as workload_report

SCHEMA_VERSION = 1

_MOST_LISTED = 8


def _groups(survey: Survey) -> List[Group]:
    """The host, then each owner with its whole cores, then the rest of the workloads' CCXs."""
    used = [o.held & (survey.workloads[o.name].occupied if o.kind == Kind.WORKLOAD else o.held) for o in survey.owners]
    groups = layout.lettered((owner.name, cpus) for owner, cpus in zip(survey.owners, used))
    groups = [g._replace(shares=g.label in survey.guests and survey.guests[g.label].wishes.is_shared) for g in groups]
    empty = table.held(survey.owners) - union(used)
    return [Group("housekeeping", "H", survey.plan.reserved), *groups, *layout.kept_empty(empty)]


def _description(survey: Survey, owner: Owner) -> str:
    if owner.kind == Kind.WORKLOAD:
        return "workload on " + _workload(survey, owner)
    guest = survey.guests.get(owner.name) if owner.kind == Kind.GUEST else None
    size = f" of {units.count(len(guest.allowed), 'vCPU')} and {units.human_size(guest.memory)}" if guest else ""
    return f"{owner.kind}{size} on CPUs {cpulist.to_text(owner.cpus)}"


def _workload(survey: Survey, owner: Owner) -> str:
    """For a running workload this says where its threads are, and for any other where they will be."""
    placed, running = survey.workloads[owner.name], survey.running.get(owner.name)
    if running is None:
        state = "no thread is there now" if owner.held else "lent"
        return workload_report.describe(placed, None if survey.cpus is None else [state])
    found = running.assignment
    named = [f"{t.task.name} on {moves.place_of(t)}" for t in found.holders() + found.surplus]
    others = union({thread.mask for thread in found.others()})
    rest = [f"other threads on {cpulist.to_text(others)}"] if others and placed.threads else []
    return workload_report.describe(placed, _listed(named) + rest)


def _differences(survey: Survey, owner: Owner) -> List[str]:
    running = survey.running.get(owner.name) if owner.kind == Kind.WORKLOAD else None
    return running.differences if running else []


def _interrupt(found: Interrupt) -> str:
    fired = f"has fired here {units.count(found.times, 'time')}" if found.times else "has never fired here"
    return f"{found.irq}: managed by the kernel, and {fired}" if found.is_managed else f"{found.irq}: {fired}"


def _vacancy(vacancy: Vacancy) -> str:
    parts = [units.count(vacancy.ccxs, "whole CCX"), units.count(vacancy.cores, "core")]
    parts += [] if vacancy.memory is None else [f"{units.human_size(vacancy.memory)} of memory"]
    parts += [f"{units.count(n, 'huge page')} of {units.human_size(size)}" for size, n in vacancy.hugepages.items()]
    return f"{vacancy.node.name}: {', '.join(parts)}"


def _thread(thread: Thread) -> str:
    task = thread.task
    who = f"{task.name} (pid {task.tid}{', ' + thread.unit if thread.unit else ''})"
    return f"{who} at real-time priority {task.priority}" if task.priority else who


def _listed(items: Sequence[str]) -> List[str]:
    return [*items[:_MOST_LISTED], *([f"and {len(items) - _MOST_LISTED} more"] if items[_MOST_LISTED:] else [])]


def as_text(survey: Survey, colour: bool) -> str:
    groups = _groups(survey)
    lines = [*text.cpu_map(survey.plan.topology, groups, colour), "", paint("Owners", BOLD, colour)]
    lines += [f"  H  housekeeping: {cpulist.to_text(survey.plan.reserved) or 'none'}"]
    for group, owner in zip(groups[1:], survey.owners):
        lines += wrap(printable(f"{owner.name}: {_description(survey, owner)}"), f"  {group.glyph}  ", " " * 7)
        for difference in _listed(_differences(survey, owner)):
            lines += [paint(line, RED, colour) for line in wrap(printable(difference), "     ! ", " " * 7)]
    lines += [f"  {g.glyph}  {g.label}: {cpulist.to_text(g.cpus)}" for g in groups[1 + len(survey.owners) :]]
    lines += [f"  .  free: {cpulist.to_text(survey.free) or 'none'}", "", paint("Free", BOLD, colour)]
    lines += ["  " + _vacancy(vacancy) for vacancy in survey.vacancies]
    if survey.cpus:
        lines += ["", paint("Isolated CPUs", BOLD, colour)]
        for cpu, (threads, irqs) in survey.cpus.items():
            rows = _listed([_thread(thread) for thread in threads]) + _listed([_interrupt(irq) for irq in irqs])
            lines += [f"  {'' if row else cpu:<5} {printable(item)}" for row, item in enumerate(rows)]
        unused = [cpu for cpu, found in survey.cpus.items() if not any(found)]
        lines += [f"  No pinned thread or IRQ: {cpulist.to_text(unused)}"] if unused else []
    for name, queues in (survey.nics or {}).items():
        rows = [f"  IRQ {irq.number:<5} CPU {cpulist.to_text(cpus):<5} {printable(irq.name)}" for irq, cpus in queues]
        lines += ["", paint(printable(f"Queues of {name}"), BOLD, colour), *(rows or ["  No IRQ is in use."])]
    return "\n".join(lines)


def as_svg(survey: Survey) -> str:
    groups = _groups(survey)
    for index, owner in enumerate(survey.owners, 1):
        groups[index] = groups[index]._replace(
            detail="; ! ".join([_description(survey, owner), *_listed(_differences(survey, owner))])
        )
    notes = [f"Free on {_vacancy(vacancy)}" for vacancy in survey.vacancies]
    return svg.cpu_map(survey.plan.topology, groups, "Owners", [*notes, *survey.warnings])


def as_json(survey: Survey) -> Dict[str, Any]:
    cpus = [
        {"cpu": cpu, "threads": [_thread_json(thread) for thread in threads], "irqs": [*map(_irq_json, irqs)]}
        for cpu, (threads, irqs) in (survey.cpus or {}).items()
    ]
    return {
        "schema_version": SCHEMA_VERSION,
        "profile": survey.plan.profile,
        "housekeeping": cpulist.to_text(survey.plan.housekeeping),
        "isolated": cpulist.to_text(survey.plan.isolated),
        "owners": [_owner_json(survey, owner) for owner in survey.owners],
        "free": cpulist.to_text(survey.free),
        "nodes": [_vacancy_json(vacancy) for vacancy in survey.vacancies],
        "isolated_cpus": None if survey.cpus is None else cpus,
        "nics": None if survey.nics is None else [_nic_json(*item) for item in survey.nics.items()],
        "warnings": survey.warnings,
        **stored.made_up_json(survey.plan.topology),
    }


def _owner_json(survey: Survey, owner: Owner) -> Dict[str, Any]:
    guest = survey.guests.get(owner.name) if owner.kind == Kind.GUEST else None
    return {
        "name": owner.name,
        "kind": owner.kind,
        "cpus": cpulist.to_text(owner.cpus),
        "held": cpulist.to_text(owner.held),
        "vcpus": len(guest.allowed) if guest else None,
        "memory_bytes": guest.memory if guest else None,
        "differences": _differences(survey, owner),
    }


def _irq_json(found: Interrupt) -> Dict[str, Any]:
    return {**found.irq._asdict(), "managed": found.is_managed, "count": found.times}


def _vacancy_json(vacancy: Vacancy) -> Dict[str, Any]:
    return {
        "id": vacancy.node.id,
        "free_ccxs": vacancy.ccxs,
        "free_cores": vacancy.cores,
        "free_memory_bytes": vacancy.memory,
        "free_hugepages": [{"page_bytes": size, "pages": count} for size, count in vacancy.hugepages.items()],
    }


def _nic_json(name: str, queues: List[Tuple[Irq, CpuSet]]) -> Dict[str, Any]:
    irqs = [{"number": irq.number, "name": irq.name, "cpus": cpulist.to_text(cpus)} for irq, cpus in queues]
    return {"name": name, "irqs": irqs}


def _thread_json(thread: Thread) -> Dict[str, Any]:
    task = thread.task
    return {"name": task.name, "pid": task.pid, "tid": task.tid, "unit": thread.unit, "priority": task.priority}
