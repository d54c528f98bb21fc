"""One failed read or write never stops the rest, and what is reported is what the machine holds."""

import contextlib
import errno
import json
import os
from unittest import mock

import pytest

from fake_host import DEFAULT_IRQ, PAGES, RCU, RESERVED, UNBOUND, WATCHDOG, WRITEBACK, busy_host
from machines import M32, plan_for
from tuned_epyc import files
from tuned_epyc.bootloader import boot_record, tuned_variable
from tuned_epyc.bridge import active_profile, hooks, last_good, published
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.process import Result
from tuned_epyc.reconciler import concerns, journal, life_cycle
from tuned_host import GRUB, activate, install, next_boot, pack, reboot, roll_back_for_off, start_plugin, verdict

PLAN = plan_for(M32, hugepages=16, boost="off")
FILES = [
    UNBOUND,
    WRITEBACK,
    DEFAULT_IRQ,
    WATCHDOG,
    PAGES,
    CPU_FOLDER + "/cpufreq/boost",
    "/proc/irq/30/smp_affinity_list",
    "/sys/kernel/debug/sched/fair_server/cpu8/runtime",
]


@pytest.fixture
def host(tmp_path):
    return busy_host(tmp_path)


@pytest.fixture
def tuned(host, monkeypatch):
    """A host that has booted into epyc-lowlatency, and whose TuneD has since died."""
    monkeypatch.setattr(hooks, "Host", lambda: host)
    activate(install(host), "epyc-lowlatency")
    reboot(host)
    host.systemd.add("tuned.service", active=False)
    return host


@contextlib.contextmanager
def failing(host, method, path, number=errno.EBUSY):
    real = getattr(host, method)

    def call(target, *arguments):
        if target == path:
            raise OSError(number, os.strerror(number), path)
        return real(target, *arguments)

    with mock.patch.object(host, method, call):
        yield


def failing_systemctl(host, *words):
    real = host.run
    return mock.patch.object(host, "run", lambda *run: Result(1, "", "no") if set(words) <= set(run) else real(*run))


@contextlib.contextmanager
def full(host, folder):
    """As on a full disk, a file can be made in the folder, but the error comes with no path when it is flushed."""
    real = os.fsync

    def fsync(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(host.path(folder)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with mock.patch.object(os, "fsync", fsync):
        yield


def differing(first, second):
    """The files and the running units in which two states differ."""
    paths = {path for path in {*first[0], *second[0]} if first[0].get(path) != second[0].get(path)}
    return {path.replace("free_hugepages", "nr_hugepages") for path in paths} | (first[1] ^ second[1])


@pytest.mark.parametrize("method", ["read", "write"])
@pytest.mark.parametrize("path", FILES)
def test_apply_changes_everything_but_the_file_that_fails(host, tmp_path_factory, path, method):
    healthy = busy_host(tmp_path_factory.mktemp("healthy"))
    healthy.apply(PLAN)
    with failing(host, method, path):
        (failure,) = host.apply(PLAN).failures
    assert os.strerror(errno.EBUSY) in failure
    assert differing(host.comparable_state(), healthy.comparable_state()) == {path}


@pytest.mark.parametrize("method", ["read", "write"])
@pytest.mark.parametrize("path", FILES)
def test_a_rollback_restores_everything_but_the_file_that_fails_and_can_be_finished_later(host, path, method):
    before = host.state()
    host.apply(PLAN)
    with failing(host, method, path):
        (failure,) = host.apply().failures
    assert os.strerror(errno.EBUSY) in failure
    assert differing(host.state(), before) == {path}
    assert host.apply().failures == []
    assert (host.state(), host.has_journal()) == (before, False)


@pytest.mark.parametrize("path", [UNBOUND, WATCHDOG, PAGES, "/proc/irq/30/smp_affinity_list"])
def test_a_file_that_holds_nonsense_stops_only_its_own_change(host, tmp_path_factory, path):
    healthy = busy_host(tmp_path_factory.mktemp("healthy"))
    healthy.apply(PLAN)
    host.put(path, "what?")
    assert len(host.apply(PLAN).failures) == 1
    assert differing(host.comparable_state(), healthy.comparable_state()) == {path}


def test_an_unreadable_list_of_online_cpus_is_named(host):
    with failing(host, "read", CPU_FOLDER + "/online"), pytest.raises(OSError, match="cpu/online"):
        host.apply(PLAN)


def test_a_unit_that_systemd_cannot_show_does_not_stop_the_rollback(host):
    before = host.state()
    host.apply(PLAN)
    with failing_systemctl(host, "show", "packagekit.service"):
        (failure,) = host.apply().failures
    assert "packagekit.service" in failure
    assert differing(host.state(), before) == {"/run/systemd/system/packagekit.service"}
    host.apply()
    assert host.state() == before


def test_what_an_unreadable_concern_set_stays_and_the_rest_is_restored(host):
    host.apply(PLAN)
    with failing_systemctl(host, "show", "cups.service", "bluetooth.service"):
        (failure,) = host.apply(plan_for(M32, housekeeping="none")).failures
    assert failure.startswith("services: ")
    assert "cups.service" not in host.systemd.running()
    assert (host.read(UNBOUND), host.read(PAGES), host.mask_of(RCU)) == ("ffffffff", "0", "0-31")


@pytest.mark.parametrize("profile", ["lowlatency", "kvm-host"])
def test_each_concern_declares_the_kinds_of_knob_that_it_sets(host, profile):
    host.put(WRITEBACK.replace("cpumask", "numa"), "1")
    plan = plan_for(M32, profile, hugepages=16, boost="off")
    context = concerns.context(host, plan, journal.Journal(host))
    for concern in concerns.FIRST + concerns.REST:
        statements, errors = concern.read(context)
        kinds = {want.knob.kind for statement in statements for want in statement.wants}
        assert (kinds - set(concern.kinds), errors) == (set(), []), concern.name


@pytest.mark.parametrize("path", [UNBOUND, WATCHDOG, "/proc/irq/30/smp_affinity_list"])
@pytest.mark.parametrize("plan", [PLAN, None], ids=["apply", "restore"])
def test_a_write_that_the_kernel_ignores_is_a_failure(host, path, plan):
    host.apply(None if plan else PLAN)
    write, value = host.write, host.read(path)
    host.write = lambda target, text: write(target, value if target == path else text)
    outcome = host.apply(plan)
    (failure,) = outcome.failures
    assert value in failure
    assert [line for line in outcome.changes if line.startswith("IRQ 30" if "irq" in path else path)] == []


def test_a_mask_is_restored_although_the_kernel_drops_its_offline_cpus(host):
    host.add_task(RCU, "rcu_preempt", 0x00200000, "0-63")
    host.apply(PLAN)
    set_affinity = host.set_affinity
    host.set_affinity = lambda tid, cpus: set_affinity(tid, cpus & M32.online)
    assert host.apply().failures == []
    assert not host.has_journal()


def test_a_mask_that_stays_on_a_unit_is_a_failure(host):
    host.apply(PLAN)
    host.systemd._unmask = host.systemd._start = lambda name: None
    assert "masked" in host.apply().failures[0]


@pytest.mark.parametrize(("touched", "reserved"), [(5, 0), (0, 5), (2, 3)])
def test_huge_pages_that_are_in_use_are_reported_and_freed_by_a_later_run(host, touched, reserved):
    host.apply(PLAN)
    host.use_pages(PAGES, touched)
    host.put(RESERVED, str(reserved))
    outcome = host.apply()
    assert f"{PAGES}: 16 -> 5" in outcome.changes
    assert "using 5 pages" in outcome.failures[0]
    host.use_pages(PAGES, 0)
    host.put(RESERVED, "0")
    assert host.apply()[:3:2] == ([f"{PAGES}: 5 -> 0"], [])


def test_nothing_is_changed_that_the_journal_cannot_record(host):
    published.publish(host, PLAN)
    before = host.state()
    with full(host, "/run/tuned-epyc"):
        failures = life_cycle.apply(host).failures
    assert journal.PATH in failures[0]
    assert host.state() == before


def test_a_journal_that_cannot_be_saved_does_not_stop_the_rollback(host):
    before = host.state()
    host.apply(PLAN)
    with full(host, "/run/tuned-epyc"):
        assert journal.PATH in host.apply().failures[0]
    assert host.state() == before


def test_a_file_that_cannot_be_replaced_is_named_and_leaves_no_draft(host):
    with full(host, "/var"), pytest.raises(OSError, match=r"No space left on device: '.*/var/file'"):
        files.replace(host.path("/var/file"), "text")
    assert host.names("/var") == []


@pytest.mark.parametrize("step", ["activate", "deactivate"])
def test_with_var_full_the_plugin_still_starts_the_unit(tuned, step):
    tuned.changes = []
    with full(tuned, "/var/lib"):
        messages = start_plugin(pack(plan_for(M32, "hpc"))) if step == "activate" else roll_back_for_off()
    assert "systemctl restart epyc-tune.service" in tuned.changes
    assert boot_record.PATH in " ".join(messages)


def test_a_dirty_limit_that_cannot_be_restored_does_not_stop_the_other(tuned):
    limits = {"/proc/sys/vm/dirty_ratio": "20", "/proc/sys/vm/dirty_background_ratio": "10"}
    for path in limits:
        tuned.put(path, "0")
    with failing(tuned, "write", "/proc/sys/vm/dirty_ratio"):
        (message,) = hooks.finish_rollback(hooks.Originals("", limits))
    assert "/proc/sys/vm/dirty_ratio" in message
    assert tuned.read("/proc/sys/vm/dirty_background_ratio") == "10"


def is_restored(host):
    return host.read(UNBOUND) == "ffffffff" and "cups.service" in host.systemd.running() and not host.has_journal()


def has_arguments(host):
    return next_boot(host) != ["ro", "quiet"]


@pytest.mark.parametrize("folder", ["/var/lib/tuned-epyc", "/etc/tuned", "/boot"])
def test_with_a_full_disk_reset_does_the_rest_and_can_be_finished_later(tuned, folder):
    with full(tuned, folder):
        outcome = life_cycle.reset(tuned)
    assert outcome.failures
    assert all(folder in failure for failure in outcome.failures)
    assert (is_restored(tuned), has_arguments(tuned)) == (True, folder == "/boot")
    assert ("took the arguments" in str(outcome.changes)) == (folder == "/var/lib/tuned-epyc")
    assert life_cycle.reset(tuned).failures == []
    assert (has_arguments(tuned), tuned_variable.arguments(tuned), active_profile.names(tuned)) == (False, [], [])


def test_reset_reports_a_boot_entry_that_it_cannot_read(tuned):
    with failing(tuned, "read", GRUB, errno.EIO):
        (failure,) = life_cycle.reset(tuned).failures
    assert GRUB in failure
    assert is_restored(tuned)


def test_reset_works_without_tuneds_own_modules(tuned):
    with mock.patch.object(active_profile, "_load", side_effect=ImportError("no tuned")):
        life_cycle.reset(tuned)
    assert (is_restored(tuned), has_arguments(tuned), active_profile.names(tuned)) == (True, False, [])


def test_with_a_damaged_journal_reset_does_the_rest(tuned):
    tuned.put(journal.PATH, "{")
    (failure,) = life_cycle.reset(tuned).failures
    assert f"{journal.PATH} is damaged" in failure
    assert (has_arguments(tuned), tuned.exists(published.PLAN)) == (False, False)


def test_a_refusal_that_cannot_be_saved_is_still_reported(tuned):
    last_good.forget(tuned)
    tuned.put("/etc/tuned/epyc-lowlatency-variables.conf", "idel = poll")
    with failing(tuned, "save", published.REFUSED):
        outcome = tuned.apply()
    assert outcome.changes
    assert "unknown setting 'idel'" in outcome.failures[0]


@pytest.mark.parametrize("command", [life_cycle.reset, life_cycle.apply, life_cycle.dry_run])
def test_an_entry_from_a_later_release_is_reported_and_kept(tuned, command):
    data, later = json.loads(tuned.read(journal.PATH)), {"knob": ["hsmp", "0"], "original": "1", "written": "2"}
    tuned.put(journal.PATH, json.dumps({**data, "entries": [*data["entries"], later]}))
    published.withdraw(tuned)
    outcome = command(tuned)
    assert "hsmp" in outcome.failures[0] and "later release" in outcome.failures[0]
    assert any(line.startswith(UNBOUND) for line in outcome.changes)
    assert later in json.loads(tuned.read(journal.PATH))["entries"]


def damaged(data):
    """Copies of the JSON value, each with one part missing or of another type."""
    yield from (None, 7, "text", [], {}, [[]])
    parts = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for key, part in parts:
        for replacement in [*damaged(part), ...]:
            copy = data.copy()
            copy[key] = replacement
            if replacement is ...:
                del copy[key]
            yield copy


@pytest.mark.parametrize("kind", ["irqbalance", "irq", "mask", "hugepages", "thread-priority", "unit"])
def test_no_damage_to_the_journal_gives_a_traceback(host, kind):
    host.apply(PLAN)
    data = json.loads(host.read(journal.PATH))
    data["entries"] = [entry for entry in data["entries"] if entry["knob"][0] == kind][:1]
    refused = 0
    for text in ["", "[" * 100000, *map(json.dumps, damaged(data))]:
        for command in (life_cycle.dry_run, life_cycle.apply):
            host.put(journal.PATH, text)
            published.publish(host, plan_for(M32, "eda"))
            try:
                command(host)
            except UserError as error:
                assert journal.PATH in error.problem
                refused += 1
    assert refused > 100


def test_verify_names_a_damaged_boot_record_where_it_would_have_needed_it(tuned):
    tuned.put("/proc/cmdline", "ro")
    tuned.put(boot_record.PATH, "{")
    assert f"{boot_record.PATH} is damaged" in verdict(tuned)[1]["boot.cmdline"].fix


def test_a_damaged_boot_record_gets_a_message_and_no_traceback(tuned):
    data, unnoticed = json.loads(tuned.read(boot_record.PATH)), []
    data["arguments"] = data["arguments"][:1]
    for text in ["", "[" * 100000, *map(json.dumps, [{**data, "schema_version": 2}, *damaged(data)])]:
        tuned.put(boot_record.PATH, text)
        if boot_record.PATH not in " ".join(start_plugin(pack(PLAN))):
            unnoticed.append(json.loads(text))
        assert boot_record.is_installed(tuned)
    for record in unnoticed:
        assert {name: type(value) for name, value in record.items()} == {k: type(v) for k, v in data.items()}
        assert (record["schema_version"], {type(word) for word in record["arguments"] + record["earlier"]} - {str}) == (
            1,
            set(),
        )
    tuned.put(boot_record.PATH, "{")
    assert boot_record.PATH in " ".join(life_cycle.reset(tuned).notes)
    assert not has_arguments(tuned)
