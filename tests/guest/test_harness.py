"""The guest is the machine that the other tests assume, and the harness can drive it."""

import re
import time
import warnings
from types import SimpleNamespace

import pytest

import harness
from harness import emulator_faults


def lines(guest, command):
    return guest.run(command).stdout.splitlines()


def assert_is_the_emulated_epyc(guest):
    caches = set(lines(guest, "cat /sys/devices/system/cpu/cpu*/cache/index3/shared_cpu_list"))
    siblings = set(lines(guest, "cat /sys/devices/system/cpu/cpu*/topology/thread_siblings_list"))
    assert caches == {"0-3", "4-7", "8-11", "12-15"}
    assert siblings == {f"{cpu}-{cpu + 1}" for cpu in range(0, 16, 2)}
    assert lines(guest, "cat /sys/devices/system/node/node*/cpulist") == ["0-7", "8-15"]
    assert lines(guest, "cat /sys/devices/system/clocksource/clocksource0/current_clocksource") == ["tsc"]


def test_topology_and_clock_source(guest):
    assert_is_the_emulated_epyc(guest)


def test_the_release_runs_its_real_services(guest):
    assert lines(guest, ". /etc/os-release; echo $VERSION_ID") == [guest.release]
    assert lines(guest, "systemctl is-active tuned irqbalance avahi-daemon cron") == ["active"] * 4
    assert lines(guest, "systemctl --failed --no-legend") == []
    assert "/user.slice/" in guest.run("cat /proc/self/cgroup").stdout
    assert "cpu-partitioning" in guest.run("tuned-adm list").stdout


def test_a_failed_or_slow_command_shows_its_output(guest):
    assert guest.run("exit 3", check=False).returncode == 3
    with pytest.raises(harness.GuestError, match=r"exited 3\n--- stdout\none\s+--- stderr\ntwo"):
        guest.run("echo one; echo two >&2; exit 3")
    with pytest.raises(harness.GuestError, match=r"still running after 3 s\n--- stdout\nbegun"):
        guest.run("echo begun; sleep 20", timeout=3)


def test_files_arrive_with_their_mode(guest, tmp_path):
    script = tmp_path / "script"
    script.write_text("#!/bin/sh\necho ran\n")
    script.chmod(0o755)
    guest.put(script, "/root/a b/file")
    guest.put(tmp_path, "/root/folder")
    assert lines(guest, "'/root/a b/file' && /root/folder/script") == ["ran", "ran"]


def test_packages_install_with_their_dependencies(guest):
    guest.install_packages([harness.download(guest.release, "jq"), "hello"])
    assert lines(guest, "hello | jq -R length") == ["13"]


def test_rollback_restores_disk_and_memory(guest):
    guest.checkpoint()
    guest.run("touch /root/on-disk /run/in-memory && sync")
    guest.rollback()
    guest.run("test ! -e /root/on-disk && test ! -e /run/in-memory")


def test_a_reboot_takes_its_arguments_from_grub(guest):
    guest.run("sed -i 's/ quiet/ quiet nohz_full=4-7/' /boot/grub/grub.cfg")
    guest.reboot()
    assert lines(guest, "cat /sys/devices/system/cpu/nohz_full") == ["4-7"]
    assert_is_the_emulated_epyc(guest)


@pytest.mark.parametrize(
    ("trap", "modules", "stale"), [("int3", "", True), ("int3", " ext4", False), ("invalid opcode", "", False)]
)
def test_only_a_breakpoint_before_any_module_counts_as_stale_code(trap, modules, stale):
    console = f"[ 2.28] Oops: {trap}: 0000 [#1] SMP\n[ 2.28]  </TASK>\n[ 2.28] Modules linked in:{modules}\n"
    assert bool(emulator_faults.STALE_CODE.search(console)) == stale


@pytest.mark.parametrize(
    ("flags", "halted", "in_service", "late", "fault"),
    [
        ("212", 1, "236", None, "left CPU 1 idle inside an interrupt"),
        ("212", 1, "(none)", 1, "left CPU 1 idle with a timer overdue"),
        ("212", 1, "(none)", 12, None),
        ("212", 0, "236", 1, None),
        ("012", 1, "236", 1, None),
    ],
)
def test_only_an_idle_cpu_puts_the_blame_on_the_emulator(flags, halted, in_service, late, fault):
    answers = {
        "info registers": f"RIP=ffffffffa624e8cb RFL=00000{flags} [----A--] CPL=0 II=0 A20=1 SMM=0 HLT={halted}\r\n",
        "info lapic": f"\r\nISR\t {in_service} \r\nIRR\t 236 \r\n",
    }
    qemu = SimpleNamespace(is_alive=lambda: True, qmp=lambda _: [{"cpu-index": 1}], ask=lambda line, _: answers[line])
    assert emulator_faults.find(f"{emulator_faults.LATE_TIMER}{late} timer-softirq=8", qemu) == fault


def pause_while_idle(qemu, cpu):
    """The real fault leaves a CPU idle for good. A sound guest keeps all CPUs busy at times, as when modules load."""
    deadline = time.monotonic() + 120
    while True:
        qemu.qmp("stop")
        if emulator_faults.is_idle(qemu.ask("info registers", cpu)):
            return
        qemu.qmp("cont")
        assert time.monotonic() < deadline, f"CPU {cpu} was never idle"
        time.sleep(0.1)


@pytest.fixture
def one_cpu(guest):
    """The emulator's real faults are races between CPUs. With one CPU, a test meets only the fault that it stages."""
    guest.rollback("booted")
    guest.run("sed -i 's/ quiet/ quiet nr_cpus=1/' /boot/grub/grub.cfg")


@pytest.mark.usefixtures("one_cpu")
def test_a_boot_that_the_emulator_broke_runs_again_from_the_same_disk(guest, monkeypatch):
    wait = guest._wait_for_boot

    # The real fault is a race, so the kernel is made to print its words.
    def spoil_once(start, timeout):
        monkeypatch.undo()
        wait(start, timeout)
        assert emulator_faults.find("", guest._qemu) is None
        guest.run("touch /root/spoilt; sync")
        words = f"{emulator_faults.LATE_TIMER}0 "
        guest.run(f"echo '<3>{words}' >/dev/kmsg")
        guest._qemu.wait_for_console(words, start, timeout)
        pause_while_idle(guest._qemu, 0)
        guest._qemu.wait_for_console("never shown", start, 1)

    monkeypatch.setattr(guest, "_wait_for_boot", spoil_once)
    guest.run("touch /root/before")
    with pytest.warns(UserWarning, match="(?s)CPU 0 idle with a timer overdue.*Possible timer"):
        guest.reboot()
    guest.run("test -e /root/before && test ! -e /root/spoilt")
    assert lines(guest, "cat /sys/devices/system/cpu/online") == ["0"]


@pytest.mark.usefixtures("one_cpu")
def test_a_boot_that_ends_with_a_cpu_inside_an_interrupt_runs_again(guest, monkeypatch):
    wait, ask, restart = guest._wait_for_boot, guest._qemu.ask, guest._qemu.restart_from_kept_disk

    # The real fault is a race, so the monitor is made to report it.
    def spoil(start, timeout):
        wait(start, timeout)
        guest.run("touch /root/spoilt; sync")
        pause_while_idle(guest._qemu, 0)
        stuck = {("info lapic", 0): "ISR\t 236"}
        monkeypatch.setattr(guest._qemu, "ask", lambda line, cpu: stuck.get((line, cpu)) or ask(line, cpu))

    monkeypatch.setattr(guest, "_wait_for_boot", spoil)
    monkeypatch.setattr(guest._qemu, "restart_from_kept_disk", lambda: (monkeypatch.undo(), restart()))
    with pytest.warns(UserWarning, match="CPU 0 idle inside an interrupt"):
        guest.reboot()
    guest.run("test ! -e /root/spoilt")


@pytest.mark.usefixtures("one_cpu")
def test_a_panic_fails_the_reboot_and_only_the_emulators_own_gets_more_tries(guest, monkeypatch, recwarn):
    warnings.simplefilter("ignore", ResourceWarning)
    guest.run("sed -i '/^\\s*initrd/d' /boot/grub/grub.cfg")
    guest.checkpoint()
    with pytest.raises(harness.GuestError, match=r"(?s)the kernel panicked.*Unable to mount root"):
        guest.reboot()
    assert not recwarn

    monkeypatch.setattr(emulator_faults, "STALE_CODE", re.compile("Unable to mount root"))
    guest.rollback()
    warnings.simplefilter("always", UserWarning)
    with pytest.raises(harness.GuestError, match=r"(?s)the emulator ran stale code.*Unable to mount root"):
        guest.reboot()
    assert [str(warning.message).split(":")[0] for warning in recwarn] == ["the emulator ran stale code"] * 2
