"""A made-up KVM host whose guests are in libvirt's own test driver, and a random life for those guests."""

import functools
import io
import json
import random
import sys
import syslog
from collections import Counter
from xml.etree import ElementTree

import libvirt

from fake_host import FakeHost
from machines import GENOA, machine, plan_for
from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.cli import guest_changes, guest_inventory, hook, main, options, ownership
from tuned_epyc.hypervisors import libvirt_daemon, libvirt_xml, stored
from tuned_epyc.reconciler import concerns, journal
from tuned_epyc.units import GIB
from tuned_epyc.verify import guests as guest_checks
from tuned_epyc.verify import run_time
from tuned_epyc.vm import xmledit
from tuned_epyc.vm.life.libvirt import Libvirt

# Each socket keeps its first CCX. Guests get 8-31 on node 0 and 40-63 on node 1, in CCXs of eight CPUs.
TWO_NODES = machine(sockets=2, numbering="adjacent", memory=64 * GIB, processor=GENOA)
URI = "test:///default"
WISHES = ["", "", "--packing dense", "--keep-shape", "--mode floating", "--mode shared", "--threads 1"]


def plain(name, vcpus, memory=1, more=""):
    size = f"<memory unit='GiB'>{memory}</memory><vcpu>{vcpus}</vcpu>"
    system = "<os><type arch='x86_64' machine='q35'>hvm</type></os>"
    return f"<domain type='test'><name>{name}</name>{size}{system}{more}</domain>"


def pinned(name, cpus, node=0, memory=1):
    """As an administrator would pin it by hand, on TWO_NODES."""
    cpus = sorted(cpulist.parse(cpus))
    pins = "".join(f"<vcpupin vcpu='{vcpu}' cpuset='{cpu}'/>" for vcpu, cpu in enumerate(cpus))
    more = f"<cputune>{pins}<emulatorpin cpuset='{32 * node}-{32 * node + 7}'/></cputune>"
    more += f"<numatune><memory mode='strict' nodeset='{node}'/></numatune><cpu mode='host-passthrough'>"
    more += (
        f"<topology sockets='1' cores='{len(cpus) // 2}' threads='2'/><feature policy='require' name='topoext'/></cpu>"
    )
    return plain(name, len(cpus), memory, more)


class Node(FakeHost):
    """A host under epyc-kvm-host. Calling it runs a command, and gives its output."""

    def __init__(self, root, monkeypatch, capsys, topology=TWO_NODES):
        super().__init__(root, topology)
        self.monkeypatch, self.capsys, self.plan, self.log = monkeypatch, capsys, plan_for(topology, "kvm-host"), []
        published.publish(self, self.plan)
        for module in (options, ownership, guest_inventory, guest_changes, hook):
            monkeypatch.setattr(module, "Host", lambda: self)
        monkeypatch.setattr(options.hwloc, "load", lambda _=None: topology)
        monkeypatch.setattr(syslog, "syslog", lambda *parts: self.log.append(parts[-1]))

    def __call__(self, line, status=0, stdin=""):
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        self.status = main.main(line.split())
        printed, self.said = self.capsys.readouterr()
        assert status in (None, self.status), self.said
        return printed

    def whens(self, line, status=0):
        return {
            change["guest"]: change["when"]
            for change in json.loads(self(f"vm {line} --format json", status))["changes"]
        }

    def faults(self):
        """The guests' checks that do not pass."""
        context = concerns.context(self, self.plan, journal.Journal(self))
        checks = [*guest_checks.checks(context), *run_time.checks(context)]
        return {c.id[7:]: list(c.details) for c in checks if c.id.startswith("guests.") and c.status != "passed"}


def _pin(handle, tag, key, number, cpumap, flags):
    """The test driver can pin only to its own few CPUs. So the guest runs on from an edited copy of its XML."""
    assert flags == libvirt.VIR_DOMAIN_AFFECT_LIVE
    root = xmledit.parse(handle.XMLDesc(libvirt_daemon.SECURE)).child("domain")
    cpus = cpulist.to_text(cpu for cpu, is_in in enumerate(cpumap) if is_in)
    root.child("cputune").child(tag, **({key: number} if key else {})).set(cpuset=cpus)
    handle.destroy()
    handle.connect().createXML(str(root))


class Hypervisor(Node):
    """The test driver keeps its domains while a connection is open, so use this in a `with`."""

    def __enter__(self):
        self.monkeypatch.setattr(libvirt_daemon, "DEFAULT_URI", URI)
        libvirt.registerErrorHandler(lambda *_: None, None)
        for method, tag, key in (("pinVcpuFlags", "vcpupin", "vcpu"), ("pinIOThread", "iothreadpin", "iothread")):
            self.monkeypatch.setattr(libvirt.virDomain, method, functools.partialmethod(_pin, tag, key))
        self.monkeypatch.setattr(libvirt.virDomain, "pinEmulator", functools.partialmethod(_pin, "emulatorpin", "", 0))
        self.libvirt = libvirt.open(URI)
        for handle in self.libvirt.listAllDomains():
            self.delete(handle.name())
        return self

    def __exit__(self, *_):
        self.libvirt.close()

    def __getitem__(self, name):
        return self.libvirt.lookupByName(name)

    def define(self, xml, start=False):
        handle = self.libvirt.defineXML(xml)
        if start:
            handle.create()

    def delete(self, name):
        handle = self[name]
        handle.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA)
        if name in [each.name() for each in self.libvirt.listAllDomains()]:
            handle.destroy()

    def saved(self, name):
        return self[name].XMLDesc(libvirt_daemon.INACTIVE | libvirt_daemon.SECURE)

    def placed(self, name):
        """As the guest runs, and then as it will start if that differs."""
        return list(dict.fromkeys(cpulist.to_text(each.cpus) for each in libvirt_daemon.versions(self[name])))

    def write_files(self):
        """The files that the real daemon keeps, which the hook and verify read."""
        for path in self.glob(stored.LIBVIRT + "/*.xml") + self.glob("/run/libvirt/qemu/*.xml"):
            self.remove(path)
        for handle in self.libvirt.listAllDomains():
            if handle.isPersistent():
                self.put(f"{stored.LIBVIRT}/{handle.name()}.xml", self.saved(handle.name()))
            if handle.isActive():
                self.put(f"/run/libvirt/qemu/{handle.name()}.xml", f"<domstatus>{handle.XMLDesc(0)}</domstatus>")

    def hook(self, operation, xml):
        self.write_files()
        return self(f"hook libvirt {operation}", stdin=xml)

    def settle(self, name):
        """What follows a start."""
        self.hook("started", self[name].XMLDesc(0))
        self(f"hook unit {self[name].UUIDString()}")

    def faults(self):
        self.write_files()
        return {name: details for name, details in super().faults().items() if name != "hook"}

    def is_abi_stable(self, name, before, after):
        """libvirt makes its ABI check, the one of a migration, when a snapshot is redefined with another domain."""
        snapshot = (
            "<domainsnapshot><name>abi</name><state>shutoff</state><creationTime>1</creationTime>{}</domainsnapshot>"
        )
        first = self[name].snapshotCreateXML(snapshot.format(before), libvirt.VIR_DOMAIN_SNAPSHOT_CREATE_REDEFINE)
        try:
            self[name].snapshotCreateXML(snapshot.format(after), libvirt.VIR_DOMAIN_SNAPSHOT_CREATE_REDEFINE)
        except libvirt.libvirtError as error:
            assert error.get_error_code() == libvirt.VIR_ERR_CONFIG_UNSUPPORTED, error
            return False
        finally:
            first.delete()
        return True


def assert_apart(host, may_swap=False):
    """No two guests have a core in common, as they run or as they will start, unless both are shared. With `may_swap`,
    two guests that are both shut off may."""
    users = {}
    for domain in libvirt_daemon.domains(URI):
        is_off = may_swap and not host[domain.name].isActive()
        assert domain.cpus.isdisjoint(host.plan.reserved)
        for core in (core for core in host.machine.cores if core & domain.cpus):
            for other, other_is_off in users.setdefault(core, []):
                may_share = (domain.wishes.is_shared and other.wishes.is_shared) or (is_off and other_is_off)
                assert may_share or other.name == domain.name, (sorted(core), other.name, domain.name)
            users[core].append((domain, is_off))


def _memory_nodes(host, xml):
    """Read here without the code under test: the nodes that the memory is bound to, and those of the vCPUs."""
    root = ElementTree.fromstring(xml)
    pins = [cpulist.parse(pin.get("cpuset")) for pin in root.iter("vcpupin")]
    near = [[node.id for node in host.machine.nodes if node.cpus & cpus] for cpus in pins]
    return [each.attrib for each in root.findall("numatune/*")], near


def _check_changes(host, line, counts):
    before = {each.name(): each.XMLDesc(0) for each in host.libvirt.listAllDomains() if each.isActive()}
    change_one = Libvirt.change
    with host.monkeypatch.context() as patch:
        may_swap = "--defragment" not in line  # Between its steps, a retune can swap two guests that are shut off.
        patch.setattr(Libvirt, "change", lambda *given: (change_one(*given), assert_apart(host, may_swap)))
        printed = host(f"vm {line} --apply --format json", status=None)
    assert_apart(host)
    if host.status:
        assert (host.status, "does not fit" in host.said) == (2, True), host.said
        return
    for change in json.loads(printed)["changes"]:
        name, when = change["guest"], change["when"]
        counts[f"{line.split()[0]} {when}"] += 1
        if when in ("live", "partly-live"):
            assert host.placed(name) == [change["to_cpus"]]
            for xml in [host[name].XMLDesc(0), *([host.saved(name)] if when == "live" else [])]:
                assert host.is_abi_stable(name, before[name], xml), change
                assert not change["from_cpus"] or _memory_nodes(host, xml) == _memory_nodes(host, before[name]), change
        elif name in before:
            assert (
                libvirt_xml.parse(host[name].XMLDesc(0), name).allowed == libvirt_xml.parse(before[name], name).allowed
            )


def _create(host, rng, wish, counts):
    size = max(map(len, host.machine.ccxs))
    names = [f"g{counts['created'] + n}" for n in range(1 if "shared" in wish else rng.randint(2, 5))]
    counts["created"] += len(names)
    for name in names:
        host.define(plain(name, rng.choice([1, 2, 2, 4, 4, 6, size // 2, size, size + 4])))
    _check_changes(host, f"--defined {' '.join(names)} {wish}", counts)
    for name in names if host.status else ():
        host.delete(name)


def check_random_life(host, seed, rounds):
    """Each round creates some guests, deletes, starts and stops others, and repacks. Returns what was seen."""
    rng, counts = random.Random(seed), Counter()
    repacks = [f"--defragment --vcpus {max(map(len, host.machine.ccxs))}", "--all", "--all --keep-shape"]
    for _ in range(rounds):
        for wish in rng.sample(WISHES, 3):
            _create(host, rng, wish, counts)
        for handle in libvirt_daemon.handles(host.libvirt):
            if rng.random() < 0.35:
                host.delete(handle.name())
            elif handle.isActive() != (rng.random() < 0.8):
                (handle.destroy if handle.isActive() else handle.create)()
        for line in rng.sample(["--defragment", rng.choice(repacks)], 2) if host.libvirt.listAllDomains() else ():
            _check_changes(host, line, counts)
    return counts
