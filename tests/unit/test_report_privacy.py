"""Plants private text on a tuned host, and looks for it in the archive that the command writes."""

import json
import re
import tarfile

import pytest

from fake_host import DEFAULT_IRQ, UNBOUND
from machines import M32_TEXT, epyc_tune
from planner import lstopo
from tuned_epyc import process
from tuned_epyc.bridge import last_good, published
from tuned_epyc.cli import report
from tuned_epyc.cli.main import main
from tuned_epyc.planning import profiles, settings, values
from tuned_epyc.process import Result
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.verify import output, run, waivers
from tuned_epyc.verify.report import activity
from tuned_epyc.verify.report.scrub import Scrubber
from tuned_epyc.workloads import file, record
from tuned_host import CLOCK, SITE_PROFILES, THP, activate, boot, load, reboot, write_entry

LOWLATENCY = "epyc-lowlatency"
VERSION = Result(0, "systemd 252\n", "")
SETTINGS = "/etc/tuned/epyc-lowlatency-variables.conf"
# Our own messages have each word of the phrase, and numbers too, so no filter of single words would stop these.
PHRASE, PIN = "kernel reboot memory", "731942"


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = boot(tmp_path / "root", monkeypatch)
    host.tools["systemctl"] = lambda *words: VERSION if words == ("--version",) else host.systemd(*words)
    return host


@pytest.fixture
def members(host, tmp_path, monkeypatch):
    def make():
        monkeypatch.setattr(report, "Host", lambda: host)
        monkeypatch.setattr(report.hwloc, "run", lambda: process.Result(0, xml, ""))
        assert main(["report", str(tmp_path / "report.tar.gz")]) == 0
        with tarfile.open(tmp_path / "report.tar.gz") as tar:
            return {each.name.partition("/")[2]: tar.extractfile(each).read().decode() for each in tar}

    xml = lstopo(M32_TEXT)
    return make


def leaks(found, *planted):
    return [(name, text) for name in found for text in (*planted, PHRASE, PIN) if text.lower() in found[name].lower()]


def checks(found):
    return {check["id"]: check for check in json.loads(found["verify.json"])["checks"]}


def verify_says(host, *planted):
    said = json.dumps(output.to_json(run.verify(host)))
    return all(text in said for text in planted)


def use_child(host, sections):
    host.put(f"{SITE_PROFILES}/globex/tuned.conf", f"[main]\ninclude={LOWLATENCY}\n{sections}")
    activate(host, "globex")


def give_log(host, *messages):
    stamp = {"__REALTIME_TIMESTAMP": "1700000000250000", "_HOSTNAME": "globex1", "_CMDLINE": "globex"}
    lines = "".join(json.dumps({**stamp, "MESSAGE": message}) + "\n" for message in messages)
    host.tools["journalctl"] = lambda *words: Result(0, lines if "--unit=epyc-tune.service" in words else "", "")


@pytest.mark.parametrize("has_drifted", [False, True])
def test_a_child_profiles_values(host, members, has_drifted):
    key, url = "a1b2c3d4-00112233-deadbeef-99887766", "|/usr/bin/curl -T - https://bob:hunter2@dumps.globex.com/"
    planted = {
        "net.ipv4.tcp_fastopen_key": key,
        "kernel.core_pattern": url,
        "kernel.modprobe": PHRASE,
        "net.ipv4.conf.globex0.tag": PIN,
    }
    host.put("/sys/module/nvme/parameters/key", PIN)
    sysctls = "".join(f"{name}={value}\n" for name, value in {**planted, "net.core.busy_poll": "50"}.items())
    use_child(host, f"[sysctl]\n{sysctls}kernel.globex={PIN}\n[sysfs]\n/sys/module/nvme/parameters/key={PIN}")
    host.remove("/proc/sys/kernel/globex")
    if has_drifted:
        for name, value in planted.items():
            host.put("/proc/sys/" + name.replace(".", "/"), value + "1")
        host.put("/sys/module/nvme/parameters/key", PIN + "1")
        host.put("/etc/sysctl.d/90-globex.conf", "kernel.modprobe = other")
    assert verify_says(host, key, url, PHRASE, PIN)
    found = members()
    assert leaks(found, *key.split("-"), "hunter2", "bob", "curl", "globex") == []
    assert checks(found)["sysctl.net.ipv4.tcp_fastopen_key"]["status"] == ("failed" if has_drifted else "passed")
    assert checks(found)["sysctl.net.core.busy_poll"]["actual"] == "50"


@pytest.mark.parametrize(
    "line",
    [
        "api_token = hunter2",
        f"password = {PHRASE}",
        f"key = {PIN}",
        "aHVudGVyMg==",
        f"hunter2 {PHRASE}",
        f"idle = {PHRASE}",
        f"idle = it's {PHRASE}",
        f'boot_args_add = key="{PHRASE} {PIN}"',
        f"housekeeping = {PIN}",
        "trim_services = +user@hunter2.service",
    ],
)
def test_a_refused_setting_with_the_refusal_and_the_log(host, members, line, tmp_path):
    host.put(SETTINGS, "# hunter2\n" + line)
    found = members()  # The last good settings stand in.
    assert (leaks(found, "hunter2", "aHVudGVyMg"), "line 2" in found["verify.json"]) == ([], True)
    (tmp_path / "report.tar.gz").unlink()
    last_good.forget(host)
    published.withdraw(host)
    give_log(host, *life_cycle.apply(host).failures)
    assert "line 2" in host.read(published.REFUSED)
    found = members()
    assert leaks(found, "hunter2", "aHVudGVyMg") == []
    assert all("line 2" in found[name] for name in ("verify.json", "report.json", "epyc-tune.log"))


def test_a_refusal_that_outlasts_its_line(host, members):
    last_good.forget(host)
    load(host, LOWLATENCY, f"idle = hunter2 {PHRASE}")
    published.withdraw(host)
    life_cycle.apply(host)
    load(host, LOWLATENCY, "")
    assert verify_says(host, PHRASE)
    assert leaks(members(), "hunter2") == []


@pytest.mark.parametrize("stage", ["pending", "booted", "withdrawn", "not in the entry"])
def test_kernel_arguments(host, members, stage):
    load(host, LOWLATENCY, f"boot_args_add = swordfish key={PIN} globex.id=7 audit=0\nboot_args_drop = tuna")
    use_child(host, f'[bootloader]\ncmdline_site=marlin motd="hunter2 {PHRASE} {PIN}" tsc="x {PHRASE}" quiet')
    if stage != "pending":
        reboot(host)
    if stage == "withdrawn":
        activate(host, LOWLATENCY, "")
    if stage == "not in the entry":
        write_entry(host, "")
    assert verify_says(host, "swordfish", *([] if stage == "withdrawn" else ["marlin", PHRASE]))
    found = members()
    assert leaks(found, "swordfish", "tuna", "marlin", "hunter2", "globex") == []
    assert all(kept in found["verify.json"] for kept in ("audit=0", "nohz_full=8-31"))


def test_an_edit_of_the_settings_that_is_not_applied(host, members):
    load(host, LOWLATENCY, f"boot_args_add = swordfish {PIN}\nnic = globex0")
    assert verify_says(host, "swordfish", PIN)
    assert leaks(members(), "swordfish", "globex") == []


@pytest.mark.parametrize("cgroup", [f"/system.slice/big globex {PHRASE} {PIN}.service", f"/a, globex' {PHRASE}"])
def test_cgroups_programs_and_guests(host, members, cgroup):
    host.add_task(805, f"pin {PIN}", mask="28", cgroup="/system.slice/a.service")
    host.add_task(800, "initech", cgroup=cgroup)
    host.add_spinner(801, "initech-md", 12, cgroup=cgroup)
    host.add_spinner(802, "initech-gw", 12, policy=0, priority=0, cgroup=cgroup)
    host.add_task(803, "CPU 0/KVM", mask="20", cgroup="/machine.slice/machine-qemu\\x2d1\\x2dhooli.scope")
    host.add_task(804, "sshd", cgroup="/user.slice/user-alice.slice/session-1.scope")
    assert verify_says(host, cgroup, "initech", "alice")
    found = members()
    assert leaks(found, "globex", "initech", "hooli", "alice") == []
    assert "sshd (pid 804, 1 thread) in /user.slice/removed may use CPUs 0-31" in found["verify.json"]
    assert "guest" in [owner["kind"] for owner in json.loads(found["status.json"])["owners"]]


@pytest.mark.parametrize("line", [f"hunter2 {PHRASE}", "globex.check = hunter2"])
def test_waivers(host, members, line):
    host.put(waivers.PATH, line)
    assert leaks(members(), "hunter2", "globex") == []


def test_a_child_profile_that_does_not_parse(host, members):
    host.put(f"{SITE_PROFILES}/globex/tuned.conf", f"key={PIN} hunter2 {PHRASE}\n[main]\ninclude={LOWLATENCY}")
    load(host, "globex")
    assert verify_says(host, "globex", "did not load")
    assert leaks(members(), "hunter2", "globex") == []


def test_a_sites_own_kernel_and_distribution(host, members):
    host.put("/proc/sys/kernel/osrelease", "5.14.0-427.13.1.el9_4.globex.x86_64")
    host.put("/etc/os-release", 'PRETTY_NAME="Rocky Linux 9.4 Globex"')
    versions = json.loads(members()["report.json"])["versions"]
    assert versions["kernel"] == "5.14.0-427.13.1.el9_4.removed.x86_64"
    assert versions["distribution"] == "Rocky Linux 9.4 removed"


def test_workloads_get_one_placeholder_in_every_member_and_still_place(host, members, tmp_path):
    host.systemd.add("globex-gw.service")
    host.add_irq(40, "hooli0-rx-0", "3")
    host.put(
        file.PATH,
        "# hunter2\n[initech]\nunits = globex-gw\nthreads = qq.zz.yy.ww:fifo80 'kernel reboot' rx\nirqs = hooli0-*",
    )
    give_log(host, *life_cycle.apply(host).changes)
    found = members()
    assert leaks(found, "hunter2", "initech", "globex", "hooli", "qq.", "kernel reboot") == []
    (placed,), (real,) = record.parse(found["workloads.json"]), record.read(host)
    assert (placed.cores, list(placed.threads.values())) == (real.cores, list(real.threads.values()))
    assert found["epyc-workloads.conf"].splitlines()[1] == f"[{placed.name}]"
    assert placed.name in [owner["name"] for owner in json.loads(found["status.json"])["owners"]]
    assert placed.workload.units[0] in found["epyc-tune.log"]
    (tmp_path / "copy").write_text(found["epyc-workloads.conf"])
    done = epyc_tune(
        "plan", "--topology", tmp_path / "report.tar.gz", "--workloads", tmp_path / "copy", "--format=json"
    )
    assert json.loads(done.stdout)["workloads"] == json.loads(found["workloads.json"])["workloads"]


def test_pools_templates_containers_users_and_anchors_are_hidden_and_still_place(host, members, tmp_path):
    text = "[initech]\nunits = globex@*\nthreads = hooli-*:x2:fifo5 acme#0\ncontainers = umbrella\nusers = milton\n"
    host.put(file.PATH, text + "[wonka]\nnear = initech")
    give_log(host, *life_cycle.apply(host).changes)
    found = members()
    assert leaks(found, "initech", "globex", "hooli", "acme", "umbrella", "milton", "wonka") == []
    first, second = record.parse(found["workloads.json"])
    assert (list(first.pools.values()), second.workload.near) == ([[8, 10]], first.name)
    copy = file.parse(found["epyc-workloads.conf"], "")[0]
    assert copy._replace(place="", entries=()) == first.workload._replace(place="", entries=())
    assert (len(copy.containers), len(copy.users), copy.units[0][-10:]) == (1, 1, "@*.service")


@pytest.mark.parametrize("line", [f"key = {PIN}", f"cores = {PHRASE}", "near = hunter2", f"[{PHRASE}]", "[hunter2"])
def test_a_refused_workloads_file(host, members, line):
    host.put(file.PATH, f"[globex]\n{line}")
    give_log(host, *life_cycle.apply(host).failures)
    found = members()
    assert leaks(found, "hunter2", "globex") == []
    assert "line 2" in checks(found)["workloads.file"]["actual"]
    assert len(found["epyc-workloads.conf"].splitlines()) == 2


def test_interrupts_keep_their_counts_and_the_kernels_names(host, members):
    host.put(
        "/proc/interrupts",
        """            CPU0       CPU1
   0:         44          0  IR-IO-APIC    2-edge      timer
 130: 1234567890          7  IR-PCI-MSIX-0000:c1:00.0    1-edge      mlx5_comp0@pci:0000:c1:00.0
 131:          0          9  IR-PCI-MSI 101187584-edge      nvme0q5, i40e-enp65s0f0np0-TxRx-3
 132:          5          0  IR-PCI-MSI 524288-edge      globex0-rx-0, enx0cc47a1b2c3d-tx-1
 LOC:        900         12   Local timer interrupts
 ERR:          0""",
    )
    assert re.sub(r"name[0-9]+", "nameN", members()["interrupts.txt"]).splitlines() == [
        "IRQ CPU0 CPU1",
        "0: 44 0 IR-IO-APIC 2-edge timer",
        "130: 1234567890 7 IR-PCI-MSIX-0000:c1:00.0 1-edge mlx5_comp0@pci:0000:c1:00.0",
        "131: 0 9 IR-PCI-MSI 101187584-edge nvme0q5, i40e-enp65s0f0np0-TxRx-3",
        "132: 5 0 IR-PCI-MSI 524288-edge nameN, enx-0-tx-1",
        "LOC: 900 12 Local timer interrupts",
        "ERR: 0",
    ]


def test_the_log_keeps_what_the_unit_and_systemd_say(host, members):
    plan = published.read_plan(host)
    said = [
        "Starting epyc-tune.service - Match IRQs, kernel threads and services to the EPYC plan...",
        *(line for outcome in (host.apply(), host.apply(plan)) for lines in outcome for line in lines),
        "epyc-tune.service: Main process exited, code=exited, status=1/FAILURE",
        "epyc-tune.service: Failed with result 'exit-code'.",
    ]
    assert len(said) > 20
    give_log(host, *said, list(b"hunter2\xff"))
    assert members()["epyc-tune.log"].splitlines() == [f"2023-11-14T22:13:20Z {line}" for line in [*said, "removed"]]


def test_each_part_that_cannot_be_read_is_noted(host, members):
    host.put(record.PATH, "{hunter2")
    host.put(file.PATH, "\0")
    host.tools["journalctl"] = lambda *_: Result(0, "hunter2\n", "")
    found = members()
    missing = {problem.partition(" is left out: ")[0] for problem in json.loads(found["report.json"])["problems"]}
    assert missing == {"epyc-workloads.conf", "workloads.json", "status.json", "interrupts.txt", "epyc-tune.log"}
    assert missing.isdisjoint(found) and leaks(found, "hunter2") == []


@pytest.mark.parametrize("profile", profiles.DEFAULTS)
def test_a_host_with_no_names_of_its_own_loses_no_finding(tmp_path, monkeypatch, profile):
    host = boot(tmp_path, monkeypatch, profile, "hugepages = 10")
    healthy = run.verify(host)
    for path, value in {UNBOUND: "ffff0000", DEFAULT_IRQ: "ffff0000", CLOCK: "hpet", THP: "[madvise]"}.items():
        host.put(path, value)
    host.put("/proc/cmdline", "ro nohz=off isolcpus=3 iommu=nopt")
    write_entry(host, "")
    for result in (healthy, run.verify(host)):
        kept = activity.verdict(result, Scrubber([]))["checks"]
        pairs = (pair for a, b in zip(output.to_json(result)["checks"], kept) for pair in zip(a.values(), b.values()))
        assert [(said, shown) for said, shown in pairs if said != shown] == []


def test_every_setting_is_known_by_name_and_default():
    for profile in profiles.DEFAULTS:
        lines = [f"{key} = {text}" for key, text in settings.to_text(settings.build(profile)).items()]
        assert [Scrubber([]).text(line) for line in lines] == lines


def test_names_that_differ_only_in_an_address_stay_apart(host, members, tmp_path):
    host.put(file.PATH, "[a]\nunits = feed@233.252.0.1\n[b]\nunits = feed@233.252.0.2")
    found = members()
    assert leaks(found, "233.252", "feed@") == []
    (tmp_path / "copy").write_text(found["epyc-workloads.conf"])
    done = epyc_tune("plan", "--topology", tmp_path / "report.tar.gz", "--workloads", tmp_path / "copy")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "line",
    [
        *(f"housekeeping = {policy}" for policy in values.POLICIES),
        *("idle = poll", "isolation = dynamic", "guests = dedicated", "sev = sev-es", "sev = snp", "power_limit = max"),
        *("boost_limit = housekeeping:2000, isolated:3700", "trim_services = strict -cups", "hugepage_size = 1G"),
        *("load_balance = false", "nic_queues = housekeeping"),
    ],
)
def test_every_choice_of_a_setting_is_public(line):
    assert Scrubber([]).is_public(line)


def test_a_plans_warnings_have_placeholders_for_names(host, members):
    activate(host, LOWLATENCY, "boot_args_drop = tuna")
    made = json.loads(members()["plan.json"])
    assert any(f"boot_args_drop names {made['settings']['boot_args_drop']}," in line for line in made["warnings"])
    assert "tuna" not in json.dumps(made)


def test_a_line_of_the_log_with_an_unknown_word_goes_whole(host, members):
    give_log(host, f"the plan is globex {PIN}", f"cannot set {PIN}: Device or resource busy")
    lines = [line.partition(" ")[2] for line in members()["epyc-tune.log"].splitlines()]
    assert lines == ["removed", "removed: Device or resource busy"]
