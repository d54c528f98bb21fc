"""The recorder on made-up traces, with real SQLite. tests/guest/test_recorder.py holds it against a real kernel."""

import contextlib
import json
import os
import random
import sqlite3
import time

import pytest

import test_jitter_blame as traces
from test_jitter_blame import ALL_EVENTS, SHELL, arrival, call, here, host, line, pause, start  # noqa: F401
from test_jitter_command import Page
from tuned_epyc.bridge import published
from tuned_epyc.cli import jitter, main
from tuned_epyc.errors import UserError
from tuned_epyc.jitter import clock, metrics
from tuned_epyc.jitter.blame.actors import Actor
from tuned_epyc.jitter.blame.attribution import Interruption, Origin
from tuned_epyc.jitter.blame.reasons import TICK
from tuned_epyc.jitter.clock import SECOND
from tuned_epyc.jitter.recorder import service, store, storms
from tuned_epyc.jitter.result import Watch
from tuned_epyc.owners import loans
from tuned_epyc.process import Result
from tuned_epyc.workloads import record
from workload_cases import place

# ruff: noqa: F811
NINE_THIRTY = 1798792200  # On 1 January 2027, in Berlin.


class Machine:
    """Runs the recorder on the clock of the made-up trace. Its times count the seconds from 09:30."""

    def __init__(self, host, monkeypatch, capsys):
        self.host, self.capsys, self.stack = host, capsys, contextlib.ExitStack()
        self.enabled, self.waiting, self.followed, self.is_recording = ALL_EVENTS, "", [], True
        traces._clock[0], self.ahead = 100.0, (NINE_THIRTY - 100) * SECOND
        monkeypatch.setattr(clock, "now", lambda: round(traces._clock[0] * SECOND))
        monkeypatch.setattr(clock, "offset", lambda: (clock.now(), self.ahead))
        monkeypatch.setattr(clock, "time_of_day", lambda: clock.now() + self.ahead)
        monkeypatch.setattr(jitter, "Host", lambda: host)
        monkeypatch.setattr(host, "set_affinity", lambda *_: None)
        monkeypatch.setattr(host, "sleep", self.run)
        monkeypatch.setattr(host, "clock", lambda: traces._clock[0])
        self.place("[feed]\ncores = 1")
        self.start()

    def place(self, text):
        self.host.save(record.PATH, record.to_text(place(published.read_plan(self.host), text).workloads))

    def start(self, days=30):
        self.recorder = service.Recorder(self.host, self, self.stack.enter_context(store.for_writing(self.host)), days)

    def kill(self):
        self.stack.close()
        self.recorder = None

    def follow(self, cpus):
        self.followed.append(cpus)

    def read(self, most):
        end = self.waiting.find("\n", most) + 1 or len(self.waiting)
        data, self.waiting = self.waiting[:end], self.waiting[end:]
        return data.encode()

    def run(self, seconds, step=0.1):
        for _ in range(max(round(seconds / step), 1)):
            pause(step)
            if self.recorder:
                self.recorder.step()

    def interrupt(self, microseconds=10, sender=SHELL):
        self.waiting += (
            call(sender, "msr_read") + arrival() + pause((microseconds - 1) / 1e6) + here("call_function_exit")
        )

    def command(self, *words):
        status = main.main(["jitter", *words])
        self.printed, self.said = self.capsys.readouterr()
        return status

    def ask(self, since, until, *options, status=0):
        times = ("--since", f"@{NINE_THIRTY + since}", "--until", f"@{NINE_THIRTY + until}")
        assert self.command(*times, "--format", "json", *options) == status, (self.said, self.printed[-600:])
        return json.loads(self.printed) if status < 2 else None

    def gaps(self, *question):
        found = self.ask(*question, status=1)["gaps"]
        return [(gap["since"][14:19], gap["until"][14:19], gap["cpus"], gap["lost_records"]) for gap in found]


@pytest.fixture
def machine(host, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        found = Machine(host, monkeypatch, capsys)
        yield found
        found.kill()
    time.tzset()


def events(answer):
    return [event for cpu in answer["cpus"] for event in cpu["events"]]


def test_an_interruption_is_found_by_its_time_while_the_recorder_runs(machine):
    for microseconds in (10, 70, 20):
        machine.run(5)
        machine.interrupt(microseconds)
    machine.run(0.1)
    (event,) = events(machine.ask(9, 11))
    assert event == {
        "time": event["time"],
        "count": 1,
        "last": None,
        "length_ns": 70000,
        "workload": "feed",
        "id": "msr",
        "process": "sh",
        "pid": SHELL,
        "unit": "ssh.service",
        "cause": "sh (pid 300, ssh.service) used the CPU's MSRs",
    }
    assert event["time"].startswith("2027-01-01T09:30:10.0000") and event["time"].endswith("+01:00")
    assert len(events(machine.ask(1, 3600))) == 3  # It waits for the last one.
    assert [cpu["cpu"] for cpu in machine.ask(1, 9, "--workload", "feed")["cpus"]] == [8]
    assert events(machine.ask(1, 16, "--cpus", "9-11")) == []
    machine.ask(1, 9, "--max-us", "50")
    assert machine.ask(1, 11, "--max-us", "50", status=1)["max_ns"] == 70000


def test_text_and_html_show_the_zone_the_longest_and_a_cut_list(machine, tmp_path):
    machine.run(2)
    machine.waiting += start(812, "<b>&amp;")
    for microseconds in (10, 70, 20):
        machine.interrupt(microseconds, 812)
    machine.run(2)
    asked = ["--since", "2027-01-01 09:30:01", "--until", "2027-01-01 08:30:03 UTC", "--events", "2"]
    assert machine.command(*asked) == 0
    shown = machine.printed
    for words in ("3 interrupts and 0 preemptions", "at 09:30:02 UTC+01:00", "is 70 µs, on CPU 8", "out 1 later event"):
        assert words in " ".join(shown.split())
    machine.command(*asked, "--format", "html")
    assert "<b>&amp; (pid 812, ssh.service) used the CPU's MSRs" in Page(machine.printed).texts
    machine.command(*asked, "--format", "json", "--output", str(tmp_path / "saved.json"))
    assert (machine.command("--load", str(tmp_path / "saved.json")), machine.printed) == (0, shown)


@pytest.mark.parametrize("moment", range(5))
def test_a_kill_loses_under_two_seconds_and_the_gap_is_shown(machine, moment):
    machine.run(5 + moment / 10)
    machine.interrupt()
    machine.run(1.7)
    machine.kill()
    machine.run(20)
    assert len(events(machine.ask(1, 25, status=1))) == 1
    machine.start()
    machine.run(10)
    ((since, until, cpus, _),) = machine.gaps(1, 30)
    assert (since in ("30:05", "30:06"), until in ("30:26", "30:27"), cpus) == (True, True, None)


def test_a_time_before_the_record_is_not_quiet(machine):
    machine.run(5)
    assert machine.gaps(-60, 2) == [("29:00", "30:00", None, 0)]
    assert machine.command("--since", "@1000", "--until", "@2000") == 1
    assert "No CPU was recorded" in machine.printed and "nothing was recorded" in machine.printed


@pytest.mark.parametrize(("text", "count"), [("CPU:3 [LOST 1200 EVENTS]\n", 1200), ("a line of a new form\n", 1)])
def test_lost_records_make_a_gap(machine, text, count):
    machine.run(5.5)
    machine.waiting += text
    machine.run(5)
    assert machine.gaps(1, 9) == machine.gaps(1, 5.55) == [("30:05", "30:05", None, count)]
    machine.ask(1, 5)
    machine.ask(6, 9)


def test_a_loss_that_the_kernel_tells_late_dates_back_to_the_last_whole_read(machine):
    machine.run(5)
    for number in range(12000):
        machine.waiting += line(60, 0, "workqueue_execute_start", "work struct a1b2c3d4: function vmstat_update")
        machine.waiting += pause(0.001) + ("CPU:8 [LOST 900 EVENTS]\n" if number == 10000 else "")
    machine.run(5)
    ((since, until, _, lost),) = machine.gaps(1, 20)
    assert (since <= "30:05", until, lost) == (True, "30:17", 900)


def test_loss_upon_loss_is_one_gap(machine):
    machine.run(5.5)
    for _ in range(30):
        machine.waiting += "CPU:3 [LOST 1 EVENTS]\n"
        machine.run(2)
    machine.run(15)
    assert [gap[3] for gap in machine.gaps(1, 78)] == [1, 29]


def test_a_trace_that_was_turned_off_is_not_quiet(machine):
    machine.run(5)
    machine.is_recording = False
    with pytest.raises(UserError, match="turned"):
        machine.run(1)


def test_a_cpu_keeps_its_last_second_when_it_is_lent(machine, host):
    machine.run(5)
    machine.interrupt()
    machine.run(0.5)
    host.save(loans.PATH, "8-15")
    machine.run(5)
    assert len(events(machine.ask(4, 5.4, "--cpus", "8"))) == 1


def test_times_that_come_again_after_a_step_back_are_not_quiet(machine):
    machine.run(30)
    machine.ahead -= 20 * SECOND
    machine.run(3.5)
    machine.kill()
    machine.run(10)
    assert machine.gaps(11, 22) == [("30:12", "30:22", None, 0)]


def test_a_clock_that_is_wrong_for_a_while_erases_nothing(machine):
    machine.run(5)
    machine.interrupt()
    for days in (0, 40, -40):
        machine.ahead += days * 86400 * SECOND
        machine.run(65, 0.5)
    assert len(events(machine.ask(1, 9))) == 1


def test_a_name_cannot_steer_the_terminal(machine):
    machine.run(2)
    machine.waiting += start(812, "\x1b[2J")
    machine.interrupt(10, 812)
    machine.run(3)
    assert machine.command("--since", f"@{NINE_THIRTY + 1}", "--until", f"@{NINE_THIRTY + 3}") == 0
    assert "[2J" in machine.printed and "\x1b" not in machine.printed


def test_rhel_8_takes_the_times_that_date_reads_alike(machine, host, monkeypatch):
    machine.run(5)
    run, unknown = host.run, Result(1, "", "Unknown operation timestamp.")
    monkeypatch.setattr(host, "run", lambda *words: unknown if words[0] == "systemd-analyze" else run(*words))
    assert machine.command("--since", "2027-01-01 09:30:01.5", "--until", "2027-01-01 08:30:03 UTC") == 0
    assert "in 1.5 s" in machine.printed
    assert machine.command("--since", "yesterday") == 2


def test_a_step_of_the_clock_makes_a_gap(machine):
    machine.run(5.5)
    machine.interrupt()
    machine.run(0.2)
    machine.ahead += 60 * SECOND
    machine.run(5)
    assert machine.gaps(1, 68) == [("30:05", "31:05", None, 0)]
    assert len(events(machine.ask(5, 5.6))) == 1


def test_it_follows_loans_and_placements_and_not_a_restart_of_tuned(machine, host):
    machine.run(5)
    host.save(loans.PATH, "24-31")
    machine.run(5)
    machine.place("[other]\ncores = 1")
    published.withdraw(host)
    machine.run(5)
    machine.interrupt()
    machine.run(5)
    assert machine.followed == [set(range(8, 32)), set(range(8, 24))]
    assert {tuple(gap[2]) for gap in machine.gaps(1, 18)} == {tuple(range(24, 32))}
    assert [(event["workload"]) for event in events(machine.ask(6, 18))] == ["other"]
    assert machine.gaps(6, 18, "--workload", "feed") == [("30:10", "30:18", None, 0)]
    machine.ask(1, 9, "--workload", "fed", status=2)
    assert "feed" in machine.said


def test_a_storm_is_summed_and_a_rare_event_in_it_keeps_its_row(machine):
    machine.run(1)
    for tenth in range(40):
        for _ in range(100):
            machine.interrupt(90 if tenth == 30 else 10)
        if tenth == 25:
            machine.waiting += start(812, "rare")
            machine.interrupt(20, 812)
        machine.run(0.1)
    machine.run(2)
    found = machine.ask(0.5, 6, "--events", "5000")
    assert (found["cpus"][0]["interrupts"], found["max_ns"]) == (4001, 90000)
    assert storms.BURST < len(events(found)) < storms.BURST + 20
    assert [event["count"] for event in events(found) if event["process"] == "rare"] == [1]
    assert "counted whole" in machine.ask(3.3, 3.35)["warnings"][-1]


def test_the_metrics_count_by_culprit(machine, host):
    for name in ("interrupts", "softirqs"):
        host.save(f"/proc/{name}", "CPU8")
    for _ in range(2):
        machine.interrupt()
        machine.run(2)
    printed = metrics.report(host, Watch("", "", "", None, False, 1, [], [], [], None))
    assert 'recorded_interrupts_total{workload="feed",process="sh",unit="ssh.service",reason="msr"} 2\n' in printed
    machine.kill()
    for name in host.names(store.FOLDER):
        host.save(f"{store.FOLDER}/{name}", "no database" * 50)
    assert "until_seconds 0" in metrics.report(host, Watch("", "", "", None, False, 1, [], [], [], None))


@pytest.mark.parametrize("seed", range(3))
def test_whatever_comes_no_interruption_is_dropped_and_the_rows_stay_few(seed, monkeypatch):
    monkeypatch.setattr(storms, "ALL_BURST", 500)
    monkeypatch.setattr(storms, "BURST", 20)
    rng, found, rows, seconds = random.Random(seed), storms.Storms(), set(), 200
    names, cpus = rng.choice([3, 40, 10**9]), rng.choice([1, 8, 64])
    for step in range(seconds * 100):
        origin = Origin(Actor(f"job{rng.randrange(names)}"), TICK)
        found.add(Interruption(rng.randrange(cpus), step * SECOND // 100, False, origin), "")
        for row in found.unsaved(step * SECOND // 100) if step % 33 == 0 else ():
            row.saved = row.seen.times
            rows.add(row)
    rows.update(found.unsaved(seconds * SECOND))
    assert sum(row.seen.times for row in rows) == seconds * 100
    assert len(rows) <= 500 + seconds * (storms.ALL_RATE + storms.STORM_RATE) + min(names, 41) * cpus
    if names > 40:
        assert sum(bool(row.seen.origin.actor.process) for row in rows) >= seconds * storms.ALL_RATE


def test_a_whole_day_of_the_worst_storm_fits_in_the_record():
    assert storms.ALL_BURST + 86400 * (storms.ALL_RATE + storms.STORM_RATE) < store.MOST_EVENTS * 0.6


@pytest.mark.parametrize("limit", ["age", "size"])
def test_what_is_forgotten_is_not_quiet(machine, monkeypatch, limit):
    machine.kill()
    monkeypatch.setattr(store, "MOST_EVENTS", 2 if limit == "size" else 100)
    machine.start(days=35 / 86400 if limit == "age" else 30)
    for _ in range(4):
        machine.run(10)
        machine.interrupt()
    machine.run(25)
    assert len(events(machine.ask(1, 60, status=1))) == 2
    assert machine.gaps(1, 60)[0][1] == {"size": "30:20", "age": "30:25"}[limit]
    machine.ask(26, 60)


def test_only_its_group_can_read_the_record_and_needs_no_right_to_write(machine, host):
    machine.run(3)
    machine.kill()
    modes = {name: os.stat(host.path(f"{store.FOLDER}/{name}")).st_mode & 0o777 for name in host.names(store.FOLDER)}
    assert modes == {"record.sqlite" + end: 0o640 for end in ("", "-wal", "-shm")}
    assert os.stat(host.path(store.FOLDER)).st_mode & 0o007 == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--since noon", "--since: 'noon' is not a time"),
        ("--since @200 --until @100", "--since is not before --until"),
        ("--since 2040-01-01", "--since is not before now"),
        ("--until 09:31", "--until needs --since"),
        ("--since -5min --blame", "--blame has no effect on the record"),
        ("--watch --max-us 5", "Add --blame."),
    ],
)
def test_a_mistake_is_named(machine, words, message):
    assert machine.command(*words.split()) == 2
    assert message in machine.said


@pytest.mark.parametrize("damage", ["absent", "text", "newer", "stretch"])
def test_a_record_that_cannot_be_read_is_named_and_left_alone(machine, host, damage):
    machine.run(3)
    machine.kill()
    changes = {"newer": "PRAGMA user_version = 2", "stretch": "UPDATE stretches SET about = '{}'"}
    if damage in changes:
        with contextlib.closing(sqlite3.connect(host.path(store.PATH), isolation_level=None)) as database:
            database.execute(changes[damage])
    else:
        for name in host.names(store.FOLDER):
            os.unlink(host.path(f"{store.FOLDER}/{name}"))
    if damage == "text":
        host.save(store.PATH, "no database" * 50)
    machine.ask(-9, -1, status=2)
    assert {"absent": "enable --now epyc-record", "newer": "a newer"}.get(damage, "If it is damaged") in machine.said
