"""Generated guests on real kernels: booted by QEMU here, and started by libvirt in the emulated host."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import harness
from harness import image, qemu
from tuned_epyc import cpulist

EXTRA_PACKAGES = (
    *("libvirt-daemon", "libvirt-daemon-driver-qemu", "libvirt-daemon-system", "libvirt-clients"),
    *("python3-libvirt", "qemu-system-x86"),
)
EPYC_TUNE = Path(__file__).resolve().parents[2] / "scripts" / "epyc-tune"

# A guest's only program. It prints the topology that the guest's kernel sees for each CPU, and the node
# of each virtio-rng device.
INIT = """#!/busybox sh
/busybox mkdir /sys
/busybox mount -t sysfs sysfs /sys
for cpu in /sys/devices/system/cpu/cpu[0-9]*; do
    cd "$cpu"
    echo seen "${cpu##*cpu}" $(/busybox cat topology/thread_siblings_list cache/index3/shared_cpu_list \\
        topology/package_cpus_list node*/cpulist node*/distance)
done
for card in /sys/bus/pci/devices/*; do
    [ "$(/busybox cat "$card/device")" != 0x1044 ] || echo card "${card##*/}" $(/busybox cat "$card/numa_node")
done
echo seen-all
/busybox sleep "$linger"
/busybox reboot -f
"""
KERNEL_ARGS = "console=ttyS0 quiet panic=-1 cryptomgr.notests mitigations=off no_timer_check"


def epyc_tune_vm(*arguments):
    return subprocess.run(
        [sys.executable, EPYC_TUNE, "vm", *arguments], capture_output=True, text=True, check=True
    ).stdout


@pytest.fixture(scope="module")
def initrd(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("initrd"), INIT)


def packed(folder, init):
    subprocess.run(["dpkg", "-x", harness.download(harness.DEFAULT_RELEASE, "busybox-static"), folder], check=True)
    (folder / "busybox").write_bytes(next(folder.glob("**/bin/busybox")).read_bytes())
    (folder / "init").write_text(init)
    for name in ("busybox", "init"):
        (folder / name).chmod(0o755)
    pack = [folder / "busybox", "cpio", "-o", "-H", "newc", "-F", "initrd"]
    subprocess.run(pack, input=b"busybox\ninit\n", cwd=folder, check=True)
    return folder / "initrd"


def assert_sees(console, *, vcpus, threads, per_l3, per_node):
    """Expects a guest with two sockets and one NUMA node in each."""

    def run_of(cpu, size):
        return cpulist.to_text(range(cpu // size * size, cpu // size * size + size))

    seen = {int(cpu): rest.split() for cpu, rest in re.findall(r"seen (\d+) (.*)", console)}
    assert seen == {
        cpu: [run_of(cpu, size) for size in (threads, per_l3, per_node, per_node)]
        + (["10", "32"] if cpu < per_node else ["32", "10"])
        for cpu in range(vcpus)
    }, console


def test_a_newer_libvirt_accepts_snp(tmp_path):
    subprocess.run(["dpkg", "-x", harness.download("13", "libvirt-common"), tmp_path], check=True)
    (tmp_path / "caps.xml").write_text(
        "<domainCapabilities><features><sev supported='yes'><cbitpos>51</cbitpos><reducedPhysBits>1</reducedPhysBits>"
        "</sev><launchSecurity><enum><value>sev-snp</value></enum></launchSecurity></features></domainCapabilities>"
    )
    host = ("--topology", "pack:1 l3:4 core:4 pu:2", "--set", "sev=snp", "--domcapabilities", tmp_path / "caps.xml")
    xml = epyc_tune_vm(*host, "--vcpus", "8", "--memory", "4G", "--format", "libvirt")
    assert "sev-snp" in xml
    schema = tmp_path / "usr/share/libvirt/schemas/domain.rng"
    subprocess.run(["xmllint", "--noout", "--relaxng", schema, "-"], input=xml, text=True, check=True)


def test_a_kernel_sees_the_planned_topology(initrd):
    """Dies of three cores leave gaps in the APIC ids.

    This test starts its own QEMU, and only one guest may run at a time, so it must precede the tests that use `guest`.
    """
    host = ("--topology", "pack:2 [numa] l3:3 core:3 pu:2", "--set", "housekeeping=ccx-per-socket")
    script = epyc_tune_vm(*host, "--vcpus", "24", "--memory", "512M", "--format", "qemu")
    # The test machine lacks the planned host's nodes and processor, so drop the memory binding and the -cpu option.
    options = re.findall(r"^  (-(?:smp|m|object|numa) \S+)", re.sub(r",host-nodes=\S+", "", script), re.MULTILINE)
    kernel = image.ensure(extra_packages=EXTRA_PACKAGES).with_name("vmlinuz")
    command = [
        *(qemu.QEMU, *qemu.BOARD, "-accel", "tcg,thread=multi", "-cpu", qemu.EPYC[qemu.EPYC.index("-cpu") + 1]),
        *shlex.split(" ".join(options)),
        *("-kernel", kernel, "-initrd", initrd, "-append", f"{KERNEL_ARGS} linger=1", "-serial", "stdio", "-no-reboot"),
    ]
    with qemu.only_guest():
        done = subprocess.run(command, input="", capture_output=True, errors="replace", timeout=240, check=True)
    assert_sees(done.stdout, vcpus=24, threads=2, per_l3=6, per_node=12)


SIZE = "--vcpus 8 --memory 256M"
PINS = ["4", "5", "6", "7", "12", "13", "14", "15"]
HOST_CPUS = "0-1,8-9"


@pytest.fixture(scope="module")
def host(guest, initrd):
    """epyc-kvm-host needs a reboot only for the IOMMU, which the emulated host lacks, so there is no reboot."""
    guest.install_ours()
    guest.write("/etc/tuned/epyc-kvm-host-variables.conf", "hugepages = 512M\n")
    guest.run("tuned-adm profile epyc-kvm-host && systemctl start epyc-tune", timeout=300)
    assert guest.run("cat /sys/fs/cgroup/system.slice/cpuset.cpus.effective").stdout.strip() == HOST_CPUS
    guest.put(initrd, "/var/tmp/initrd")
    guest.run("install -m 644 /boot/vmlinuz-* /var/tmp/vmlinuz")
    return guest


def start(host, name, options, edit=lambda root: None):
    """Starts the generated domain, with only a kernel to boot and a file for its console added. Returns QEMU's pid."""
    root = ElementTree.fromstring(host.run(f"epyc-tune vm {options} --name {name} --format libvirt").stdout)
    edit(root)
    boot = {"kernel": "/var/tmp/vmlinuz", "initrd": "/var/tmp/initrd", "cmdline": f"{KERNEL_ARGS} linger=3600"}
    for tag, text in boot.items():
        ElementTree.SubElement(root.find("os"), tag).text = text
    ElementTree.SubElement(root.find("devices/console"), "log", file=f"/var/log/libvirt/qemu/{name}.console")
    host.write(f"/root/{name}.xml", ElementTree.tostring(root))
    host.run(f"virsh define --validate /root/{name}.xml && virsh start {name}", timeout=400)
    return host.run(f"cat /run/libvirt/qemu/{name}.pid").stdout.strip()


def console_of(host, name):
    """Waits for the guest to boot, and then suspends it, to spare the emulator."""
    log = f"/var/log/libvirt/qemu/{name}.console"
    wait = f"for try in $(seq 170); do grep -q seen-all {log} && break; sleep 2; done; virsh suspend {name}; cat {log}"
    return host.run(wait, timeout=400).stdout


@pytest.fixture(scope="module")
def running(host):
    return start(host, "nested", SIZE)


def threads_of(host, pid):
    listing = host.run(f"grep -hE '^(Name|Cpus_allowed_list):' /proc/{pid}/task/*/status").stdout
    return re.findall(r"Name:\t(.*)\nCpus_allowed_list:\t(.*)", listing)


def test_the_guest_sees_the_planned_topology(host, running):
    assert_sees(console_of(host, "nested"), vcpus=8, threads=2, per_l3=4, per_node=4)


def test_threads_and_memory_sit_where_planned(host, running):
    threads = threads_of(host, running)
    assert [dict(threads)[f"CPU {vcpu}/KVM"] for vcpu in range(8)] == PINS
    assert any(name.startswith("IO iothread") for name, _ in threads)
    assert {cpus for name, cpus in threads if not name.startswith(("CPU ", "TC "))} == {HOST_CPUS}
    # libvirt's thread contexts, which fault in the memory, each stay on the host CPUs of their own node.
    assert {cpus for name, cpus in threads if name.startswith("TC ")} <= {"0-1", "8-9"}
    maps = host.run(f"grep huge /proc/{running}/numa_maps").stdout
    assert sorted(re.findall(r"bind\S*:(\d) .* N(\d)=(\d+)", maps)) == [("0", "0", "64"), ("1", "1", "64")]


def test_the_defined_domain_needs_no_retuning(host, running):
    host.run("virsh dumpxml --inactive nested >/root/dumped.xml")
    assert host.run("epyc-tune vm --domain /root/dumped.xml --diff").stdout == ""


def test_a_qemu_script_starts_beside_it(host, running):
    refused = host.run("epyc-tune vm --vcpus 2 --memory 200M", check=False)
    assert (refused.returncode, "2 CPUs and 128 MiB of 2M huge pages" in refused.stderr) == (2, True), refused.stderr
    host.run("epyc-tune vm --vcpus 2 --memory 64M --name by-hand --format qemu --output /root")
    pid = host.run("/root/by-hand.sh -nodefaults -display none -S").stdout.strip()
    threads = dict(threads_of(host, pid))
    host.run(f"kill {pid}")
    assert [threads[name] for name in ("CPU 0/KVM", "CPU 1/KVM", "qemu-system-x86")] == ["2", "3", "0-1"]


def test_status_names_the_idle_guest_and_run_leaves_its_cores_alone(host, running):
    (owner,) = json.loads(host.run("epyc-tune status --format json").stdout)["owners"]
    assert (owner["name"], owner["kind"], owner["cpus"]) == ("nested", "guest", "4-7,12-15")
    assert (owner["vcpus"], owner["memory_bytes"]) == (8, 256 << 20)
    assert (
        host.run("epyc-tune run --cores 2 -- grep Cpus_allowed_list /proc/self/status").stdout.split()[1] == "2-3,10-11"
    )
    refused = host.run("epyc-tune run --cores 3 -- true", check=False)
    assert (refused.returncode, "the guest nested" in refused.stderr) == (2, True), refused.stderr


def test_a_workload_runs_beside_the_guest_and_no_new_guest_gets_its_core(host, running):
    host.write("/etc/systemd/system/switch.service", "[Service]\nExecStart=/bin/sleep infinity\n")
    host.write("/etc/tuned/epyc-workloads.conf", "[switch]\nunits = switch\ncores = 1\n")
    host.run("epyc-tune apply && systemctl start switch")
    pid = host.run("systemctl show --value -p MainPID switch").stdout.strip()
    cpus = threads_of(host, pid)[0][1], host.run("epyc-tune cpus switch").stdout.strip()
    guest = json.loads(host.run("epyc-tune vm --vcpus 2 --memory 64M --format json").stdout)["guests"][0]
    checks = json.loads(host.run("epyc-verify --format json", check=False).stdout)["checks"]
    host.run("systemctl stop switch; rm /etc/tuned/epyc-workloads.conf; epyc-tune apply")
    assert (cpus, guest["cpus"]) == (("2", "2"), "10-11")
    statuses = {check["id"]: check["status"] for check in checks}
    assert [statuses["workloads." + name] for name in ("placement", "intruders")] == ["passed", "passed"], checks


def test_the_audit_passes_and_then_sees_a_bad_pin(host, running):
    assert "1 guest, 0 faults" in host.run("epyc-tune vm --audit").stdout
    host.run("virsh vcpupin nested 1 0")
    done = host.run("epyc-tune vm --audit --format json", check=False)
    assert done.returncode == 1
    assert {"host-cpus", "topology"} <= {fault["kind"] for fault in json.loads(done.stdout)["faults"]}


def test_a_real_time_guest_and_two_that_share_a_ccx(host, running):
    host.run("virsh destroy nested && virsh undefine nested")
    shared = "--vcpus 3 --memory 192M --mode shared --node 1 --page-size 4K"
    asked = {"rt": "--vcpus 2 --memory 192M --realtime", "one": shared, "two": shared}
    found = {}
    for name, options in asked.items():
        pid = start(host, name, options)
        seen = re.findall(r"seen \d+ (\S+) (\S+)", console_of(host, name))
        policies = host.run(f"ps -L -o cls=,comm= -p {pid} | awk '/CPU/ {{ print $1 }}'").stdout.split()
        found[name] = [cpus for thread, cpus in threads_of(host, pid) if thread.startswith("CPU ")], policies, seen
    assert found["rt"] == (["4", "6"], ["FF"] * 2, [("0", "0-1"), ("1", "0-1")])
    assert found["one"] == found["two"] == (["12-15"] * 3, ["TS"] * 3, [(str(cpu), "0-2") for cpu in range(3)])
    assert "3 guests, 0 faults" in host.run("epyc-tune vm --audit").stdout
    for name in asked:
        host.run(f"virsh dumpxml --inactive {name} >/root/dumped.xml")
        assert (
            host.run("epyc-tune vm --domain /root/dumped.xml --diff" + " --page-size 4K" * (name != "rt")).stdout == ""
        )


def test_a_guest_sees_the_node_of_each_card_behind_an_expander_bus(host):
    """The emulated host has no IOMMU, so emulated devices stand in for the cards, at the addresses that we gave."""
    host.run("for name in $(virsh list --name); do virsh destroy $name; virsh undefine $name; done")
    capture = ElementTree.fromstring(host.run("lstopo-no-graphics --disallowed --no-io --of xml -").stdout)
    for bus, package in zip(("21", "c1"), capture.findall(".//object[@type='Package']")):
        card = {"pci_busid": f"0000:{bus}:00.0", "pci_type": "0200 [15b3:101b] [15b3:0007] 00"}
        ElementTree.SubElement(package, "object", type="PCIDev", **card)
    host.write("/root/cards.hwloc", ElementTree.tostring(capture))

    def with_stand_ins(root):
        for card in root.findall("devices/hostdev"):
            root.find("devices").remove(card)
            stand_in = ElementTree.SubElement(root.find("devices"), "rng", model="virtio")
            ElementTree.SubElement(stand_in, "backend", model="random").text = "/dev/urandom"
            stand_in.append(card.find("address"))

    options = "--topology /root/cards.hwloc --vcpus 4 --memory 256M --device 21:00.0 --device c1:00.0"
    start(host, "cards", options, with_stand_ins)
    assert re.findall(r"card (\S+) (\S+)", console_of(host, "cards")) == [("0000:fd:00.0", "1"), ("0000:ff:00.0", "0")]


def test_ksmtuned_cannot_turn_ksm_on_again(host):
    host.install_packages(["ksmtuned"])
    host.run("systemctl start ksm ksmtuned && grep -qx 1 /sys/kernel/mm/ksm/run")
    host.run("epyc-tune apply")
    states = host.run("systemctl start ksmtuned; systemctl is-active ksm ksmtuned; cat /sys/kernel/mm/ksm/run").stdout
    assert states.split() == ["inactive", "inactive", "0"]
