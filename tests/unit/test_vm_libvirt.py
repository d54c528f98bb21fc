"""Generated and retuned domains, through the real command, libvirt's schema and its test driver."""

import json
import subprocess
from xml.etree import ElementTree

import libvirt
import pytest

from machines import EPYC_7702, EPYC_7702_TEXT, GENOA, M32_TEXT, ROME, epyc_tune, machine
from test_vm_placement import NPS4, place
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.machine.model import Device, Processor
from tuned_epyc.vm import sev
from tuned_epyc.vm.formats import libvirt as domains

OLD = """<?xml version="1.0" encoding="UTF-8"?>
<!-- The <database> & its notes -->
<domain type="kvm" xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
  <name>db &amp; co</name>
  <metadata>
    <app:owner xmlns:app="http://example.org/app" note="a > b"><![CDATA[<vcpu>Zoë</vcpu>]]></app:owner>
  </metadata>
  <memory unit="GiB">8</memory>
  <currentMemory unit="GiB">4</currentMemory>
  <vcpu placement="auto">8</vcpu> <!-- sized for the peak -->
  <iothreads>2</iothreads>
  <cputune>
    <shares>2048</shares>
    <vcpupin vcpu="0" cpuset="1"/>
  </cputune>
  <os firmware="efi">
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <cpu mode="host-model" check="partial">
    <feature policy="disable" name="svm"/>
    <numa>
      <!-- one cell was enough -->
      <cell id="0" cpus="0-7" memory="8" unit="GiB"/>
    </numa>
  </cpu>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2"/>
      <source file="/var/lib/libvirt/images/db.qcow2"/>
      <target dev="vda" bus="virtio"/>
    </disk>
    <interface type="network">
      <source network="default"/>
      <model type="virtio"/>
    </interface>
    <controller type="virtio-serial"/>
    <channel type="unix"><target type="virtio" name="org.qemu.guest_agent.0"/></channel>
    <memballoon model="virtio"/>
  </devices>
  <qemu:commandline>
    <qemu:arg value="-no-hpet"/>
  </qemu:commandline>
</domain>
"""
CAPABILITIES = """<domainCapabilities><features>
<sev supported='yes'><cbitpos>51</cbitpos><reducedPhysBits>5</reducedPhysBits><maxESGuests>9</maxESGuests></sev>
<launchSecurity supported='yes'><enum name='sectype'><value>sev</value><value>sev-snp</value></enum></launchSecurity>
</features></domainCapabilities>"""


def vm(*arguments, host=EPYC_7702_TEXT, status=0):
    done = epyc_tune("vm", "--topology", host, *arguments)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def accepted(xml):
    """Validates the XML against libvirt's schema, defines it in the test driver, and returns libvirt's copy."""
    checked = subprocess.run(["virt-xml-validate", "-", "domain"], input=xml.encode(), capture_output=True, check=False)
    assert checked.returncode == 0, checked.stderr.decode() + xml
    defined = libvirt.open("test:///default").defineXML(xml)
    try:
        return defined.XMLDesc(0)
    finally:
        defined.undefine()


def retuned(tmp_path, xml, *arguments, **options):
    (tmp_path / "in.xml").write_bytes(xml if isinstance(xml, bytes) else xml.encode())
    return vm("--domain", tmp_path / "in.xml", *arguments, **options)


def test_eight_vcpus_see_their_siblings():
    root = ElementTree.fromstring(accepted(vm("--vcpus", 8, "--memory", "16G", "--format", "libvirt").stdout))
    assert root.find("cpu").get("mode") == "host-passthrough"
    assert root.find("cpu/topology").attrib.items() >= {"sockets": "1", "cores": "4", "threads": "2"}.items()
    assert root.find("cpu/feature[@name='topoext']").get("policy") == "require"
    assert [int(pin.get("cpuset")) for pin in root.iter("vcpupin")] == [4, 132, 5, 133, 6, 134, 7, 135]
    assert root.find("cputune/emulatorpin").get("cpuset") == "0-3,128-131"
    assert root.find("cputune/iothreadpin").get("cpuset") == "0-3,128-131"
    assert root.find("numatune/memory").attrib == {"mode": "strict", "nodeset": "0"}
    assert root.find("cpu/numa") is None


@pytest.mark.parametrize("floating", [False, True])
@pytest.mark.parametrize("pages", ["none", "200G"])
@pytest.mark.parametrize("vcpus", [1, 2, 3, 12, 16, 20, 56, 120, 240])
def test_libvirt_reads_back_what_was_planned(vcpus, pages, floating):
    (g,) = place(NPS4, f"vcpus={vcpus},memory=16G", floating=floating, hugepages=pages, hugepage_size="1G")
    xml = accepted(domains.new(g, True, None))
    seen = libvirt_xml.parse(xml, "libvirt")
    assert (seen.allowed, seen.shape, seen.memory, seen.page_bytes) == (g.allowed, g.shape, g.memory, g.page_bytes)
    assert [(bank.vcpus, bank.nodes) for bank in seen.banks] == [(set(c.vcpus), {c.node}) for c in g.cells]
    assert seen.cache_passthrough == (not floating and vcpus in (16, 56, 120, 240) and g.shape.cores == 4)
    assert domains.retune(xml, g, True, None) == xml


def test_locked_memory_has_a_limit():
    (g,) = place(EPYC_7702, "vcpus=240,memory=200G", hugepages="200G", hugepage_size="1G")
    root = ElementTree.fromstring(accepted(domains.new(g, True, None)))
    assert [child.tag for child in root.find("memoryBacking")] == ["hugepages", "nosharepages", "locked"]
    assert int(root.findtext("memtune/hard_limit")) == 222 << 20
    assert [[s.get("value") for s in cell.iter("sibling")] for cell in root.iter("cell")] == [
        ["10", "32"],
        ["32", "10"],
    ]


def test_a_huge_guest_with_a_device():
    host = machine(sockets=2, ccxs=12, cores=8, processor=GENOA)
    host = host._replace(devices=(Device("0000:c1:00.1", "gpu", (), host.nodes[1].cpus),))
    xml = accepted(domains.new(place(host, "vcpus=352,memory=64G,device=c1:00.1")[0], True, None))
    driver = ElementTree.fromstring(xml).find("devices/iommu/driver")
    assert driver.attrib == {"intremap": "on", "caching_mode": "on", "eim": "on"}
    assert libvirt_xml.parse(xml, "libvirt").devices == ("0000:c1:00.1",)


def test_markup_in_a_name_stays_text():
    name = "<b a='1'>&amp;\"é\"]]><!--$(id)"
    size = ("--vcpus", 2, "--memory", "1G", "--name", name)
    assert ElementTree.fromstring(accepted(vm(*size, "--format", "libvirt").stdout)).findtext("name") == name
    assert name in "".join(ElementTree.fromstring(vm(*size, "--format", "svg").stdout).itertext())
    assert json.loads(vm(*size, "--format", "json").stdout)["guests"][0]["name"] == name


@pytest.mark.parametrize("arguments", [(), ("--vcpus", 240, "--set", "hugepages=16G"), ("--mode", "floating")])
def test_retuning_keeps_the_rest_and_then_changes_nothing(tmp_path, arguments):
    once = retuned(tmp_path, OLD, *arguments).stdout
    ours = ("<memory", "<currentMemory", "<vcpu ", "<vcpupin", "<cpu ", "numa>", "<cell")
    kept = [line.strip() for line in OLD.splitlines() if not any(word in line for word in ours)]
    assert [line for line in map(str.strip, once.splitlines()) if line in kept] == kept
    assert "</vcpu> <!-- sized for the peak -->\n" in once
    assert len(ElementTree.fromstring(accepted(once)).findall("cputune/iothreadpin")) == 2
    assert retuned(tmp_path, once, *arguments).stdout == once
    assert retuned(tmp_path, once, "--diff", *arguments).stdout == ""
    vm("--audit", "--domain", tmp_path / "in.xml")


@pytest.mark.parametrize("text", [OLD, OLD.rstrip(), OLD.replace("\n", "")])
def test_the_diff_applies(tmp_path, text):
    whole, diff = retuned(tmp_path, text).stdout, retuned(tmp_path, text, "--diff").stdout
    subprocess.run(["patch", "-s", tmp_path / "in.xml"], input=diff.encode(), check=True)
    assert (tmp_path / "in.xml").read_text() == whole != text


def test_a_file_from_windows(tmp_path):
    assert retuned(tmp_path, OLD.replace("\n", "\r\n").encode("utf-8-sig")).stdout == retuned(tmp_path, OLD).stdout
    assert "not UTF-8" in retuned(tmp_path, OLD.encode("utf-16"), status=2).stderr


def test_a_well_placed_guest_stays_where_it_is(tmp_path):
    xml = domains.new(place(EPYC_7702, "vcpus=8,memory=1G,count=30")[17], True, None)
    assert retuned(tmp_path, xml).stdout == xml


def test_a_named_epyc_model_and_huge_pages_stay(tmp_path):
    old = OLD.replace('<cpu mode="host-model" check="partial">', "<cpu mode='custom'><model>EPYC-Rome</model>")
    old = old.replace("<iothreads>", "<memoryBacking><hugepages/></memoryBacking><iothreads>")
    root = ElementTree.fromstring(accepted(retuned(tmp_path, old).stdout))
    assert (root.findtext("cpu/model"), root.find("cpu/cache").get("mode")) == ("EPYC-Rome", "emulate")
    assert root.find("memoryBacking/hugepages/page").get("size") == "2048"


@pytest.mark.parametrize(
    ("setting", "size", "assumed"),
    [("hugepage_size=2M", "2048", True), ("hugepage_size=1G", "1048576", True), ("hugepages=32G", "2048", False)],
)
def test_an_assumed_size_of_huge_page_is_told(tmp_path, setting, size, assumed):
    old = OLD.replace("<iothreads>", "<memoryBacking><hugepages/></memoryBacking><iothreads>")
    done = retuned(tmp_path, old, "--set", setting)
    assert ElementTree.fromstring(done.stdout).find("memoryBacking/hugepages/page").get("size") == size
    assert ("names no size" in done.stderr) == assumed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid XML"),
        (OLD[:400], "not valid XML"),
        ("<network/>", "not a libvirt <domain>"),
        ("<domain><name>a</name></domain>", "needs a <name> and a <memory>"),
        ('<!DOCTYPE d [<!ENTITY a "b">]><domain/>', "entities"),
        (OLD.replace('"auto">8', '"auto">many'), "<vcpu> cannot be 'many'"),
        (OLD.replace('memory="8" unit="GiB"', 'memory="8" unit="cups"'), "unit 'cups'"),
        (OLD.replace('vcpu="0" ', ""), "lacks the attribute 'vcpu'"),
        (OLD.replace("<iothreads>", "<maxMemory slots='2'>99999999</maxMemory><iothreads>"), "hot-plug"),
        (OLD.replace('<cell id="0"', '<cell memAccess="shared" id="0"'), "shares its memory"),
        (OLD.replace("<iothreads>", "<memtune><hard_limit unit='cups'>9</hard_limit></memtune><iothreads>"), "'cups'"),
        (OLD.replace('type="kvm"', 'type="qemu"'), "Turn on SVM"),
        (OLD.replace('type="kvm"', 'type="lxc"'), "only a KVM guest"),
    ],
    ids=range(13),
)
def test_a_bad_domain_is_refused(tmp_path, text, cause):
    done = retuned(tmp_path, text, status=2)
    assert (done.stdout, cause in done.stderr) == ("", True), done.stderr


@pytest.mark.parametrize(
    ("before", "added", "change"),
    [
        ("<shares>", "<vcpusched vcpus='1-7' scheduler='batch'/>", "--vcpus=4"),
        ("<iothreads>", "<memoryBacking><source type='anonymous'/></memoryBacking>", "--set=hugepages=32G"),
        ("<iothreads>", "<memoryBacking><allocation mode='ondemand'/></memoryBacking>", "--set=hugepages=32G"),
    ],
)
def test_a_change_that_libvirt_would_refuse(tmp_path, before, added, change):
    old = OLD.replace(before, added + before)
    accepted(retuned(tmp_path, old).stdout)
    assert retuned(tmp_path, old, change, status=2).stdout == ""


@pytest.mark.parametrize(("mode", "policy"), [("sev", "0x0003"), ("sev-es", "0x0007")])
def test_sev_comes_from_the_capabilities(tmp_path, mode, policy):
    (tmp_path / "caps.xml").write_text(CAPABILITIES)
    options = ("--set", f"sev={mode}", "--domcapabilities", tmp_path / "caps.xml")
    once = retuned(tmp_path, OLD, *options).stdout
    assert retuned(tmp_path, once, *options).stdout == once
    for xml in (vm("--vcpus", 2, "--memory", "1G", "--format", "libvirt", *options).stdout, once):
        root = ElementTree.fromstring(accepted(xml))
        assert [child.text for child in root.find("launchSecurity")] == ["51", "5", policy]
        assert root.find("os").get("firmware") == "efi"
    behind_iommu = [device.tag for device in root.findall("devices/*/driver[@iommu='on']/..")]
    assert sorted(behind_iommu) == ["controller", "disk", "interface", "memballoon"]


def test_snp():
    """This libvirt predates SNP; the guest tests validate the XML against a newer schema."""
    launch = sev.from_capabilities("snp", CAPABILITIES, "caps")
    root = ElementTree.fromstring(domains.new(place(EPYC_7702, "vcpus=2,memory=1G")[0], True, launch))
    assert root.findtext("launchSecurity[@type='sev-snp']/policy") == "0x00030000"
    assert root.find("os/loader").get("stateless") == "yes"


@pytest.mark.parametrize(
    ("mode", "old", "new"),
    [("sev", "sev supported='yes'", "sev supported='no'"), ("sev-es", ">9<", ">0<"), ("snp", "sev-snp", "tdx")],
)
def test_a_mode_that_the_host_lacks_is_refused(mode, old, new):
    with pytest.raises(UserError, match=r"the host (does not support|allows no) SEV"):
        sev.from_capabilities(mode, CAPABILITIES.replace(old, new), "caps")


def test_capabilities_alone_do_not_give_a_plain_guest(tmp_path):
    (tmp_path / "caps.xml").write_text(CAPABILITIES)
    done = retuned(tmp_path, OLD, "--domcapabilities", tmp_path / "caps.xml", status=2)
    assert (done.stdout, "would not be encrypted" in done.stderr) == ("", True)


@pytest.mark.parametrize("option", ["--connect", "--output"])
def test_an_empty_value_is_not_taken_for_the_default(option):
    # The command gives no guest size, so it opens and writes nothing even if the check under test is broken.
    assert f"{option} is empty" in vm(option, "", "--format", "libvirt", status=2).stderr


def test_sev_without_capabilities():
    assert (sev.usual("sev", ROME).cbitpos, sev.usual("snp", GENOA).cbitpos) == (47, 51)
    with pytest.raises(UserError):
        sev.usual("sev", Processor())
    with pytest.raises(UserError):
        sev.usual("sev", Processor("AMD EPYC", 0x1A, 0x50))


@pytest.mark.parametrize(("old", "new", "cause"), [('"q35"', '"pc"', "q35"), (' firmware="efi"', "", "UEFI")])
def test_sev_does_not_change_how_a_guest_boots(tmp_path, old, new, cause):
    (tmp_path / "caps.xml").write_text(CAPABILITIES)
    options = ("--set", "sev=sev", "--domcapabilities", tmp_path / "caps.xml")
    assert cause in retuned(tmp_path, OLD.replace(old, new), *options, status=2).stderr


def connection(tmp_path, *xmls):
    """The URI of a test driver that has these domains."""
    (tmp_path / "node.xml").write_text(f"<node>{''.join(xmls)}</node>")
    return f"test://{tmp_path}/node.xml"


def test_new_guests_go_around_those_that_libvirt_has(tmp_path):
    size = ("--vcpus", 8, "--memory", "1G")
    first = vm(*size, "--format", "libvirt", host=M32_TEXT).stdout
    loose = "<domain type='test'><name>loose</name><memory>1024</memory><os><type>hvm</type></os></domain>"
    uri = connection(tmp_path, first, loose)
    done = vm(*size, "--connect", uri, "--format", "json", host=M32_TEXT)
    assert [(g["name"], g["cpus"]) for g in json.loads(done.stdout)["guests"]] == [("guest-2", "16-23")]
    assert "'loose': not pinned" in done.stderr
    assert "--vcpus 16" in vm("--vcpus", 24, "--memory", "1G", "--connect", uri, host=M32_TEXT, status=2).stderr
    assert "already a guest" in vm(*size, "--name", "loose", "--connect", uri, host=M32_TEXT, status=2).stderr
    assert retuned(tmp_path, first, "--connect", uri, host=M32_TEXT).stdout == first
    faults = json.loads(vm("--audit", "--connect", uri, "--format", "json", host=M32_TEXT, status=1).stdout)["faults"]
    assert [(fault["guest"], fault["kind"]) for fault in faults] == [("loose", "unpinned")]


def test_libvirt_that_cannot_be_reached(tmp_path):
    assert "libvirt at test:" in vm("--audit", "--connect", f"test://{tmp_path}/absent.xml", status=2).stderr
