"""Debian's Xen in the emulated host: booted with our arguments for dom0, it starts guests from our files."""

import re
import subprocess
import sys

import pytest

from harness.host import REPOSITORY
from tuned_epyc import cpulist

TOPOLOGY = "pack:2 [numa(memory=2GiB)] l3:2 core:2 pu:2"
# Xen idles with a form of MWAIT that the emulator lacks, and then panics.
FOR_THE_EMULATOR = "cpuidle=0 console=com1 noreboot"
INIT = """#!/busybox sh
/busybox mkdir /sys
/busybox mount -t sysfs sysfs /sys
echo online $(/busybox cat /sys/devices/system/cpu/online) end
/busybox sleep 3600
"""
BOOT = """kernel = "/vmlinuz"
ramdisk = "/root/initrd"
extra = "console=hvc0 quiet cryptomgr.notests mitigations=off"
"""


def ours(*arguments):
    command = [sys.executable, REPOSITORY / "scripts/epyc-tune", "vm", "--topology", TOPOLOGY, "--format", "xen"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, check=True).stdout


def commented(text, label):
    return re.findall(f"^# {label}: (.*)", text, re.MULTILINE)


@pytest.fixture(scope="module")
def dom0(guest):
    """Xen is installed here rather than in the image, whose first boot would otherwise lack our arguments."""
    guest.install_packages(["xen-system-amd64", "qemu-system-xen", "seabios", "busybox-static"])
    (arguments,) = commented(ours(), "Xen's command line")
    guest.write(
        "/etc/default/grub.d/xen-arguments.cfg",
        f'GRUB_CMDLINE_XEN_DEFAULT="{arguments} {FOR_THE_EMULATOR}"\n'
        'GRUB_CMDLINE_LINUX_XEN_REPLACE_DEFAULT="console=hvc0 quiet"\n',
    )
    # Xen keeps the serial port for itself, so the line that the harness waits for must go through Xen's console.
    guest.run("sed -i s/ttyS0/hvc0/ /etc/systemd/system/ssh.service.d/announce.conf && update-grub")
    guest.write("/etc/default/xen", 'XENCONSOLED_ARGS="--log=guest --log-dir=/var/log/xen"\n')
    guest.write("/root/init", INIT)
    guest.run("cp /bin/busybox . && chmod +x init && printf 'busybox\\ninit\\n' | cpio -o -H newc >initrd")
    guest.reboot()
    for command in commented(ours(), "After each boot"):
        guest.run(command)
    return guest


@pytest.fixture
def create(dom0):
    """Creates a guest as its file says, and leaves it paused."""
    created = []

    def create(name, text):
        dom0.write(f"/root/{name}.cfg", text + BOOT)
        for command in commented(text, "Before the guest starts"):
            dom0.run(command)
        dom0.run(f"xl create -p /root/{name}.cfg", timeout=300)
        created.append(name)

    yield create
    for name in created:
        dom0.run(f"xl destroy {name}")


def boot(dom0, name):
    """Returns the vCPUs that the guest's kernel has brought up."""
    wait = f"until grep -so online.*end /var/log/xen/guest-{name}.log; do sleep 2; done"
    return dom0.run(f"xl unpause {name} && {wait}", timeout=600).stdout.split()[1]


def affinities(dom0, name):
    """The hard and the soft affinity of each vCPU."""
    return re.findall(r"(\S+) / (\S+)$", dom0.run(f"xl vcpu-list {name} | tail -n +2").stdout, re.MULTILINE)


def test_dom0_has_its_memory_and_the_housekeeping_cpus(dom0):
    assert dom0.run("xl list Domain-0").stdout.splitlines()[1].split()[2:4] == ["1024", "4"]
    assert [hard for hard, _ in affinities(dom0, "Domain-0")] == ["0-1,8-9"] * 4
    log = dom0.run("xl dmesg").stdout
    assert "cpufreq=xen:performance" in log
    assert not re.findall(r'parameter ".*', log)  # Xen reports an unknown or invalid argument with these words.


def test_xen_numbers_cpus_as_the_description_does(dom0):
    rows = re.findall(r"^ *(\d+): +(\d+) +(\d+) +(\d+)$", dom0.run("xl info -n").stdout.split("numa_info")[0], re.M)
    cores = {}
    for cpu, *core in rows:
        cores.setdefault(tuple(core), []).append(int(cpu))
    assert list(cores.values()) == [[cpu, cpu + 1] for cpu in range(0, 16, 2)]
    assert [(socket, node) for _, _, socket, node in rows] == [("0", "0")] * 8 + [("1", "1")] * 8


def test_a_pinned_guest(dom0, create):
    create("pinned", ours("--name", "pinned", "--vcpus", "4", "--memory", "256M"))
    assert boot(dom0, "pinned") == "0-3"
    assert [hard for hard, _ in affinities(dom0, "pinned")] == ["4", "5", "6", "7"]


def test_a_retuned_guest_has_a_cell_on_each_node(dom0, create, tmp_path):
    """An HVM guest's kernel does not boot under Xen in the emulator, so this asks Xen what it has built."""
    (tmp_path / "wide.cfg").write_text("name = 'wide'; type = 'hvm'\nvcpus = 8\nmemory = 256\nmaxmem = 384\n")
    create("wide", ours("--domain", tmp_path / "wide.cfg") + "vga = 'none'; vnc = 0\n")
    assert [hard for hard, _ in affinities(dom0, "wide")] == ["4", "5", "6", "7", "12", "13", "14", "15"]
    log = dom0.run("xl debug-keys u && xl dmesg").stdout
    assert re.findall(r"pnode +(\d), vcpus (\S+)", log) == [("0", "0-3"), ("1", "4-7")]


def test_shared_guests_overlap_in_one_cpupool(dom0, create, tmp_path):
    """The first guest fits in a CCX, and the second needs the whole node."""
    shared = ("--mode", "shared", "--node", "1", "--memory", "256M")
    (tmp_path / "small.cfg").write_text(ours(*shared, "--name", "small", "--vcpus", "4"))
    create("small", (tmp_path / "small.cfg").read_text())
    create("large", ours(*shared, "--name", "large", "--vcpus", "6", "--existing", tmp_path / "small.cfg"))
    assert (boot(dom0, "small"), boot(dom0, "large")) == ("0-3", "0-5")
    assert [soft for _, soft in affinities(dom0, "small")] == ["12-15"] * 4
    assert [soft for _, soft in affinities(dom0, "large")] == ["10-15"] * 6
    pools = dict(line.split() for line in dom0.run("xl cpupool-list -c").stdout.splitlines()[1:])
    assert {name: cpulist.to_text(cpulist.parse(cpus)) for name, cpus in pools.items()} == {
        "Pool-0": "0-9",
        "epyc-node1": "10-15",
    }
    assert dom0.run("xl list --cpupool").stdout.count("epyc-node1") == 2
