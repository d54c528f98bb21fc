"""The command line, and the formats other than libvirt's, through each system's own parser where Debian has one."""

import json
import re
import shlex
import subprocess

import pytest

from machines import M32, M32_TEXT, plan_for
from test_vm_libvirt import CAPABILITIES, vm
from tuned_epyc.bridge import published
from tuned_epyc.cli import guest_inventory, main
from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc

BIG = ("--vcpus", 240, "--memory", "200G", "--set", "hugepages=200G", "--set", "hugepage_size=1G")
SMALL = ("--vcpus", 16, "--memory", "16G")
NAME = "a \"b\" 'c', \\d $(e) #é"


def test_a_mixed_list():
    done = vm("--guest", "vcpus=2, memory=1 GB, count=2", "--guest", "name=db,vcpus=8,memory=4G", "--format", "json")
    result = json.loads(done.stdout)
    assert (result["schema_version"], result["profile"]) == (1, "epyc-kvm-host")
    assert [(g["name"], len(g["vcpu_pins"])) for g in result["guests"]] == [("guest-1", 2), ("guest-2", 2), ("db", 8)]
    assert result["guests"][2]["vcpu_pins"] == [4, 132, 5, 133, 6, 134, 7, 135]


def test_the_map_shows_the_guests():
    text = vm("--vcpus", 4, "--memory", "16G", "--name", "web", "--count", 2, host=M32_TEXT).stdout
    rows = re.findall(r"\[(....)\]  \S+ *(.*)", text)
    assert rows == [("HHHH", "host"), ("aa..", "web-1"), ("bb..", "web-2"), ("....", "")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "needs a size"),
        ("--vcpus 2", "needs a size"),
        ("--vcpus 0 --memory 1G", "--vcpus cannot be '0'"),
        ("--vcpus 2 --memory 16", "not a size"),
        ("--vcpus 2 --memory 0G", "too little"),
        ("--vcpus 2 --memory 1G --count 99999999999", "--count cannot be"),
        ("--vcpus 2 --memory 1G --count 16000", "does not fit beside 120 other new guests"),
        ("--vcpus 2 --memory 1G --name a/b", "cannot name a guest"),
        ("--vcpus 2 --memory 1G --name 'a\nb'", "cannot name a guest"),
        ("--vcpus 2 --memory 1G --device 99:00.0", "no PCI device"),
        ("--vcpus 2 --memory 1G --device pci_0000_c1_00_0", "such as 0000:c1:00.0"),
        ("--vcpus 121 --memory 1G", "121 vCPUs take 121 whole cores; a multiple of 2"),
        ("--vcpus 2 --memory 200G", "only from nodes in which the guest has a core"),
        ("--guest vcpu=2,memory=1G", "Did you mean 'vcpus'"),
        ("--guest zzz=on", "unknown key 'zzz' in --guest\nUse one of: name, vcpus, memory, count, device, mode,"),
        ("--guest vcpus=2", "both vcpus and memory"),
        ("--guest vcpus=2,vcpus=4,memory=1G", "repeats a key"),
        ("--guest name=a,vcpus=2,memory=1G --guest name=a,vcpus=2,memory=1G", "already a guest named 'a'"),
        ("--guest vcpus=2,memory=1G --count 2", "do not go together"),
        ("--vcpus 2 --memory 1G --diff", "--domain FILE"),
        ("--vcpus 2 --memory 1G --output x", "--format libvirt"),
        ("--audit", "no guests to audit"),
        ("--domain /nonexistent.xml", "cannot read the domain file"),
        ("--domain name-of-a-guest", "virsh dumpxml"),
    ],
)
def test_bad_usage(arguments, cause):
    done = vm(*shlex.split(arguments), status=2)
    assert (done.stdout, cause in done.stderr) == ("", True), done.stderr


@pytest.mark.parametrize(("threads", "vcpus", "used"), [(2, 3, 1), (4, 6, 2), (4, 3, 1), (4, 8, None), (2, 1, None)])
def test_the_warning_about_unused_threads(threads, vcpus, used):
    said = vm("--vcpus", vcpus, "--memory", "1G", host=f"pack:1 l3:4 core:4 pu:{threads}").stderr
    found = re.findall(r"only (\d) of each core's (\d) threads.*multiple of (\d)", said)
    assert found == ([(str(used), str(threads), str(threads))] if used else [])


def test_output_writes_a_file_for_each_guest_and_overwrites_none(tmp_path):
    arguments = (*SMALL, "--count", 2, "--format", "libvirt", "--output", tmp_path)
    assert vm(*arguments).stdout.split() == [str(tmp_path / f"guest-{n}.xml") for n in (1, 2)]
    vm("--audit", "--existing", *tmp_path.iterdir())
    (tmp_path / "guest-1.xml").unlink()
    (tmp_path / "guest-2.xml").write_text("mine")
    assert "exists with different content" in vm(*arguments, status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def qemu_options(script):
    words = shlex.split(script.replace("\\\n", "").partition("qemu-system-x86_64")[2].partition("-daemonize")[0])
    return list(zip(words[::2], words[1::2]))


def test_qemu(tmp_path):
    (tmp_path / "caps.xml").write_text(CAPABILITIES)
    encrypted = ("--set", "sev=sev-es", "--domcapabilities", tmp_path / "caps.xml")
    script = vm(*BIG, *encrypted, "--name", NAME, "--format", "qemu").stdout
    subprocess.run(["shellcheck", "-e", "SC2016", "-"], input=script.encode(), check=True)
    assert set(qemu_options(script)) >= {
        ("-name", f"guest={NAME.replace(',', ',,')},debug-threads=on"),
        ("-cpu", "host,topoext=on,host-phys-bits=on,host-cache-info=on,kvm-hint-dedicated=on,kvm-poll-control=on"),
        ("-smp", "240,sockets=2,dies=15,cores=4,threads=2"),
        ("-numa", "node,nodeid=1,cpus=120-239,memdev=cell1"),
        ("-numa", "dist,src=0,dst=1,val=32"),
        ("-object", "sev-guest,id=sev,cbitpos=51,reduced-phys-bits=5,policy=0x0007"),
    }
    private = qemu_options(vm(*SMALL, *encrypted, "--sev", "snp", "--format", "qemu").stdout)
    assert ("-object", "sev-snp-guest,id=sev,cbitpos=51,reduced-phys-bits=5,policy=0x00030000") in private
    assert "hugetlbsize=1G,prealloc=on,id=cell1,size=102400M,host-nodes=1,policy=bind" in script
    assert "\npin 0 4\npin 1 132\n" in script


def test_one_affinity_list_without_load_balancing():
    def piles_up(*arguments):
        return "pile up on one CPU" in vm(*SMALL, *arguments, host=M32_TEXT).stderr

    assert piles_up("--profile", "lowlatency", "--format", "proxmox")
    assert piles_up("--profile", "lowlatency", "--format", "libvirt", "--mode", "floating")
    assert not piles_up("--profile", "lowlatency", "--format", "libvirt")
    assert not piles_up("--profile", "lowlatency", "--format", "proxmox", "--set", "load_balance=true")
    assert not piles_up("--set", "guests=dedicated", "--format", "proxmox")


def test_proxmox_while_lowlatency_is_active(tmp_path, monkeypatch, capsys):
    host = Host(str(tmp_path))
    published.publish(host, plan_for(M32, "lowlatency"))
    monkeypatch.setattr(guest_inventory, "Host", lambda: host)
    monkeypatch.setattr(hwloc, "load", lambda source: M32)
    assert main.main(["vm", *map(str, SMALL), "--format", "proxmox", "--config", "/dev/null"]) == 0
    assert re.search("pile up on one CPU.*epyc-kvm-host.*load_balance = true", capsys.readouterr().err)


def test_the_boot_arguments_of_a_host_for_guests():
    assert "isolcpus=managed_irq,8-31" in plan_for(M32, "kvm-host", guests="dedicated").boot_args
    assert "iommu=pt" in plan_for(M32, "kvm-host").boot_args
    assert "iommu=pt" not in plan_for(M32, "kvm-host", sev="snp").boot_args
    assert "iommu=pt" in vm(*SMALL, "--set", "sev=snp", "--set", "boot_args_add=iommu=pt", status=2).stderr
