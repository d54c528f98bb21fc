"""--blame on made-up traces. tests/guest/test_jitter_watch.py holds it against a real kernel."""

import tracemalloc
from collections import Counter
from types import SimpleNamespace

import pytest

from test_jitter_command import Page
from test_jitter_host import Machine
from tuned_epyc.cpulist import parse
from tuned_epyc.jitter import clock, page, session, text
from tuned_epyc.jitter.blame.attribution import MeasuredTasks
from tuned_epyc.jitter.blame.culprits import MOST_CULPRITS
from tuned_epyc.jitter.blame.tracer import Tracer
from tuned_epyc.jitter.result import Watch

TRADER, SHELL, WORKER = 5000000, 300, 60
ALL_EVENTS = {"ipi_send_cpu", "local_timer_entry", "tick_stop"}
_clock = [1.0]


def pause(seconds):
    _clock[0] += seconds
    return ""


def line(tid, cpu, event, fields="", stack="", flags="d...."):
    head = f"{'<...>':>16}-{tid:<7} [{cpu:03}] {flags} {_clock[0]:12.6f}: " + pause(1e-6)
    frames = "".join(f" => {name}\n" for name in stack.split())
    return f"{head}{event}: {fields}\n" + (f"{head}<stack trace>\n{frames}" if stack else "")


def here(event, fields=""):
    return line(TRADER, 8, event, fields, flags="d.h..")


def call(tid, stack):
    return line(tid, 0, "ipi_send_cpumask", "cpumask=00000000,00000300 callsite=a+0x1/0x2 callback=f+0x0/0x1", stack)


def start(child, name, parent=SHELL):
    fork = line(parent, 0, "task_newtask", f"pid={child} comm=sh clone_flags=1200000 oom_score_adj=0")
    return fork + line(child, 0, "task_rename", f"oldcomm=sh newcomm={name} oom_score_adj=0")


def switch(previous, state, following):
    fields = f"prev_comm=a prev_pid={previous} prev_prio=120 prev_state={state} ==> next_comm=b next_pid={following}"
    return line(previous, 8, "sched_switch", fields + " next_prio=120")


def arrival():
    return here("call_function_entry", "vector=252")


def tick():
    return here("local_timer_entry") + here("hrtimer_expire_entry", "hrtimer=1 function=tick_nohz_handler now=1")


class Trace:
    def __init__(self, chunks, enabled):
        self.chunks, self.enabled = iter(chunks), enabled

    def record(self, on):
        pass

    def read(self, _):
        return next(self.chunks, "").encode()


@pytest.fixture
def host(tmp_path):
    host = Machine(tmp_path)
    for tid, name, unit, flags in (
        (TRADER, "trader", "feed.service", 0),
        (SHELL, "sh", "ssh.service", 0),
        (WORKER, "kworker/0:1-events", "", 0x4200000),
        (1, "systemd", "init.scope", 0),
    ):
        host.add_task("8", 8, flags=flags, name=name, pid=tid)
        host.save(f"/proc/{tid}/task/{tid}/cgroup", f"0::/system.slice/{unit}" if unit else "0::/")
    return host


def begun(host, chunks, enabled=ALL_EVENTS):
    tracer = Tracer(host, parse("8"), Trace(chunks, enabled))
    tracer.begin(MeasuredTasks({TRADER}, lambda _, unit: unit == "feed.service"), [], lambda *_: None)
    return tracer


def blamed(host, *lines, enabled=ALL_EVENTS):
    tracer = begun(host, ["".join(lines)], enabled)
    tracer.drain()
    return tracer


def culprits(host, *lines, **options):
    found = blamed(host, *lines, **options).result().culprits
    return [(c.process, c.unit, c.reason, c.interrupts, c.preemptions) for c in found]


def test_a_module_is_blamed_on_the_program_that_needed_it_though_all_have_ended(host):
    tracer = blamed(
        host,
        start(812, "ip"),
        line(812, 0, "workqueue_queue_work", "work struct=w1 function=helper workqueue=x req_cpu=8192 cpu=-1"),
        line(WORKER, 0, "workqueue_execute_start", "work struct w1: function helper"),
        start(813, "modprobe", WORKER),
        call(813, "on_each_cpu_cond_mask text_poke_bp_batch load_module"),
        arrival(),
        line(813, 0, "module_load", "veth "),
    )
    watch = Watch("", "", "", None, False, 1, [], [], [], tracer.result())
    shown = " ".join(text.render(watch, None, None, False).split())
    assert "ip (pid 812, ssh.service) loaded the module veth: 1 interrupt on CPU 8, at " in shown
    assert "Add it to preload_modules." in Page(page.render(watch, None, None)).texts


def test_the_listener_gets_each_interruption_with_its_sender(host):
    heard, tracer = [], Tracer(host, parse("8"), Trace([call(SHELL, "msr_read") + arrival()], ALL_EVENTS))
    tracer.begin(MeasuredTasks({TRADER}, lambda *_: False), [], heard.append)
    tracer.drain()
    assert [(seen.cpu, seen.cause) for seen in heard] == [(8, "sh (pid 300, ssh.service) used the CPU's MSRs")]


def test_delayed_work_acts_for_its_client_and_the_next_work_does_not(host):
    timer = "timer=t1 function=delayed_work_timer_fn"
    assert culprits(
        host,
        start(812, "perf"),
        line(812, 0, "timer_start", timer),
        line(SHELL, 1, "timer_expire_entry", timer, flags="d.s.."),
        line(SHELL, 1, "workqueue_queue_work", "work struct=w function=f workqueue=x req_cpu=1 cpu=1", flags="d.s.."),
        line(WORKER, 1, "workqueue_execute_start", "work struct w: function f"),
        call(WORKER, "text_poke_bp_batch perf_sched_delayed"),
        arrival(),
        line(WORKER, 1, "workqueue_execute_start", "work struct other: function g"),
        call(WORKER, "smp_call_function_many_cond on_each_cpu_cond_mask novel_thing worker_thread"),
        arrival(),
    ) == [("perf", "ssh.service", "used perf", 1, 0), ("kworker", "", "called the kernel function novel_thing", 1, 0)]


def test_a_task_has_the_name_that_it_had_then_and_a_service_its_own_unit(host):
    assert culprits(
        host,
        line(1, 0, "cgroup_notify_populated", "root=0 id=5 level=2 path=/system.slice/sweep.service val=1"),
        start(812, "(logsweep)", parent=1),
        call(812, "msr_read"),
        arrival(),
        line(812, 0, "task_rename", "pid=812 oldcomm=(logsweep) newcomm=logsweep oom_score_adj=0"),
        call(812, "msr_read"),
        arrival(),
        line(812, 0, "task_rename", "pid=812 oldcomm=logsweep newcomm=sleep oom_score_adj=0"),
    ) == [("logsweep", "sweep.service", "used the CPU's MSRs", 2, 0)]


def test_a_bystander_and_an_earlier_sender_are_not_blamed(host):
    sent = line(SHELL, 0, "ipi_send_cpu", "cpu=8 callsite=a callback=f+0x0/0x1", "net_rps_send_ipi", "d.s..")
    assert [(process, reason[:28]) for process, _, reason, _, _ in culprits(host, sent, arrival(), arrival())] == [
        ("", "called the kernel function n"),
        ("", "got a function call, from a "),
    ]


def test_a_sender_that_is_read_after_its_interrupt_still_counts(host):
    sent = call(SHELL, "msr_read")
    assert culprits(host, arrival(), sent)[0][0] == "sh"


def test_a_record_may_be_cut_anywhere_between_two_reads(host, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: 0)
    trace = call(SHELL, "on_each_cpu msr_read") + arrival()
    for cut in range(1, len(trace), 7):
        tracer = begun(host, [trace[:cut], trace[cut:]])
        tracer.update()
        tracer.drain()
        assert [culprit.id for culprit in tracer.result().culprits] == ["msr"]


@pytest.mark.parametrize(("parent", "is_told_to_move"), [(SHELL, True), (TRADER, False)])
def test_a_rival_gets_its_preemption_and_the_ticks_that_it_brings(host, parent, is_told_to_move):
    (culprit,) = (
        blamed(
            host,
            start(812, "gzip", parent),
            line(parent, 0, "sched_waking", "comm=gzip pid=812 prio=120 target_cpu=008", "try_to_wake_up"),
            call(parent, "ttwu_queue_wakelist try_to_wake_up"),
            arrival(),
            here("tick_stop", "success=0 dependency=SCHED"),
            switch(TRADER, "R", 812),
            tick(),
            switch(812, "R", TRADER),
            tick(),
        )
        .result()
        .culprits
    )
    assert (culprit.process, culprit.interrupts, culprit.preemptions) == ("gzip", 3, 1)
    assert ("housekeeping" in culprit.remedy) == is_told_to_move


@pytest.mark.parametrize("ignore_ce", ["0", "1"])
def test_a_timer_with_nothing_due_points_at_the_machine_check_poll_only_if_that_runs(host, ignore_ce):
    host.save("/sys/devices/system/machinecheck/machinecheck0/ignore_ce", ignore_ce)
    pause(40)
    (culprit,) = blamed(host, here("local_timer_entry")).result().culprits
    assert (culprit.id, "mce=ignore_ce" in culprit.remedy) == ("timer-limit", ignore_ce == "0")


def waking(waker, tid, stack="try_to_wake_up"):
    return line(waker, 0, "sched_waking", f"comm=x pid={tid} prio=120 target_cpu=008", stack)


def test_a_task_that_has_left_is_not_blamed_for_a_later_quota(host):
    visit = start(812, "gzip") + waking(SHELL, 812) + switch(TRADER, "R", 812) + switch(812, "Z", TRADER)
    later = pause(1) + here("tick_stop", "success=0 dependency=SCHED") + tick() + switch(TRADER, "R", 0)
    assert [(c.process, c.id) for c in blamed(host, visit, later).result().culprits] == [
        ("gzip", "ran"),
        ("trader", "tick"),
        ("trader", "throttled"),
    ]


@pytest.mark.parametrize(("seconds", "counts"), [(0, {"stat-refresh": 2, "untold": 1}), (2, {"untold": 3})])
def test_on_an_old_kernel_a_wake_up_explains_one_ipi_of_each_kind_that_follows_at_once(host, seconds, counts):
    wake = waking(SHELL, WORKER, "try_to_wake_up vmstat_refresh") + pause(seconds)
    found = blamed(host, wake, here("reschedule_entry"), arrival(), arrival(), enabled=set()).result().culprits
    assert Counter(culprit.id for culprit in found for _ in range(culprit.interrupts)) == counts


def test_a_program_that_bpf_merely_observes_did_not_load_it(host):
    wake = waking(SHELL, TRADER, "try_to_wake_up bpf_trampoline_123 ftrace_call perf_event_wakeup")
    assert culprits(host, wake, call(SHELL, "ttwu_queue_wakelist"), arrival())[0][2] == "woke trader"


def test_a_timer_from_before_the_run_belongs_to_the_thread_that_it_wakes(host):
    expiry = here("local_timer_entry") + here("hrtimer_expire_entry", "hrtimer=9 function=hrtimer_wakeup now=1")
    wake = here("sched_waking", f"comm=x pid={TRADER} prio=120 target_cpu=008")
    assert culprits(host, expiry, wake) == [("trader", "feed.service", "set a timer", 1, 0)]


@pytest.mark.parametrize(("interval", "remedy"), [("1", "Raise vm.stat_interval."), ("3600", "")])
def test_a_culprit_gets_no_remedy_that_is_in_force(host, interval, remedy):
    host.save("/proc/sys/vm/stat_interval", interval)
    assert blamed(host, call(WORKER, "vmstat_shepherd"), arrival()).result().culprits[0].remedy == remedy


@pytest.mark.parametrize(
    ("stack", "reason"),
    [
        ("resched_curr update_curr task_sched_runtime task_cputime_adjusted do_task_stat", "cpu-time"),
        ("static_key_slow_inc_cpuslocked cpuset_css_online cgroup_apply_control_enable", "cpusets"),
        ("static_key_slow_inc __nf_register_net_hook nf_tables_newchain", "netfilter"),
        ("static_key_disable once_deferred", "first-use"),
    ],
)
def test_what_an_ordinary_command_can_still_do_has_a_reason(host, stack, reason):
    assert blamed(host, call(SHELL, stack), arrival()).result().culprits[0].id == reason


def test_an_old_kernel_and_lost_records_are_reported(host):
    tracer = blamed(host, "CPU:3 [LOST 1200 EVENTS]\n", "a name\nwith a newline\n", arrival(), enabled={"tick_stop"})
    assert tracer.result().lost_records == 1200
    old, _, lost, unparsed = tracer.warnings()
    assert "2 lines were not understood" in unparsed
    assert "cannot tell who sent a function call" in old and "1,200 records were lost" in lost


@pytest.mark.parametrize(("flags", "process"), [("d..h1..", ""), ("d.L.1..", "sh"), ("dNLs...", ""), ("d.h.", "")])
def test_the_seven_flags_of_lazy_preemption_tell_a_sender_from_a_bystander(host, flags, process):
    sent = line(SHELL, 0, "ipi_send_cpu", "cpu=8 callsite=a callback=f+0x0/0x1", "msr_read", flags)
    (culprit,) = blamed(host, sent, line(TRADER, 8, "call_function_entry", flags=flags)).result().culprits
    assert (culprit.process, culprit.id) == (process, "msr")


def test_a_record_whose_fields_have_changed_is_counted_and_one_that_we_pass_over_is_not(host):
    other_root = line(1, 0, "cgroup_attach_task", "dst_root=3 dst_id=1 dst_level=1 dst_path=/a pid=7 comm=x")
    assert blamed(host, other_root, here("sched_switch", "a new form")).result().unparsed_lines == 1


def lengths(host, *lines):
    heard, tracer = [], Tracer(host, parse("8"), Trace(["".join(lines)], ALL_EVENTS))
    tracer.begin(MeasuredTasks({TRADER}, lambda *_: False), [], heard.append)
    tracer._stopped_ns = round(_clock[0] * 1e9)
    tracer.drain()
    return [seen.length_ns and seen.length_ns // 1000 for seen in heard]


def test_an_interrupt_lasts_until_its_softirqs_are_done(host):
    def softirq(after):
        return pause(after) + here("softirq_entry") + pause(19e-6) + here("softirq_exit")

    def interrupt():
        return arrival() + pause(9e-6) + here("call_function_exit")

    found = lengths(host, interrupt(), interrupt(), softirq(0), interrupt(), softirq(0.01), arrival())
    assert found == [10, 31, 10, None]


def test_a_preemption_lasts_until_its_task_is_back_or_has_moved(host, monkeypatch):
    def leave():
        return switch(TRADER, "R", 812) + pause(499e-6)

    monkeypatch.setattr(clock, "now", lambda: 10**18)
    back = leave() + switch(812, "S", WORKER) + switch(WORKER, "S", TRADER)
    moved = leave() + line(SHELL, 0, "sched_migrate_task", f"comm=x pid={TRADER} prio=120 orig_cpu=8 dest_cpu=1")
    assert lengths(host, back, moved, leave(), pause(5)) == [501, 500, 10**6]


def test_a_culprit_says_that_it_has_more_pids_than_it_shows(host):
    runs = (start(pid, "rdmsr") + call(pid, "msr_read") + arrival() for pid in range(801, 808))
    watch = Watch("", "", "", None, False, 1, [], [], [], blamed(host, *runs).result())
    assert "rdmsr (pids 801 802 803 804 805 and more, ssh.service)" in text.render(watch, None, None, False)


def test_memory_is_flat_though_every_culprit_is_new(host):
    def chunk(first):
        return "".join(start(n, f"job{n}") + call(n, f"f{n}") + arrival() for n in range(first, first + 500))

    firsts, sizes = range(10000, 10000 + 34 * 500, 500), []
    tracer = begun(host, map(chunk, firsts))
    tracemalloc.start()
    for _ in firsts:
        tracer.update()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    tracer.drain()
    assert max(sizes[17:]) < max(sizes[:17]) * 1.1
    found = tracer.result().culprits
    assert (len(found), found[0].id, sum(c.interrupts for c in found)) == (MOST_CULPRITS + 1, "many", 17000)


def test_a_gap_gets_the_interruption_that_began_it(monkeypatch):
    monkeypatch.setattr(session, "MOST_LOGGED", 3)
    log = session.BlameLog(parse("8"))
    for at_us, cause in ((10, "first"), (12, "second"), (50, "third"), (90, "fourth")):
        log.add(SimpleNamespace(cpu=8, at_ns=at_us * 1000, cause=cause))
    found = [log.cause(8, at_us * 1000, at_us * 1000 + 5000)[:8] for at_us in (9, 30, 50, 90)]
    assert found == ["first", session.UNTRACED[:8], "third", "not kept"]
