"""Verify judges what really runs, and accepts every child profile in the manual.

The tests share three boots, so their order matters."""

import re
from pathlib import Path

import pytest

import steps
from steps import HOUSEKEEPING, ISOLATED, activate, failed, out, verify

PROFILE = "epyc-lowlatency"
DOCS = Path(__file__).resolve().parents[2] / "docs"
PPD = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/bin/sh -c 'tuned-adm profile balanced'\n"


def examples():
    """The name and the text of each child profile in the manual."""
    for page in sorted(DOCS.rglob("*.md")):
        text = page.read_text()
        for number, block in enumerate(re.findall(r"^```ini\n(.*?)^```", text, re.MULTILINE | re.DOTALL)):
            if "include=epyc-" in block:
                yield f"example-{page.stem}-{number}", block
        for body, name in re.findall(r"printf '(.*include=epyc-.*)' \| sudo tee \S*/(\S+)/tuned.conf", text):
            yield name, body.replace("\\n", "\n")


EXAMPLES = dict(examples())
OF_LOWLATENCY = [name for name, text in EXAMPLES.items() if f"include={PROFILE}" in text]


@pytest.fixture(scope="module")
def nic(guest):
    """The name and the PCI address of the guest's NIC."""
    name = Path(out(guest, "ls -d /sys/class/net/e*")).name
    return name, out(guest, f"ethtool -i {name} | sed -n 's/^bus-info: //p'")


@pytest.fixture(scope="module", autouse=True)
def installed(guest, nic):
    guest.install_ours()
    steps.configure_lowlatency(guest, f"housekeeping = {HOUSEKEEPING}\nnic = {nic[1]}\n")


@pytest.fixture(scope="module")
def tuned(guest):
    activate(guest, PROFILE)
    guest.reboot()
    verify(guest, 0)
    return guest


def try_example(guest, nic, name, status):
    text = EXAMPLES[name].replace("eth0", nic[0])
    guest.write(f"{steps.site_profiles(guest)}/{name}/tuned.conf", text)
    activate(guest, name)
    checks = verify(guest, status)
    assert checks["profile.active"]["actual"] == name
    ids = [f"sysctl.{key}" for key in re.findall(r"^((?:kernel|net|vm)\.[\w.]+)=", text, re.MULTILINE)]
    ids += ["sysfs" + path.replace("/", ".") for path in re.findall(r"^/sys(/[^=]+)=", text, re.MULTILINE)]
    assert {check_id: checks[check_id]["status"] for check_id in ids} == dict.fromkeys(ids, "passed")
    return checks


def boot_with(guest, words):
    """Puts the words before our arguments, in place of those from an earlier call."""
    guest.run(rf"""sed -i 's/^\(GRUB_CMDLINE_LINUX_DEFAULT="quiet\)[^"]*"/\1 {words}"/' /etc/default/grub""")
    guest.run("update-grub", timeout=300)
    guest.reboot()
    assert f" quiet {words} " in out(guest, "cat /proc/cmdline")


def allow(guest, unit, cpus):
    guest.run(f"systemctl set-property --runtime {unit} AllowedCPUs={cpus}")
    steps.wait_for(guest, f"grep -qx {cpus} /sys/fs/cgroup/{unit}/cpuset.cpus.effective")


def test_the_examples_are_found():
    assert "epyc-eda" in EXAMPLES
    assert any("rps_cpus" in EXAMPLES[name] for name in OF_LOWLATENCY)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in OF_LOWLATENCY])
def test_an_example_of_another_profile_lacks_at_most_its_boot_arguments(guest, nic, name):
    checks = try_example(guest, nic, name, 0 if "include=epyc-eda" in EXAMPLES[name] else 3)
    assert {check_id for check_id, check in checks.items() if check["status"] == "pending"} <= {"boot.cmdline"}


def test_a_pending_reboot_is_a_few_lines(guest):
    activate(guest, PROFILE)
    done = guest.run("epyc-verify", check=False)
    assert done.returncode == 3, done.stdout
    assert len(done.stdout.splitlines()) <= 24, done.stdout
    assert len(done.stdout[done.stdout.index("\npending ") :].strip().splitlines()) <= 5, done.stdout


def test_on_a_healthy_host_the_tick_and_the_nic_are_seen(tuned):
    checks = verify(tuned, 0)
    assert (checks["kernel.nohz_full"]["status"], checks["irq.nic"]["status"]) == ("passed", "passed")
    assert len(out(tuned, "epyc-verify").splitlines()) <= 24


@pytest.mark.parametrize("name", OF_LOWLATENCY)
def test_an_example_of_lowlatency_verifies(tuned, nic, name):
    try:
        try_example(tuned, nic, name, 0)
    finally:
        activate(tuned, PROFILE)


def test_tuned_ppd_cannot_start_under_our_profile_and_is_named_if_it_ran_before(tuned):
    # Debian 12 has no tuned-ppd.
    tuned.write("/usr/lib/systemd/system/tuned-ppd.service", PPD)
    try:
        tuned.run("systemctl daemon-reload && systemctl start tuned-ppd")
        assert "services.ppd" not in verify(tuned, 0)
        tuned.run("tuned-adm off && systemctl start tuned-ppd")
        assert "systemctl stop tuned-ppd" in verify(tuned, 1)["profile.active"]["fix"]
        assert "tuned-ppd" in activate(tuned, PROFILE)
        assert verify(tuned, 0)["services.ppd"]["status"] == "advice"
    finally:
        tuned.run("systemctl stop tuned-ppd")
        activate(tuned, PROFILE)
    assert "services.ppd" not in verify(tuned, 0)


@pytest.mark.parametrize("name", ["systemd", "systemd-journal"])
def test_a_daemon_of_the_system_on_an_isolated_cpu_fails(tuned, name):
    pid = out(tuned, f"pgrep -ox {name}")
    tuned.run(f"taskset -apc 5 {pid}")
    try:
        checks = verify(tuned, 1)
    finally:
        tuned.run(f"taskset -apc {HOUSEKEEPING} {pid}")
    assert failed(checks) == {"tasks.strays"}
    assert checks["tasks.strays"]["actual"].startswith(f"{name} (pid {pid})")
    verify(tuned, 0)


def test_a_service_that_is_pinned_on_purpose_passes(tuned):
    pid = steps.start(tuned, "workload", "sleep infinity", "-p CPUAffinity=5")
    try:
        assert steps.affinity(tuned, pid) == "5"
        assert verify(tuned, 0)["tasks.strays"]["status"] == "passed"
    finally:
        tuned.run("systemctl stop workload")


def test_all_of_system_slice_on_isolated_cpus_fails(tuned):
    # Linux 6.1 widens every other task to all CPUs when the first cpuset appears, so confine those tasks first.
    for unit in ("init.scope", "user.slice"):
        allow(tuned, unit, HOUSEKEEPING)
    try:
        allow(tuned, "system.slice", ISOLATED)
        details = verify(tuned, 1)["tasks.strays"]["details"]
    finally:
        allow(tuned, "system.slice", HOUSEKEEPING)
    assert details[0] == f"all of system.slice is confined to isolated CPUs {ISOLATED}"
    verify(tuned, 0)


@pytest.fixture(scope="module")
def ticking(tuned):
    """The checks after a boot with the tick on every CPU, and with legacy interrupts."""
    boot_with(tuned, "nohz=off pci=nomsi")
    return verify(tuned, 1)


def test_with_nohz_off_no_cpu_is_tickless_although_the_kernel_lists_them(guest, ticking):
    assert out(guest, "cat /sys/devices/system/cpu/nohz_full") == ISOLATED
    assert failed(ticking) == {"boot.entry", "boot.cmdline", "kernel.nohz_full"}
    assert "tickless mode is off" in ticking["kernel.nohz_full"]["actual"]
    assert "nohz=off undoes" in ticking["boot.cmdline"]["actual"]


def test_the_legacy_interrupt_of_a_nic_is_found(guest, nic, ticking):
    # Linux 6.1 leaves an empty msi_irqs folder after a driver has tried MSI in vain.
    assert out(guest, f"find /sys/bus/pci/devices/{nic[1]}/ -path '*/msi_irqs/*'") == ""
    assert ticking["irq.nic"]["status"] == "passed"
    assert " has 1 IRQ on CPUs " in ticking["irq.nic"]["details"][0]


def test_arguments_after_two_dashes_fail(tuned):
    boot_with(tuned, "--")
    checks = verify(tuned, 1)
    assert failed(checks) >= {"boot.entry", "boot.cmdline", "kernel.nohz_full", "kernel.rcu_nocbs", "kernel.domains"}
    for check_id in ("boot.entry", "boot.cmdline"):
        assert f"nohz_full={ISOLATED} comes after --" in checks[check_id]["actual"]
    # systemd reads its own argument wherever it stands.
    assert steps.affinity(tuned, 1) == HOUSEKEEPING
    assert "systemd.cpu_affinity" not in checks["boot.cmdline"]["actual"]
