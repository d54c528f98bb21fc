"""DPDK and Open vSwitch with our arguments, and the queues of an emulated igb NIC. The tests run in order."""

import re

import pytest

import steps
from services import UNIT, enact, planned, status, threads
from steps import HOUSEKEEPING, activate, failed, out, verify
from tuned_epyc import cpulist

EXTRA_PACKAGES = ["dpdk-dev", "openvswitch-switch-dpdk"]  # Debian has testpmd in the first.

PROFILE, SETTINGS = "epyc-lowlatency", f"isolation = dynamic\nhousekeeping = {HOUSEKEEPING}\n"
TESTPMD = "stdbuf -oL dpdk-testpmd $$(epyc-tune cpus fwd --format dpdk) --no-pci --vdev net_null0"
FORWARDER = "[fwd]\nunits = {}\nnode = 1\n{}\n"


@pytest.fixture(scope="module")
def nic(guest):
    guest.install_ours()
    guest.run("systemctl disable --now openvswitch-switch dpdk; systemctl stop ovs-vswitchd ovsdb-server")
    guest.add_igb()
    address = out(guest, "basename /sys/bus/pci/drivers/igb/0000:*")
    guest.write("/etc/systemd/network/igb.network", "[Match]\nDriver=igb\n[Network]\nLinkLocalAddressing=no\n")
    guest.run("networkctl reload")
    return address, out(guest, f"ls /sys/bus/pci/devices/{address}/net")


def queues(guest, interface):
    """ethtool's count, and the CPU of each queue's IRQ."""
    count = re.findall(r"Combined:\s*(\d+)", out(guest, f"ethtool -l {interface}"))[-1]
    numbers = out(guest, f"awk '/{interface}-(TxRx|rx)/ {{print $1 + 0}}' /proc/interrupts").split()
    return int(count), {int(n): out(guest, f"cat /proc/irq/{n}/smp_affinity_list") for n in numbers}


def assert_queues(guest, interface, count):
    steps.wait_for(guest, f"grep -q {interface}- /proc/interrupts")
    guest.run("sleep 3")  # A change of the link starts one more run of the unit.
    steps.wait_for_jobs(guest)
    guest.run("systemctl kill -s STOP irqbalance")  # It would move an IRQ between our look and that of status.
    (found, irqs), (shown,) = queues(guest, interface), status(guest)["nics"]
    guest.run("systemctl kill -s CONT irqbalance")
    assert (found, len(irqs)) == (count, count)
    assert all(cpulist.parse(mask) <= cpulist.parse(HOUSEKEEPING) for mask in irqs.values())
    listed = {irq["number"]: cpulist.parse(irq["cpus"]) for irq in shown["irqs"]}
    assert all(listed[number] <= cpulist.parse(mask) for number, mask in irqs.items())


def test_the_queues_are_as_asked_at_once_and_after_a_reboot(guest, nic):
    address, interface = nic
    assert queues(guest, interface)[0] == 8
    steps.configure_lowlatency(guest, f"{SETTINGS}nic = {address}\nnic_queues = 3\n")
    activate(guest, PROFILE)
    assert_queues(guest, interface, 3)
    guest.reboot()
    assert_queues(guest, interface, 3)
    assert verify(guest, 0, "runuser -u nobody --")["nic.queues"]["status"] == "passed"


def test_a_restart_of_tuned_does_not_reset_the_link(guest, nic):
    changes = f"cat /sys/class/net/{nic[1]}/carrier_changes"
    before = out(guest, changes)
    guest.run("systemctl restart tuned")
    steps.wait_for_jobs(guest)
    assert out(guest, changes) == before


def test_verify_sees_another_count_and_housekeeping_gives_one_queue_for_each_cpu(guest, nic):
    guest.run(f"systemctl stop epyc-tune-link.path; ethtool -L {nic[1]} combined 2")
    assert "nic.queues" in failed(verify(guest, 1))
    steps.configure_lowlatency(guest, f"{SETTINGS}nic = {nic[1]}\nnic_queues = housekeeping\n")
    activate(guest, PROFILE)
    assert_queues(guest, nic[1], len(cpulist.parse(HOUSEKEEPING)))
    verify(guest, 0)


def free_pages(guest):
    return list(map(int, out(guest, "cat /sys/devices/system/node/node*/hugepages/*2048kB/free_hugepages").split()))


def test_testpmd_polls_where_we_said(guest, nic):
    command = f"/bin/sh -c 'exec {TESTPMD} -- --total-num-mbufs 2048 --stats-period 1000'"
    guest.write("/etc/systemd/system/testpmd.service", UNIT.format(command, ""))
    guest.run("systemctl daemon-reload")
    enact(guest, FORWARDER.format("testpmd", "cores = 2\nhugepages = 128M"))
    main, polling = sorted(cpulist.parse(planned(guest)["fwd"]["cpus"]))
    assert free_pages(guest) == [0, 64]
    guest.run("systemctl start testpmd")
    steps.wait_for(guest, "journalctl -u testpmd | grep -q 'packet forwarding - ports=1' || { sleep 2; false; }", 200)
    found, pages = threads(guest, "testpmd"), free_pages(guest)
    running = out(guest, "ps -Lo stat=,psr= -p $(pgrep -ox dpdk-testpmd) | awk '/^R/ {print $2}'")
    checks = verify(guest, 0)
    guest.run("systemctl stop testpmd; rm -f /dev/hugepages/*")
    assert [cpus for name, (cpus, _) in found.items() if "worker" in name] == [str(polling)] == [running]
    assert (found["dpdk-testpmd"][0], pages, checks["workloads.placement"]["status"]) == (str(main), [0, 0], "passed")


def test_open_vswitch_polls_where_we_said_and_no_other_thread_can_run_there(guest, nic):
    enact(guest, FORWARDER.format("ovs-vswitchd", "cores = 1\nother_threads = housekeeping\nhugepages = 256M"))
    polling, main = sorted(cpulist.parse(planned(guest)["fwd"]["cpus"]))
    guest.run("update-alternatives --set ovs-vswitchd /usr/lib/openvswitch-switch-dpdk/ovs-vswitchd-dpdk")
    guest.run("systemctl start ovsdb-server")
    ours = "$(epyc-tune cpus fwd --format ovs) other_config:dpdk-init=true other_config:dpdk-extra=--no-pci"
    guest.run(f"ovs-vsctl --no-wait set Open_vSwitch . {ours}; systemctl start ovs-vswitchd", timeout=300)
    guest.run("ovs-vsctl add-br br0 -- set bridge br0 datapath_type=netdev", timeout=300)
    guest.run("ovs-vsctl add-port br0 null -- set Interface null type=dpdk options:dpdk-devargs=net_null0", timeout=300)
    listing = "/proc/$(pgrep -ox ovs-vswitchd)/task/*"
    steps.wait_for(guest, f"grep -q ^pmd {listing}/comm")
    show = "echo $(grep -c ^pmd $t/comm) $(awk '/Cpus_allowed_list/ {print $2}' $t/status)"
    lines = out(guest, f"for t in {listing}; do {show}; done").splitlines()
    assert set(filter(None, lines)) == {
        f"1 {polling}",
        f"0 {main}",
    }  # A thread that has just ended gives an empty line.
    log = out(guest, "cat /var/log/openvswitch/ovs-vswitchd.log")
    assert re.search(rf"EAL ARGS.* -c {1 << main:#x} --socket-mem 0,256", log)
    verify(guest, 0)
