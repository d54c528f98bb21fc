"""An adopted guest that arrives or starts, and what verify says of it."""

import subprocess
import time

import pytest

from guest_life import Hypervisor, pinned, plain
from machines import ROME, machine
from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.reconciler.concerns import guests
from tuned_epyc.vm.formats.libvirt_marks import with_adoption


@pytest.fixture
def host(tmp_path, monkeypatch, capsys):
    with Hypervisor(tmp_path, monkeypatch, capsys) as made:
        yield made


def adopted(*arguments, **options):
    return with_adoption(pinned(*arguments, **options), True)


def where(xml):
    domain = libvirt_xml.parse(xml, "placed")
    return cpulist.to_text(domain.cpus), [cpulist.to_text(bank.nodes) for bank in domain.banks]


def fill(host, *lists):
    for cpus in lists:
        host.define(pinned("on" + cpus, cpus, node=int(cpus.partition("-")[0]) // 32), start=True)


@pytest.mark.parametrize("operation", ["migrate", "restore"])
def test_an_arrival_keeps_free_cores_and_leaves_taken_ones(host, operation):
    assert where(host.hook(operation, adopted("a", "16-19"))) == ("16-19", ["0"])
    assert where(host.hook(operation, adopted("b", "16-19"))) == ("8-11", ["0"])
    fill(host, "12-15", "20-31")
    assert where(host.hook(operation, adopted("c", "16-19"))) == ("40-43", ["1"])
    assert host.log == ["'b': arrives on CPUs 8-11, and not 16-19", "'c': arrives on CPUs 40-43, and not 16-19"]


def test_an_arrival_goes_where_its_huge_pages_are_free_and_keeps_them_from_the_next(host):
    for node, count in enumerate([512, 1024]):
        for name in ("nr_hugepages", "free_hugepages"):
            host.put(f"/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB/{name}", str(count))
    pages = "<memoryBacking><hugepages><page size='2048'/></hugepages></memoryBacking><cputune>"
    found = [where(host.hook("migrate", adopted(name, "8-9").replace("<cputune>", pages)))[1] for name in "abc"]
    assert found == [["0"], ["1"], ["1"]]


def test_no_other_guest_is_touched(host):
    fill(host, "16-19")
    assert host.hook("migrate", pinned("a", "16-19")) == ""
    host.define(pinned("a", "16-19"), start=True)
    host.settle("a")
    assert host.placed("a") == ["16-19"]


def test_the_definition_decides_for_a_state_that_was_saved_earlier(host):
    host.define(pinned("a", "16-19"))
    state = host.saved("a")
    host("vm --all --apply --keep-shape --node 1")
    assert where(host.hook("restore", state)) == ("40-43", ["1"])
    state = host.saved("a")
    host("vm --undo")
    assert host.hook("restore", state) == ""


@pytest.mark.parametrize(
    ("first", "then", "place"), [("--mode shared", "--mode pinned", "16-19"), ("--node 0", "--node 1", "40-43")]
)
def test_a_restore_follows_what_was_asked_while_the_guest_was_saved(host, first, then, place):
    for name in "ab":
        host.define(pinned(name, "8-11"))
    host(f"vm --all --apply --keep-shape --packing dense {first}")
    state = host.saved("a")
    host(f"vm --defined a --apply --keep-shape {then}")
    host.libvirt.createXML(host.hook("restore", state))
    host.settle("a")
    assert (host.placed("a"), host.faults()) == ([place], {})


def test_verify_sees_a_thread_that_has_left_its_pin(host):
    host.define(adopted("a", "8-9"), start=True)
    host.put("/run/libvirt/qemu/a.pid", "700")
    host.add_task(700, "qemu", mask="0-7")
    host.add_task(700, "CPU 1/KVM", tid=701, mask="9")
    assert host.faults() == {}
    host.change_task(701, mask="9-10")
    assert host.faults() == {"placement": ["a: its vCPU threads may use CPUs 10, against their pins"]}


@pytest.mark.parametrize(
    "other",
    [
        machine(sockets=2, ccxs=8, cores=2, processor=ROME),
        machine(ccxs=4, cores=16),
        machine(nodes=4, cores=4, threads=1),
    ],
    ids=["smaller CCXs", "one node", "no SMT"],
)
@pytest.mark.parametrize("vcpus", [16, 32])
def test_a_guest_from_another_kind_of_host_passes_the_abi_check(tmp_path, monkeypatch, capsys, other, vcpus):
    with Hypervisor(tmp_path / "source", monkeypatch, capsys) as host:
        host.define(plain("a", vcpus))
        host("vm --all --apply")
        xml = host.saved("a")
    with Hypervisor(tmp_path / "target", monkeypatch, capsys, other) as host:
        placed = host.hook("migrate", xml)
        host.define(xml)
        assert host.is_abi_stable("a", xml, placed)
        host.libvirt.createXML(placed)
        host.settle("a")
        assert (len(host.placed("a")), host.faults()) == (1, {})
        assert len(cpulist.parse(host.placed("a")[0]) - host.plan.reserved) == vcpus


def test_no_memnode_is_added_to_a_guest_that_brings_its_memory(host):
    cells = "<cpu><numa><cell id='0' cpus='0' memory='524288'/><cell id='1' cpus='1' memory='524288'/></numa></cpu>"
    placed = host.hook("migrate", with_adoption(plain("a", 2, more=cells), True))
    assert ("<vcpupin" in placed, "<memnode" in placed) == (True, False)


def test_a_guest_that_starts_on_taken_cores_moves_within_its_node_and_so_does_its_definition(host):
    fill(host, "8-11", "16-23", "24-31")
    host.define(adopted("a", "16-19"), start=True)
    assert host.faults()["overlap"] == ["a shares CPUs 16-19 with on16-23"]
    host.settle("a")
    assert (host.placed("a"), host.faults()) == (["12-15"], {})


def test_with_its_node_full_it_runs_far_from_its_memory_and_its_next_start_is_right(host):
    fill(host, "8-15", "16-23", "24-31")
    host.define(adopted("a", "16-19"), start=True)
    host.settle("a")
    assert (host.placed("a"), where(host.saved("a"))) == (["40-43"], ("40-43", ["1"]))
    assert "a: it has vCPUs on node 1, and their memory on node 0" in host.faults()["placement"]


def test_where_nothing_fits_it_has_the_free_cores_and_no_real_time(host):
    fill(host, "8-31", "40-61")
    fifo = "<vcpusched vcpus='0-3' scheduler='fifo' priority='1'/></cputune>"
    placed = host.hook("migrate", adopted("a", "16-19").replace("</cputune>", fifo))
    assert (where(placed), "fifo" in placed) == (("62-63", ["0-1"]), False)
    assert host.faults() == {"placement": ["a: its 4 vCPUs share 2 CPUs"]}
    assert "nothing fits" in host.log[-1]


def test_with_no_free_core_it_takes_those_of_guests_that_are_shut_off(host):
    fill(host, "8-31", "40-55")
    host.define(pinned("idle", "56-63", node=1))
    assert where(host.hook("migrate", adopted("a", "16-19")))[0] == "56-63"
    assert host.faults()["overlap"] == ["a shares CPUs 56-63 with idle"]


def test_without_a_profile_no_guest_is_placed_and_reset_takes_the_hook_out(host):
    host.define(plain("a", 2))
    host.write_files()
    host("vm --all --apply")
    assert host.exists(guests.HOOK)
    life_cycle.reset(host)
    assert (host.exists(guests.HOOK), host.exists(published.PLAN)) == (False, False)
    assert host.hook("migrate", adopted("b", "8-9")) == ""


@pytest.mark.parametrize(
    ("program", "is_adopted", "printed"),
    [
        ("echo placed", True, "placed"),
        ("echo placed", False, ""),
        ("echo half; echo oops >&2; exit 1", True, ""),
        ("echo half; exec sleep 9", True, ""),
    ],
)
def test_the_script_prints_only_a_whole_result_and_always_exits_0(tmp_path, program, is_adopted, printed):
    (tmp_path / "ours").write_text(program)
    script = guests._HOOK_TEXT.replace("KILL 60 /usr/bin/epyc-tune", f"KILL 1 sh {tmp_path}/ours")
    xml, start = with_adoption(plain("a", 2), is_adopted), time.monotonic()
    done = subprocess.run(
        ["sh", "-c", script, "hook", "a", "migrate", "begin", "-"],
        input=xml,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout, done.stderr, time.monotonic() - start < 8) == (0, printed, "", True)
    subprocess.run(["shellcheck", "-"], input=guests._HOOK_TEXT, text=True, check=True)
