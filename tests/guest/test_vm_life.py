"""Plain guests under real libvirt in the emulated host: adopted, restored, repacked, migrated and released.

The tests are steps, and each starts from what the one before it has left. The host has these cores for guests:
2-3 and 4-7 on node 0, and 10-11 and 12-15 on node 1. Of those, 4-7 and 12-15 are whole CCXs.
"""

import json
import re

import pytest

import test_vm_host
from test_vm_host import KERNEL_ARGS, threads_of

EXTRA_PACKAGES = test_vm_host.EXTRA_PACKAGES
INIT = "#!/busybox sh\nwhile :; do echo tick; /busybox sleep 1; done\n"
PLAIN = """<domain type='kvm'>
  <name>{name}</name><memory unit='MiB'>160</memory><vcpu{pins}>{vcpus}</vcpu>
  <os><type arch='x86_64' machine='q35'>hvm</type>
    <kernel>/srv/guests/vmlinuz</kernel><initrd>/srv/guests/initrd</initrd><cmdline>{arguments}</cmdline></os>
  <features><acpi/></features>{cpu}
  <devices>
    <console type='file'><source path='/srv/guests/{name}.console' append='on'/></console>
    <controller type='usb' model='none'/><memballoon model='none'/>
  </devices>
</domain>"""
GUESTS = {
    "big": (4, "<cpu mode='host-passthrough'/>"),
    "db": (2, "<cpu mode='host-passthrough'/>"),
    "web": (2, ""),
}
HOOK = "/etc/libvirt/hooks/qemu.d/tuned-epyc"
# The second daemon is an ordinary user's. It passes for another host by its host_uuid.
ELSEWHERE = "qemu+unix:///session?socket=/home/other/run/libvirt/libvirt-sock"


def define(host, name, vcpus, cpu="", pins=""):
    pins = pins and f" cpuset='{pins}'"
    xml = PLAIN.format(name=name, vcpus=vcpus, cpu=cpu, pins=pins, arguments=KERNEL_ARGS)
    host.run(f"install -m 666 /dev/null /srv/guests/{name}.console; virsh define /dev/stdin", input=xml)


def squat(host, cpus):
    """Starts a guest that is not ours on these CPUs."""
    define(host, f"on{cpus}", 2, pins=cpus)
    host.run(f"virsh start --paused on{cpus}", timeout=400)


def evict(host):
    host.run("for name in $(virsh list --name | grep ^on); do virsh destroy $name; virsh undefine $name; done")


def vm(host, options):
    return json.loads(host.run(f"epyc-tune vm {options} --format json", timeout=400).stdout)


def whens(answer):
    return {change["guest"]: change["when"] for change in answer["changes"]}


def definition(host, name):
    return host.run(f"virsh dumpxml --inactive {name}").stdout


def defined_pins(host, name):
    return re.findall(r"<vcpupin vcpu='\d+' cpuset='(.*)'", definition(host, name))


def pins(host, name):
    """The kernel's word, once our units have ended."""
    host.run("while systemctl list-jobs | grep -q epyc-guest@; do sleep 1; done", timeout=400)
    threads = threads_of(host, host.run(f"cat /run/libvirt/qemu/{name}.pid").stdout.strip())
    return [cpus for thread, cpus in sorted(threads) if thread.startswith("CPU ")]


def assert_runs(host, name):
    count = f"grep -c tick /srv/guests/{name}.console"
    host.run(
        f"virsh resume {name}; before=$({count}); until [ $({count}) -gt $((before + 1)) ]; do sleep 1; done",
        timeout=500,
    )


def verdicts(host):
    checks = json.loads(host.run("epyc-verify --format json", check=False, timeout=400).stdout)["checks"]
    return {c["id"][7:]: c for c in checks if c["id"].startswith("guests.") and c["status"] != "passed"}


def faults(host):
    return {name: check["status"] for name, check in verdicts(host).items()}


@pytest.fixture(scope="module")
def host(guest, tmp_path_factory):
    guest.install_ours()
    guest.run("tuned-adm profile epyc-kvm-host && systemctl start epyc-tune", timeout=300)
    guest.run("install -d -m 777 /srv/guests && install -m 644 /boot/vmlinuz-* /srv/guests/vmlinuz")
    guest.put(test_vm_host.packed(tmp_path_factory.mktemp("initrd"), INIT), "/srv/guests/initrd")
    return guest


@pytest.fixture(scope="module")
def first(host):
    for name, (vcpus, cpu) in GUESTS.items():
        define(host, name, vcpus, cpu)
    return {name: definition(host, name) for name in GUESTS}


def test_three_plain_guests_are_adopted_by_one_command(host, first):
    host.run("virsh start --paused big", timeout=400)
    assert [change["applied"] for change in vm(host, "--all")["changes"]] == [False] * 3
    assert {name: definition(host, name) for name in GUESTS} == first
    assert whens(vm(host, "--all --packing dense --apply")) == dict.fromkeys(GUESTS, "next-start")
    assert host.run("stat -c '%U %a' /var/lib/tuned-epyc/guests/*").stdout.splitlines() == ["root 600"] * 3
    assert faults(host) == {"restart": "advice"}
    host.run("virsh destroy big && virsh start --paused big && virsh start --paused web && virsh start db", timeout=600)
    assert [pins(host, name) for name in GUESTS] == [["4", "5", "6", "7"], ["2", "3"], ["10", "11"]]
    assert "3 guests, 0 faults" in host.run("epyc-tune vm --audit").stdout
    assert "kvm-hint-dedicated=on,kvm-poll-control=on" in host.run("cat /var/log/libvirt/qemu/db.log").stdout
    assert whens(vm(host, "--all --apply")) == dict.fromkeys(GUESTS, "unchanged")
    assert faults(host) == {}


def test_a_saved_guest_whose_cores_are_given_away_is_restored_onto_free_ones(host):
    assert_runs(host, "db")
    host.run("virsh save db /var/tmp/db.state", timeout=400)
    squat(host, "2-3")
    assert faults(host) == {"overlap": "failed"}
    host.run("virsh restore --paused /var/tmp/db.state", timeout=400)
    assert pins(host, "db") == defined_pins(host, "db") == ["12", "13"]
    assert pins(host, "on2-3") == ["2-3"] * 2
    maps = host.run("cat /proc/$(cat /run/libvirt/qemu/db.pid)/numa_maps").stdout
    assert re.findall(r"bind\S*:(\d) .*anon=\d{4,} .* N(\d)=", maps) == [("1", "1")]
    assert_runs(host, "db")
    host.run("virsh suspend db")
    assert faults(host) == {}


def test_a_guest_that_starts_on_taken_cores_is_pinned_again(host):
    host.run("virsh destroy web")
    squat(host, "10-11")
    host.run("virsh start --paused web", timeout=400)
    assert pins(host, "web") == defined_pins(host, "web") == ["14", "15"]


def test_where_nothing_fits_a_guest_runs_on_free_cores_and_verify_fails(host):
    host.run("virsh destroy big; virsh destroy on2-3; virsh undefine on2-3")
    squat(host, "4-7")
    host.run("virsh start --paused big", timeout=400)
    assert (pins(host, "big"), defined_pins(host, "big")) == (["2-3"] * 4, ["4", "5", "6", "7"])
    assert verdicts(host)["placement"]["details"] == ["big: its 4 vCPUs share 2 CPUs"]
    evict(host)
    assert whens(vm(host, "--defined big --keep-shape --apply")) == {"big": "live"}
    assert pins(host, "big") == ["4", "5", "6", "7"]


def test_a_live_repack_frees_a_ccx(host):
    host.run("virsh destroy web")
    pid = host.run("cat /run/libvirt/qemu/db.pid").stdout
    assert whens(vm(host, "--defragment --apply")) == {"db": "live", "web": "next-start"}
    assert (pins(host, "db"), defined_pins(host, "web")) == (["10", "11"], ["2", "3"])
    assert host.run("cat /run/libvirt/qemu/db.pid").stdout == pid
    assert host.run("epyc-tune cpus free").stdout.strip() == "12-15"
    assert_runs(host, "db")
    assert "3 guests, 0 faults" in host.run("epyc-tune vm --audit").stdout


def test_two_guests_that_migrate_here_together_get_different_cores(host):
    host.run("useradd -m -G kvm other && install -d -o other /home/other/run")
    host.write("/home/other/.config/libvirt/libvirtd.conf", 'host_uuid = "0f3c5a1e-7d42-4b9a-8c11-2e6f90ab34cd"\n')
    host.run(
        "chown -R other /home/other && systemd-run --unit=elsewhere --slice=machine.slice --uid=other"
        " -E XDG_RUNTIME_DIR=/home/other/run /usr/sbin/libvirtd"
        f" && until virsh -c '{ELSEWHERE}' version; do sleep 1; done && virsh start --paused web",
        timeout=400,
    )
    migrate = "migrate --persistent --undefinesource"
    for name in ("db", "web"):
        host.run(f"virsh {migrate} {name} '{ELSEWHERE}' tcp://127.0.0.1", timeout=600)
    squat(host, "2-3")
    squat(host, "10-11")
    back = (
        f"virsh -c '{ELSEWHERE}' {migrate} {name} qemu:///system tcp://127.0.0.1 & {name}=$!; "
        for name in ("db", "web")
    )
    host.run("".join(back) + "wait $db && wait $web", timeout=600)
    found = {name: pins(host, name) for name in ("db", "web")}
    assert sorted(found.values()) == [["12", "13"], ["14", "15"]]
    assert {name: defined_pins(host, name) for name in found} == found
    # The hook has placed them before QEMU started, and not the unit afterwards.
    moves = re.findall(r": (\w[\w ]*) on CPUs", host.run("journalctl -t epyc-guest -o cat | tail -4").stdout)
    assert sorted(moves) == ["arrives", "arrives", "will start", "will start"]
    assert_runs(host, "db")
    host.run("systemctl stop elsewhere; virsh suspend db")
    evict(host)
    assert faults(host) == {}


@pytest.mark.parametrize("damage", ["echo '{' >/run/tuned-epyc/plan.json", "chmod -x /usr/bin/epyc-tune"])
def test_on_an_error_the_hook_prints_nothing_and_exits_0(host, damage):
    hook = f"virsh dumpxml db | sed 's/<name>db/<name>twin/' | {HOOK} twin migrate begin -"
    assert "<name>twin" in host.run(f"{hook}; rm /run/tuned-epyc/arrivals/twin.xml").stdout
    host.run(f"cp /run/tuned-epyc/plan.json /root/; {damage}")
    done = host.run(hook, check=False)
    host.run("cp /root/plan.json /run/tuned-epyc/; chmod +x /usr/bin/epyc-tune")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_undo_brings_back_the_first_definitions_and_keeps_a_disk_added_since(host, first):
    host.run("truncate -s 1M /srv/guests/disk && virsh attach-disk --config big /srv/guests/disk sda --targetbus sata")
    assert whens(vm(host, "--undo")) == dict.fromkeys(GUESTS, "next-start")
    assert "/srv/guests/disk" in definition(host, "big")
    host.run("virsh detach-disk --config big sda")
    assert {name: definition(host, name) for name in GUESTS} == first
    assert host.run("ls /var/lib/tuned-epyc/guests; virsh dumpxml db | grep adopted", check=False).stdout == ""


def test_reset_takes_the_hook_out(host):
    host.run(f"test -x {HOOK} && epyc-tune reset && test ! -e {HOOK}", timeout=400)
