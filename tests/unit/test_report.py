"""The report: what it leaves out, and planning from it."""

import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from fake_meter import measured
from machines import M32_TEXT, epyc_tune
from planner import lstopo, refused
from tuned_epyc import process
from tuned_epyc.bridge import published
from tuned_epyc.cli.report import status
from tuned_epyc.compare import sources
from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc
from tuned_epyc.measure import peers
from tuned_epyc.message import Argument, ErrorText, Name, as_cgroup, as_names, say
from tuned_epyc.planning import plan, settings, settings_file, stored
from tuned_epyc.reconciler.concerns.masks import MaskKnob
from tuned_epyc.verify import arguments
from tuned_epyc.verify.check import FAILED, Check
from tuned_epyc.verify.report import archive, collect
from tuned_epyc.verify.report.scrub import Scrubber
from tuned_epyc.verify.run import Result

NIC, UUID = "enx0cc47a1b2c3d", "4c4c4544-0042-3510-8052-b4c04f4e3332"
SECRETS = ("trader7", "acme", "0cc47a", "0c:c4", "4c4c4544", "SN998877", "10.20.30", "fe80", "b859", "alice", "vg_")
MACHINE_INFO = f"""<info name="HostName" value="trader7"/>
<info name="DMIProductUUID" value="{UUID}"/>
<info name="DMIBoardSerial" value="SN998877"/>
<info name="LinuxCgroup" value="/acme.slice"/>
<info name="AFutureKey" value="alice"/>
<info name="DMIBoardName" value="H12SSL"/>
"""
DEVICES = f"""<object type="PCIDev" pci_busid="0000:c1:00.0" pci_type="0200 [15b3:1017] [15b3:0007] 00">
<object type="OSDev" name="{NIC}" osdev_type="2"><info name="Address" value="0c:c4:7a:1b:2c:3d"/></object>
<object type="OSDev" name="mlx5_0" osdev_type="3"><info name="NodeGUID" value="b859:9f03:00d4:1a2e"/></object>
</object>
<object type="Misc" subtype="MemoryModule"><info name="SerialNumber" value="SN998877"/></object>
"""
SETTINGS = f"""# alice, for acme
housekeeping = 0-3 ; on trader7
nic = {NIC}
hugepages = node0:64
guests = dedicated
boot_args_add = ip=10.20.30.40::10.20.30.1:255.255.255.0:trader7 rd.lvm.lv=vg_a/root audit=0 nosmt
"""


class Site(Host):
    def run(self, *command):
        answers = {"tuned-adm": "tuned-adm 2.20.0\n", "systemctl": "systemd 252 (252.39-1)\n"}
        return process.Result(0, answers.get(command[0], ""), "")


@pytest.fixture
def xml(tmp_path):
    """The real hwloc's export of a machine that is full of identifying names."""
    head, _, tail = lstopo("pack:1 [numa(memory=68719476736)] l3:4 core:4 pu:2").rpartition("</object>")
    head = head.replace("<info ", MACHINE_INFO + "<info ", 1)
    (tmp_path / "site.xml").write_text(f"{head}{DEVICES}</object>{tail}")
    exported = hwloc.run(str(tmp_path / "site.xml")).out
    assert all(secret in exported for secret in ("trader7", "SN998877", "b859", NIC, UUID))
    return exported


@pytest.fixture
def site(tmp_path, xml, monkeypatch):
    host = Site(str(tmp_path / "root"))
    host.save("/proc/sys/kernel/hostname", "trader7.ny.acme.example\n")
    host.save("/proc/sys/kernel/osrelease", "6.1.0-trader7\n")
    host.save("/etc/tuned/epyc-kvm-host-variables.conf", SETTINGS)
    host.save("/etc/tuned/epyc-hpc-variables.conf", "idle = poll\n")
    chosen = settings.build("epyc-kvm-host", settings_file.parse(SETTINGS, ""))
    made = plan.make(hwloc.from_export(xml, ""), "epyc-kvm-host", chosen)
    published.publish(host, made)
    stray = say("{} (pid 7) in {} may use CPUs 0-31", Name("java"), as_cgroup("/system.slice/acme-feed.service"))
    irq, setter = say("IRQ 9 ({})", Name(f"{NIC}-rx-0")), Name("/etc/sysctl.d/90-Trader7.conf")
    checks = [
        Check("boot.cmdline", FAILED, arguments.listed(made.boot_args), arguments.not_planned(f"root=UUID={UUID}")),
        Check("tasks.strays", FAILED, "none", stray, "", (stray, irq), "alice said so"),
        Check(say("sysctl.{}", Name(f"net.ipv4.conf.{NIC}.rp_filter")), FAILED, "0", say("1, from {}", setter)),
    ]
    monkeypatch.setattr(collect, "verify", lambda _: Result(["trader7-site"], made, checks))
    return host


@pytest.fixture
def saved(tmp_path, site, xml):
    def save(**changes):
        path = tmp_path / "report.tar.gz"
        path.write_bytes(archive.pack({**collect.collect(site, xml, status).members, **changes}))
        return path

    return save


def plan_from(path, *options):
    done = epyc_tune("plan", "--topology", path, "--format", "json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_no_byte_of_the_archive_identifies_the_site(saved):
    plain = gzip.decompress(saved().read_bytes()).decode().lower()
    assert [secret for secret in SECRETS if secret.lower() in plain] == []
    assert all(kept in plain for kept in ("h12ssl", "0000:c1:00.0", "mlx5_0", "audit=0", "/system.slice/removed"))


def test_the_parts_and_versions(site, xml):
    members, problems = collect.collect(site, xml, status)
    assert len(members) == 9
    missing = ["epyc-workloads.conf", "workloads.json", "interrupts.txt", "epyc-tune.log"]
    assert [problem.partition(" is left out: ")[0] for problem in problems] == missing
    assert json.loads(members["report.json"])["problems"] == list(problems)
    versions = json.loads(members["report.json"])["versions"]
    assert (versions["tuned"], versions["systemd"], versions["kernel"]) == ("2.20.0", "252", "6.1.0-removed")
    assert json.loads(members["verify.json"])["checks"][1]["details"][1] == "IRQ 9 (enx-0-rx-0)"
    assert stored.from_json(json.loads(members["plan.json"])).topology.device("enx-0").address == "0000:c1:00.0"


def test_a_measurement_goes_in_without_the_sites_names_and_is_read_back(site, xml, tmp_path):
    topology = hwloc.from_export(xml, "")._replace(devices=())
    found = measured(topology, hostname="trader7", kernel="6.1.0-acme", profile="acme-site")
    members = collect.collect(site, xml, status, (), peers.to_json(found)).members
    assert [secret for secret in SECRETS if secret in members["measurement.json"]] == []
    (tmp_path / "r").write_bytes(archive.pack(members))
    shown = json.loads(epyc_tune("measure", "--load", tmp_path / "r", "--format", "json").stdout)
    assert shown == {
        **peers.to_json(found),
        "hostname": "removed",
        "kernel": "6.1.0-removed",
        "profile": "epyc-kvm-host",
    }
    whats = {fact.topic.what for fact in sources.read(str(tmp_path / "r")).facts}
    assert {"triad bandwidth of CCX 3", "setting hugepages", "check boot.cmdline", "kernel"} <= whats


def test_a_report_gives_the_plan_of_its_machine(site, xml, saved):
    there, here = json.loads(collect.collect(site, xml, status).members["plan.json"]), plan_from(saved())
    assert (here["profile"], here["housekeeping"], here["settings"]["nic"]) == ("epyc-kvm-host", "0-3", "enx-0")
    assert here == {**there, "workloads": [], "topology": {**there["topology"], "irqs": 0}}


def test_a_report_keeps_that_hwloc_complained_but_not_what_it_said(site, xml, saved):
    site.remove(published.PLAN)
    members = collect.collect(site, xml, status, ("trader7 is not valid",)).members
    assert "trader7" not in "".join(members.values())
    for made in (json.loads(members["plan.json"]), plan_from(saved(**members))):
        assert made["topology"]["complaints"] == ["removed"]


def test_a_cpu_list_in_the_kernels_form_survives(site, saved):
    site.save("/etc/tuned/epyc-hpc-variables.conf", "isolated_cores = all,^0-7,^N")
    assert plan_from(saved(), "--profile", "hpc")["isolated"] == "8-30"


def test_options_override_a_report(saved, tmp_path):
    path = saved()
    assert plan_from(path, "--profile", "hpc")["settings"]["idle"] == "poll"
    assert plan_from(path, "--profile", "lowlatency")["housekeeping"] == "0-7"
    changed = plan_from(path, "--set", "isolated_cores=16-31")
    assert (changed["housekeeping"], changed["settings"]["guests"]) == ("0-15", "dedicated")
    assert plan_from(path, "--config", "/dev/null")["settings"]["guests"] == "shared"
    assert "enx-0" in epyc_tune("topology", "--topology", path).stdout


def test_a_host_named_like_a_setting_does_not_damage_it(site, saved):
    site.save("/proc/sys/kernel/hostname", "node0\n")
    site.save("/etc/hostname", "# set by hand\nepyc\n")
    assert plan_from(saved())["hugepages"]["nodes"] == [{"id": 0, "pages": 64}]


def test_broken_settings_are_reported_and_fail_the_same_way_elsewhere(site, xml, saved):
    published.withdraw(site)
    site.save("/etc/tuned/active_profile", "epyc-hpc\n")
    site.save("/etc/tuned/epyc-hpc-variables.conf", "# alice\n\nidel = poll\n")
    members, problems = collect.collect(site, xml, status)
    assert "plan.json" not in members
    assert "unknown setting 'idel'" in problems[0]
    assert "line 3: unknown setting 'idel'" in epyc_tune("plan", "--topology", saved()).stderr


@pytest.mark.parametrize(
    "text, scrubbed",
    [
        (as_names("10.20.30.40, fe80::ec4:7aff:fe1b:2c3d"), "name1, name2"),
        (as_names("2001:db8:0:1:2:3:4:5 0C-C4-7A-1B-2C-3D b859:9f03:00d4:1a2e"), "name1 name2 name3"),
        (as_names("2001:4860:4860::/48 route@2620:119:35::"), "name1/48 name2@name3"),
        (arguments.listed(["root=UUID=1A2B-3C4D", "BOOTIF=01-aa"]), "name1=removed name2=removed"),
        (arguments.listed(["ds=nocloud;s=http://seed/", "serial=123456789"]), "name1=removed name2=removed"),
        (Argument("tsc=10.20.30.40"), "tsc=removed"),
        (Name("/boot/loader/entries/" + "3f" * 16 + "-6.1.conf"), "/boot/loader/entries/name1-6.1.conf"),
        (as_cgroup("/docker/abc"), "/removed"),
        (as_cgroup("/user.slice/user-1000.slice/x.scope"), "/user.slice/removed"),
        (ErrorText("/sys/fs/cgroup/machine.slice/bank.scope: Permission denied"), "removed: Permission denied"),
        (as_names("WEB1 web1.lab.example db.lab.example web10"), "name1 name2 name3.name4 name5"),
        (as_names("enx001122334455 enx001122334466 enx001122334455"), "enx-0 enx-1 enx-0"),
        (as_names("globex name1"), "name1 name2"),
    ],
)
def test_identifiers_go(text, scrubbed):
    assert Scrubber(["web1.lab.example", "(none)"]).show(text) == scrubbed


@pytest.mark.parametrize(
    "text",
    [
        arguments.listed(["isolcpus=managed_irq,domain,4-63,68-127", "tsc=nowatchdog", "hugepagesz=1G"]),
        say("IRQ {} ({}) on CPU {}", 130, as_names("mlx5_comp0@pci:0000:c1:00.0 0000:c1:00.0"), frozenset([5])),
        say("{}, from {}; {}", Name("4000000000"), Name("/etc/sysctl.d/99-x.conf"), FAILED),
        say("{} in {}", MaskKnob("").show("ffffffff,0000000f"), as_cgroup("/init.scope")),
    ],
)
def test_what_debugging_needs_stays(text):
    assert Scrubber(["web1"]).show(text) == text


def test_an_archive_of_release_1_3_0_opens_whole():
    path = Path(__file__).parent / "data/report-1.3.0.tar.gz"
    members = archive.unpack(path.read_bytes(), str(path)).members
    assert set(members) == {"report.json", "topology.xml", "plan.json", "verify.json", "epyc-kvm-host-variables.conf"}
    then, now = json.loads(members["plan.json"]), plan_from(path)
    assert (now["profile"], now["housekeeping"]) == ("epyc-kvm-host", "0-3")
    assert (now["boot_args"], now["hugepages"]) == (then["boot_args"], then["hugepages"])


def test_archives_that_are_not_reports(saved, tmp_path):
    def message(data):
        (tmp_path / "bad").write_bytes(data)
        return refused(topology=tmp_path / "bad")

    good = saved().read_bytes()
    assert "is cut off" in message(good[: len(good) // 2])
    assert "damaged" in message(good[:200] + bytes(50) + good[250:])
    assert "not a report" in message(gzip.compress(lstopo(M32_TEXT).encode()))
    assert "not a report" in message(archive.pack({"report.json": "[]"}))
    assert "newer" in message(archive.pack({"report.json": '{"schema_version": 2}'}))
    assert "limit of 64 MB" in message(gzip.compress(bytes(64 * 2**20 + 1), 1))
    assert "limit of 1 MB" in refused(topology=saved(**{"epyc-lowlatency-variables.conf": "#" * (2**20 + 1)}))


def test_a_link_in_an_archive_is_not_followed(site, xml, tmp_path):
    (tmp_path / "outside.xml").write_text(xml)
    summary = collect.collect(site, xml, status).members["report.json"].encode()
    with tarfile.open(tmp_path / "linked.tar.gz", "w:gz") as tar:
        file, link = tarfile.TarInfo("report.json"), tarfile.TarInfo("topology.xml")
        file.size, link.type, link.linkname = len(summary), tarfile.SYMTYPE, str(tmp_path / "outside.xml")
        tar.addfile(file, io.BytesIO(summary))
        tar.addfile(link)
    assert "not a report" in refused(topology=tmp_path / "linked.tar.gz")


def test_the_command_on_this_machine_never_overwrites(tmp_path):
    (tmp_path / "lstopo-no-graphics").symlink_to(shutil.which("lstopo-no-graphics"))
    path, only_hwloc = tmp_path / "machine.tar.gz", {"PATH": str(tmp_path)}
    assert epyc_tune("report", path, env=only_hwloc).returncode == 0
    first = path.read_bytes()
    with tarfile.open(path) as tar:
        assert {"epyc-report/report.json", "epyc-report/topology.xml", "epyc-report/verify.json"} <= set(tar.getnames())
    assert archive.unpack(first, "").topology.cores == hwloc.load().cores
    again = epyc_tune("report", path, env=only_hwloc)
    assert (again.returncode, "already exists" in again.stderr, path.read_bytes()) == (2, True, first)
    assert "cannot write" in epyc_tune("report", tmp_path / "absent" / "x.tar.gz", env=only_hwloc).stderr
