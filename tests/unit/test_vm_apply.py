"""`vm --defined`, `--apply`, `--undo` and `--defragment`, on guests in libvirt's test driver."""

import json
import os
import re
from collections import Counter
from xml.etree import ElementTree

import libvirt
import pytest

from fake_host import Killed
from guest_life import TWO_NODES, Hypervisor, assert_apart, check_random_life, pinned, plain
from machines import GENOA, ROME, machine
from tuned_epyc.reconciler.concerns.guests import HOOK
from tuned_epyc.vm.formats.libvirt_marks import with_adoption
from tuned_epyc.vm.life import originals

DISK = "<disk type='file'><source file='/srv/new.img'/><target dev='{}' bus='virtio'/></disk>"
RICH = """<metadata><app:owner xmlns:app='http://example.org/app' team='a &amp; b'/></metadata>
<currentMemory unit='MiB'>512</currentMemory><iothreads>1</iothreads>
<cputune><shares>512</shares><vcpupin vcpu='0' cpuset='0-63'/></cputune>
<numatune><memory mode='interleave' nodeset='0-1'/></numatune>
<cpu mode='custom'><model>Opteron_G5</model><topology sockets='2' cores='2' threads='1'/>
<numa><cell id='0' cpus='0-1' memory='524288'/><cell id='1' cpus='2-3' memory='524288'/></numa></cpu>
<devices><graphics type='vnc' passwd='secret'/>{}</devices>""".format(DISK.format("vdb"))


@pytest.fixture
def host(tmp_path, monkeypatch, capsys):
    with Hypervisor(tmp_path, monkeypatch, capsys) as made:
        yield made


def edit(host, name, old, new):
    assert old in host.saved(name)
    host.define(host.saved(name).replace(old, new))


def test_without_apply_nothing_changes_and_with_it_the_audit_passes(host):
    for number, vcpus in enumerate([16, 8, 4, 4, 2]):
        host.define(plain(f"g{number}", vcpus))
    first = host.saved("g0")
    assert "g0: when it starts\n       CPUs: any -> 8-23" in host("vm --all")
    assert host.said.count("the CPU stays 'qemu64'") == 1
    assert "+    <vcpupin vcpu='0' cpuset='8'/>" in host("vm --all --diff")
    assert (host.saved("g0"), host.exists(originals.FOLDER)) == (first, False)
    host("vm --all --apply")
    assert "5 guests, 0 faults" in host("vm --audit")
    assert set(host.whens("--all --apply").values()) == {"unchanged"}


def test_guests_that_fit_only_as_a_whole_are_placed_as_a_whole(host):
    host.define(pinned("a", "12-19"))
    host.define(pinned("b", "44-51", node=1))
    for name, vcpus in (("c", 24), ("d", 8)):
        host.define(plain(name, vcpus))
    assert {len(guest["cells"]) for guest in json.loads(host("vm --all --format json"))["guests"]} == {1}


@pytest.mark.parametrize("options", ["", "--realtime", "--cpu host --page-size 4K", "--keep-shape", "--mode shared"])
def test_undo_puts_back_the_first_definition_after_any_number_of_applies(host, options):
    host.define(plain("db", 4, more=RICH))
    first = host.saved("db")
    host(f"vm --defined db --apply {options}")
    host("vm --defined db --apply --node 1 --vcpus 4")
    (path,) = host.glob(originals.FOLDER + "/*")
    assert (os.stat(host.path(path)).st_mode & 0o777, "secret" in host.saved("db")) == (0o600, True)
    host("vm --undo")
    assert (host.saved("db"), host.exists(path), "warning" in host.said) == (first, False, False)


def test_undo_keeps_what_was_added_or_changed_since(host):
    host.define(plain("db", 4, more=RICH))
    host("vm --all --apply --cpu host")
    edit(host, "db", "<disk ", DISK.format("vda") + "<disk ")
    host("vm --all --apply --node 1")
    edit(host, "db", "</memoryBacking>", "<discard/></memoryBacking>")
    edit(host, "db", "<currentMemory unit='KiB'>1048576", "<currentMemory unit='KiB'>786432")
    host("vm --undo --defined db")
    root = ElementTree.fromstring(host.saved("db"))
    assert [each.get("dev") for each in root.findall("devices/disk/target")] == ["vda", "vdb"]
    assert ([each.tag for each in root.find("memoryBacking")], root.findtext("cpu/model")) == (
        ["discard"],
        "Opteron_G5",
    )
    assert (root.findtext("currentMemory"), "/currentMemory changed after --apply" in host.said) == ("786432", True)


def test_undo_does_not_move_a_running_guest_onto_cores_that_are_taken(host):
    host.define(pinned("db", "14-17"), start=True)
    host("vm --all --apply --keep-shape")
    place = host.placed("db")
    host.define(pinned("web", "14-17"))
    assert host.whens("--undo") == {"db": "next-start"}
    assert ("db shares CPUs 14-17 with web" in host.said, host.placed("db")) == (True, [*place, "14-17"])


def test_undoing_a_live_move_is_live(host):
    fragment(host, "8-11 16-19")
    assert host.whens("--defragment --apply") == host.whens("--undo") == {"g1": "live"}


def test_undo_keeps_an_attribute_that_was_added_since(host):
    host.define(plain("db", 4).replace("<vcpu>", "<vcpu cpuset='8-15'>"))
    host("vm --all --apply")
    edit(host, "db", "<vcpu ", "<vcpu current='2' ")
    host("vm --undo")
    assert "cpuset='8-15' current='2'" in host.saved("db")


@pytest.mark.parametrize(
    ("more", "edits", "said"),
    [
        (RICH, {">1048576</memory>": ">4194304</memory>"}, "NUMA cells would not have its memory"),
        (RICH, {">4</vcpu>": ">2</vcpu>", "cores='2'": "cores='1'"}, "NUMA cells would not have"),
        (
            "<memtune><hard_limit>1100000</hard_limit></memtune>",
            {">1048576</memory>": ">2000000</memory>"},
            "hard_limit",
        ),
        ("", {"</cpu>": "<feature policy='disable' name='svm'/></cpu>"}, "would have no model"),
    ],
)
def test_originals_that_do_not_go_with_a_later_edit_are_kept_for_later(host, more, edits, said):
    host.define(plain("db", 4, more=more))
    first = host.saved("db")
    host("vm --all --apply")
    tuned = xml = with_adoption(host.saved("db"), False)
    for old, new in edits.items():
        xml = xml.replace(old, new)
    host.define(with_adoption(xml, True))
    edited = host.saved("db")
    host("vm --undo", status=1)
    assert (said in host.said, host.saved("db").split("<memory")[1:]) == (True, edited.split("<memory")[1:])
    host.define(tuned)
    host("vm --undo")
    assert host.saved("db") == first


def test_a_resize_that_the_originals_allow_stays(host):
    host.define(plain("db", 4))
    host("vm --all --apply")
    edit(host, "db", ">1048576</memory>", ">4194304</memory>")
    host("vm --undo")
    assert (">4194304</memory>" in host.saved("db"), host.placed("db")) == (True, [""])


@pytest.mark.parametrize("pins", ["", "<iothreadpin iothread='1' cpuset='2'/><iothreadpin iothread='2' cpuset='4'/>"])
def test_a_move_leaves_the_pins_of_the_emulator_and_the_io_threads(host, pins):
    host.define(pinned("a", "8-11"), start=True)
    host.define(pinned("b", "16-19").replace("</cputune>", pins + "</cputune><iothreads>2</iothreads>"), start=True)
    before = re.findall("<(?:emulator|iothread)pin.*", host.saved("b"))
    assert host.whens("--defragment --apply") == {"b": "live"}
    assert [re.findall("<(?:emulator|iothread)pin.*", xml) for xml in (host.saved("b"), host["b"].XMLDesc(0))] == [
        before
    ] * 2


def test_a_running_guest_is_re_pinned_live_only_within_its_nodes_and_its_shape(host):
    for name in ("a", "b", "c"):
        host.define(pinned(name, "14-17"), start=True)
    assert host.whens("--defined a --apply --keep-shape") == {"a": "live"}
    assert host.whens("--defined b --apply") == {"b": "partly-live"}
    assert host.whens("--defined c --apply --node 1") == {"c": "next-start"}
    assert [host.placed(name) for name in "abc"] == [["24-27"], ["28-31"], ["14-17", "40-43"]]
    assert "hint-dedicated" in host.saved("b") and "hint-dedicated" not in host.saved("a") + host["b"].XMLDesc(0)
    assert host.faults() == {"restart": [name + " does not run as it is defined" for name in "bc"]}
    assert host.whens("--defined b") == {"b": "next-start"}


@pytest.mark.parametrize("mode", ["pinned", "shared"])
def test_a_guest_is_changed_only_after_another_has_left_its_new_cores(host, mode):
    mark = f"<metadata><e:guest xmlns:e='urn:tuned-profiles-epyc:guest' mode='{mode}' node='0'/></metadata><cputune>"
    host.define(pinned("a", "40-47", node=1).replace("<cputune>", mark))
    host.define(pinned("b", "8-15").replace("<cputune>", mark.replace(mode, "pinned").replace("'0'", "'1'")))
    host.define(pinned("c", "16-31"))
    host.define(pinned("d", "42-43", node=1))
    assert list(host.whens("--defined a b")) == ["b", "a"]


def test_the_abi_check_can_fail(host):
    host.define(pinned("a", "14-17"))
    first = host.saved("a")
    host("vm --all --apply")
    assert not host.is_abi_stable("a", first, host.saved("a"))


def test_a_running_guest_that_gets_another_topology_is_not_re_pinned(host):
    host.define(pinned("a", "14-17").replace("cores='2' threads='2'", "cores='4' threads='1'"), start=True)
    assert (host.whens("--all --apply"), host.placed("a")[0]) == ({"a": "next-start"}, "14-17")


def test_a_running_guest_keeps_its_old_memory_and_its_new_from_others(host):
    host.define(pinned("db", "8-9", memory=50), start=True)
    host("vm --all --apply --node 1")
    host("vm --vcpus 2 --memory 50G", status=2)


def test_a_running_guest_that_waits_keeps_its_cores_from_the_others_of_the_command(host):
    mark = "<metadata><e:guest xmlns:e='urn:tuned-profiles-epyc:guest' node='1'/></metadata><cputune>"
    host.define(pinned("a", "8-15").replace("<cputune>", mark), start=True)
    host.define(plain("b", 8))
    host("vm --all --apply")
    assert (host.placed("a"), host.placed("b")) == (["8-15", "40-47"], ["16-23"])


def test_a_running_guest_carries_the_mark_at_once_since_a_migration_takes_its_live_xml(host):
    host.define(plain("a", 2), start=True)
    host("vm --all --apply")
    assert "adopted" in host["a"].XMLDesc(0)
    host("vm --undo")
    assert "adopted" not in host["a"].XMLDesc(0)


def test_an_edit_between_planning_and_defining_is_not_lost(host, monkeypatch):
    host.define(plain("a", 2))
    monkeypatch.setattr(originals, "save", lambda *_: edit(host, "a", "</devices>", DISK.format("vda") + "</devices>"))
    host("vm --all --apply", status=1)
    assert ("has just been changed" in host.said, "vda" in host.saved("a")) == (True, True)


@pytest.mark.parametrize("step", range(1, 4))
def test_after_a_kill_each_guest_is_old_or_new_and_undo_still_works(host, step):
    first = {}
    for name in "abc":
        host.define(plain(name, 4))
        first[name] = host.saved(name)
    host.changes, host.die_after = [], step
    with pytest.raises(Killed):
        host("vm --all --apply")
    assert [host.saved(name) != first[name] for name in "abc"] == [number < step - 1 for number in range(3)]
    host("vm --all --apply")
    host("vm --undo")
    assert {name: host.saved(name) for name in "abc"} == first


def refuse(monkeypatch, name):
    define = libvirt.virConnect.defineXML
    monkeypatch.setattr(libvirt.virConnect, "defineXML", lambda c, xml: define(c, xml.replace(f">{name}<", ">/<")))


def test_a_guest_that_libvirt_refuses_stays_and_the_others_go_on(host, monkeypatch):
    fragment(host, "8-9 16-17 24-25", start=False)
    refuse(monkeypatch, "g1")
    printed = host("vm --all --apply --keep-shape --node 1", status=1)
    assert ("g1: FAILED" in printed, "cannot change 'g1': libvirt" in host.said) == (True, True)
    assert [host.placed(f"g{number}") for number in range(3)] == [["40-41"], ["16-17"], ["56-57"]]


def test_no_guest_moves_to_the_cores_of_one_that_could_not_be_moved(host, monkeypatch):
    fragment(host, "8-11 16-19 20-21 24-29 40-47 48-55 56-63")
    refuse(monkeypatch, "g2")
    assert "Whole CCXs" not in host("vm --defined g0 g2 --defragment --apply", status=1)
    assert (host.placed("g0"), "still has its new cores" in host.said) == (["8-11"], True)


def test_all_leaves_out_a_guest_that_cannot_be_retuned_and_says_so(host):
    host.define(plain("good", 2))
    numa = "<cpu><numa><cell id='0' cpus='0-1' memory='1048576'/></numa></cpu>"
    host.define(plain("plug", 2, more="<maxMemory slots='2' unit='GiB'>8</maxMemory>" + numa))
    host("vm --defined good plug --apply", status=2)
    assert host.placed("good") == [""]
    assert host.whens("--all --apply", status=1) == {"good": "next-start"}
    assert "left as it is: 'plug': the domain has memory hot-plug" in host.said
    assert host.whens("--defined plug --keep-shape --apply") == {"plug": "next-start"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--defined dbb", "Did you mean 'db'?"),
        ("--defined db --undo", "is not adopted"),
        ("--apply --vcpus 2 --memory 1G", "--apply needs guests that exist"),
        ("--all --vcpus 4", "resize one guest"),
        ("--all --keep-shape --cpu host", "do not go together"),
        ("--all --topology pack:2", "Name libvirt with --connect"),
        ("--all --apply --topology pack:2", "a machine that is made up"),
        ("--all --apply --format xen", "Leave out --format"),
        ("--defragment --node 1", "Give its --vcpus too"),
        ("--defragment --vcpus 64", "does not fit"),
        ("--undo --diff", "do not go together"),
    ],
)
def test_refusals(host, line, said):
    host.define(plain("db", 2))
    host.define(plain("web", 2))
    host("vm " + line, status=2)
    assert (said in host.said, host.placed("db")) == (True, [""])


def test_only_root_may_apply(host, monkeypatch):
    monkeypatch.setattr(host, "is_root", lambda: False)
    host("vm --all --apply", status=2)
    assert "only root" in host.said


def test_a_damaged_record_is_named_and_the_guest_stays(host):
    host.define(plain("db", 2))
    host("vm --all --apply")
    (path,) = host.glob(originals.FOLDER + "/*")
    host.put(path, '{"schema_version": 1, "parts": [7]}')
    host("vm --undo", status=2)
    assert (path + " is damaged" in host.said, host.placed("db")) == (True, ["8-9"])


def test_apply_installs_the_hook(host):
    host.put("/etc/libvirt/qemu/networks/default.xml", "")
    host.define(plain("db", 2))
    host("vm --all --apply")
    assert os.access(host.path(HOOK), os.X_OK)
    assert {"libvirtd.service", "virtqemud.service"} == set(host.systemd.reloaded)


def fragment(host, guests, start=True):
    for number, cpus in enumerate(guests.split()):
        host.define(pinned(f"g{number}", cpus, node=int(cpus.partition("-")[0]) // 32), start)


def test_one_live_move_frees_a_ccx(host):
    fragment(host, "8-11 16-21 24-25 40-47 48-55 56-63")
    assert "g2: live\n       CPUs: 24-25 -> 22-23" in host("vm --defragment")
    assert "Whole CCXs that are free: 0 -> 1." in host("vm --defragment --apply")
    assert (host.placed("g2"), host.whens("--defragment")) == (["22-23"], {})


def test_a_gap_is_widened_for_a_guest_that_fits_none(host):
    host.define(
        pinned("fixed", "28-29").replace("</cputune>", "<vcpusched vcpus='0' scheduler='fifo' priority='1'/></cputune>")
    )
    fragment(host, "8-11 16-19 20-21 24-27 40-47 48-55 56-63")
    assert list(host.whens("--defined g0 g2 --defragment --apply").items()) == [("g2", "live"), ("g0", "live")]
    assert (host.placed("g2"), host.placed("g0")) == (["30-31"], ["20-23"])


def test_a_running_guest_that_changes_its_node_keeps_its_cores_until_it_restarts(host):
    fragment(host, "8-11 16-23 24-31 40-43 48-55 56-63")
    assert list(host.whens("--defragment --apply").values()) == ["next-start"]
    assert sorted(map(host.placed, ("g0", "g3"))) == [["40-43", "12-15"], ["8-11"]]
    host("vm --vcpus 8 --memory 1G", status=2)


def test_no_guest_moves_to_a_node_that_lacks_its_memory(host):
    fragment(host, "16-23 24-31 48-55 56-63")
    host.define(pinned("a", "8-11", memory=40))
    host.define(pinned("b", "40-43", node=1, memory=40))
    assert "No few moves free a whole CCX" in host("vm --defragment")


def test_room_is_made_with_no_more_moves_than_the_new_guest_needs(host):
    fragment(host, "8-9 10-11 16-19 24-27 40-43 48-51 56-59")
    assert len(host.whens("--defragment")) == 3
    assert host.whens("--defragment --vcpus 4") == {}
    assert "fits in 1 CCX" in host("vm --defragment --vcpus 6 --apply")
    assert len(host.glob(originals.FOLDER + "/*")) == 1
    (new,) = json.loads(host("vm --vcpus 6 --memory 1G --format json"))["guests"]
    assert len(TWO_NODES.ccxs_in(frozenset(new["vcpu_pins"]))) == 1
    assert_apart(host)


def test_two_live_moves_are_better_than_one_restart(host):
    fragment(host, "8-13 40-41 42-43 16-31 48-49 56-63")
    assert host.whens("--defined g0 g1 g2 --defragment --vcpus 8") == {"g1": "live", "g2": "live"}


def test_shared_guests_are_gathered_without_overcommitting(host):
    for number in range(3):
        host.define(plain(f"s{number}", 4))
    host("vm --all --mode shared --apply")
    assert re.search(r"free: 3 -> 4", host("vm --defragment --apply"))
    assert sorted(Counter(host.placed(f"s{number}")[0] for number in range(3)).values()) == [1, 2]


MACHINES = [TWO_NODES, machine(ccxs=6, cores=8, processor=GENOA), machine(sockets=2, nodes=2, cores=3, processor=ROME)]


@pytest.mark.parametrize("seed", range(len(MACHINES)))
def test_a_random_life(tmp_path, monkeypatch, capsys, seed):
    with Hypervisor(tmp_path, monkeypatch, capsys, MACHINES[seed]) as host:
        assert check_random_life(host, seed, rounds=8)["--defragment live"]
