"""The choice of CPUs, the check before a run, and the naming of causes, on made-up machines."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from machines import EPYC_7702, M32, plan_for
from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.cpulist import parse
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.jitter import causes, counters, facts, preflight, session, summary
from tuned_epyc.jitter.facts import Facts
from tuned_epyc.jitter.sampler import Request
from tuned_epyc.jitter.switches import TaskKind, Tracker, Visits

FAIR_SERVER = "/sys/kernel/debug/sched/fair_server"


class Machine(Host):
    def __init__(self, root, topology=M32, tuned=True):
        super().__init__(str(root))
        self._topology, plan = topology, plan_for(topology)
        self.save(CPU_FOLDER + "/online", cpulist.to_text(topology.online))
        if tuned:
            published.publish(self, plan)
            self.save(CPU_FOLDER + "/nohz_full", cpulist.to_text(plan.isolated))

    def topology(self):
        return self._topology

    def add_task(self, mask, cpu, state="S", flags=0, name="trader", pid=5000000):
        fields = [state, *"00000", str(flags), *"0" * 29, str(cpu), "0", "0"]
        self.save(f"/proc/{pid}/task/{pid}/stat", f"{pid} ({name}) {' '.join(fields)}")
        self.save(f"/proc/{pid}/task/{pid}/status", f"Name:\t{name}\nCpus_allowed_list:\t{mask}\n")


@pytest.fixture
def host(tmp_path):
    return Machine(tmp_path)


def check(host, cpus=None, force=False):
    return preflight.check(host, preflight.place(host, cpus and parse(cpus), False), force)


def test_a_tuned_idle_machine_draws_no_warning(host):
    assert check(host) == ()


def test_an_untuned_busy_machine_is_measured_with_warnings(tmp_path):
    host = Machine(tmp_path, tuned=False)
    host.save("/proc/loadavg", "3.50 1.00 1.00 2/100 77")
    assert [warning[:16] for warning in check(host, "8")] == [
        "No epyc profile ",
        "The tick runs on",
        "The machine is n",
    ]
    with pytest.raises(UserError, match=r"no CPU .* is isolated\n.*--cpus 31"):
        check(host)


def test_without_a_plan_the_default_is_what_the_kernel_isolates(tmp_path):
    host = Machine(tmp_path, tuned=False)
    host.save(CPU_FOLDER + "/nohz_full", "1-31")
    places = preflight.place(host, None, False)
    assert (places.measured, places.controller) == (parse("1-31"), {0})


@pytest.mark.parametrize(
    ("cpus", "controller"), [("8", "0-7"), ("2,8", "0-1,4-7"), ("0,2,4,6", "1,3,5,7"), ("0-8", "0-7")]
)
def test_the_controller_avoids_measured_cores_and_isolated_cpus(host, cpus, controller):
    assert preflight.place(host, parse(cpus), False).controller == parse(controller)


def test_fifo_must_leave_a_cpu_to_end_the_run(host):
    with pytest.raises(UserError, match="--fifo"):
        preflight.place(host, parse("0-8"), True)


@pytest.mark.parametrize(
    ("mask", "cpu", "state", "cpus"),
    [
        ("8", 8, "R", "8"),
        ("8", 0, "S", "8"),
        ("9", 9, "R", "8"),
        ("8-31", 8, "S", "8"),
        ("0-31", 20, "R", None),
        ("2", 2, "S", "2"),
    ],
)
def test_a_workload_is_not_disturbed_unless_forced(host, mask, cpu, state, cpus):
    host.add_task(mask, cpu, state, name="a\033) b")
    with pytest.raises(UserError, match=r"a\?\) b \(pid 5000000, CPU \d+\)\n.*--force"):
        check(host, cpus)
    assert "pid 5000000" in check(host, cpus, force=True)[0]


@pytest.mark.parametrize(
    ("task", "cpus"),
    [
        (("12", 12, "R"), "8"),
        (("8-31", 12, "R"), "8"),
        (("0-31", 8, "S"), "8"),
        (("8", 8, "Z"), "8"),
        (("8", 8, "R", 0x200000), "8"),
        (("0-7", 2, "R"), "0-7"),
    ],
)
def test_other_tasks_are_no_workload(host, task, cpus):
    host.add_task(*task)
    assert not any("pid" in warning for warning in check(host, cpus))


STAND_IN = """#!{python}
import json, os, sys
assert sys.argv[1] == "4-63,68-127,132-191,196-254"
cpus = [cpu for cpu in range(255) if cpu % 64 > 3]
for cpu in cpus:
    folder = "{root}/proc/%d/task/%d" % (os.getpid(), cpu)
    os.makedirs(folder)
    with open(folder + "/status", "w") as status:
        status.write("Cpus_allowed_list:\\t%s\\nnonvoluntary_ctxt_switches:\\t0" % ("0" if cpu == 70 else cpu))
    print(json.dumps(dict(cpu=cpu, tid=cpu)))
print("ready", flush=True)
os.read(0, 1)
print("done", flush=True)
sys.stdin.read()
for cpu in cpus:
    figures = dict.fromkeys(["samples", "interruptions", "duration_ns", "threshold_ns", "total_ns", "max_ns"], 1)
    print(json.dumps(dict(figures, cpu=cpu, histogram=[[1, 1]], timeline=[], events=[], clock=[0, 1])))
"""


def test_each_of_240_cpus_is_measured_or_named_and_fails_the_run(tmp_path):
    host, program = Machine(tmp_path, EPYC_7702), Path(tmp_path, "sampler")
    host.save(CPU_FOLDER + "/online", "0-254")
    host.save("/sampler", STAND_IN.format(python=sys.executable, root=tmp_path))
    program.chmod(0o755)
    for name in ("interrupts", "softirqs"):
        host.save(f"/proc/{name}", "")
    places = preflight.place(host, None, False)
    run = session.measure(host, str(program), Request(places.measured, 1, 1, 0, False), places)
    assert places.controller == parse("0-3,64-67,128-131,192-195")
    assert {cpu.cpu for cpu in run.cpus} == plan_for(EPYC_7702).isolated - {70, 255}
    moved, offline = summary.failures(run, None)
    assert moved.startswith("CPU 70 could not be measured: the thread was moved")
    assert offline == "CPU 255 could not be measured: it is offline."


def interrupts(nvme=0, timer=0, calls=0, shootdowns=0, polls=0):
    return counters.parse(
        f"""      CPU0       CPU17
      44:          7 {nvme}  IR-PCI-MSIX-0000:41:00.0   18-edge      nvme0q18
     LOC:        900 {timer}   Local timer interrupts
     CAL:          0 {calls}   Function call interrupts
     TLB:          0 {shootdowns}   TLB shootdowns
     MCP:          0 {polls}   Machine check polls
     ERR:          3"""
    )


def explain(now=None, gaps=0, known=None, **changes):
    now = now or interrupts()
    irqs = counters.risen(interrupts(), now, 17)
    seen = causes.Evidence(10, gaps, irqs, now.descriptions, {}, {}, 0, known or Facts())
    return {cause.name: cause for cause in causes.explain(seen._replace(**changes))}


def test_counts_follow_their_cpu_past_offline_ones_a_wrap_and_a_reload():
    assert counters.risen(interrupts(timer=2**32 - 2, nvme=500), interrupts(timer=3, nvme=4), 17) == {"LOC": 5, "44": 4}


def test_a_managed_irq_is_named_with_its_remedy():
    assert "do that I/O from a housekeeping CPU" in explain(interrupts(nvme=3))["IRQ 44 (nvme0q18)"].remedy


def test_only_what_no_interrupt_explains_is_unexplained():
    found = explain(interrupts(calls=5, shootdowns=2), gaps=9, softirqs={"RCU": 50})
    assert {name: cause.times for name, cause in found.items()} == {
        "softirq RCU": 50,
        "unexplained (firmware or hypervisor)": 4,
        "function call from another CPU": 3,
        "TLB shootdown": 2,
    }
    assert list(explain(interrupts(calls=5), gaps=5)) == ["function call from another CPU"]


@pytest.mark.parametrize(
    ("timer", "changes", "name", "remedy"),
    [
        (10000, {"tickless": False}, "local timer: the tick", "nohz_full"),
        (10000, {"fair_server": True}, "local timer: the tick was restarted", "fair server is on"),
        (30, {"fair_server": True}, "local timer", "fair_server = off"),
        (30, {"fair_server": None}, "local timer", "debugfs cannot be read"),
        (1, {"checks_tsc": True}, "local timer: rare", "tsc=nowatchdog"),
    ],
)
def test_the_timer_is_explained_by_its_rate(timer, changes, name, remedy):
    assert remedy in explain(interrupts(timer=timer), known=Facts(**changes))[name].remedy


def test_the_fair_server_is_on_off_absent_or_unknown(host):
    assert facts.fair_server(host, 8) is None
    host.save("/sys/kernel/debug/sched/features", "")
    assert facts.fair_server(host, 8) is False
    host.save(FAIR_SERVER + "/cpu8/runtime", "50000000")
    host.save(FAIR_SERVER + "/cpu9/runtime", "0")
    host.save(FAIR_SERVER + "/cpu10/period", "as under lockdown, its runtime cannot be read")
    assert [facts.fair_server(host, cpu) for cpu in (8, 9, 10)] == [True, False, None]
    assert "fair" not in explain(interrupts(timer=30))["local timer"].remedy


def test_kernel_work_is_told_from_a_rival():
    found = explain(tasks={"kworker/8:1-events": Visits(1, 5, TaskKind.FIXED), "cron": Visits(2, 9)}, preemptions=3)
    assert "Kernel work" in found["task kworker/8:1-events"].remedy
    assert "CPUAffinity" in found["task cron"].remedy


def remedies(*args, **changes):
    return " ".join(cause.remedy for cause in explain(*args, **changes).values())


@pytest.mark.parametrize(
    ("words", "seen", "applies"),
    [
        ("rcu_nocbs", {"softirqs": {"RCU": 1}}, {"offloads_rcu": False}),
        ("load_balance", {"softirqs": {"SCHED": 1}}, {"balanced": True}),
        ("timer_migration", {"softirqs": {"TIMER": 1}}, {"migrates_timers": False}),
        ("KSM", {"now": interrupts(calls=1, shootdowns=1)}, {"page_movers": {"KSM"}}),
        ("tsc=", {"now": interrupts(timer=1)}, {"checks_tsc": True}),
        ("epyc-lowlatency", {"now": interrupts(nvme=1)}, {"planned": False}),
        ("epyc-lowlatency", {"tasks": {"kswapd0": Visits(1, 1, TaskKind.KERNEL)}}, {"planned": False}),
    ],
)
def test_a_remedy_is_given_only_where_it_would_change_something(words, seen, applies):
    assert words not in remedies(**seen)
    assert words in remedies(**seen, known=Facts(**applies))


def test_a_watch_does_not_take_a_workloads_timers_for_the_tick():
    assert "own sleeps" in explain(interrupts(timer=1000), gaps=None)["local timer"].remedy


def test_the_machine_check_poll_is_blamed_only_if_its_counter_moved():
    assert "mce=" not in remedies(interrupts(timer=1))
    assert "mce=ignore_ce" in explain(interrupts(timer=1, polls=1))["local timer: rare"].remedy


def test_the_facts_come_from_the_running_kernel(host):
    host.save("/proc/cmdline", "rcu_nocbs=2 tsc=nowatchdog")
    host.save("/sys/kernel/mm/ksm/run", "1")
    host.save("/sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]")
    host.save("/proc/swaps", "Filename Type\n")
    found = facts.read(host, parse("1-2,8"))
    assert [(found[cpu].offloads_rcu, found[cpu].planned) for cpu in (1, 2, 8)] == [(0, 0), (1, 0), (1, 1)]
    assert (found[8].page_movers, found[8].checks_tsc) == ({"KSM"}, False)


SWITCH, COMM, SAMPLER = 15, 3, 1


def tracked(host, monkeypatch, *events):
    """The causes on CPU 8 after these records of perf's, and the tracker's warnings."""
    monkeypatch.setitem(sys.modules, "perf", None)
    tracker, queue = Tracker(host, parse("8"), parse("8-31")), []
    tracker._perf = SimpleNamespace(RECORD_SWITCH_CPU_WIDE=SWITCH, RECORD_COMM=COMM, RECORD_FORK=7)
    tracker._events = SimpleNamespace(read_on_cpu=lambda _: queue.pop(0) if queue else None)
    tracker.begin({8: SAMPLER})
    queue += events
    tracker.end()
    return tracker.visits[8], tracker.warnings()


def visit(tid, name):
    switches = [SimpleNamespace(type=SWITCH, sample_tid=each, sample_time=0) for each in (tid, SAMPLER)]
    return switches[0], SimpleNamespace(type=COMM, tid=tid, comm=name), switches[1]


def test_lost_events_are_counted(host, monkeypatch):
    lost = SimpleNamespace(lost=700)
    visits, warnings = tracked(host, monkeypatch, lost, *visit(9, "cron"), lost)
    assert (visits["cron"].times, "lost 1,400 records" in warnings[0]) == (1, True)


def test_a_service_has_one_name_from_its_start(host, monkeypatch):
    events = [*visit(9, "(ogsweeper)"), *visit(9, "(ogsweeper)"), *visit(9, "logsweeper"), *visit(10, "(sd-pam)")]
    visits, _ = tracked(host, monkeypatch, *events)
    assert {name: each.times for name, each in visits.items()} == {"logsweeper": 3, "(sd-pam)": 1}


def test_only_a_stray_is_to_be_pinned(host, monkeypatch):
    host.add_task("8", 8, flags=0x4200000, pid=6)
    host.add_task("8", 8, pid=7)
    host.add_task("0-31", 8, pid=8)
    names = {0: "idle", 6: "cpuhp/6", 7: "trader", 8: "cron"}
    visits, _ = tracked(host, monkeypatch, *(event for item in names.items() for event in visit(*item)))
    assert visits["trader"].kind is TaskKind.PINNED
    assert [name for name, cause in explain(tasks=visits).items() if "Pin " in cause.remedy] == ["task cron"]


def test_without_perf_tasks_are_counted_and_the_package_is_named(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "perf", None)
    tracker = Tracker(host, parse("8"), parse("8-31"))
    tracker.begin({8: 1})
    tracker.end()
    assert "python3-perf" in tracker.warnings()[0]
    assert explain(tasks=tracker.visits[8], preemptions=3)["tasks, not named"].times == 3


def test_the_documented_remedy_for_rare_timers_leaves_one_tsc_argument():
    plan = plan_for(M32, boot_args_add="tsc=reliable mce=ignore_ce", boot_args_drop="tsc=nowatchdog")
    assert [argument for argument in plan.boot_args if argument.startswith("tsc=")] == ["tsc=reliable"]
