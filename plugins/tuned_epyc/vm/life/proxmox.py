"""Changes the guests of a Proxmox node, in their files and under Proxmox's own lock."""

import re
from typing import Dict, Iterator, Optional

from tuned_epyc import cpulist, files
from tuned_epyc.cpulist import union
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.hypervisors import hookscripts, proxmox_guests, stored, wishes
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.proxmox_conf import Conf, properties
from tuned_epyc.vm.changes import Source, source_of
from tuned_epyc.vm.life import proxmox_threads
from tuned_epyc.vm.life.manager import Manager, Parts

_MARKS = "notes"  # The part that holds our line in the guest's notes.


class Proxmox(Manager):
    def keys(self) -> Dict[str, str]:
        paths = stored.proxmox_files(self.host, stored.PROXMOX)
        vmids = sorted((path.rpartition("/")[2].partition(".")[0] for path in paths), key=int)
        return {vmid: vmid for vmid in vmids if "\ntemplate: 1" not in "\n" + self._read(vmid).partition("\n[")[0]}

    def _read(self, vmid: str) -> str:
        return self.host.read_exactly(_path(vmid))

    def source(self, key: str) -> Source:
        text = _upcoming(self._read(key), key)
        versions = proxmox_guests.versions(self.host, _path(key), self.plan.topology)
        conf = Conf(text, _path(key))
        present = conf.values.get("hookscript", "")
        script = hookscripts.wanted(self.host, present)
        named = _edited(conf, {"hookscript": script.volume if script else hookscripts.theirs(present) or None})
        adopted = Conf(named, _path(key)).with_adoption(True)
        return source_of(key, text, adopted, versions)

    def identity(self, source: Source) -> str:
        """Proxmox gives each new guest and each clone a UUID of its own."""
        return properties(Conf(source.stored, _path(source.key)).values.get("smbios1", "")).get("uuid", "")

    def is_running(self, key: str) -> bool:
        return bool(proxmox_guests.pid_of(self.host, key))

    def is_arriving(self, key: str) -> bool:
        """The guest's file comes to this node only when a migration ends."""
        is_here = self.host.exists(_path(key)) and "lock" not in Conf(self._read(key), _path(key)).values
        return not is_here and self.is_running(key)

    def change(self, source: Source, text: str, live: Optional[Domain]) -> None:
        vmid = source.key
        with files.locked(self.host.path(f"/run/lock/qemu-server/lock-{vmid}.conf")):
            old, pid = self._read(vmid), proxmox_guests.pid_of(self.host, vmid)
            lock = Conf(old, _path(vmid)).values.get("lock")
            if lock:
                raise UserError(
                    f"it has the lock {quoted(lock)}", "Wait for that task to end, and run the command again."
                )
            if _upcoming(old, vmid) != source.stored or bool(pid) != bool(source.running):
                raise UserError("it has just been changed, started or stopped", "Run the command again.")
            self._provide_hookscript(Conf(text, _path(vmid)).values.get("hookscript", ""))
            if pid and live:
                # The threads go first. After a kill, the file then still shows that the move is to be made.
                proxmox_threads.pin(self.host, self.plan, live, pid)
            self.host.replace(_path(vmid), _staged(old, text, vmid, bool(pid), live))

    def _provide_hookscript(self, volume: str) -> None:
        script = hookscripts.wanted(self.host, volume)
        if script and script.volume == volume and not hookscripts.is_in_place(self.host, script):
            self.host.save(script.path, script.text, 0o755)

    def released(self, text: str) -> str:
        conf = Conf(Conf(text, "the guest").with_adoption(False), "the guest")
        return _edited(conf, {"hookscript": hookscripts.theirs(conf.values.get("hookscript", "")) or None})

    def parts(self, text: str) -> Parts:
        """`released` puts the hookscript back."""
        conf = Conf(text, "the guest")
        return {**conf.values, "hookscript": None, _MARKS: "".join(wishes.as_comment(conf.marks()))}

    def with_parts(self, text: str, parts: Parts) -> str:
        conf, keys = Conf(text, "the guest"), {key: value for key, value in parts.items() if key != _MARKS}
        return conf.edited(keys, list(filter(None, [parts[_MARKS]]))) if _MARKS in parts else _edited(conf, keys)

    def is_placement(self, part: str) -> bool:
        return part in ("affinity", _MARKS)

    def has(self, now: Optional[str], written: Optional[str]) -> bool:
        """Our hook on another node may have bound a cell to other nodes."""
        return len({text and re.sub(r",?(hostnodes|policy)=[^,]*", "", text) for text in (now, written)}) == 1

    def flaws(self, text: str) -> Iterator[str]:
        """Proxmox refuses to start a guest with any of these."""
        conf = Conf(text, "the guest")
        domain = proxmox_guests.domain_of(conf, self.plan.topology)
        if not conf.is_on("numa") and ("hugepages" in conf.values or "memory" in conf.values.get("hotplug", "")):
            yield "its huge pages or memory hot-plug would lack `numa`"
        covered = len(union(bank.vcpus for bank in domain.banks)), sum(bank.memory for bank in domain.banks)
        if conf.numbered("numa") and covered != (len(domain.allowed), domain.memory):
            yield "its numaN lines would not have its memory and its vCPUs"

    def warnings(self) -> Warnings:
        return Warnings(
            None
            if hookscripts.wanted(self.host, "")
            else "The guests get no hookscript, so each vCPU moves over the guest's CPUs. In a cluster the script "
            "needs a shared storage that every node has, with Snippets in its content. Add one, and run --apply again."
        )


def _path(vmid: str) -> str:
    return f"{stored.PROXMOX}/{vmid}.conf"


def _edited(conf: Conf, changes: Parts) -> str:
    return conf.edited(changes, wishes.as_comment(conf.marks()))


def _upcoming(text: str, vmid: str) -> str:
    """The file as Proxmox will rewrite it at the guest's next start."""
    conf = Conf(text, _path(vmid))
    if not conf.pending:
        return text
    changes = {key: conf.values.get(key) for key in conf.pending}
    return _edited(Conf(conf.with_pending({}, changes), _path(vmid)), changes)


def _staged(old: str, text: str, vmid: str, is_running: bool, live: Optional[Domain]) -> str:
    """The main section must describe the running guest, since a migration starts the target's QEMU from it. So what
    has to wait goes into [PENDING]."""
    main, upcoming, new = Conf(old, _path(vmid), with_pending=False), Conf(old, _path(vmid)), Conf(text, _path(vmid))
    keys = [key for key in {**upcoming.values, **new.values} if upcoming.values.get(key) != new.values.get(key)]
    now = {key: new.values.get(key) for key in keys if key == "hookscript" or not is_running}
    if live:
        now["affinity"] = cpulist.to_text(live.cpus) or None
    values = {**main.values, **now}
    later = {key: new.values.get(key) for key in [*keys, *now] if values.get(key) != new.values.get(key)}
    edited = Conf(main.edited(now, wishes.as_comment(new.marks())), _path(vmid)).with_adoption(new.is_adopted)
    return Conf(edited, _path(vmid)).with_pending(later, {*keys, *now} - set(later))
