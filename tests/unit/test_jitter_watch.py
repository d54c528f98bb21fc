"""`jitter --watch`: on this machine, and on a made-up one whose clock and counters the test moves."""

import json
import os
import subprocess
import tracemalloc

import pytest

from machines import epyc_tune
from test_jitter_command import CPU, Page
from test_jitter_host import Machine
from tuned_epyc.cpulist import parse
from tuned_epyc.jitter import clock, metrics, preflight, watch
from tuned_epyc.jitter.clock import SECOND
from tuned_epyc.jitter.history import SLOTS, History
from tuned_epyc.jitter.residents import Residents

WATCH = ("jitter", "--watch", "--cpus", CPU, "--duration", 0.2)

pytestmark = pytest.mark.xdist_group("real-cpus")


class Ticking(Machine):
    """`script` gets each whole second as it begins, and changes `counts`."""

    def __init__(self, root, monkeypatch, script):
        super().__init__(root)
        self.now, self.script = 0, script
        self.counts = {"cpus": "CPU8 CPU9", "LOC": 100, "CAL": 7, "TLB": 0, "RCU": 0, "preemptions": 40}
        self.add_task("8", 8, "R", name='a"b')
        self.add_task("0-31", 8, "R", pid=77)
        self.show()
        monkeypatch.setattr(clock, "now", lambda: self.now)

    def show(self):
        head, more = self.counts["cpus"], " 0" * (self.counts["cpus"].count(" "))
        rows = "".join(f"\n{row}: {self.counts[row]}{more} words" for row in ("LOC", "CAL", "TLB"))
        self.save("/proc/interrupts", head + rows)
        self.save("/proc/softirqs", f"CPU8 CPU9\nRCU: {self.counts['RCU']} 0")
        for pid, mask in ((5000000, "8"), (77, "0-31")):
            status = f"Name:\tx\nCpus_allowed_list:\t{mask}\nnonvoluntary_ctxt_switches:\t{self.counts['preemptions']}"
            self.save(f"/proc/{pid}/task/{pid}/status", status)

    def sleep(self, seconds):
        if self.now % SECOND == 0:
            self.script(self.now // SECOND, self.counts)
            self.show()
        self.now += round(seconds * SECOND)

    def watch(self, seconds):
        places = preflight.place_watch(self, parse("8-9"), False)
        return watch.watch(self, places, seconds * SECOND, 100, False)


def busy_in_the_third_second(second, counts):
    if second == 2:
        counts.update(LOC=101, CAL=12, TLB=2, RCU=4, preemptions=43)


def test_each_rise_is_counted_once_and_placed_in_its_second(tmp_path, monkeypatch):
    busy, quiet = Ticking(tmp_path, monkeypatch, busy_in_the_third_second).watch(12).cpus
    assert (busy.interrupts, busy.softirqs, busy.preemptions) == (6, 4, 3)
    assert [(slot.at_ns, slot.interrupts, slot.cause) for slot in busy.timeline] == [
        (2 * SECOND, 6, "function call from another CPU")
    ]
    assert [event.times for event in busy.events] == [3, 2, 1, 4, 3]
    assert (quiet.interrupts, quiet.first, quiet.timeline) == (0, None, [])


def test_a_visitor_that_one_search_happens_to_catch_is_no_resident(tmp_path):
    host = Machine(tmp_path)
    host.add_task("8", 8, "R", pid=10)
    found = Residents(host, parse("8"), parse("8-31"))
    host.add_task("8", 8, "R", pid=11)
    found.search()
    assert (10 in found, 11 in found, found.includes(11, "")) == (True, False, False)
    found.search()
    assert (11 in found, found.includes(11, "")) == (True, True)


def test_a_cpu_that_goes_offline_fails_the_watch(tmp_path, monkeypatch):
    found = Ticking(tmp_path, monkeypatch, lambda second, counts: second and counts.update(cpus="CPU8")).watch(3)
    assert ([cpu.cpu for cpu in found.cpus], found.unmeasured) == ([8], [(9, "it is offline")])


def test_the_metrics_count_from_boot_and_keep_names_as_text(tmp_path, monkeypatch):
    host = Ticking(tmp_path, monkeypatch, busy_in_the_third_second)
    text = metrics.report(host, host.watch(4)) + "\n"
    assert [line for line in text.splitlines() if '_total{cpu="8"' in line] == [
        'epyc_jitter_interrupts_total{cpu="8",workload="",source="LOC"} 101',
        'epyc_jitter_interrupts_total{cpu="8",workload="",source="CAL"} 12',
        'epyc_jitter_softirqs_total{cpu="8",workload="",source="RCU"} 4',
        'epyc_jitter_preemptions_total{cpu="8",workload="",thread="a\\"b",tid="5000000"} 43',
    ]
    assert 'epyc_jitter_watch_interrupts{cpu="8",workload=""} 6\n' in text


def test_where_nothing_is_isolated_the_timer_gets_a_warning_and_no_error(tmp_path):
    places = preflight.place_watch(Machine(tmp_path, tuned=False), None, may_be_empty=True)
    assert (places.measured, "nothing to watch" in preflight.check_watch(places)[0]) == (set(), True)


def test_a_long_history_keeps_its_sums_and_its_size():
    history, sizes = History(0, clock.Calendar().text, 10, False), []
    tracemalloc.start()
    for second in range(20000):
        history.count(second * SECOND, {"LOC": 2}, {"RCU": 1}, 1, {"LOC": ""})
        if second in (4000, 16000):
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < sizes[0] * 1.2
    assert len(history.timeline()) <= SLOTS and len(history.events) == 10
    assert sum(slot.interrupts for slot in history.timeline()) == 40000


def test_a_live_watch_runs_beside_a_pinned_task_and_is_saved_and_compared(tmp_path):
    path = tmp_path / "new" / "watch.json"
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as workload:
        os.sched_setaffinity(workload.pid, [CPU])
        done = epyc_tune(*WATCH, "--events", "--format", "json", "--output", path)
        workload.kill()
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    saved = json.loads(path.read_text())
    assert (saved["mode"], saved["passed"], saved["cpus"][0]["cpu"]) == ("watch", True, CPU)
    assert epyc_tune("jitter", "--load", path, "--format", "json").stdout == path.read_text()
    assert "Preemptions a second on a CPU" in epyc_tune(*WATCH, "--compare", path).stdout
    assert Page(epyc_tune("jitter", "--compare", path, path, "--format", "html").stdout).tags.count("svg") == 2


@pytest.mark.parametrize("options", [("--max-us", 5), ("--format", "prometheus")])
def test_a_saved_watch_has_no_gaps_and_no_live_counters(tmp_path, options):
    epyc_tune(*WATCH, "--format", "json", "--output", tmp_path / "watch")
    assert epyc_tune("jitter", "--load", tmp_path / "watch").returncode == 0
    assert epyc_tune("jitter", "--load", tmp_path / "watch", *options).returncode == 2
