"""A retune keeps what the domain's owner meant, or says what it changes, or refuses."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from machines import M32_TEXT
from test_vm_audit import CARDS
from test_vm_libvirt import CAPABILITIES, accepted, retuned, vm
from tuned_epyc.cli import main
from tuned_epyc.machine import hwloc

PINS = "".join(f"<vcpupin vcpu='{vcpu}' cpuset='{cpu}'/>" for vcpu, cpu in enumerate((8, 10, 12, 14)))
FIFO = "<vcpusched vcpus='{}' scheduler='fifo' priority='7'/>"
CELL = "<cell id='{0}' cpus='{1}' memory='1' unit='GiB'>{2}</cell>"
CELLS = "<numa>" + CELL.format(0, "0-1", "{}") + CELL.format(1, "2-3", "") + "{}</numa>"
WINDOWS = (
    "<metadata><i:libosinfo xmlns:i='urn:osinfo'><i:os id='http://microsoft.com/win/11'/></i:libosinfo></metadata>"
)


def xml(top="", tune="", cpu="", devices="", vcpu="<vcpu>4</vcpu>", mode="host-passthrough", name="old"):
    return f"""<domain type='kvm' xmlns:q='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>{name}</name><memory unit='GiB'>2</memory>{vcpu}<cputune>{tune}</cputune>
  <os firmware='efi'><type arch='x86_64' machine='q35'>hvm</type></os>
  <cpu mode='{mode}'>{cpu}</cpu><devices>{devices}</devices>{top}
</domain>
"""


def arguments(*words):
    return "<q:commandline>" + "".join(f"<q:arg value='{word}'/>" for word in words) + "</q:commandline>"


def on_m32(tmp_path, text, *options, status=0):
    return retuned(tmp_path, text, *options, host=M32_TEXT, status=status)


def test_real_time_vcpus_keep_a_core_each(tmp_path):
    done = on_m32(tmp_path, xml(tune=PINS + FIFO.format("0-3")))
    root = ElementTree.fromstring(accepted(done.stdout))
    assert [pin.get("cpuset") for pin in root.iter("vcpupin")] == ["8", "10", "12", "14"]
    assert (root.find("cpu/topology").get("threads"), root.find("cputune/emulatorpin").get("cpuset")) == ("1", "0-7")
    assert FIFO.format("0-3") in done.stdout
    assert on_m32(tmp_path, done.stdout, "--diff").stdout == ""
    vm("--audit", "--domain", tmp_path / "in.xml", host=M32_TEXT)
    assert "real-time vCPUs could" in on_m32(tmp_path, xml(tune=FIFO.format("1")), "--mode", "shared", status=2).stderr


@pytest.mark.parametrize("vcpus", [2, 6])
def test_a_scheduler_for_every_vcpu_follows_a_resize(tmp_path, vcpus):
    done = on_m32(tmp_path, xml(tune="".join(map(FIFO.format, range(4)))), "--vcpus", vcpus)
    assert re.findall("<vcpusched.*?>", done.stdout) == [FIFO.format(f"0-{vcpus - 1}")]


@pytest.mark.parametrize(
    ("words", "what"),
    [
        (("-cpu", "Penryn,vendor=GenuineIntel"), "the CPU model"),
        (("-smp", "4,cores=4"), "the count of vCPUs"),
        (("--smp", "4"), "the count of vCPUs"),
        (("-machine", "usb=off,smp.cores=4"), "the count of vCPUs"),
        (("-numa", "node"), "the NUMA cells"),
        (("-mem-path", "/dev/hugepages"), "the memory"),
    ],
)
def test_qemu_arguments_that_override_ours_are_told_and_fail_the_audit(tmp_path, words, what):
    done = on_m32(tmp_path, xml(arguments("-no-hpet", *words)))
    assert f"in <qemu:commandline> overrides {what}" in done.stderr
    (tmp_path / "in.xml").write_text(done.stdout)
    audited = vm("--audit", "--domain", tmp_path / "in.xml", "--format", "json", host=M32_TEXT, status=1)
    assert [fault["kind"] for fault in json.loads(audited.stdout)["faults"]] == ["override"]


QUEUES = "<controller type='scsi' model='virtio-scsi'><driver queues='4'/></controller>"
TOLD = {
    "each vCPU had a core, and now two share one": (xml(tune=PINS), ()),
    "from 'host-model' to host-passthrough": (xml(mode="host-model"), ("--cpu", "host")),
    "the CPU stays 'host-model'": (xml(mode="host-model"), ()),
    "from 'Opteron_G5' to host-passthrough": (xml(mode="custom", cpu="<model>Opteron_G5</model>"), ("--cpu", "host")),
    "sees that model's size of L3": (xml(mode="custom", cpu="<model>EPYC</model>"), ("--vcpus", 8)),
    "<currentMemory> becomes 2 GiB": (xml("<currentMemory unit='GiB'>1</currentMemory>"), ()),
    "from interleave to strict": (xml("<numatune><memory mode='interleave' nodeset='0'/></numatune>"), ()),
    "<page> loses its nodeset": (
        xml("<memoryBacking><hugepages><page size='2048' nodeset='0'/></hugepages></memoryBacking>"),
        (),
    ),
    "2 NUMA cells are replaced by 1": (xml(cpu=CELLS.format("", "")), ()),
    "<emulatorsched> is real-time": (xml(tune="<emulatorsched scheduler='fifo' priority='1'/>"), ()),
    "<iothreadsched> is real-time": (
        xml("<iothreads>1</iothreads>", "<iothreadsched iothreads='1' scheduler='rr' priority='1'/>"),
        (),
    ),
    "all vCPUs now start online": (xml(vcpu="<vcpu current='2'>4</vcpu>"), ("--vcpus", 8)),
    "the queues of a device's <driver> did not": (xml(devices=QUEUES), ("--vcpus", 2)),
    "<global_quota> did not": (xml(tune="<global_quota>400000</global_quota>"), ("--vcpus", 8)),
    "<tseg> did not": (xml("<features><smm state='on'><tseg>16</tseg></smm></features>"), ("--vcpus", 8)),
    "'/system/vms' is outside machine.slice": (xml("<resource><partition>/system/vms</partition></resource>"), ()),
    "stays encrypted (sev-es)": (xml("<launchSecurity type='sev'><policy>0x0007</policy></launchSecurity>"), ()),
    "lacks the device 0000:55:00.0": (
        xml(devices="<hostdev type='pci'><source><address bus='0x55' slot='0' function='0'/></source></hostdev>"),
        (),
    ),
}


@pytest.mark.parametrize("words", TOLD)
def test_a_change_is_told(tmp_path, words):
    text, options = TOLD[words]
    done = on_m32(tmp_path, text, *options)
    assert words in done.stderr
    accepted(done.stdout)


def test_a_domain_with_none_of_that_gets_no_warning(tmp_path):
    plain = xml(arguments("-no-hpet") + "<resource><partition>/machine</partition></resource>", devices=QUEUES)
    assert retuned(tmp_path, plain.replace(">4<", ">8<")).stderr == ""


CACHETUNE = "<cachetune vcpus='0-3'><cache id='1' level='3' type='both' size='4' unit='MiB'/></cachetune>"
REFUSED = {
    "<cachetune>": xml(tune=PINS + CACHETUNE),
    "<memorytune>": xml(tune="<memorytune vcpus='0'><node id='0' bandwidth='50'/></memorytune>"),
    "<interconnects>": xml(cpu=CELLS.format("", "<interconnects/>")),
    "the cell's <cache>": xml(cpu=CELLS.format("<cache level='1'/>", "")),
    "<nodemask>": xml(devices="<memory model='sgx-epc'><source><nodemask>0</nodemask></source></memory>"),
    "<memory> device in one": xml(devices="<memory model='dimm'><target><node>0</node></target></memory>"),
    "<acpi nodeset>": xml(devices="<hostdev type='pci'><acpi nodeset='1-8'/></hostdev>"),
    "'a\\nhookscript: x' cannot name a guest": xml(name="a\nhookscript: x"),
    "more than 100 deep": xml("<metadata>" + "<a>" * 400 + "</a>" * 400 + "</metadata>"),
    "mode: 'often' is not a valid value": xml(
        "<metadata><guest xmlns='urn:tuned-profiles-epyc:guest' mode='often'/></metadata>"
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_carried_along_is_refused_by_name(tmp_path, words):
    done = on_m32(tmp_path, REFUSED[words], status=2)
    assert (done.stdout, words in done.stderr) == ("", True), done.stderr


@pytest.mark.parametrize("form", ["proxmox", "nova", "xen", "qemu"])
def test_a_newline_in_a_name_reaches_no_format(tmp_path, form):
    assert on_m32(tmp_path, xml(name="a&#10;hookscript: x"), "--format", form, status=2).stdout == ""


def test_the_deepest_xml_that_is_accepted_is_retuned(tmp_path):
    deep = "<metadata>" + "<a>" * 98 + "</a>" * 98 + "</metadata>"
    assert deep in on_m32(tmp_path, xml(deep)).stdout


def test_a_cache_allocation_stays_with_vcpus_that_stay(tmp_path):
    done = on_m32(tmp_path, xml(tune=PINS + CACHETUNE), "--threads", 1)
    assert CACHETUNE in done.stdout
    (tmp_path / "in.xml").write_text(done.stdout)
    assert "<cachetune> were not checked" in vm("--audit", "--domain", tmp_path / "in.xml", host=M32_TEXT).stderr


@pytest.mark.parametrize("top", [WINDOWS, "<features><hyperv/></features>"])
@pytest.mark.parametrize(("vcpus", "options", "dies"), [(10, (), 1), (16, (), 1), (16, ("--dies", "on"), 2)])
def test_windows_sees_no_dies_unless_asked(tmp_path, top, vcpus, options, dies):
    done = on_m32(tmp_path, xml(top), "--vcpus", vcpus, *options)
    assert f"sockets='1' dies='{dies}' cores='{vcpus // 2 // dies}' threads='2'" in done.stdout
    assert ("Use 8 or 16." in done.stderr) == (vcpus == 10)
    assert ("count dies as sockets" in done.stderr) == (not options)
    assert on_m32(tmp_path, accepted(done.stdout), "--diff").stdout == ""
    vm("--audit", "--domain", tmp_path / "in.xml", host=M32_TEXT)


def test_a_conversion_to_snp_is_told_and_can_be_declined(tmp_path):
    (tmp_path / "caps.xml").write_text(CAPABILITIES)
    host = ("--set", "sev=snp", "--domcapabilities", tmp_path / "caps.xml")
    done = on_m32(tmp_path, xml(), *host)
    assert "sev-snp" in done.stdout
    assert re.search("converted to snp.*--sev off", done.stderr)
    assert "converted" not in on_m32(tmp_path, done.stdout, *host).stderr
    assert "launchSecurity" not in on_m32(tmp_path, xml(), *host[:2], "--sev", "off").stdout


def test_a_guest_goes_near_a_virtual_function_that_the_capture_lacks(tmp_path, monkeypatch, capsys):
    function = "<interface type='hostdev'><source><address type='pci' bus='0xc1' slot='0x02'/></source></interface>"
    (tmp_path / "in.xml").write_text(xml(devices=function))
    monkeypatch.setattr(hwloc, "load", lambda source: CARDS)
    assert main.main(["vm", "--topology", M32_TEXT, "--domain", str(tmp_path / "in.xml")]) == 0
    assert "<memory mode='strict' nodeset='1'/>" in capsys.readouterr().out


# Each place where libvirt's schema takes a set or a count of CPUs or nodes. docs/vm.md says what becomes of each.
KNOWN = {
    *("vcpu", "vcpu@cpuset", "vcpu@current", "vcpupin@cpuset", "vcpupin@vcpu", "emulatorpin@cpuset", "cell@cpus"),
    *("iothreadpin@cpuset", "vcpusched@vcpus", "iothreadsched@iothreads", "cachetune@vcpus", "memorytune@vcpus"),
    *("monitor@vcpus", "page@nodeset", "memory@nodeset", "memnode@nodeset", "nodemask", "acpi@nodeset"),
}


def sets_and_counts(schemas):
    """Names each element, or element@attribute, of a domain whose value is a set or a count of CPUs or nodes."""
    found = set()

    def walk(node, place):
        kind, name = node.tag.partition("}")[2], node.get("name")
        place = {"element": name, "attribute": f"{place}@{name}"}.get(kind, place)
        found.update([place] if kind == "ref" and name in ("cpuset", "countCPU", "vcpuid") else [])
        for child in node:
            walk(child, place)

    for name in ("domaincommon.rng", "cputypes.rng"):
        walk(ElementTree.parse(Path(schemas, name)).getroot(), "")
    return found


def test_libvirts_schema_has_no_set_of_cpus_or_nodes_that_we_do_not_know():
    assert {"vcpupin@cpuset", "cell@cpus"} <= sets_and_counts("/usr/share/libvirt/schemas") <= KNOWN


def test_another_format_is_told_of_real_time_and_encryption(tmp_path):
    old = xml("<launchSecurity type='sev'><policy>0x0003</policy></launchSecurity>", tune=FIFO.format("0-3"))
    flavor = on_m32(tmp_path, old, "--format", "nova").stdout
    assert {"hw:cpu_realtime=true", "hw:mem_encryption=true"} <= set(flavor.split())


def test_a_domain_that_stays_with_snp_gets_no_huge_pages(tmp_path):
    old = xml("<launchSecurity type='sev-snp'><policy>0x00030000</policy></launchSecurity>")
    assert "<hugepages" not in retuned(tmp_path, old, "--set", "hugepages=16G").stdout


def test_the_setting_never_weakens_a_guests_encryption(tmp_path):
    old = xml("<launchSecurity type='sev-snp'><policy>0x00030000</policy></launchSecurity>")
    assert "type='sev-snp'" in on_m32(tmp_path, old, "--set", "sev=sev").stdout
    (tmp_path / "7.conf").write_text("amd-sev: type=snp\nbios: ovmf\nmachine: q35\n")
    assert "type=snp" in vm("--domain", tmp_path / "7.conf", "--set", "sev=sev").stdout
    assert re.search("from snp.*give --sev snp", vm("--domain", tmp_path / "7.conf", "--sev", "sev").stderr)


def test_real_time_is_added_to_the_domains_own_and_can_be_undone(tmp_path):
    own = xml(tune=FIFO.format("2-3") + "<vcpusched vcpus='0-1' scheduler='batch'/>")
    assert "vCPUs 2-3 stay real-time" in on_m32(tmp_path, own, "--realtime", "off").stderr
    on = on_m32(tmp_path, own, "--realtime").stdout
    assert re.findall("<vcpusched.*?>", on) == [FIFO.format("2-3"), FIFO.format("0-1").replace("7", "1")]
    off = on_m32(tmp_path, on, "--realtime", "off", "--mode", "shared")
    assert re.findall("vcpusched|pmu|realtime", accepted(off.stdout)) == []
    assert "vCPUs 0-3 are real-time no longer" in off.stderr


def test_our_mark_is_found_after_another_tool_has_rewritten_the_file(tmp_path):
    ours = on_m32(tmp_path, xml(WINDOWS), "--mode", "shared").stdout
    rewritten = ElementTree.tostring(ElementTree.fromstring(ours))
    assert b"epyc:guest " not in rewritten
    assert on_m32(tmp_path, rewritten, "--diff").stdout == ""
    assert "shared" not in on_m32(tmp_path, rewritten, "--mode", "pinned").stdout
