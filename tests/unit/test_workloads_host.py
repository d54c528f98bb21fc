"""Workloads on a fake host: apply, verify, and leaving."""

import errno
import os
from pathlib import Path

import pytest

from fake_host import DEFAULT_IRQ, KERNEL, PAGES, Killed
from machines import M32_TEXT, machine
from tuned_epyc import cpulist
from tuned_epyc.bridge import active_profile, published
from tuned_epyc.cli import main, options
from tuned_epyc.errors import UserError
from tuned_epyc.host import tasks
from tuned_epyc.reconciler import journal, life_cycle
from tuned_epyc.reconciler.concerns import drop_ins, irqbalance
from tuned_epyc.verify.report.scrub import Scrubber
from tuned_epyc.workloads import file, record
from tuned_host import SITE_PROFILES, activate, boot, reboot, start_plugin, verdict

FEED = "[feed]\nunits = feed\nthreads = rx:fifo50 tx\n"
BATCH = "[batch]\nunits = batch\ncores = 2\n"
MAIN, RX, TX = 500, 501, 502


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Housekeeping is 0-7, and the isolated CCXs are 8-15, 16-23 and 24-31."""
    booted = boot(tmp_path, monkeypatch)
    for name in ("feed.service", "batch.service"):
        booted.systemd.add(name, active=False)
    return booted


def enact(host, text):
    host.put(file.PATH, text)
    return life_cycle.apply(host)


def drop_in(host, unit="feed"):
    return host.get(f"/etc/systemd/system/{unit}.service.d/zz-tuned-epyc-workload.conf")


def start(host, unit="feed", pid=MAIN, names=("rx", "tx"), mask="0-7"):
    host.systemd.add(f"{unit}.service", InvocationID=f"run{pid}")
    for tid, name in enumerate([unit, *names], pid):
        host.add_task(pid, name, mask=mask, cgroup=f"/system.slice/{unit}.service", tid=tid)


def place_of(host, tid):
    return host.mask_of(tid), tasks.read(host, tid, tid).priority


def faults(host, status=1, kind="failed"):
    found, checks = verdict(host)
    assert found == status, [check for check in checks.values() if check.status in ("failed", "pending")]
    return {name: check for name, check in checks.items() if check.status == kind and not name.startswith("firmware")}


@pytest.fixture
def running(host):
    assert enact(host, FEED).failures == []
    start(host)
    life_cycle.pin_threads(host, "feed.service")
    return host


def test_without_a_file_there_is_no_new_check_or_file(host):
    assert [name for name in verdict(host)[1] if name.startswith("workloads.") or name == "tasks.crowding"] == []
    assert not host.exists(record.PATH)


def test_the_drop_in_and_the_named_threads(running):
    assert drop_in(running).splitlines()[1:] == [
        *("[Unit]", "After=epyc-tune.service"),
        *("[Service]", "LimitMEMLOCK=infinity", "LimitRTPRIO=99", "CPUAffinity=", "CPUAffinity=0-7"),
        *("NUMAPolicy=preferred", "NUMAMask=", "NUMAMask=0"),
        *("Environment=EPYC_WORKLOAD=feed", "Environment=EPYC_CPUS=8,10", "Environment=EPYC_HOUSEKEEPING=0-7"),
    ]
    assert [place_of(running, tid) for tid in (MAIN, RX, TX)] == [("0-7", 0), ("8", 50), ("10", 0)]
    assert faults(running, 0, "advice") == {}
    assert (life_cycle.apply(running).changes, running.changes) == ([], [])


def test_a_drop_in_of_release_1_5_passes(running):
    old = drop_in(running).replace("[Service]", "Wants=epyc-threads@%n.service\n[Service]")
    drop_ins.DropInKnob("feed.service").write(running, old)
    assert faults(running, 0) == {}


def test_a_dry_run_changes_nothing_and_tells_what_apply_does(host):
    start(host)
    host.put(file.PATH, FEED + "irqs = eth0-rx-1\nhugepages = 8M")
    before, told = host.state(), life_cycle.dry_run(host)
    assert host.state() == before
    assert life_cycle.apply(host).changes == told.changes != []


def test_a_running_unit_is_named_until_it_restarts_or_the_edit_is_taken_back(running):
    note = "to finish, run: systemctl restart feed.service"
    assert note in enact(running, FEED + "cores = 3").notes
    assert note in life_cycle.apply(running).notes
    assert set(faults(running)) == {"workloads.restart"}
    assert note not in enact(running, FEED).notes
    faults(running, 0)
    enact(running, FEED + "cores = 3")
    running.systemd.units["feed.service"]["InvocationID"] = "another"
    faults(running, 0)
    assert note in enact(running, "").notes
    assert (drop_in(running), place_of(running, RX), running.exists(record.PATH)) == (None, ("0-7", 0), False)


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        (lambda host: host.set_affinity(RX, {16}), "workloads.threads", "CPU 8 at FIFO 50, but is on CPU 16"),
        (
            lambda host: host.set_scheduler(RX, 0, 0),
            "workloads.threads",
            "should be on CPU 8 at FIFO 50, but is on CPU 8",
        ),
        (lambda host: host.set_affinity(MAIN, {8}), "workloads.placement", "should be on CPUs 0-7, but is on CPU 8"),
        (lambda host: host.set_affinity(MAIN, {16}), "workloads.placement", "may use CPUs 16"),
        (lambda host: host.add_task(MAIN, "other", mask="0", tid=TX), "workloads.missing", "no thread named tx"),
        (
            lambda host: host.add_task(900, "backup", mask="10"),
            "workloads.intruders",
            "backup (pid 900) in / may use CPUs 10",
        ),
        (lambda host: host.add_task(900, "backup", mask="9"), "workloads.intruders", "CPUs 9 of feed"),
        (lambda host: drop_ins.DropInKnob("feed.service").write(host, ""), "workloads.units", "no drop-in"),
        (lambda host: host.put(file.PATH, FEED + "[new]"), "workloads.applied", "new is not placed"),
        (lambda host: host.put(file.PATH, FEED + "cores = 99"), "workloads.file", "line 4: feed needs 99 cores"),
    ],
)
def test_verify_fails_on_each_fault(running, fault, check, words):
    fault(running)
    found = faults(running)
    assert set(found) == {check} and words in found[check].actual


@pytest.mark.parametrize(("mask", "status", "kind"), [("0-31", 3, "pending"), ("10", 1, "failed")])
def test_a_pending_reboot_excuses_an_intruder_unless_it_is_pinned(running, mask, status, kind):
    activate(running, "epyc-lowlatency", "boot_args_add = audit=0")
    assert "workloads.intruders" not in faults(running, 3, "pending")
    running.add_task(900, "backup", mask=mask)
    assert "backup (pid 900)" in faults(running, status, kind)["workloads.intruders"].actual


def test_a_stopped_workload_is_no_fault_and_no_pass(running):
    running.end_process(MAIN)
    running.systemd.add("feed.service", active=False)
    assert {"workloads.placement", "workloads.threads"} <= set(faults(running, 0, "unavailable"))


def test_a_users_unit_of_the_same_name_is_no_member(running):
    running.add_task(900, "rx", mask="0-7", cgroup="/user.slice/user-7.slice/user@7.service/app.slice/feed.service")
    life_cycle.apply(running)
    assert place_of(running, 900) == ("0-7", 0)


def test_advice_on_what_cannot_be_as_asked(running):
    running.add_task(MAIN, "tx", mask="0-7", cgroup="/system.slice/feed.service", tid=503)
    running.add_task(900, "backup", mask="14")
    running.systemd.add("alias.service", active=False, Id="real.service")
    enact(running, FEED.replace("= feed", "= feed absent alias") + "irqs = nvme* typo")
    details = " ".join(faults(running, 0, "advice")["workloads.advice"].details)
    for words in ("2 threads of feed match tx", "absent.service is not", "name real.service", "matches typo"):
        assert words in details
    assert "the kernel manages IRQ 32" in details and "backup (pid 900) in / is pinned to the empty rest" in details
    assert drop_in(running, "alias") is None and "After=" not in drop_in(running, "absent")


def test_a_unit_that_starts_before_tuned_is_never_ordered_after_it(host):
    host.systemd.add("feed.service", active=False, Before="shutdown.target network.target")
    host.systemd.add("network.target", Before="tuned.service")
    assert any("starts before TuneD" in note for note in enact(host, FEED + BATCH).notes)
    assert ("After=" in drop_in(host), "After=" in drop_in(host, "batch")) == (False, True)


def test_three_real_time_threads_and_a_backup_on_one_cpu_get_advice(host):
    host.add_task(800, "sh", mask="20", cpu=20)
    host.add_spinner(801, "alone", 20, policy=0, priority=0)
    assert "tasks.crowding" not in faults(host, 0, "advice")
    for pid in (901, 902, 903):
        host.add_task(pid, "hot", mask="12", cpu=12, policy=os.SCHED_FIFO, priority=50)
    host.add_task(904, "backup", mask="12", cgroup="/system.slice/backup.service")
    host.add_spinner(802, "rival", 20, policy=0, priority=0)
    crowded, busy = faults(host, 0, "advice")["tasks.crowding"].details
    assert (
        crowded.startswith("CPU 12 is shared by hot (pid 901) in / at real-time priority 50")
        and "backup.service" in crowded
    )
    assert "backup.service" not in Scrubber([]).text(crowded)
    assert busy.startswith("CPU 20")


def test_irqs_and_huge_pages_come_and_go_with_the_workload(host):
    activate(host, "epyc-lowlatency", "hugepages = 10")
    host.add_irq(40, "eth1-rx", "3")
    host.add_task(70, "irq/40-eth1-rx", KERNEL, "3")
    enact(host, BATCH + "irqs = eth1*\nhugepages = 8M")
    host.set_affinity(70, {12})  # The kernel makes an IRQ's thread follow it.
    assert (host.irq_cpus(40), host.read(PAGES)) == ({12}, "14")
    assert "--banmod=eth1" in host.read(irqbalance.ENVIRONMENT)
    faults(host, 0)
    host.write("/proc/irq/40/smp_affinity_list", "2")
    assert set(faults(host)) == {"workloads.irqs"}
    life_cycle.apply(host)
    enact(host, BATCH)
    assert (host.irq_cpus(40) <= set(range(8)), host.read(PAGES)) == (True, "10")


def test_pages_that_were_there_before_are_not_the_workloads(host):
    host.write(PAGES, "100")
    for _ in range(2):
        enact(host, BATCH + "hugepages = 8M")
        assert host.read(PAGES) == "104"
    enact(host, BATCH)
    assert host.read(PAGES) == "100"


@pytest.mark.parametrize(("changed_to", "grown", "left"), [(250, 350, 50), (10, 300, 0), (330, 430, 130)])
def test_our_own_pages_never_count_as_someone_elses(host, changed_to, grown, left):
    host.write(PAGES, "100")
    enact(host, BATCH + "hugepages = 200")
    host.write(PAGES, str(changed_to))
    for _ in range(2):
        enact(host, BATCH + "hugepages = 300")
        assert host.read(PAGES) == str(grown)
        faults(host, 0)
    enact(host, BATCH)
    assert host.read(PAGES) == str(left)


def test_a_page_size_that_does_not_fit_costs_a_workload_its_pages_and_not_its_cpus(running):
    enact(running, FEED + "hugepages = 512M")
    running.put("/etc/tuned/epyc-lowlatency-variables.conf", "hugepage_size = 1G")
    start_plugin(active_profile.load(running).options("epyc")["plan"])
    for _ in range(2):
        outcome = life_cycle.apply(running)
        assert "feed goes without its huge pages." in outcome.notes and "line 4" in outcome.failures[0]
        assert place_of(running, RX) == ("8", 50) and "EPYC_CPUS=8,10" in drop_in(running)


def test_with_a_pinned_task_in_every_ccx_a_new_workload_takes_the_cores_beside_one(host):
    for pid, cpu in enumerate((8, 16, 24), 900):
        host.add_spinner(pid, "old", cpu)
    enact(host, FEED)
    assert "EPYC_CPUS=10,12" in drop_in(host)


def test_a_new_workload_avoids_the_cores_on_which_a_moved_one_still_runs(tmp_path, monkeypatch):
    host = boot(tmp_path, monkeypatch, topology=machine(sockets=2, numbering="adjacent"))
    enact(host, "[feed]\nunits = feed\nnode = 0\n")
    start(host, names=(), mask="8,10,12,14")
    for more in ("node = 1", "node = 1\n[new]", "node = 0\n[new]"):
        enact(host, "[feed]\nunits = feed\n" + more)
    assert [min(placed.cpus) for placed in record.read(host)] == [8, 16]


def test_a_new_workload_avoids_pinned_tasks_but_not_its_own_and_names_those_it_cannot(host):
    host.add_spinner(900, "old", 8)
    start(host, mask="16")
    enact(host, FEED + BATCH)
    assert (place_of(host, RX), "CPUAffinity=24,26" in drop_in(host, "batch")) == (("16", 50), True)
    notes = enact(host, FEED + BATCH + "[last]").notes
    assert "The cores of last are in use by the task old (pid 900) on CPUs 8-9." in notes


def test_a_profile_that_isolates_nothing_ignores_the_file_and_says_so(running):
    activate(running, "epyc-hpc")
    reboot(running)
    outcome = life_cycle.apply(running)
    assert (outcome.failures, left_behind(running)) == ([], []) and "is not used" in outcome.notes[0]
    assert "is not used" in faults(running, 0, "advice")["workloads.file"].actual


def test_a_backward_range_in_irq_keep_stops_nothing(host):
    activate(host, "epyc-lowlatency", "irq_keep = mlx5_comp[8-15]*")
    faults(host, 0)


def test_a_workloads_pages_add_to_those_of_the_boot(host):
    pages = PAGES.replace("2048", "1048576")
    for path, text in {pages: "4", pages.replace("nr_", "free_"): "4"}.items():
        host.put(path, text)
    activate(host, "epyc-lowlatency", "hugepages = 4\nhugepage_size = 1G")
    reboot(host)
    enact(host, BATCH + "hugepages = 2G")
    assert host.read(pages) == "6"
    assert {"memory.hugepages", "workloads.hugepages"} <= set(faults(host, 0, "passed"))


def test_a_refused_file_keeps_the_last_good_placement_through_a_reboot(running):
    before = drop_in(running), running.read(record.PATH)
    (failure,) = enact(running, "[feed]\nunts = feed").failures
    assert "line 2: unknown key 'unts'" in failure and "The last good placement stays" in failure
    running.remove(journal.PATH)
    running.put(DEFAULT_IRQ, "ffffffff")
    start(running, pid=600)
    running.end_process(MAIN)
    reboot(running)
    assert (drop_in(running), running.read(record.PATH)) == before
    assert (place_of(running, 601), running.read(DEFAULT_IRQ)) == (("8", 50), "000000ff")


@pytest.mark.parametrize("damage", ["", "{", '{"schema_version": 1, "workloads": [{"name": "feed"}]}'])
def test_a_damaged_record_is_named_and_replaced(running, damage):
    good = running.read(record.PATH)
    running.put(record.PATH, damage)
    assert "workloads.applied" in faults(running)
    assert any(record.PATH in note for note in life_cycle.apply(running).notes)
    assert running.read(record.PATH) == good


def test_with_a_reboot_pending_a_workload_gets_only_cpus_that_are_isolated_now(host):
    activate(host, "epyc-lowlatency", "housekeeping = 0-1")
    start(host)
    others = "".join(f"[w{number}]\nnode = 0\n" for number in range(3))
    assert "feed waits for the reboot: its CPUs are not isolated yet" in enact(host, others + FEED).notes
    assert place_of(host, RX) == ("0-7", 0) and "CPUAffinity" not in drop_in(host) and "After=" in drop_in(host)
    faults(host, 3)
    reboot(host)
    assert place_of(host, RX) == ("2", 50) and "EPYC_CPUS=2,4" in drop_in(host)


@pytest.mark.parametrize(
    ("before", "section"), [("", FEED), (FEED + "ccxs = 1", FEED + "ccxs = 1")], ids=["new", "old"]
)
def test_cores_that_await_the_reboot_keep_no_workload_off_the_rest_of_their_ccx(tmp_path, monkeypatch, before, section):
    host = boot(
        tmp_path, monkeypatch, settings="housekeeping = 0-3", topology=machine(ccxs=1, cores=8, numbering="adjacent")
    )
    start(host, mask="0-3")
    enact(host, before)
    activate(host, "epyc-lowlatency", "housekeeping = 0-1")
    enact(host, section)
    assert place_of(host, RX) == ("4", 50)
    reboot(host)
    assert place_of(host, RX) == ("4", 50) and ("EPYC_CPUS=2," in drop_in(host)) == bool(before)


def test_a_thread_that_cannot_be_pinned_gets_no_real_time_priority(host, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    start(host)
    monkeypatch.setattr(host, "set_affinity", refuse)
    assert "its cpuset does not allow that" in enact(host, FEED).failures[0]
    assert place_of(host, RX) == ("0-7", 0)


def test_pinning_one_units_threads_enacts_no_edit(host):
    enact(host, FEED)
    host.put(file.PATH, BATCH + FEED.replace("fifo50", "fifo9"))
    start(host)
    assert life_cycle.pin_threads(host, "feed.service").failures == []
    assert (place_of(host, RX), drop_in(host, "batch")) == (("8", 50), None)
    with pytest.raises(UserError, match="belongs to no workload"):
        life_cycle.pin_threads(host, "batch.service")


def left_behind(host):
    return [
        path.name
        for folder in ("/etc/systemd", "/var/lib")
        for path in Path(host.path(folder)).rglob("*")
        if "workload" in path.name or path.suffix == ".d"
    ]


def test_stopping_tuned_keeps_the_placement_and_leaving_removes_it_even_in_a_later_boot(running):
    running.apply(None)
    assert (len(left_behind(running)), place_of(running, RX)) == (3, ("8", 50))
    active_profile.forget(running)
    assert len(life_cycle.dry_run(running).changes) == 2 and len(left_behind(running)) == 3
    assert not running.has_journal()
    running.apply(None)
    assert left_behind(running) == []


def test_reset_removes_them_even_with_a_damaged_journal(running):
    running.put(journal.PATH, "{")
    running.systemd.add("tuned.service", active=False)
    life_cycle.reset(running)
    assert left_behind(running) == [] and running.exists(file.PATH)


def test_a_kill_after_any_change_can_be_finished(tmp_path, monkeypatch):
    def run(name, die_after):
        host = boot(tmp_path / name, monkeypatch)
        start(host)
        host.put(file.PATH, FEED + "irqs = eth0-rx-1\nhugepages = 8M")
        host.changes, host.die_after = [], die_after
        try:
            life_cycle.apply(host)
        except Killed:
            life_cycle.apply(host)
        return len(host.changes), (drop_in(host), host.read(record.PATH), place_of(host, RX), host.irq_cpus(31))

    steps, expected = run("whole", None)
    assert steps > 10 and all(run(str(step), step)[1] == expected for step in range(1, steps + 1, 2))


def test_under_kvm_host_a_workload_leaves_the_confined_slice_and_avoids_guests(tmp_path, monkeypatch):
    host = boot(tmp_path, monkeypatch, "epyc-kvm-host")
    host.add_task(900, "CPU 0/KVM", mask="8", cgroup="/machine.slice/machine-qemu\\x2d1\\x2ddb.scope/libvirt/vcpu0")
    enact(host, BATCH)
    assert {"Slice=epyc.slice", "CPUAffinity=16,18"} <= set(drop_in(host, "batch").splitlines())


def test_plan_takes_a_child_profile(host, monkeypatch, capsys):
    def plan(name):
        return main.main(["plan", "--topology", M32_TEXT, "--profile", name]), "".join(capsys.readouterr())

    monkeypatch.setattr(options, "Host", lambda: host)
    for name, parent in {"site": "epyc-kvm-host", "Desk": "site", "plain": "", "orphan": "gone"}.items():
        host.put(f"{SITE_PROFILES}/{name}/tuned.conf", "[main]\n" + (f"include={parent}" if parent else ""))
    status, text = plan("Desk")
    assert (status, "Plan for epyc-kvm-host" in text, "Desk includes epyc-kvm-host" in text) == (0, True, True)
    for name, words in {"plain": "includes no epyc profile", "orphan": "gone", "lowlatncy": "Did you mean"}.items():
        status, text = plan(name)
        assert (status, words in text) == (2, True), text
    assert cpulist.to_text(published.read_plan(host).isolated) == "8-31"
