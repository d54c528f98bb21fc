"""The hookscript and the limit on containers, with a real QEMU, kernel and LXC. Proxmox itself is not run: its files
are made up, and the commands that it would run are written out here."""

import json

import pytest

import test_vm_host
from steps import out, wait_for, wait_for_jobs
from test_vm_host import threads_of

EXTRA_PACKAGES = test_vm_host.EXTRA_PACKAGES
CONF = "/etc/pve/qemu-server/200.conf"
PLAIN = "cores: 4\nhookscript: local:snippets/mine.sh\nmemory: 128\nname: web\n"
# As in qemu-server's vm_start_nolock: the hookscript, QEMU under taskset in the guest's scope, and the hookscript
# again. Only Proxmox's own build of QEMU has the option -id, so that is left out.
START = f"""set -e
value() {{ sed -n "s/^$1: //p" {CONF}; }}
script=$(pvesm path "$(value hookscript)")
"$script" 200 pre-start
systemd-run --quiet --scope --unit=200 --slice=qemu.slice /usr/bin/taskset --cpu-list --all-tasks "$(value affinity)" \\
    /usr/bin/kvm -name web,debug-threads=on -no-shutdown -pidfile /var/run/qemu-server/200.pid -daemonize \\
    -smp 4,sockets=1,cores=4,maxcpus=4 -nodefaults -nographic -cpu kvm64 -m 128 -object iothread,id=iothread-virtio0 \\
    -object memory-backend-ram,id=ram-node0,size=128M,host-nodes=0,policy=bind \\
    -numa node,nodeid=0,cpus=0-3,memdev=ram-node0 -S
"$script" 200 post-start
"""
STOP = "kill -9 $(cat /run/qemu-server/200.pid); while systemctl -q is-active 200.scope; do sleep 1; done"
CONTAINER = "systemd-run --unit=lxc-{0} --property=Delegate=yes lxc-execute -n {0} -f /root/{0}.lxc -- sleep 9{0}"
BARE = """lxc.net.0.type = empty
lxc.apparmor.profile = unconfined
lxc.console.path = none
lxc.autodev = 0
lxc.mount.auto = proc:mixed
"""


@pytest.fixture(scope="module")
def node(guest):
    guest.install_ours()
    guest.install_packages(["lxc"])
    guest.write(CONF, PLAIN)
    guest.write("/usr/sbin/pvesm", '#!/bin/sh\necho "/var/lib/vz/${2#local:}"\n')
    guest.write("/var/lib/vz/snippets/mine.sh", '#!/bin/sh\necho "$@" >>/root/mine.log\n')
    guest.run("chmod +x /usr/sbin/pvesm /var/lib/vz/snippets/mine.sh; touch /usr/sbin/qm; mkdir /run/qemu-server")
    guest.run("tuned-adm profile epyc-kvm-host && systemctl start epyc-tune", timeout=300)
    return guest


def masks(node):
    """Those of the vCPUs in order, and then the set of all the other threads'."""
    wait_for_jobs(node)
    threads = sorted(threads_of(node, out(node, "cat /run/qemu-server/200.pid")))
    vcpus = [cpus for name, cpus in threads if name.startswith("CPU ")]
    return vcpus, {cpus for name, cpus in threads if not name.startswith("CPU ")}


def status(node, check_id):
    checks = json.loads(node.run("epyc-verify --format json", check=False, timeout=400).stdout)["checks"]
    return next(check["status"] for check in checks if check["id"] == check_id)


def container_mask(node, name):
    return out(node, f"grep Cpus_allowed_list /proc/$(pgrep -fx 'sleep 9{name}')/status").split()[1]


def start_container(node, name, config):
    node.write(f"/root/{name}.lxc", BARE + config)
    node.run(CONTAINER.format(name))
    wait_for(node, f"pgrep -fx 'sleep 9{name}'")


def test_the_hookscript_pins_each_thread_and_runs_the_users_own(node):
    node.run("epyc-tune vm --defined 200 --apply", timeout=300)
    node.run(START, timeout=300)
    assert masks(node) == (["4", "5", "6", "7"], {"0-1"})
    assert out(node, "cat /root/mine.log") == "200 pre-start\n200 post-start"
    assert [status(node, "guests." + name) for name in ("overlap", "hookscript")] == ["passed"] * 2


def test_containers_stay_off_the_guests_ccx_whatever_pvestatd_gives_them(node):
    places = "lxc.cgroup.dir.monitor = lxc.monitor/101\nlxc.cgroup.dir.container = lxc/101\n"
    start_container(node, 101, places + "lxc.cgroup.dir.container.inner = ns\n")
    for cpus in ("0-15", "4-5"):  # Without `cores`, and with it.
        node.run(f"cd /sys/fs/cgroup/lxc/101 && echo {cpus} >cpuset.cpus && echo {cpus} >ns/cpuset.cpus")
        assert container_mask(node, 101) == "0-3,8-15"
    assert status(node, "guests.containers") == "passed"
    node.run("echo 0-15 >/sys/fs/cgroup/lxc/cpuset.cpus")
    assert status(node, "guests.containers") == "failed"


def test_a_guest_that_starts_has_the_containers_moved_for_it(node):
    node.run(STOP)
    node.run(f"sed -i '/tuned-epyc adopted/d' {CONF}")  # So this is udev's doing, and not the hookscript's.
    node.run(START + "udevadm settle", timeout=300)
    assert (masks(node), container_mask(node, 101)) == ((["4-7"] * 4, {"4-7"}), "0-3,8-15")


def test_any_other_lxc_container_gets_the_housekeeping_cpus(node):
    start_container(node, 102, "")
    wait_for(node, "taskset -pc $(pgrep -fx 'sleep 9102') | grep -q ' 0,1,8,9$'")
    assert "/lxc.payload" in out(node, "cat /proc/$(pgrep -fx 'sleep 9102')/cgroup")


def test_once_our_package_is_removed_the_guest_still_starts(node):
    node.run(STOP)
    node.run("rm /root/mine.log; dpkg --purge tuned-profiles-epyc-jitter tuned-profiles-epyc", timeout=400)
    node.run(START, timeout=300)
    assert (masks(node), out(node, "cat /root/mine.log")) == ((["4-7"] * 4, {"4-7"}), "200 pre-start\n200 post-start")
    assert container_mask(node, 101) == "4-5"
