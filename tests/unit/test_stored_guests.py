"""The guests that are found in the files of libvirt and Proxmox, without asking either."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import tuned_epyc
from machines import machine
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import stored

DB = "<!-- libvirt's notice -->\n<domain><name>db</name><memory>1024</memory><vcpu cpuset='2-3'>2</vcpu></domain>"


@pytest.fixture
def host(tmp_path):
    found = Host(str(tmp_path))
    found.save("/etc/libvirt/qemu/db.xml", DB)
    return found


def seen(host):
    domains, warnings = stored.guests(host, machine())
    return [(domain.name, domain.cpus, domain.running) for domain in domains], list(warnings)


def test_guests_of_both_hypervisors_are_found_whether_they_run_or_not(host):
    host.save("/etc/pve/qemu-server/100.conf", "cores: 2\naffinity: 4-5\n")
    assert seen(host) == ([("db", {2, 3}, False), ("100", {4, 5}, False)], [])
    host.save("/run/libvirt/qemu/db.xml", "<domstatus/>")
    assert seen(host) == ([("db", {2, 3}, True), ("100", {4, 5}, False)], [])


def test_a_running_guest_counts_as_it_runs_and_as_it_will_start(host):
    running = DB.partition("\n")[2].replace("2-3", "6-7")
    host.save("/run/libvirt/qemu/db.xml", f"<domstatus>{running}</domstatus>")
    assert seen(host) == ([("db", {6, 7}, True), ("db", {2, 3}, False)], [])
    host.remove("/etc/libvirt/qemu/db.xml")
    assert seen(host) == ([("db", {6, 7}, True)], [])


def test_an_arrival_that_libvirt_gave_up_holds_its_cores_only_for_a_while(host):
    host.save(stored.ARRIVALS + "/new.xml", DB.replace("db", "new").replace("2-3", "6-7"))
    assert seen(host)[0][1:] == [("new", {6, 7}, False)]
    host.backdate(stored.ARRIVALS + "/new.xml", int((time.time() - 301) * 1e9))
    assert seen(host)[0][1:] == []


@pytest.mark.parametrize("path", ["/etc/libvirt/qemu/bad.xml", "/etc/pve/qemu-server/101.conf"])
@pytest.mark.parametrize("text", ["<domain>", "\0\udcff", DB.replace("2-3", "x"), DB.replace("1024", "many")])
def test_a_damaged_file_is_named_and_the_others_are_read(host, path, text):
    host.save(path, text)
    domains, (warning,) = seen(host)
    assert (domains, path in warning) == ([("db", {2, 3}, False)], True)


def test_an_ordinary_user_is_not_warned_of_libvirts_private_files(host, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(host, "read_bytes", refuse)
    assert seen(host) == ([], [])


def test_a_host_without_guests_imports_no_parser(tmp_path):
    script = (
        "import sys; from tuned_epyc.hypervisors import stored;"
        "print(stored.guests(stored.Host(sys.argv[1]), None),"
        " [name for name in sys.modules if name.endswith(('libvirt_xml', 'proxmox_guests'))])"
    )
    folder = Path(tuned_epyc.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=folder, text=True) == "([], ()) []\n"
