"""The command line, and the formats other than libvirt's, through each system's own parser where Debian has one."""

import ctypes
import glob
import json
import re
import shlex
import subprocess

import pytest
from oslo_config import cfg

from machines import EPYC_7702_TEXT, M32, M32_TEXT, plan_for
from test_vm_libvirt import CAPABILITIES, vm
from tuned_epyc.bridge import published
from tuned_epyc.cli import main
from tuned_epyc.cli import vm as command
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
        ("--guest sev=on", "unknown key 'sev' in --guest\nUse one of: name, vcpus, memory, count, device."),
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
    encrypted = ("--set", "sev=snp", "--domcapabilities", tmp_path / "caps.xml")
    script = vm(*BIG, *encrypted, "--name", NAME, "--format", "qemu").stdout
    subprocess.run(["shellcheck", "-e", "SC2016", "-"], input=script.encode(), check=True)
    assert set(qemu_options(script)) >= {
        ("-name", f"guest={NAME.replace(',', ',,')},debug-threads=on"),
        ("-cpu", "host,topoext=on,host-phys-bits=on,host-cache-info=on"),
        ("-smp", "240,sockets=2,dies=15,cores=4,threads=2"),
        ("-numa", "node,nodeid=1,cpus=120-239,memdev=cell1"),
        ("-numa", "dist,src=0,dst=1,val=32"),
        ("-object", "sev-snp-guest,id=sev,cbitpos=51,reduced-phys-bits=5,policy=0x00030000"),
    }
    assert "hugetlbsize=1G,prealloc=on,id=cell1,size=102400M,host-nodes=1,policy=bind" in script
    assert "\npin 0 4\npin 1 132\n" in script


def test_proxmox():
    lines = vm(*BIG, "--format", "proxmox").stdout.splitlines()
    assert dict(line.split(": ") for line in lines if not line.startswith("#")) == {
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
    monkeypatch.setattr(command, "Host", lambda: host)
    monkeypatch.setattr(hwloc, "load", lambda source: M32)
    assert main.main(["vm", *map(str, SMALL), "--format", "proxmox", "--config", "/dev/null"]) == 0
    assert re.search("pile up on one CPU.*epyc-kvm-host.*load_balance = true", capsys.readouterr().err)


def test_the_boot_arguments_of_a_host_for_guests():
    assert "isolcpus=managed_irq,8-31" in plan_for(M32, "kvm-host", guests="dedicated").boot_args
    assert "iommu=pt" in plan_for(M32, "kvm-host").boot_args
    assert "iommu=pt" not in plan_for(M32, "kvm-host", sev="snp").boot_args
    assert "iommu=pt" in vm(*SMALL, "--set", "sev=snp", "--set", "boot_args_add=iommu=pt", status=2).stderr


def test_nova(tmp_path):
    text = vm(*BIG, "--name", NAME, "--format", "nova").stdout
    (tmp_path / "nova.conf").write_text(text)
    conf = cfg.ConfigOpts()
    conf.register_opts([cfg.StrOpt("cpu_dedicated_set"), cfg.StrOpt("cpu_shared_set")], "compute")
    conf(args=[], default_config_files=[str(tmp_path / "nova.conf")])
    assert conf.compute.cpu_dedicated_set == "4-63,68-127,132-191,196-255"
    assert conf.compute.cpu_shared_set == "0-3,64-67,128-131,192-195"
    flavor = shlex.split(text.splitlines()[-1][1:])
    assert flavor[-1] == NAME
    assert {"hw:numa_nodes=2", "hw:mem_page_size=1048576", "hw:cpu_cores=60", "hw:cpu_threads=2"} <= set(flavor)
    assert text.startswith(vm("--format", "nova").stdout)


class XlConfig:
    """xl's own parser."""

    def __init__(self, text):
        self.lib = ctypes.CDLL(glob.glob("/usr/lib/*/libxlutil.so.*")[0])
        self.lib.xlu_cfg_init.restype = self.lib.xlu_cfg_get_listitem2.restype = ctypes.c_void_p
        stderr = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stderr")
        self.config = ctypes.c_void_p(self.lib.xlu_cfg_init(stderr, b"guest.cfg"))
        assert self.lib.xlu_cfg_readdata(self.config, text.encode(), len(text.encode())) == 0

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


def test_xen():
    done = vm(*BIG, "--name", NAME, "--format", "xen", host=EPYC_7702_TEXT)
    assert "dom0_mem=12288M,max:12288M dom0_max_vcpus=16" in done.stdout
    assert "xl info -n" in done.stderr
    config = XlConfig(done.stdout)
    assert [config.string(key) for key in ("name", "vcpus", "memory")] == [NAME, "240", "204800"]
    assert config.list("cpus") == [str(core + t) for core in [*range(4, 64), *range(68, 128)] for t in (0, 128)]
    assert config.list("vnuma") == [
        ["pnode=0", "size=102400", "vcpus=0-119", "vdistances=10,32"],
        ["pnode=1", "size=102400", "vcpus=120-239", "vdistances=32,10"],
    ]
