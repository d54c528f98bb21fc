"""Several guests' files at once, `--keep-shape`, the hints, and what the map shows."""

import json
import time
from xml.etree import ElementTree

import pytest

from guest_life import TWO_NODES, pinned, plain
from machines import EPYC_7702_TEXT, GENOA, epyc_tune, machine, plan_for
from test_vm_libvirt import OLD, accepted, retuned, vm
from test_vm_placement import place
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.hypervisors.xen_file import File
from tuned_epyc.machine import gpus, hwloc_xml
from tuned_epyc.machine.model import Device
from tuned_epyc.render import layout
from tuned_epyc.vm import audit

HOST = "pack:2 [numa(memory=64GiB)] l3:4 core:4 pu:2"
HINTS = ["hint-dedicated", "poll-control"]


@pytest.fixture
def saved(tmp_path):
    def save(**texts):
        for name, text in texts.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        return [tmp_path / name.replace("_", ".") for name in texts]

    return save


def test_several_files_are_retuned_as_one_whole(saved, tmp_path):
    paths = saved(**{f"g{n}_xml": pinned(f"g{n}", "8-11") for n in range(9)})
    done = vm("--domain", *paths[:4], "--domain", *paths[4:], "--output", tmp_path / "out", host=HOST)
    assert (done.stderr.count("the L3 is emulated"), "and 5 more" in done.stderr) == (1, True)
    assert "9 guests, 0 faults" in vm("--audit", "--domain", *done.stdout.split(), host=HOST).stdout
    assert vm("--domain", *done.stdout.split(), "--diff", host=HOST).stdout == ""


@pytest.mark.parametrize(
    ("texts", "said"),
    [
        ({"a_xml": plain("db", 2), "b_xml": plain("db", 2)}, "both define 'db'"),
        ({"a_xml": plain("db", 2), "b_conf": "cores: 2"}, "different hypervisors"),
        ({"a_conf": "rootfs: local:101\ncores: 2"}, "is a container's file"),
    ],
)
def test_files_that_do_not_go_together(saved, texts, said):
    assert said in vm("--domain", *saved(**texts), host=HOST, status=2).stderr


def test_files_are_defragmented_as_if_their_guests_ran(saved, tmp_path):
    paths = saved(a_xml=pinned("a", "8-11"), b_xml=pinned("b", "16-19"))
    for option in ("--existing", "--domain"):
        (change,) = json.loads(vm("--defragment", option, *paths, "--format", "json", host=HOST).stdout)["changes"]
        assert change == {"guest": "b", "when": "live", "from_cpus": "16-19", "to_cpus": "12-15", "applied": False}
    written = vm("--defragment", "--domain", *paths, "--output", tmp_path / "out", host=HOST).stdout
    assert written == f"{tmp_path}/out/b.xml\n"


@pytest.mark.parametrize("cpu", ["", "<cpu mode='host-model'/>", "<cpu mode='custom'><model>Opteron_G5</model></cpu>"])
def test_the_cpu_model_stays_unless_the_hosts_is_asked_for(tmp_path, cpu):
    def model(*options):
        found = ElementTree.fromstring(accepted(retuned(tmp_path, plain("a", 8, more=cpu), *options).stdout)).find(
            "cpu"
        )
        return found.findtext("model") or found.get("mode")

    assert model() == {"": "qemu64", "<cpu mode='host-model'/>": "host-model"}.get(cpu, "Opteron_G5")
    assert model("--cpu", "host") == "host-passthrough"


def test_keep_shape_changes_only_pins_and_nodes(tmp_path):
    made = vm("--vcpus", 32, "--memory", "4G", "--format", "libvirt", host="pack:1 l3:4 core:8 pu:2").stdout
    for old in (made, OLD):
        before, after = (ElementTree.fromstring(xml) for xml in (old, retuned(tmp_path, old, "--keep-shape").stdout))
        changed = {new.tag for new in after if ElementTree.tostring(new) not in map(ElementTree.tostring, before)}
        assert {"cputune"} <= changed <= {"cputune", "numatune", "vcpu"}


def test_keep_shape_gives_each_die_a_ccx_and_each_cell_a_node(tmp_path):
    cells = "<cell id='0' cpus='0-7' memory='1048576'/><cell id='1' cpus='8-11' memory='3145728'/>"
    cpu = f"<cpu><topology sockets='1' dies='3' cores='2' threads='2'/><numa>{cells}</numa></cpu>"
    xml = retuned(tmp_path, plain("a", 12, 4, cpu), "--keep-shape", host=HOST).stdout
    found = libvirt_xml.parse(xml, "kept")
    assert [min(cpus) for cpus in found.allowed] == [*range(8, 12), *range(16, 20), *range(40, 44)]
    assert [set(bank.nodes) for bank in found.banks] == [{0}, {1}]
    assert retuned(tmp_path, xml, "--keep-shape", host=HOST).stdout == xml


def test_keep_shape_keeps_the_mode_of_the_memory(tmp_path):
    xml = plain("a", 2, more="<numatune><memory mode='interleave' nodeset='0-1'/></numatune>")
    assert "mode='interleave' nodeset='0'" in retuned(tmp_path, xml, "--keep-shape").stdout


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("a_conf", "cores: 4\nmemory: 2048\n", "cores: 4\nmemory: 2048\naffinity: 40-43\n"),
        (
            "a_conf",
            "cores: 4\nnuma: 1\n",
            "cores: 4\nnuma: 1\naffinity: 40-43\nnuma0: cpus=0-3,memory=512,hostnodes=1,policy=bind\n",
        ),
        (
            "a_cfg",
            'name = "a"\nvcpus = 2\nmemory = 512\n',
            'name = "a"\nvcpus = 2\nmemory = 512\ncpus = ["40", "41"]\n',
        ),
    ],
)
def test_keep_shape_in_other_hypervisors(saved, name, old, new):
    printed = vm("--domain", *saved(**{name: old}), "--keep-shape", "--node", 1, host=HOST).stdout
    assert printed.replace("# tuned-epyc: node=1\n", "") == new


@pytest.mark.parametrize(
    ("features", "options", "expected"),
    [
        ("", (), dict.fromkeys(HINTS, "on")),
        ("<kvm><hint-dedicated state='off'/></kvm>", (), {"hint-dedicated": "off", "poll-control": "on"}),
        ("", ("--mode", "floating"), {}),
        ("<kvm><hint-dedicated state='on'/><hidden state='on'/></kvm>", ("--mode", "shared"), {"hidden": "on"}),
        ("", ("--keep-shape",), {}),
    ],
)
def test_a_pinned_guest_is_told_so(tmp_path, features, options, expected):
    xml = accepted(retuned(tmp_path, plain("a", 4, more=f"<features>{features}</features>"), *options).stdout)
    assert {hint.tag: hint.get("state") for hint in ElementTree.fromstring(xml).findall("features/kvm/*")} == expected


def test_guests_without_a_device_take_the_nodes_of_gpus_last():
    host = machine(nodes=4, ccxs=2, processor=GENOA)
    host = host._replace(devices=tuple(Device(f"0000:0{n}:00.0", "gpu", (), host.nodes[n].cpus) for n in (1, 2)))
    for size, count in ((8, 3), (4, 6)):
        assert {g.cells[0].node for g in place(host, f"vcpus={size},memory=1G,count={count}")} == {0, 3}
    assert sum(g.cells[0].node in (1, 2) for g in place(host, "vcpus=8,memory=1G,count=5")) == 2


@pytest.mark.parametrize(
    ("chip", "kind"),
    [("1a03:2000", "display"), ("102b:0536", "display"), ("1002:13c0", "display"), ("10de:26b9", "gpu")],
)
def test_a_servers_display_chip_is_no_gpu(chip, kind):
    card = ElementTree.Element("object", pci_busid="0000:53:00.0", pci_type=f"0300 [{chip}]")
    host = TWO_NODES._replace(devices=(hwloc_xml._pci_device(card, frozenset([0]))._replace(names=("card0",)),))
    assert (layout.device_rows(host)[0].split()[1], bool(gpus.near_cpus(host))) == (kind, kind == "gpu")


def test_siblings_of_another_host_are_not_taken_for_cores(tmp_path):
    made = vm("--vcpus", 16, "--memory", "1G", "--format", "libvirt", host="pack:2 l3:4 core:8 pu:2(indexes=2*64:1*2)")
    assert "had a core" not in retuned(tmp_path, made.stdout).stderr


def test_with_nosmt_no_pin_names_a_sibling():
    printed = vm("--set", "boot_args_add=nosmt", "--vcpus", 8, "--memory", "1G", "--format", "json").stdout
    (guest,) = json.loads(printed)["guests"]
    assert (guest["cpus"], guest["emulator_cpus"], guest["topology"]["threads"]) == ("4-11", "0-3", 1)
    places = epyc_tune("pin", "--topology", EPYC_7702_TEXT, "--set", "boot_args_add=nosmt", "--format", "omp").stdout
    assert "'{0:4},{4:4}," in places


@pytest.mark.parametrize(("host", "status"), [("pack:1 l3:4 core:4 pu:2", 2), (EPYC_7702_TEXT, 0)])
def test_the_maximum_of_a_hot_plug_guest_counts_and_its_current_size_is_offered(tmp_path, host, status):
    xml = plain("plug", 32).replace("<vcpu>", "<vcpu current='2'>")
    said = retuned(tmp_path, xml, host=host, status=status).stderr
    assert "starts with 2 of its 32 vCPUs, but the maximum counts" in said and "give --vcpus 2." in said
    assert "maximum counts" not in retuned(tmp_path, xml, "--vcpus", 2, host=host).stderr


def test_the_audit_fails_a_guest_that_sees_one_l3_and_has_three():
    domain = libvirt_xml.parse(pinned("a", "8-25"), "a")
    (fault,) = audit.faults(plan_for(TWO_NODES, "kvm-host"), [domain])
    assert (fault.kind, "run in different CCXs" in fault.message) == ("topology", True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("101_conf", "arch: amd64\nrootfs: local:101\nlxc.cgroup2.cpuset.cpus: 8-9\n"),
        ("config", "lxc.cgroup2.cpuset.cpus = 8,9\n"),
    ],
)
def test_existing_takes_a_containers_file(saved, name, text):
    options = ("--existing", *saved(**{name: text}), "--vcpus", 8, "--memory", "1G", "--format", "json")
    assert json.loads(vm(*options, host=HOST).stdout)["guests"][0]["cpus"] == "16-23"


def test_the_map_shows_names_shared_guests_clashes_and_memory(saved):
    shared = "<metadata><e:guest xmlns:e='urn:tuned-profiles-epyc:guest' mode='shared'/></metadata><cputune>"
    texts = {"a": pinned("&lt;db>", "8-15"), "b": pinned("b", "16-19"), "c": pinned("c", "18-21")}
    texts.update({name: pinned(name, "24-31", memory=2).replace("<cputune>", shared) for name in ("s1", "s2")})
    picture = ElementTree.fromstring(
        vm("--audit", "--existing", *saved(**texts), "--format", "svg", host=HOST, status=1).stdout
    )
    said = [each.text for each in picture.iter() if each.text]
    assert {
        "<db>",
        "b",
        "c",
        "!",
        "s1, s2",
        "CPUs 18-19 clash, between b, c",
        "CPUs 24-31 are shared by s1, s2",
    } <= set(said)
    assert {"Memory of node 0: guests have 7 GiB of 64 GiB", "Memory of node 1: guests have none of 64 GiB"} <= set(
        said
    )


@pytest.mark.parametrize(
    "line", ['cpus = "1"\n', 'cpus += ["1"]; x = 1; ', 'cpus = [ # one\n"1"]\n', "# tuned-epyc: mode=shared\n"]
)
def test_a_key_that_repeats_through_240_kb_is_edited_at_once(line):
    start = time.process_time()
    file = File(line * (240_000 // len(line)))
    file.get("cpus", len, 0)
    edited = file.with_value("cpus", "8").with_comments(lambda text: "tuned" in text, [])
    assert (edited.text.count("cpus"), "tuned" in edited.text, time.process_time() - start < 3) == (1, False, True)
