"""`vm --apply` on a made-up Proxmox node: pending changes, the hookscript and containers."""

import json
import os
import subprocess

import pytest

from guest_life import Node
from tuned_epyc.hypervisors import hookscripts
from tuned_epyc.hypervisors.proxmox_conf import Conf

PLAIN = "#Notes\ncores: 4\ncpu: x86-64-v3\nmemory: 2048\nname: web\n"
TUNED = (
    "affinity: {}\ncores: 4\nmemory: 2048\nnuma: 1\nnuma0: cpus=0-3,hostnodes=0,memory=2048,policy=bind\nsockets: 1\n"
)
SNAPSHOT = "\n[before]\ncores: 2\nmemory: 512\n"
SHARED = (
    "dir: local\n\tpath /var/lib/vz\n\tcontent iso,snippets\n\nnfs: nas\n\tserver 10.0.0.9\n\tcontent images,snippets\n"
)
LXC = "/sys/fs/cgroup/lxc"


class Proxmox(Node):
    def add(self, vmid, text, start=False):
        self.put(f"/etc/pve/qemu-server/{vmid}.conf", text.rstrip("\n"))
        if start:
            self.start(vmid)

    def text(self, vmid):
        return self.read_exactly(f"/etc/pve/qemu-server/{vmid}.conf")

    def values(self, vmid, with_pending=True):
        return Conf(self.text(vmid), "the file", with_pending).values

    def start(self, vmid):
        now, pid = self.values(vmid, False), vmid * 10
        options = {"mask": now.get("affinity"), "cgroup": f"/qemu.slice/{vmid}.scope"}
        self.add_task(pid, "kvm", **options)
        for vcpu in range(int(now["cores"]) * int(now.get("sockets", 1))):
            self.add_task(pid, f"CPU {vcpu}/KVM", tid=pid * 100 + vcpu, **options)
        self.put(f"/run/qemu-server/{vmid}.pid", str(pid))
        self.put(f"/proc/{pid}/cmdline", f"/usr/bin/kvm\0-pidfile\0/var/run/qemu-server/{vmid}.pid")

    def masks(self, vmid):
        """The emulator's, and then each vCPU's."""
        return [self.mask_of(int(tid)) for tid in sorted(self.names(f"/proc/{vmid * 10}/task"), key=int)]


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    made = Proxmox(tmp_path, monkeypatch, capsys)
    made.put("/usr/sbin/qm", "")
    made.queued = []
    made.systemd._restart = made.queued.append
    return made


def test_guests_that_are_shut_off_are_adopted_and_undone(node):
    node.add(200, PLAIN + SNAPSHOT)
    node.add(201, PLAIN + "hookscript: local:snippets/mine.pl\n")
    node.add(900, PLAIN + "template: 1\n")
    first = [node.text(vmid) for vmid in (200, 201)]
    assert node.whens("--all --apply") == {"200": "next-start", "201": "next-start"}
    assert (node.values(200)["cpu"], node.text(200).endswith(SNAPSHOT)) == ("x86-64-v3", True)
    assert node.values(201)["hookscript"] == "local:snippets/epyc-tune+local+mine.pl"
    assert os.access(node.path("/var/lib/vz/snippets/epyc-tune.sh"), os.X_OK)
    assert ("2 guests, 0 faults" in node("vm --audit"), node.faults()) == (True, {})
    assert set(node.whens("--all --apply").values()) == {"unchanged"}
    node("vm --all --apply --mode floating")
    node.add(201, node.text(201) + "scsi1: local:vm-201-disk-1")
    node("vm --undo")
    assert [node.text(vmid) for vmid in (200, 201)] == [first[0], first[1] + "scsi1: local:vm-201-disk-1\n"]


def test_what_a_running_guest_cannot_take_at_once_is_pending(node):
    first = PLAIN + "smp: 1\n\n[PENDING]\ndelete: !scsi3\nvga: none\n" + SNAPSHOT
    node.add(200, first, start=True)
    before = node.values(200, False)
    assert node.whens("--all --apply") == {"200": "next-start"}
    assert node.values(200, False) == {**before, "hookscript": "local:snippets/epyc-tune.sh"}
    assert ("affinity: 8-11" in node.text(200), "delete: !scsi3,smp\n" in node.text(200)) == (True, True)
    assert (set(node.masks(200)), node.faults()) == ({"0-63"}, {"restart": ["200 does not run as it is defined"]})
    staged = node.text(200)
    node("vm --all --apply")
    assert node.text(200) == staged
    node("vm --undo")
    assert node.text(200) == first


def test_a_live_move_pins_the_threads_and_changes_the_main_section(node):
    node.add(200, TUNED.format("8-11"), start=True)
    node.add(201, TUNED.format("16-19"), start=True)
    assert node.whens("--defragment --apply") == {"201": "live"}
    assert (node.values(201, False)["affinity"], "PENDING" in node.text(201)) == ("12-15", False)
    assert node.masks(201) == ["0-7", "12", "13", "14", "15"]
    node("vm --undo")
    assert (node.masks(201), node.text(201)) == (["16-19"] * 5, TUNED.format("16-19"))


@pytest.mark.parametrize(
    ("first", "old", "new", "status"),
    [
        (PLAIN, "name:", "hugepages: 2\nname:", 1),
        (TUNED.format("8-11").replace("hostnodes=0", "hostnodes=1"), "2048", "4096", 0),
        (PLAIN.replace("2048", "102400"), "cores: 2", "cores: 3", 1),
    ],
)
def test_undo_never_leaves_a_guest_that_cannot_start_or_has_another_size(node, first, old, new, status):
    node.add(200, first)
    node("vm --all --apply")
    node.add(200, node.text(200).replace(old, new))
    edited = node.values(200)
    node("vm --undo", status)
    left = node.values(200)
    assert [left.get(key) for key in ("cores", "memory", "numa", "numa0")] == [
        edited.get(key) for key in ("cores", "memory", "numa", "numa0")
    ]
    assert ("hookscript" in left, "after --apply" in node.said) == (False, True)


def test_the_originals_belong_to_the_guest_and_not_to_its_vmid_or_its_notes(node):
    first = PLAIN + "smbios1: uuid=1\n"
    node.add(200, first)
    node("vm --all --apply")
    tuned = node.text(200)
    node.add(200, tuned.replace("uuid=1", "uuid=2"))
    assert "has no originals on this host" in json.loads(node("vm --undo --format json"))["warnings"][0]
    node.add(200, first)
    node("vm --all --apply")
    node.add(200, tuned.replace("# tuned-epyc adopted\n", ""))
    node("vm --all --apply")
    node("vm --undo")
    assert node.text(200) == first


def test_a_live_undo_brings_back_a_list_of_half_cores(node):
    node.add(200, TUNED.format("8,10,12,14"), start=True)
    node("vm --all --apply")
    node("vm --undo")
    assert (node.text(200), set(node.masks(200))) == (TUNED.format("8,10,12,14"), {"8,10,12,14"})


def test_the_unit_leaves_a_settled_guest_to_the_users_own_script_and_ends_if_the_guest_is_gone(node):
    node.add(200, "# tuned-epyc adopted\n" + TUNED.format("8-11"), start=True)
    node("hook unit 200")
    node("hook unit 201")
    assert set(node.masks(200)) == {"8-11"}


def test_verify_sees_a_hookscript_that_cannot_run_or_is_gone_and_apply_mends_it(node):
    node.add(200, PLAIN)
    node("vm --all --apply")
    os.chmod(node.path("/var/lib/vz/snippets/epyc-tune.sh"), 0o644)
    assert node.faults().keys() == {"hookscript"}
    node("vm --all --apply")
    assert node.faults() == {}
    node.add(200, node.text(200).replace("epyc-tune.sh", "mine.sh"))
    assert node.faults() == {"hookscript": ["200 does not name our hookscript"]}


def test_a_locked_guest_is_left_as_it_is(node):
    node.add(200, PLAIN + "lock: backup\n")
    node("vm --all --apply --keep-shape", status=1)
    assert ("has the lock 'backup'" in node.said, node.text(200)) == (True, PLAIN + "lock: backup\n")


@pytest.mark.parametrize(
    ("more", "options", "masks"),
    [
        ("", "", ["0-7", "8", "9", "10", "11"]),
        ("", "--threads 1", ["0-7", "8", "10", "12", "14"]),
        ("", "--vcpus 3", ["9,11,13", "8", "10", "12"]),
        ("", "--mode shared", ["0-7", *["8-15"] * 4]),
        ("", "--vcpus 4 --memory 100G", ["0-7,32-39", "8", "9", "40", "41"]),
        ("vcpus: 2\n", "", ["8-11", "8", "9", "10", "11"]),
    ],
)
def test_the_hook_pins_each_thread(node, more, options, masks):
    node.add(200, PLAIN + more)
    node(f"vm --all --apply {options}")
    node.start(200)
    node("hook proxmox 200")
    assert (node.masks(200), node.queued) == (masks, ["epyc-guest@200.service"])


def test_a_guest_that_migrates_onto_taken_cores_is_placed_once_its_file_is_here(node):
    node.add(200, TUNED.format("8-11"), start=True)
    text = "# tuned-epyc adopted\n" + TUNED.format("8-11")
    node.add(201, text, start=True)
    node.remove("/etc/pve/qemu-server/201.conf")
    node.put("/etc/pve/nodes/other/qemu-server/201.conf", text + "lock: migrate")
    node("hook proxmox 201")
    assert node.masks(201) == ["0-7", "8", "9", "10", "11"]
    node.on_sleep = lambda: node.add(201, text)
    node("hook unit 201")
    assert (node.masks(201), node.text(201)) == (["0-7", "16", "17", "18", "19"], text.replace("8-11", "16-19"))


@pytest.mark.parametrize(
    ("storages", "volume"),
    [
        (SHARED, "nas:snippets/epyc-tune.sh"),
        (SHARED + "\tnodes one,two\n", None),
        (SHARED + "\tdisable\n", None),
        (SHARED.replace("images,snippets", "images"), None),
        (SHARED.replace("nfs: nas", "nfs: unmounted"), None),
    ],
)
def test_in_a_cluster_only_a_script_that_every_node_has_is_named(node, storages, volume):
    node.add(200, PLAIN)
    node("vm --all --apply")
    node.put("/etc/pve/corosync.conf", "")
    node.put("/etc/pve/storage.cfg", storages)
    os.makedirs(node.path("/mnt/pve/nas/snippets"))
    assert node.faults() == {"hookscript": ["200 names a hookscript that a node may lack"]}
    node("vm --all --keep-shape --apply")
    assert (node.values(200).get("hookscript"), "get no hookscript" in node.said) == (volume, not volume)
    assert node.faults() == {}


def test_without_our_package_the_script_still_runs_the_users_own(node, tmp_path):
    script = hookscripts.wanted(node, "local:snippets/it's mine.sh")
    for name, text in {"pvesm": f'echo "{tmp_path}/${{2#*/}}"', "it's mine.sh": 'echo "$@"; exit 7'}.items():
        node.save("/" + name, "#!/bin/sh\n" + text, 0o755)
    text, options = script.text.replace("/usr/bin/epyc-tune", "/absent"), {"env": {"PATH": str(tmp_path)}, "text": True}
    done = subprocess.run(
        ["/bin/sh", "-c", text, "-", "200", "post-start"], capture_output=True, check=False, **options
    )
    assert (done.returncode, done.stdout, hookscripts.theirs(script.volume)) == (
        7,
        "200 post-start\n",
        "local:snippets/it's mine.sh",
    )
    subprocess.run(["shellcheck", "-"], input=script.text, text=True, check=True)


def test_containers_keep_off_the_guests_ccxs_and_guests_off_a_containers_cores(node):
    node.put("/sys/fs/cgroup/cgroup.controllers", "cpuset")
    for path in ("/sys/fs/cgroup/cgroup.subtree_control", LXC + "/cpuset.cpus"):
        node.put(path, "")
    node.put(
        "/etc/pve/lxc/101.conf",
        "rootfs: local:101\nlxc.cgroup2.cpuset.cpus: 8-11\n\n[old]\nlxc.cgroup2.cpuset.cpus: 20",
    )
    node.put("/etc/pve/lxc/102.conf", "rootfs: local:102\ncores: 4")
    node.put("/etc/pve/lxc/103.conf", "rootfs: local:103\nlxc.cgroup2.cpuset.cpus: 0-63")
    node.put(LXC + "/102/cpuset.cpus", "14-17")
    node.add_task(700, "init", cgroup="/lxc/102/ns")
    node.add(200, PLAIN + "affinity: 12-15\n")
    assert node.faults().keys() == {"containers", "lxc"}
    node("vm --all --apply")
    assert (node.values(200)["affinity"], node.read(LXC + "/cpuset.cpus")) == ("12-15", "0-11,16-63")
    assert "the container 102 has only 2 of its 4 CPUs" in node.said
    node.change_task(700, mask="16-17")
    assert node.faults() == {}
    assert "8-11" not in {
        each["cpus"] for each in json.loads(node("vm --vcpus 4 --memory 1G --count 9 --format json"))["guests"]
    }
    node.apply(None)
    assert node.read(LXC + "/cpuset.cpus") == "0-63"
