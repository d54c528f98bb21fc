"""The sentences and tables that are particular to a watch."""

from tuned_epyc.jitter.result import Watch
from tuned_epyc.jitter.summary import Table, counted, cpu_names, duration, time_of_day


def heading(watch: Watch) -> str:
    if not watch.cpus:
        return "No CPU was watched"
    interrupts, softirqs, preemptions = (
        counted(sum(getattr(cpu, noun + "s") for cpu in watch.cpus), noun)
        for noun in ("interrupt", "softirq", "preemption")
    )
    return (
        f"{interrupts}, {softirqs} and {preemptions} on {cpu_names(frozenset(cpu.cpu for cpu in watch.cpus))} "
        f"in {duration(watch.duration_ns)}{', stopped early' * watch.stopped_early}"
    )


def cpu_table(watch: Watch) -> Table:
    rows = [
        [
            str(cpu.cpu),
            cpu.workload or "-",
            *(f"{count:,}" for count in (cpu.interrupts, cpu.softirqs, cpu.preemptions)),
            *(time_of_day(time, watch.started) if time else "-" for time in (cpu.first, cpu.last)),
        ]
        for cpu in watch.cpus
    ]
    return [["CPU", "Workload", "Interrupts", "Softirqs", "Preemptions", "First (UTC)", "Last (UTC)"], *rows]


def event_table(watch: Watch) -> Table:
    events = sorted((event.time, cpu.cpu, event.times, event.cause) for cpu in watch.cpus for event in cpu.events)
    rows = [[str(cpu), time, f"{count:,}", cause] for time, cpu, count, cause in events]
    return [["CPU", "Time", "Count", "Cause"], *rows] if rows else []
