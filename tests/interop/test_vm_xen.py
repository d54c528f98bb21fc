"""Xen: dom0's arguments, and xl.cfg files that are written, read and retuned. xl's own parser reads our output."""

import ctypes
import errno
import glob
import json
import random

import pytest

from machines import EPYC_7702_TEXT, GUEST, machine, plan_for
from test_vm_libvirt import vm
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import xen_domain
from tuned_epyc.hypervisors.domain import Bank
from tuned_epyc.machine.model import Device
from tuned_epyc.units import GIB, MIB
from tuned_epyc.vm.formats import xen

# The host keeps CPUs 0-7 and 32-39. Guests get 8-31 on node 0, and 40-63 on node 1.
HOST = "pack:2 [numa(memory=64GiB)] l3:4 core:4 pu:2"
NAME = "a \"b\" 'c', \\d $(e) #é"
LEAST = 'name = "db"\nmemory = 1024\n'
BY_HAND = """\
# The database.
name = 'db'; type = "hvm"   # Was PV.
vcpus=4
memory   = 0x1000
cpus = [ '2', "3",  # The first core.
         'node:1,^33',
]
disk = [ 'phy:/dev/vg/db,xvda,w',
         'file:/srv/#1;cpus=2.iso,xvdb:cdrom,r', ]
#cpus = "1"
on_crash = 'restart'"""


class XlConfig:
    """xl's own parser."""

    def __init__(self, text):
        self.lib = ctypes.CDLL(glob.glob("/usr/lib/*/libxlutil.so.*")[0])
        self.lib.xlu_cfg_init.restype = self.lib.xlu_cfg_get_listitem2.restype = ctypes.c_void_p
        stderr = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stderr")
        self.config = ctypes.c_void_p(self.lib.xlu_cfg_init(stderr, b"guest.cfg"))
        assert self.lib.xlu_cfg_readdata(self.config, text.encode(), len(text.encode())) == 0

    def __contains__(self, key):
        return self.lib.xlu_cfg_get_string(self.config, key.encode(), ctypes.byref(ctypes.c_char_p()), 1) != errno.ESRCH

    def string(self, key):
        value = ctypes.c_char_p()
        assert self.lib.xlu_cfg_get_string(self.config, key.encode(), ctypes.byref(value), 0) == 0
        return value.value.decode()

    def list(self, key):
        items = ctypes.c_void_p()
        assert self.lib.xlu_cfg_get_list(self.config, key.encode(), ctypes.byref(items), None, 0) == 0
        return self._items(items)

    def _items(self, items):
        found = []
        for address in iter(lambda: self.lib.xlu_cfg_get_listitem2(items, len(found)), None):
            item, text, inner = ctypes.c_void_p(address), ctypes.c_char_p(), ctypes.c_void_p()
            if self.lib.xlu_cfg_value_get_string(self.config, item, ctypes.byref(text), 1) == 0:
                found.append(text.value.decode())
            else:
                assert self.lib.xlu_cfg_value_get_list(self.config, item, ctypes.byref(inner), 0) == 0
                found.append(self._items(inner))
        return found


def new(*arguments, host=HOST):
    return vm("--format", "xen", *arguments, host=host)


@pytest.fixture
def save(tmp_path):
    def save(text, name="db.cfg"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


@pytest.fixture
def retune(save):
    """Also checks that a second retune changes nothing."""

    def retune(text, *arguments):
        done = vm("--domain", save(text), *arguments, host=HOST)
        assert vm("--domain", save(done.stdout), "--diff", host=HOST).stdout == ""
        return done

    return retune


def parse(text, topology=GUEST):
    return xen_domain.parse(text, "db.cfg", topology)


def test_the_published_host():
    done = new("--vcpus", 128, "--memory", "200G", "--name", NAME, host=EPYC_7702_TEXT)
    assert "line: dom0_mem=12288M,max:12288M dom0_max_vcpus=16 cpufreq=xen:performance\n" in done.stdout
    assert "xl vcpu-pin Domain-0 all 0-3,64-67,128-131,192-195\n" in done.stdout
    assert "xl info -n" in done.stderr
    config = XlConfig(done.stdout)
    assert [config.string(key) for key in ("name", "type", "vcpus", "memory")] == [NAME, "hvm", "128", "204800"]
    assert config.list("vnuma") == [
        ["pnode=0", "size=102400", "vcpus=0-63", "vdistances=10,32"],
        ["pnode=1", "size=102400", "vcpus=64-127", "vdistances=32,10"],
    ]


def test_more_vcpus_than_hvm_allows_make_a_pv_guest_without_vnuma(save):
    done = new("--vcpus", 240, "--memory", "200G", host=EPYC_7702_TEXT)
    config = XlConfig(done.stdout)
    assert config.list("cpus") == [str(core + t) for core in [*range(4, 64), *range(68, 128)] for t in (0, 128)]
    assert ("type" in config, "vnuma" in config) == (False, False)
    assert "Only an HVM guest can have vnuma" in done.stderr
    assert "240 vCPUs to an HVM" in vm("--domain", save(done.stdout + "builder = 'hvm'\n"), status=2).stderr


@pytest.mark.parametrize(("gib_per_node", "mib"), [(1, 1024), (16, 6144), (192, 12288)])
def test_the_memory_of_dom0(gib_per_node, mib):
    plan = plan_for(machine(sockets=2, nodes=4, ccxs=2, cores=8, memory=gib_per_node * GIB), "kvm-host")
    assert f" dom0_mem={mib}M,max:{mib}M " in xen.dom0(plan)


def test_a_shared_guest_has_its_nodes_cpupool_and_soft_affinity():
    text = new("--vcpus", 4, "--memory", "1G", "--mode", "shared", "--node", 1).stdout
    config = XlConfig(text)
    cpus = config.string("cpus_soft")
    assert (config.string("pool"), "cpus" in config) == ("epyc-node1", False)
    assert cpus in ("40-47", "48-55", "56-63")
    assert f"xl cpupool-cpu-remove Pool-0 {cpus}\n" in text
    assert f"xl cpupool-cpu-add epyc-node1 {cpus}\n" in text
    domain = parse(text, machine(sockets=2, numbering="adjacent"))
    assert (domain.wishes.is_shared, domain.allowed) == (True, (cpulist.parse(cpus),) * 4)


@pytest.mark.parametrize(
    ("arguments", "warning"), [(["--realtime"], "no real-time priority"), (["--set", "hugepages=8G"], "no page size")]
)
def test_what_xl_cannot_express(arguments, warning):
    assert warning in new("--vcpus", 2, "--memory", "1G", *arguments).stderr
    assert warning not in new("--vcpus", 2, "--memory", "1G").stderr


@pytest.mark.parametrize(
    ("lines", "allowed", "nodes"),
    [
        ("", ["", ""], ""),
        ("# Not a line:\rcpus = 3", ["", ""], ""),
        ("cpus = 3", ["3", "3"], "0"),
        ("cpus = 'all'", ["0-15", "0-15"], ""),
        ("cpus = 'all,^node:0,^9'", ["8,10-15"] * 2, "1"),
        ('cpus = "nodes:0-1,^2-13,4"', ["0-1,4,14-15"] * 2, "0-1"),
        ("cpus = [\r\n 2, # A comment.\r\n '9, 10',\r\n '5',\r\n]\r\n", ["2", "9-10"], "0-1"),
        ("cpus = ['2']", ["2", ""], ""),
        ("cpus = '1'; cpus = ['2'];; cpus += ['3']", ["2", "3"], "0"),
        ("cpus = '2'; maxvcpus = 3", ["2"] * 3, "0"),
        ("cpus_soft = 'node:1'", ["", ""], "1"),
        ("cpus = '6-9'; cpus_soft = '9-12'", ["6-9"] * 2, "1"),
        ("cpus = '6-7'; cpus_soft = '9-12'", ["6-7"] * 2, "0"),
        ("pool = 'mine'; cpus_soft = '4-7'", ["", ""], "0"),
    ],
)
def test_reading_affinity(lines, allowed, nodes):
    domain = parse(f"{LEAST}vcpus = 2\n{lines}")
    assert [cpulist.to_text(cpus) for cpus in domain.allowed] == allowed
    assert domain.banks == (Bank(frozenset(range(len(allowed))), GIB, cpulist.parse(nodes)),)


def test_reading_cells_and_sizes():
    cells = "[['pnode=1', 'size = 512', 'vcpus=0,2', 'vdistances=10, 20'], ['pnode=0', 'size=1024', 'vcpus=1']]"
    domain = parse(f"{LEAST}vnuma = {cells}")
    assert domain.banks == (Bank({0, 2}, 512 * MIB, {1}, ((0, 10), (1, 20))), Bank({1}, GIB, {0}))
    assert (len(domain.allowed), domain.memory) == (3, 1536 * MIB)
    assert parse(LEAST + "maxmem = '04000'").memory == 2 * GIB


def test_reading_devices():
    card = tuple(Device(f"0000:41:00.{function}", "network", (), frozenset([0])) for function in (0, 1))
    items = "'C1:00.0,permissive=1', '0001:02:3.4@7', 'seize=1,bdf=05:00.1', '41:00.*', 'name=nic'"
    found = parse(f"{LEAST}pci = [{items}]", GUEST._replace(devices=card)).devices
    assert found == ("0000:c1:00.0", "0001:02:03.4", "0000:05:00.1", "0000:41:00.0", "0000:41:00.1")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("import os", "unexpected 'os'"),
        ("vcpus = 2 * 4", "unexpected '*'"),
        ("vcpus =", "unexpected end of the line"),
        ("kernel = '/boot", "unexpected"),
        ("disk = ['a',", "unexpected end of the file"),
        ("disk = ['a' 'b']", "unexpected \"'b'\""),
        pytest.param("disk = " + "[" * 5000, "unexpected '['", id="deep"),
        ("vcpus = 99999999", "vcpus: the count cannot be"),
        ("vcpus = [2]", "vcpus: a list is not allowed"),
        ("maxmem = '4G'", "maxmem: '4G' is not a number"),
        ("vcpus = 4; maxvcpus = 2", "vcpus: 4 is more than"),
        ("cpus = '4-2'", "cpus: the range 4-2 runs backwards"),
        ("cpus = '0xf'", "cpus: '0xf' is not a number or a range"),
        ("cpus = '^3'", "cpus: '^3' leaves no CPU"),
        ("cpus_soft = 'node:2'", "cpus_soft: the host has no node 2"),
        ("cpus = '1'; cpus += ['2']", "cpus: += joins"),
        ("vnuma = ['pnode=0']", "vnuma: 'pnode=0' is not a list"),
        ("vnuma = [['pnode=0', 'vcpus=0']]", "vnuma: a cell has no size"),
        ("vnuma = [['pnode=0', 'vcpus=1', 'size=1024']]", "vnuma: the cells do not hold"),
        ("vnuma = [['pnode=0', 'vcpus=0', 'size=1024']]; maxmem = 2048", "vnuma: the cells add up to 1024"),
        ("pci = ['eth0']", "pci: 'eth0' names no device"),
        ("type = []", "type: a list is not allowed"),
        ("# tuned-epyc: mode=fast", "mode: "),
    ],
)
def test_bad_input_names_the_file_and_the_line(line, cause):
    with pytest.raises(UserError) as caught:
        parse(f"{LEAST}{line}\n")
    assert caught.value.problem.startswith(f"db.cfg:3: {cause}")


def test_a_damaged_file_is_read_as_xl_reads_it_or_is_refused():
    chance, read = random.Random(1), 0
    for _ in range(2000):
        place = chance.randrange(len(BY_HAND))
        text = BY_HAND[:place] + chance.choice("[]'\",;=#\n^-0 ") + BY_HAND[place + chance.randrange(3) :] + "\n"
        try:
            name = parse(text).name
        except UserError:
            continue
        assert XlConfig(text).string("name") == name
        read += 1
    assert 500 < read < 1500


def test_a_retune_edits_only_the_pins(retune):
    text = retune(BY_HAND).stdout
    pins = XlConfig(text + "\n").list("cpus")
    assert [int(pin) - int(pins[0]) for pin in pins] == [0, 1, 2, 3]
    before, after = BY_HAND[: BY_HAND.index("cpus = [")], BY_HAND[BY_HAND.index("\ndisk") :]
    assert text == f"{before}# The first core.\ncpus = {json.dumps(pins)}{after}"


def test_a_retune_keeps_dos_line_endings_and_warns(save, tmp_path):
    path = save(BY_HAND.replace("\n", "\r\n"))
    done = vm("--domain", path, "--mode", "shared", "--output", tmp_path / "out", host=HOST)
    text = (tmp_path / "out/db.cfg").read_bytes().decode()
    assert (text.count("\n"), "DOS line endings" in done.stderr) == (text.count("\r\n"), True)
    assert XlConfig(text.replace("\r", "")).string("on_crash") == "restart"
    with pytest.raises(AssertionError):
        XlConfig(text)


def test_a_retune_keeps_the_options_of_devices(retune):
    line = "pci = [ '41:00.0,permissive=1,rdm_policy=relaxed', 'name=nic' ]\n"
    done = retune(LEAST + line)
    assert (line in done.stdout, done.stdout.count("pci")) == (True, 1)
    assert "'name=nic' of pci has no address" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "sizes", "grown"),
    [
        ([], ["2", "8", "1024", "4096"], False),
        (["--vcpus", 4, "--memory", "2G"], ["2", "4", "1024", "2048"], False),
        (["--vcpus", 2, "--memory", "512M"], ["2", "2", "512", "512"], True),
        (["--vcpus", 48], ["2", "48", "4096", "4096"], True),
    ],
)
def test_a_guest_that_starts_below_its_maximum(retune, arguments, sizes, grown):
    done = retune(LEAST + "type = 'hvm'; vcpus = 2; maxvcpus = 8; maxmem = 4096; cap = 150\n", *arguments)
    config = XlConfig(done.stdout)
    assert [config.string(key) for key in ("vcpus", "maxvcpus", "memory", "maxmem")] == sizes
    assert str(len(config.list("cpus"))) == sizes[1]
    assert ("starts at its full size" in done.stderr, "cap is kept" in done.stderr) == (grown, bool(arguments))


@pytest.mark.parametrize("line", ["", "type = 'pvh'", "type = 'hvm'", "builder = 'hvm'"])
def test_only_an_hvm_guest_is_shown_its_nodes(retune, line):
    done = retune(f"{LEAST}vcpus = 48; {line}\n")
    assert ("vnuma" in XlConfig(done.stdout), "see its 2 nodes" not in done.stderr) == ("hvm" in line,) * 2


def test_keys_that_a_retune_removes(retune):
    cells = "[['pnode=0', 'size=512', 'vcpus=0'],\n ['pnode=1', 'size=512', 'vcpus=1']]"
    done = retune(f"{LEAST}  vnuma = {cells}\ncpus_soft = '1'; vcpus = 2; cpus_soft += ',2' # Near the NIC.\n")
    assert done.stdout.startswith(f"{LEAST}vcpus = 2; # Near the NIC.\ncpus = [")
    assert ("vnuma is removed" in done.stderr, "cpus_soft is removed" in done.stderr) == (True, True)


def test_from_pinned_to_shared_and_back(retune):
    shared = retune(LEAST + "vcpus = 2; cpus = '9'\n", "--mode", "shared")
    assert ("cpus" in XlConfig(shared.stdout), "cpus is removed" in shared.stderr) == (False, True)
    pinned = retune(shared.stdout, "--mode", "pinned")
    assert ("pool" in pinned.stdout, "#" in pinned.stdout) == (False, False)
    assert (len(XlConfig(pinned.stdout).list("cpus")), "leaves the cpupool epyc-node" in pinned.stderr) == (2, True)


def test_a_guest_stays_in_the_administrators_cpupool(retune):
    done = retune(LEAST + "pool = 'gold'\ndevice_model_args = ['-smp', '2']\n", "--mode", "shared")
    config = XlConfig(done.stdout)
    assert (config.string("pool"), "cpupool-create" in done.stdout) == ("gold", False)
    assert f"'gold', which must hold CPUs {config.string('cpus')}." in done.stderr
    assert "device_model_args gives QEMU its own" in done.stderr


def test_a_name_never_becomes_a_live_line(save):
    name = 'a"; kernel = "x" # tuned-epyc: mode=shared \\'
    text = new("--vcpus", 2, "--memory", "1G", "--name", name).stdout
    assert (XlConfig(text).string("name"), "kernel" in XlConfig(text)) == (name, False)
    assert (parse(text).name, parse(text).wishes.is_shared) == (name, False)
    done = vm("--domain", save(LEAST + r'name = "a\nkernel = 1"'), status=2)
    assert (done.stdout, "cannot name a guest" in done.stderr) == ("", True)


def test_guests_added_one_at_a_time_pass_the_audit(save):
    paths = []
    for number, more in enumerate([[], ["--mode", "shared"], ["--mode", "floating"], ["--threads", 1]]):
        existing = ["--existing", *paths] if paths else []
        paths.append(save(new("--vcpus", 4, "--memory", "4G", *more, *existing).stdout, f"{number}.cfg"))
    assert "4 guests, 0 faults" in vm("--audit", "--existing", *paths, host=HOST).stdout
    taken = XlConfig(paths[0].read_text()).list("cpus")[0]
    bad = save(f"{LEAST}vcpus = 2; cpus = ['0', '{taken}']\n")
    report = json.loads(vm("--audit", "--format", "json", "--existing", *paths, bad, host=HOST, status=1).stdout)
    assert {"host-cpus", "overlap"} <= {fault["kind"] for fault in report["faults"]}
