"""Writing, reading, finding and retuning the guests of Proxmox."""

import json
import re

import pytest

from machines import EPYC_7702_TEXT, M32, machine
from test_vm_libvirt import vm
from test_vm_placement import place
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import proxmox_guests, stored
from tuned_epyc.machine.model import Device
from tuned_epyc.units import GIB, MIB
from tuned_epyc.vm.formats import proxmox

PAGES = ("--set", "hugepages=32G", "--set", "hugepage_size=1G")
HOST = "pack:1 [numa(memory=68719476736)] l3:4 core:4 pu:2"
MANY_NODES = "pack:2 l3:8 [numa(memory=17179869184)] core:2 pu:2"
TWO_SOCKETS = machine(sockets=2)
CARDS = TWO_SOCKETS._replace(
    devices=tuple(Device(f"0000:c1:00.{function}", "gpu", (), TWO_SOCKETS.sockets[1]) for function in (0, 1))
)
PLAIN = "cores: 4\ncpu: host\nmemory: 4096\n"
SECTIONS = """
[PENDING]
onboot: 1

[special:cloudinit]
name: render

[before-upgrade]
#Taken by hand
affinity: 0-3
cores: 2
numa1: cpus=1,memory=512
"""
RENDER = f"""#Renders for the 3D team%3A ask first
balloon: 2048
cores: 8
cpu: host,flags=+aes;+pdpe1gb
hostpci0: 0000:c1:00,pcie=1
machine: q35
memory: current=16384
name: render
net0: virtio=BC:24:11:00:00:01,bridge=vmbr0,queues=8
{SECTIONS}"""


def settings(text):
    return dict(re.findall(r"^([a-z][\w-]*): (.*)$", text.partition("\n[")[0], re.MULTILINE))


def parse(text):
    return proxmox_guests.parse(text, "/copy/200.conf", CARDS)


@pytest.fixture
def retune(tmp_path):
    def run(text, *arguments, status=0):
        (tmp_path / "200.conf").write_bytes(text.encode())
        return vm("--domain", tmp_path / "200.conf", *arguments, host=HOST, status=status)

    return run


def test_a_guest_over_two_sockets():
    size = ("--vcpus", 240, "--memory", "200G", "--set", "hugepages=200G", "--set", "hugepage_size=1G")
    done = vm(*size, "--format", "proxmox", host=EPYC_7702_TEXT)
    assert settings(done.stdout) == {
        "affinity": "4-63,68-127,132-191,196-255",
        "cpu": "host",
        "sockets": "2",
        "cores": "120",
        "memory": "204800",
        "balloon": "0",
        "numa": "1",
        "numa0": "cpus=0-119,hostnodes=0,memory=102400,policy=bind",
        "numa1": "cpus=120-239,hostnodes=1,memory=102400,policy=bind",
        "hugepages": "1024",
        "keephugepages": "1",
    }
    assert "cannot pin a vCPU to the node" in done.stderr


def test_eight_cells_are_the_most():
    size = ("--memory", "8G", "--format", "proxmox", "--set", "housekeeping=none")
    eight = settings(vm("--vcpus", 32, *size, host=MANY_NODES).stdout)
    assert ("numa7" in eight, eight["sockets"]) == (True, "1")
    assert "only numa0 to numa7" in vm("--vcpus", 36, *size, host=MANY_NODES, status=2).stderr


@pytest.mark.parametrize(("node", "page", "status"), [(9, "2M", 0), (10, "2M", 2), (10, "4K", 0)])
def test_huge_pages_come_only_from_nodes_of_one_digit(node, page, status):
    wanted = ("--vcpus", 2, "--memory", "1G", "--node", node, "--page-size", page, "--format", "proxmox")
    done = vm(*wanted, host=MANY_NODES, status=status)
    assert "--node 0-9" in done.stderr if status else f"hostnodes={node}," in done.stdout


def test_idle_siblings_are_not_in_the_affinity():
    done = vm("--vcpus", 4, "--memory", "1G", "--threads", 1, "--realtime", "--format", "proxmox", host=HOST)
    assert settings(done.stdout)["affinity"] == "8,10,12,14"
    assert "not real-time" in done.stderr


@pytest.mark.parametrize("name", ["a\nargs: -S", "a\rargs: -S", "a%0Aargs: -S"])
def test_a_name_stays_in_its_comment(name):
    lines = proxmox.config(place(M32, "vcpus=2,memory=1G")[0]._replace(name=name)).splitlines()
    assert re.fullmatch("# Guest a( |%250A)args: -S", lines[0])


def test_wishes_read_back_after_proxmox_has_rewritten_the_notes():
    wanted = ("--vcpus", 2, "--memory", "1G", "--mode", "shared", "--node", 0, "--sev", "sev-es")
    text = vm(*wanted, "--format", "proxmox", host=HOST).stdout
    rewritten = text.replace("tuned-epyc:", "tuned-epyc%3A")
    assert rewritten != text
    for wishes in (parse(text).wishes, parse(rewritten).wishes):
        assert (wishes.mode, wishes.node, wishes.sev) == ("shared", {0}, "sev-es")


def test_defaults():
    guest = parse("name: db\n")
    assert (guest.name, guest.memory, guest.allowed, guest.page_bytes) == ("200", 512 * MIB, (frozenset(),), None)


def test_only_the_main_section_and_pending_changes_count():
    guest = parse(RENDER.replace("\n", "\r\n"))
    assert (guest.allowed, guest.memory) == ((frozenset(),) * 8, 16 * GIB)
    guest = parse("affinity: 8-9\ncores: 1\ncores: 2\n[PENDING]\nsockets: 3\ndelete: net0,!affinity\n")
    assert guest.allowed == (frozenset(),) * 6


def test_cells():
    cells = "numa0: cpus=0;2,hostnodes=0;2-3,memory=1024,policy=bind\nnuma1: cpus=1;3,memory=1024\n"
    text = f"smp: 2\ncores: 2\nvcpus: 1\nmemory: 2048\n{cells}"
    assert [bank[:3] for bank in parse(text + "numa: 1\n").banks] == [({0, 2}, GIB, {0, 2, 3}), ({1, 3}, GIB, set())]
    assert [bank[:3] for bank in parse(text).banks] == [({0, 1, 2, 3}, 2 * GIB, set())]


@pytest.mark.parametrize(
    ("size", "memory", "page"), [("any", 2048, GIB), ("any", 2050, 2 * MIB), (2, 2048, 2 * MIB), (1024, 2048, GIB)]
)
def test_huge_pages(size, memory, page):
    assert parse(f"hugepages: {size}\nmemory: {memory}\nnuma: 1\n").page_bytes == page


@pytest.mark.parametrize(
    ("value", "devices"),
    [
        ("c1:00,pcie=1", "0000:c1:00.0 0000:c1:00.1"),
        ("pcie=1,host=0000:c1:00.1;0001:02:00.3", "0000:c1:00.1 0001:02:00.3"),
        ("41:00", "0000:41:00.0"),
        ("mapping=gpu,pcie=1", ""),
        ("c1:00.0,mdev=nvidia-63", ""),
    ],
)
def test_devices(value, devices):
    assert list(parse(f"hostpci3: {value}\n").devices) == devices.split()


@pytest.mark.parametrize(
    "line",
    [
        "cores 4",
        "cores: 0",
        "cores: 16000\nsockets: 16000",
        "sockets: many",
        "memory: 4G",
        "affinity: 9-8",
        "numa0: cpus=0",
        "numa0: cpus=x,memory=512",
        "hugepages: 4",
        "hostpci0: pcie=1",
        "amd-sev: type=tdx",
        "template: 1",
        "# tuned-epyc%3A mode=fast",
    ],
)
def test_bad_input_names_the_file_and_line(line):
    with pytest.raises(UserError, match=r"^/copy/200\.conf, line 2: "):
        parse(f"numa: 1\n{line}\n")


def test_the_guests_of_a_node(tmp_path):
    host = Host(str(tmp_path))
    assert (stored.is_proxmox_node(host), stored.proxmox_guests(host, M32)) == (False, ([], ()))
    host.save("/usr/sbin/qm", "")
    domains, (warning,) = stored.proxmox_guests(host, M32)
    assert (domains, "pve-cluster" in warning) == ([], True)
    moving = "name: db\naffinity: 8-9\n[PENDING]\naffinity: 10-11\n"
    files = {"100.conf": moving, "101.conf": moving, "102.conf": "template: 1\n", "103.conf": "cores: x\n"}
    for name, text in {**files, "100.conf.tmp.7": moving}.items():
        host.save(f"/etc/pve/qemu-server/{name}", text)
    for vmid in (100, 101):
        host.save(f"/run/qemu-server/{vmid}.pid", "77\n")
    host.save("/proc/77/cmdline", "/usr/bin/kvm\0-pidfile\0/var/run/qemu-server/100.pid\0")
    domains, warnings = stored.proxmox_guests(host, M32)
    guests = [(guest.name, cpulist.to_text(guest.cpus), guest.running) for guest in domains]
    assert guests == [("100", "8-9", True), ("100", "10-11", False), ("101", "10-11", False)]
    assert len(warnings) == 1
    assert "103.conf, line 1" in warnings[0]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_retune_only_adds_to_this_guest(ending):
    guest = place(CARDS, "vcpus=8,memory=16G,device=c1:00.0")[0]
    added = "affinity: 20-23,52-55\nsockets: 1\nnuma: 1\nnuma0: cpus=0-7,hostnodes=1,memory=16384,policy=bind\n"
    before, after = (text.replace("\n", ending) for text in (RENDER, RENDER.replace(SECTIONS, added + SECTIONS)))
    assert proxmox.retune(before, guest) == after
    assert proxmox.retune(after, guest) == after
    assert list(proxmox.Proxmox().warnings(CARDS, guest, before)) == []


@pytest.mark.parametrize(
    ("lines", "arguments", "expected", "said"),
    [
        ("cpu: x86-64-v3,flags=+aes", (), {"cpu": "x86-64-v3,flags=+aes"}, "the CPU stays 'x86-64-v3'"),
        ("cpu: x86-64-v3,flags=+aes", ("--cpu", "host"), {"cpu": "host,flags=+aes"}, "only to identical hosts"),
        ("cpu: hidden=1,cputype=EPYC-v4", (), {"cpu": "hidden=1,cputype=EPYC-v4"}, None),
        ("smp: 2", (), {"smp": None, "sockets": "1", "cores": "8"}, "`sockets` from 2 to 1"),
        ("vcpus: 2", (), {"vcpus": "2", "cores": "4"}, "starts with 2 of its 4 vCPUs"),
        ("vcpus: 4", ("--vcpus", 8), {"vcpus": None, "cores": "8"}, "removes `vcpus: 4`"),
        ("cpulimit: 4", (), {"cpulimit": "4"}, None),
        ("cpulimit: 4", ("--vcpus", 8), {"cpulimit": "4"}, "throttles"),
        ("balloon: 2048", ("--memory", "1G"), {"balloon": "0", "memory": "1024"}, "`balloon` from 2048 to 0"),
        ("balloon: 2048", PAGES, {"balloon": "0", "hugepages": "1024"}, "`balloon` from 2048 to 0"),
        ("hugepages: any", (), {"hugepages": "1024", "keephugepages": "1"}, "`hugepages` from any to 1024"),
        ("hugepages: 2", ("--page-size", "4K"), {"hugepages": None}, "removes `hugepages: 2`"),
        ("numa1: cpus=2-3,memory=2048", (), {"numa1": None}, "replaces the numaN lines"),
        ("scsi0: local:vm-200-disk-0,queues=4", ("--vcpus", 2), {"cores": "2"}, "`scsi0` has more queues"),
        ("args: -cpu host,kvm=off", (), {"args": "-cpu host,kvm=off"}, "its -cpu takes effect"),
        ("args: -machine hpet=off", (), {"args": "-machine hpet=off"}, None),
        ("hookscript: local:snippets/pin.sh", (), {}, "`hookscript` stays"),
        ("hostpci0: mapping=gpu", (), {"hostpci0": "mapping=gpu"}, "`hostpci0` is a mapping"),
        ("bios: ovmf\namd-sev: es,no-debug=0", (), {"amd-sev": "es,no-debug=0"}, None),
        ("bios: ovmf\namd-sev: es,no-debug=0", ("--sev", "snp"), {"amd-sev": "snp,no-debug=0"}, "changes `amd-sev`"),
        ("bios: ovmf\namd-sev: es", ("--sev", "off"), {"amd-sev": None}, "removes `amd-sev: es`"),
        ("#Notes", ("--mode", "shared"), {}, None),
    ],
)
def test_what_a_retune_carries_along(retune, lines, arguments, expected, said):
    done = retune(PLAIN + lines, *arguments)
    assert {key: settings(done.stdout).get(key) for key in expected} == expected
    assert said in done.stderr if said else "`" not in done.stderr
    assert retune(done.stdout).stdout == done.stdout


def test_a_retune_replaces_the_marks(retune):
    text = retune("#Notes\n# tuned-epyc%3A mode=shared\n" + PLAIN).stdout
    assert text.startswith("#Notes\n# tuned-epyc%3A mode=shared\ncores")
    assert retune(text, "--mode", "floating").stdout.startswith("#Notes\n# tuned-epyc: mode=floating\ncores")
    assert retune(text, "--mode", "pinned").stdout.startswith("#Notes\ncores")


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("hotplug: disk,memory", "line 4: Proxmox cannot bind memory that has hotplug"),
        ("args: -smp 4,threads=2", "line 4: -smp in args"),
        ("args: -S --numa node", "line 4: -numa in args"),
        ("lock: suspended", "line 4: the guest has the lock 'suspended'"),
        ("cpulimit: half", "line 4: 'half' is not a number"),
        ("amd-sev: std", "SEV needs `bios: ovmf`"),
        ("[PENDING]\ncores: 8", "line 5: the pending change of cores"),
        ("[PENDING]\ndelete: affinity", "line 5: the pending change of affinity"),
    ],
)
def test_what_a_retune_refuses(retune, lines, said):
    done = retune(PLAIN + lines, status=2)
    assert (done.stdout, said in done.stderr) == ("", True), done.stderr


def test_guests_are_added_one_at_a_time_and_audited(tmp_path, retune):
    def audit(status):
        done = vm("--audit", "--format", "json", "--existing", *tmp_path.iterdir(), host=HOST, status=status)
        return {(fault["guest"], fault["kind"]) for fault in json.loads(done.stdout)["faults"]}

    new = ("--vcpus", 8, "--memory", "4G", "--format", "proxmox", "--output", tmp_path)
    vm(*new, "--name", "db", host=HOST)
    vm(*new, "--existing", tmp_path / "db.conf", host=HOST)
    tuned = retune(PLAIN, "--existing", *tmp_path.iterdir()).stdout
    assert audit(1) == {("200", "unpinned")}
    (tmp_path / "200.conf").write_text(tuned)
    assert (settings(tuned)["affinity"], audit(0)) == ("24-27", set())
    (tmp_path / "200.conf").write_text(tuned.replace("24-27", "8-11"))
    assert audit(1) == {("200", "overlap"), ("db", "overlap")}


def test_a_copy_of_a_file_is_the_same_guest(tmp_path, retune):
    text = retune(PLAIN.replace("cores: 4", "cores: 24")).stdout
    (tmp_path / "node").mkdir()
    (tmp_path / "node/200.conf").write_text(text)
    assert retune(text, "--existing", tmp_path / "node/200.conf").stdout == text


def test_sixteen_devices_are_the_most():
    devices = tuple(Device(f"0000:{bus:02x}:00.0", "gpu", (), M32.online) for bus in range(17))
    guest = place(M32, "vcpus=2,memory=1G")[0]
    assert settings(proxmox.config(guest._replace(devices=devices[:16])))["hostpci15"] == "0000:0f:00.0"
    with pytest.raises(UserError, match="at most 16"):
        proxmox.config(guest._replace(devices=devices))


def test_a_guest_over_two_nodes_passes_the_audit_unless_its_memory_is_elsewhere(tmp_path):
    text = vm("--vcpus", 240, "--memory", "8G", "--format", "proxmox").stdout
    for edited, status in [(text, 0), (text.replace("hostnodes=1", "hostnodes=0"), 1)]:
        (tmp_path / "7.conf").write_text(edited)
        vm("--audit", "--domain", tmp_path / "7.conf", status=status)
