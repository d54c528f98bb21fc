"""isolation = dynamic on a fake host: partitions, loans, and what verify, status, run and jitter make of them."""

import itertools
import os
import shlex
import signal

import pytest

from fake_host import KSWAPD, RCU, Killed
from machines import GUEST, M32, ROOT, plan_for
from planner import refusal
from tuned_epyc import cpulist, process
from tuned_epyc.bridge import published
from tuned_epyc.errors import UserError
from tuned_epyc.host import cgroups
from tuned_epyc.jitter import preflight
from tuned_epyc.jobs import pool
from tuned_epyc.owners import loans
from tuned_epyc.reconciler import lending, life_cycle
from tuned_epyc.reconciler.concerns import pins
from tuned_epyc.status import report, survey
from tuned_epyc.workloads import file, record
from tuned_host import activate, boot, reboot, verdict
from workload_cases import check_random_edits, place

PROFILE, DYNAMIC = "epyc-lowlatency", "isolation = dynamic\n"
FEED = "[feed]\nunits = feed\nthreads = rx:fifo50\n"
SLICE, BATCH = "epyc_workload_feed.slice", cgroups.BATCH


def enact(host, text):
    host.put(file.PATH, text)
    return life_cycle.apply(host)


def with_feed(root, monkeypatch):
    """Housekeeping is 0-7, feed has 8-15, and the CCXs 16-23 and 24-31 are free."""
    booted = boot(root, monkeypatch, settings=DYNAMIC)
    booted.systemd.add("feed.service", active=False)
    assert enact(booted, FEED).failures == []
    booted.systemd("start", BATCH)
    return booted


@pytest.fixture
def host(tmp_path, monkeypatch):
    return with_feed(tmp_path, monkeypatch)


def split(host):
    """The CPUs of batch work, and those of each valid partition."""
    found = {unit: cpulist.to_text(each.cpus) for unit, each in cgroups.partitions(host).items() if not each.fault}
    return cpulist.to_text(cgroups.own_cpus(host, BATCH)), found


def faults(host, status):
    found, checks = verdict(host)
    wrong = {name: check for name, check in checks.items() if check.status in ("failed", "pending")}
    assert found == status, wrong
    return wrong


def drop_in(host):
    return host.read("/etc/systemd/system/feed.service.d/zz-tuned-epyc-workload.conf").splitlines()


def test_the_boot_arguments_stop_the_tick_and_leave_the_scheduler_alone():
    fixed, dynamic = (set(plan_for(M32, isolation=mode).boot_args) for mode in ("boot", "dynamic"))
    assert fixed - dynamic == {"isolcpus=managed_irq,domain,8-31", "systemd.cpu_affinity=0-7"}
    assert dynamic - fixed == {"isolcpus=managed_irq,8-31"} and "nohz_full=8-31" in dynamic


def test_other_profiles_and_cgroup_v1_are_refused():
    assert "only epyc-lowlatency has this setting" in refusal(M32, "kvm-host", isolation="dynamic")
    assert "unified_cgroup_hierarchy" in refusal(M32._replace(cgroup_v1=True), isolation="dynamic")


def test_other_threads_get_one_more_core_and_the_named_thread_keeps_its_own():
    fixed = place(plan_for(M32), FEED)
    (placed,) = place(plan_for(M32, isolation="dynamic"), FEED, fixed).workloads
    assert (placed.threads, placed.cpus, placed.start_cpus(frozenset([0]))) == ({"rx": 8}, {8, 10}, {10})
    assert record.parse(record.to_text([placed]))[0].workload.cores == 2
    back = place(plan_for(M32), FEED, fixed._replace(workloads=[placed]))
    assert (back.workloads, "isolation has changed" in back.warnings[0]) == (fixed.workloads, True)


def test_a_refusal_counts_the_extra_core_and_what_it_offers_fits():
    plan, text = plan_for(GUEST, isolation="dynamic"), "[a]\nother_threads = housekeeping\ncores = {}"
    with pytest.raises(UserError, match=r"(?s)3 cores, one of them for its other threads.*cores = 1"):
        place(plan, text.format(2))
    assert len(place(plan, text.format(1)).workloads[0].cores) == 2


@pytest.mark.parametrize("seed", range(5))
def test_random_edits_overlap_nothing_and_move_nothing(seed):
    assert check_random_edits(plan_for(M32, isolation="dynamic"), seed, 30)


def test_a_workload_gets_a_partition_and_the_system_is_confined(host):
    assert split(host) == ("0-7", {SLICE: "8-15"})
    assert host.read(cgroups.partition_path(SLICE)) == "isolated"
    assert {cpulist.to_text(cgroups.own_cpus(host, unit)) for unit in cgroups.CONFINED} == {"0-7"}
    wanted = {f"Slice={SLICE}", "CPUAffinity=10", "Environment=EPYC_HOUSEKEEPING=10"}
    assert wanted | {"Wants=epyc-reclaim@feed.service", "After=epyc-reclaim@feed.service"} <= set(drop_in(host))
    assert (host.mask_of(KSWAPD), host.mask_of(RCU)) == ("0-7", "0-7")
    assert faults(host, 0) == {} and life_cycle.apply(host).changes == []


def test_share_l3_takes_only_the_cores_and_load_balance_gives_a_root_partition(host):
    enact(host, "[a-b]\ncores = 1\nshare_l3 = true")
    activate(host, PROFILE, DYNAMIC + "load_balance = true")
    assert cgroups.partitions(host) == {"epyc_workload_a\\x2db.slice": ("root", {16, 17}, "")}


def test_lend_and_reclaim(host):
    steps = [
        (lending.lend, [], ("16-31", {SLICE: "8-15"})),
        (lending.lend, ["feed"], ("8-31", {})),
        (lending.reclaim, ["feed"], ("16-31", {SLICE: "8-15"})),
        (lending.reclaim, [], ("0-7", {SLICE: "8-15"})),
    ]
    for command, names, expected in steps:
        assert command(host, names).failures == []
        assert (split(host), faults(host, 0), life_cycle.apply(host).changes) == (expected, {}, [])
        assert command(host, names).changes == []


@pytest.mark.parametrize("verb", ["lend", "reclaim"])
def test_a_kill_after_any_change_is_undone_by_the_other_command_or_finished_by_apply(tmp_path, monkeypatch, verb):
    states = {"lend": ("8-15", {}), "reclaim": ("0-7", {SLICE: "8-15"})}
    (other,) = set(states) - {verb}
    host = with_feed(tmp_path, monkeypatch)

    def killed(step):
        getattr(lending, other)(host, ["feed"])
        host.changes, host.die_after = [], step
        try:
            getattr(lending, verb)(host, ["feed"])
        except Killed:
            return True
        host.die_after = None
        return False

    step = 1
    while killed(step):
        assert getattr(lending, other)(host, ["feed"]).failures == []
        assert (split(host), faults(host, 0)) == (states[other], {})
        killed(step)
        assert life_cycle.apply(host).failures == [] and faults(host, 0) == {}
        assert split(host) == states["lend" if loans.read(host) else "reclaim"]
        step += 1
    assert step > 6 and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.parametrize(
    ("prepare", "names", "words"),
    [
        (lambda host: host.systemd.add("feed.service"), ["feed"], "Stop feed.service first"),
        (lambda host: host.systemd.add("feed.service", active=False, Job="9"), ["feed"], "feed is running"),
        (lambda host: host.cgroups.populate(SLICE), ["feed"], f"Stop the programs in {SLICE}"),
        (lambda host: None, ["fed"], "Did you mean 'feed'"),
        (lambda host: enact(host, FEED + "[big]\nccxs = 2"), [], "no CCX is free, beside the workload feed"),
        (lambda host: enact(host, "".join(f"[{n}]\ncores = 1\nshare_l3 = on\n" for n in "ab")), ["a"], "stop b and"),
        (lambda host: host.put("/proc/cmdline", "systemd.cpu_affinity=0-7"), [], "Reboot"),
        (lambda host: host.put("/sys/devices/system/cpu/isolated", "8-31"), [], "isolcpus=domain"),
        (lambda host: activate(host, PROFILE, ""), [], "isolation = dynamic"),
    ],
)
def test_a_refused_loan_changes_nothing(host, prepare, names, words):
    prepare(host)
    before = split(host)
    with pytest.raises(UserError, match=words):
        lending.lend(host, names)
    assert (split(host), loans.read(host)) == (before, frozenset())


def test_kernel_threads_stay_on_housekeeping_when_a_full_host_dissolves_a_partition(host):
    enact(host, FEED + "[big]\nccxs = 2")
    enact(host, FEED)
    assert (host.mask_of(RCU), faults(host, 0)) == ("0-7", {})


def test_a_nodes_kernel_thread_that_linux_7_resets_to_its_node_is_put_back(host):
    with pins.kept(host):
        host.change_task(RCU, mask="0-7,16-23")
    assert host.mask_of(RCU) == "0-7"


def test_reclaim_waits_for_the_plan_while_tuned_restarts(host, monkeypatch):
    lending.lend(host, ["feed"])
    plan = host.read(published.PLAN)
    published.withdraw(host)
    monkeypatch.setattr(host, "sleep", lambda _: host.put(published.PLAN, plan))
    lending.reclaim(host, ["feed"])
    assert split(host) == ("0-7", {SLICE: "8-15"})


def test_a_partition_that_takes_a_pinned_tasks_cpu_says_so(host):
    host.add_task(900, "sim", mask="22", cgroup="/machine.slice/a.scope")
    host.add_task(901, "sim", mask="30", cgroup="/machine.slice/b.scope")
    assert "(pid 900) on CPUs 22-23. Its partition takes" in " ".join(enact(host, FEED + "[b]\ncores = 1").notes)


def test_a_ccx_with_a_pinned_task_is_not_lent(host):
    host.add_task(900, "old", mask="16", cgroup="/machine.slice/old.scope")
    lending.lend(host, [])
    assert split(host)[0] == "24-31"


def test_a_workload_that_started_without_reclaiming_fails_verify_until_apply(host):
    lending.lend(host, ["feed"])
    host.cgroups.populate(SLICE)
    assert set(faults(host, 1)) == {"partitions.batch", "partitions.state"}
    life_cycle.apply(host)
    assert split(host) == ("0-7", {SLICE: "8-15"})


def is_killed(host, step, action, *arguments):
    host.changes, host.die_after = [], step
    try:
        action(host, *arguments)
    except Killed:
        return True
    host.die_after = None
    return False


def test_no_loan_returns_after_a_reclaim_that_was_killed_at_any_point(host):
    for step in itertools.count():
        lending.lend(host, ["feed"])
        if step and not is_killed(host, step, lending.reclaim, ["feed"]):  # Step 0 is a kill before any change.
            break
        host.cgroups.populate(SLICE)
        life_cycle.apply(host)
        host.cgroups.populate(SLICE, False)
        assert life_cycle.apply(host).failures == []
        assert (split(host), loans.read(host)) == (("0-7", {SLICE: "8-15"}), frozenset())
    assert step > 6


@pytest.mark.parametrize("mend", [life_cycle.apply, lambda host: lending.reclaim(host, ["other"])])
def test_no_loan_returns_after_the_run_that_ends_it_was_killed_at_any_point(host, mend):
    enact(host, FEED + "[other]")
    for step in itertools.count(1):
        lending.lend(host, ["feed"])
        host.cgroups.populate(SLICE)
        was_killed, has_left = is_killed(host, step, mend), split(host)[0] == "0-7"
        host.cgroups.populate(SLICE, False)
        assert life_cycle.apply(host).failures == []
        assert split(host)[0] == "0-7" or not has_left
        if not was_killed:
            break
    assert has_left and step > 6


def test_the_journal_keeps_no_earlier_loan(host):
    lending.lend(host, ["feed"])
    host.cgroups.populate(SLICE)
    life_cycle.apply(host)
    assert loans.read(host) == frozenset()
    assert '"loan"' not in host.read("/run/tuned-epyc/journal.json")


def test_a_loan_of_cpus_that_became_housekeeping_does_not_return_with_them(host):
    enact(host, "")
    lending.lend(host, [])
    activate(host, PROFILE, DYNAMIC + "housekeeping = 0-15")
    activate(host, PROFILE, DYNAMIC)
    assert split(host)[0] == "16-31"


@pytest.mark.parametrize(("result", "runs"), [("success", 0), ("exit-code", 0), ("signal", 1), ("timeout", 1)])
def test_the_reclaim_unit_runs_again_only_after_a_kill(result, runs):
    with open(os.path.join(ROOT, "systemd/epyc-reclaim@.service"), encoding="utf-8") as stream:
        line = stream.read().partition("ExecStopPost=")[2].splitlines()[0]
    words = shlex.split(line.replace("$$", "$").replace("%i", "feed").replace("/usr/bin/epyc-tune", "echo"))
    assert process.run(words, {"SERVICE_RESULT": result}) == (0, "reclaim feed\n" * runs, "")


def test_a_damaged_loan_is_named_and_reclaim_mends_it(host):
    host.put(loans.PATH, "eight")
    assert "epyc-tune reclaim" in faults(host, 1)["unit.partitions"].actual
    assert life_cycle.apply(host).failures and split(host) == ("0-7", {SLICE: "8-15"})
    lending.reclaim(host, [])
    faults(host, 0)


def test_an_invalid_partition_is_seen_and_its_cause_named(host):
    host.cgroups.start("other.slice")
    host.cgroups.set_cpus("other.slice", "9")
    assert "not exclusive), since other.slice has" in faults(host, 1)["partitions.state"].actual
    assert "other.slice has some of its CPUs" in life_cycle.apply(host).failures[0]
    host.cgroups.set_cpus("other.slice", "")
    assert life_cycle.apply(host).failures == [] and faults(host, 0) == {}


def test_a_kernel_without_isolated_partitions_is_named(tmp_path, monkeypatch):
    host = boot(tmp_path, monkeypatch, settings=DYNAMIC)
    host.cgroups.kinds = ("member", "root")
    assert "this kernel has no isolated partitions" in enact(host, FEED).failures[0]
    assert "partitions.state" in faults(host, 1)


def test_a_removed_workload_keeps_its_cpus_until_it_stops(host):
    host.cgroups.populate(SLICE)
    assert f"{SLICE} has some of its CPUs" in enact(host, "[all]\nccxs = 3").failures[0]
    host.cgroups.populate(SLICE, False)
    assert life_cycle.apply(host).failures == []
    assert split(host)[1] == {"epyc_workload_all.slice": "8-31"}


def test_a_change_of_housekeeping_takes_effect_at_once_and_verify_says_what_waits(host):
    lending.lend(host, [])
    activate(host, PROFILE, DYNAMIC + "housekeeping = 0-15")
    assert cgroups.own_cpus(host, "system.slice") == cpulist.parse("0-15")
    assert split(host) == ("16-31", {})  # feed has moved to a CCX that is lent.
    lending.reclaim(host, [])
    assert split(host) == ("0-15", {SLICE: "16-23"})
    assert set(faults(host, 3)) == {"boot.cmdline", "kernel.nohz_full", "kernel.rcu_nocbs"}


def test_a_host_that_booted_with_isolation_boot_keeps_to_that_until_the_reboot(tmp_path, monkeypatch):
    host = boot(tmp_path, monkeypatch)
    host.put(file.PATH, FEED)
    activate(host, PROFILE, DYNAMIC)
    assert cgroups.partitions(host) == {} and not any("Slice" in line for line in drop_in(host))
    faults(host, 3)
    reboot(host)
    assert split(host)[1] == {SLICE: "8-15"} and faults(host, 0) == {}


def test_going_back_to_isolation_boot_ends_loans_and_warns_until_the_reboot(host):
    lending.lend(host, [])
    activate(host, PROFILE, "")
    assert (cgroups.partitions(host), host.exists(loans.PATH)) == ({}, False)
    assert any("No CPU is isolated until the next boot" in note for note in life_cycle.apply(host).notes)


def test_leaving_gives_every_cpu_back(host):
    lending.lend(host, [])
    assert host.apply(None).failures == []
    assert (split(host), host.exists(loans.PATH), host.has_journal()) == (("", {}), False, False)
    assert (cgroups.own_cpus(host, SLICE), host.mask_of(RCU)) == (frozenset(), "0-31")


def test_guests_pods_and_batch_work_are_no_strays_or_intruders(host):
    lending.lend(host, ["feed"])
    host.add_task(900, "make", mask="8-15", cgroup=f"/{BATCH}/night.service")
    host.add_task(901, "qemu", cgroup="/machine.slice/vm.scope")
    host.add_task(902, "nginx", cgroup="/kubepods.slice/pod1.slice/web.scope")
    faults(host, 0)
    host.add_task(903, "loose", cgroup="/site.slice/loose.service")
    assert set(faults(host, 1)) == {"tasks.strays"}


def test_status_shows_the_loan_in_place_of_the_workload(host):
    lending.lend(host, ["feed"])
    host.add_task(900, "make", mask="8-15", cgroup=f"/{BATCH}/night.service")
    plan, workloads = published.read_plan(host), record.read(host)
    found = survey.take(plan, workloads, [], host, ())
    data = report.as_json(found)
    assert [(o["name"], o["kind"], o["held"]) for o in data["owners"]] == [
        ("feed", "workload", ""),
        (BATCH, "loan", "8-15"),
    ]
    assert (data["free"], data["warnings"]) == ("16-31", ())
    assert "[bbbb]" in report.as_text(found, False) and "; lent" in report.as_text(found, False)


def pool_for(host, monkeypatch, cgroup, mask):
    host.put("/proc/self/cgroup", "0::" + cgroup)
    host.put(f"{cgroups.MOUNT}/{cgroups.top_of(cgroup)}/cpuset.cpus.effective", mask)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpulist.parse(mask))
    monkeypatch.setattr(pool.scope, "enter", lambda *_: None)
    return cpulist.to_text(pool.enter(host, published.read_plan(host), lambda _: None, True).cpus)


def test_jobs_keep_off_a_loan_unless_they_are_batch_work(host, monkeypatch):
    lending.lend(host, ["feed"])
    assert pool_for(host, monkeypatch, "/user.slice/login.scope", "0-7") == "16-31"
    assert pool_for(host, monkeypatch, f"/{BATCH}/night.service", "8-15") == "8-15"


def test_a_job_is_refused_when_partitions_have_every_isolated_cpu(host, monkeypatch):
    enact(host, "[all]\nccxs = 3")
    with pytest.raises(UserError, match="no core is free, beside the workload all"):
        pool_for(host, monkeypatch, "/user.slice/login.scope", "0-7")


def test_jitter_keeps_a_cpu_of_each_partition_for_its_main_thread_unless_it_is_named(host, monkeypatch):
    default, named, part = (preflight.place(host, cpus and cpulist.parse(cpus), False) for cpus in (None, "8-15", "8"))
    assert (default.partitions, default.outside) == ([(SLICE, cpulist.parse("8-14"), 15)], cpulist.parse("16-31"))
    assert (named.partitions, part.partitions) == ([(SLICE, cpulist.parse("8-15"), 15)], [(SLICE, {8}, 15)])
    said = [" ".join(preflight.check(host, places, False)) for places in (default, named, part)]
    assert "leaves out CPU 15" in said[0] and "interrupts CPU 15" in said[1] and "CPU 15" not in said[2]
    monkeypatch.setattr(host, "is_root", lambda: False)
    with pytest.raises(UserError, match="only root may enter"):
        preflight.place(host, None, False)
