"""Our nova.conf and flavors, as Nova's own library reads them."""

import json
import shlex
import sys

import pytest

from machines import EPYC_7702_TEXT, M32, M32_TEXT, ROOT, machine, plan_for
from test_vm_libvirt import vm
from test_vm_placement import place
from tuned_epyc import cpulist
from tuned_epyc.machine.model import Device
from tuned_epyc.vm.formats import nova

sys.path.append(f"{ROOT}/build/python3-nova/usr/lib/python3/dist-packages")  # Unpacked by `make setup-interop`.

from nova import conf, objects
from nova.pci import utils, whitelist
from nova.virt import hardware

objects.register_all()

IMAGE = objects.ImageMeta.from_dict(
    {"name": "image", "properties": {"hw_firmware_type": "uefi", "hw_machine_type": "q35"}}
)
NAME = "a \"b\" 'c', \\d $(e) #é"
SMALL = ("--vcpus", 4, "--memory", "4G")


def printed(*arguments, host=M32_TEXT):
    return vm("--format", "nova", *arguments, host=host)


@pytest.fixture
def load(tmp_path):
    """Makes the text Nova's configuration, and returns the flavors in its comments."""

    def load_text(text):
        (tmp_path / "nova.conf").write_text(text)
        conf.CONF(args=[], default_config_files=[str(tmp_path / "nova.conf")], default_config_dirs=[])
        return [flavor_of(shlex.split(line[1:])) for line in text.splitlines() if line.startswith("#")]

    yield load_text
    conf.CONF.clear()


def flavor_of(words):
    assert words[:3] == ["openstack", "flavor", "create"]
    options = list(zip(words[3::2], words[4::2]))
    specs = dict(value.split("=") for option, value in options if option == "--property")
    given = dict(options)
    return objects.Flavor(
        name=given["--"], vcpus=int(given["--vcpus"]), memory_mb=int(given["--ram"]), extra_specs=specs
    )


def cpu_sets():
    """The dedicated CPUs and the shared CPUs."""
    return [cpulist.to_text(cpus or ()) for cpus in (hardware.get_cpu_dedicated_set(), hardware.get_cpu_shared_set())]


def test_a_guest_over_two_sockets(load):
    pages = ("--set", "hugepages=200G", "--set", "hugepage_size=1G")
    text = printed("--vcpus", 240, "--memory", "200G", *pages, "--name", NAME, host=EPYC_7702_TEXT).stdout
    (flavor,) = load(text)
    assert flavor.name == NAME
    assert cpu_sets() == ["4-63,68-127,132-191,196-255", "0-3,64-67,128-131,192-195"]
    numa = hardware.numa_get_constraints(flavor, IMAGE)
    cells = [(len(cell.pcpuset), cell.memory, cell.pagesize, cell.cpu_thread_policy) for cell in numa.cells]
    assert (cells, numa.emulator_threads_policy) == ([(120, 102400, 1048576, "require")] * 2, "share")
    seen = hardware.get_best_cpu_topology(flavor, IMAGE)
    assert (seen.sockets, seen.cores, seen.threads) == (2, 60, 2)
    assert hardware.get_realtime_cpu_constraint(flavor, IMAGE) is None
    assert not hardware.get_mem_encryption_constraint(flavor, IMAGE)
    assert text.startswith(printed(host=EPYC_7702_TEXT).stdout)


def test_cells_of_unequal_size(load):
    topology = machine(nodes=2, ccxs=2)
    guests = place(topology, "vcpus=24,memory=8G")
    (flavor,) = load(nova.document(plan_for(topology, "kvm-host"), guests, frozenset()))
    cells = hardware.numa_get_constraints(flavor, IMAGE).cells
    assert sorted((len(cell.pcpuset), cell.memory) for cell in cells) == [(8, 4096), (16, 4096)]


def test_the_cpus_of_workloads_are_in_no_set(load):
    load(nova.document(plan_for(M32, "kvm-host"), [], frozenset(range(8, 16))))
    assert cpu_sets() == ["16-31", "0-7"]


def test_shared_guests_get_a_set_of_their_own(load):
    guests = ("--guest", "name=db,vcpus=8,memory=4G", "--guest", "name=web,vcpus=4,memory=1G,count=3,mode=shared")
    placed = json.loads(vm(*guests, "--format", "json", host=M32_TEXT).stdout)["guests"]
    shared = cpulist.union(cpulist.parse(guest["cpus"]) for guest in placed if guest["name"] != "db")
    flavors = load(printed(*guests).stdout)
    assert cpu_sets() == [cpulist.to_text(set(range(8, 32)) - shared), cpulist.to_text(shared)]
    cells = [hardware.numa_get_constraints(flavor, IMAGE).cells[0] for flavor in flavors]
    assert [(len(cell.pcpuset), len(cell.cpuset)) for cell in cells] == [(8, 0), (0, 4), (0, 4), (0, 4)]
    assert conf.CONF.cpu_allocation_ratio is None


def test_heavy_overcommit_raises_the_ratio(load):
    load(printed("--vcpus", 8, "--memory", "1G", "--count", 15, "--mode", "shared").stdout)
    assert (cpu_sets(), conf.CONF.cpu_allocation_ratio) == (["", "8-31"], 5)


@pytest.mark.parametrize(("settings", "emulator"), [((), "share"), (("--set", "housekeeping=none"), "isolate")])
def test_realtime(load, settings, emulator):
    (flavor,) = load(printed(*SMALL, "--realtime", *settings).stdout)
    assert hardware.get_realtime_cpu_constraint(flavor, IMAGE) == {0, 1, 2, 3}
    assert hardware.numa_get_constraints(flavor, IMAGE).emulator_threads_policy == emulator


def test_one_thread_for_each_core(load):
    done = printed(*SMALL, "--threads", 1)
    (flavor,) = load(done.stdout)
    assert hardware.get_best_cpu_topology(flavor, IMAGE).threads == 1
    assert hardware.get_cpu_thread_policy_constraint(flavor, IMAGE) == "prefer"
    assert "turn SMT off" in done.stderr
    assert "turn SMT off" not in printed(*SMALL, "--threads", 1, host="pack:1 l3:4 core:4 pu:1").stderr


@pytest.mark.parametrize(
    ("mode", "model", "said"),
    [("sev", None, "hw_firmware_type=uefi"), ("sev-es", "amd-sev-es", "2025.2"), ("snp", "amd-sev-snp", "2026.2")],
)
def test_sev(load, mode, model, said):
    done = printed("--guest", f"vcpus=4,memory=4G,sev={mode}", "--guest", "vcpus=4,memory=4G")
    encrypted, plain = load(done.stdout)
    assert hardware.get_mem_encryption_constraint(encrypted, IMAGE)
    assert not hardware.get_mem_encryption_constraint(plain, IMAGE)
    assert encrypted.extra_specs.get("hw:mem_encryption_model") == model
    assert said in done.stderr


def test_each_device_is_offered_and_asked_for(load, monkeypatch):
    monkeypatch.setattr(utils, "is_physical_function", lambda *address: False)  # It would read /sys.
    addresses = ["0000:c1:00.0", "0000:c1:00.1"]
    topology = M32._replace(devices=tuple(Device(address, "gpu", (), M32.online) for address in addresses))
    guests = place(topology, "vcpus=4,memory=4G,device=c1:00.0,device=c1:00.1")
    (flavor,) = load(nova.document(plan_for(topology, "kvm-host"), guests, frozenset()))
    assert conf.CONF.pci.report_in_placement
    offered = whitelist.Whitelist(conf.CONF.pci.device_spec).specs
    classes = {
        spec.get_tags()["resource_class"]: [a for a in [*addresses, "0000:c2:00.0"] if spec.address.match(a, None)]
        for spec in offered
    }
    # Debian 12 has Nova 26, whose parser of aliases does not know resource_class yet.
    aliases = {alias["name"]: alias["resource_class"] for alias in map(json.loads, conf.CONF.pci.alias)}
    asked = [item.split(":") for item in flavor.extra_specs["pci_passthrough:alias"].split(",")]
    assert [(classes[aliases[name]], count) for name, count in asked] == [([address], "1") for address in addresses]
    assert hardware.get_pci_numa_policy_constraint(flavor, IMAGE) == "required"
    assert "Nova 2023.1" in " ".join(nova.Nova().warnings(topology, guests[0]))


@pytest.mark.parametrize(
    ("wish", "said"),
    [
        ("--mode floating", "no floating mode"),
        ("--node 0", "ignores --node"),
        ("--exclusive-l3", "ignores --exclusive-l3"),
        ("--packing dense", "ignores --packing dense"),
    ],
)
def test_a_wish_that_nova_cannot_express(wish, said):
    assert said in printed(*SMALL, *wish.split()).stderr


def test_a_line_break_in_a_name_stays_in_the_comment(load):
    guest = place(M32, "vcpus=2,memory=1G")[0]._replace(name="a\ncpu_shared_set = 9\r#")
    (flavor,) = load(nova.document(plan_for(M32, "kvm-host"), [guest], frozenset()))
    assert (flavor.name, cpu_sets()[1]) == ("a cpu_shared_set = 9 #", "0-7")


def test_a_guest_far_from_its_device_can_still_be_scheduled(load):
    guest = place(M32, "vcpus=2,memory=1G")[0]._replace(devices=(Device("0000:c1:00.0", "gpu", (), frozenset([0])),))
    (flavor,) = load(nova.document(plan_for(M32, "kvm-host"), [guest], frozenset()))
    assert hardware.get_pci_numa_policy_constraint(flavor, IMAGE) == "preferred"
