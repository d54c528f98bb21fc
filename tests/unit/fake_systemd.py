"""As much of systemctl as the unit uses, over a fake tree."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from tuned_epyc.process import Result

RUNTIME = "/run/systemd/system/"
SHIPPED_DROP_IN = Path(__file__).resolve().parents[2] / "systemd/irqbalance.conf"


class FakeSystemd:
    def __init__(self, host):
        self.host = host
        self.units = {}
        self.irqbalance_files = ["/etc/default/irqbalance"]
        self.later_drop_in = []
        self.reloaded = []
        self.seen_masked = set()  # As of the last reload.
        self.stopped_cleanly = set()  # With ExecStop=, which a masked unit no longer has.

    def add(self, name, active=True, **properties):
        self.units[name] = {"ActiveState": "active" if active else "inactive", "UnitFileState": "enabled", **properties}

    def running(self):
        return {name for name, unit in self.units.items() if unit["ActiveState"] == "active"}

    def __call__(self, *arguments):
        verb, *names = [word for word in arguments if not word.startswith("-")]
        if verb == "show" and any("@." in name or "*" in name for name in names):
            return Result(1, "", "Unit name is neither a valid invocation ID nor unit name.")
        if verb == "show":
            return Result(0, "\n\n".join(map(self._show, names)) + "\n", "")
        if verb == "list-units":
            found = [name for name in self.units if "@." not in name and any(fnmatchcase(name, p) for p in names)]
            return Result(0, "".join(f"{name} loaded {self.units[name]['ActiveState']} - -\n" for name in found), "")
        if verb == "is-active":
            return Result(0, self.units.get(names[0], {}).get("ActiveState", "inactive"), "")
        for each in [[name] for name in names] if verb in ("mask", "unmask", "stop") else [names]:
            getattr(self, "_" + verb.replace("-", "_"))(*each)
        if verb == "daemon-reload" or (verb in ("mask", "unmask") and "--no-reload" not in arguments):
            self.seen_masked = set(filter(self._is_masked, self.units))
        self.host.changed(f"systemctl {verb} {' '.join(names)}")
        return Result(0, "", "")

    def _is_masked(self, name):
        return os.path.islink(self.host.path(RUNTIME + name))

    def _show(self, name):
        unknown = self.units.get(re.sub(r"@.*\.", "@.", name), {"LoadState": "not-found"})  # Its template, if any.
        unit = {"Id": name, "LoadState": "loaded", **self.units.get(name, unknown)}
        if name in self.seen_masked:  # systemd forgets a masked unit's own links.
            kept = {key: unit[key] for key in ("Id", "ActiveState", "RequiredBy", "WantedBy") if key in unit}
            unit = {**kept, "LoadState": "masked"}
        lines = [f"{key}={value}" for key, value in unit.items()]
        if name == "irqbalance.service":
            lines += [f"EnvironmentFiles={path} (ignore_errors=yes)" for path in self._environment_files()]
        return "\n".join(lines)

    def _environment_files(self):
        return [*self.irqbalance_files, SHIPPED_DROP_IN.read_text().partition("=-")[2].strip(), *self.later_drop_in]

    def _reload(self, name):
        self.reloaded.append(name)

    def _mask(self, name):
        if not self._is_masked(name):
            os.makedirs(self.host.path(RUNTIME), exist_ok=True)
            os.symlink(os.devnull, self.host.path(RUNTIME + name))

    def _unmask(self, name):
        if self._is_masked(name):
            os.unlink(self.host.path(RUNTIME + name))

    def _stop(self, name):
        if name not in self.units:
            return
        self.stopped_cleanly |= {name} - self.seen_masked
        for each in [name, *self.units[name].get("ConsistsOf", "").split()]:
            self.units[each].update(ActiveState="inactive", Job="")

    def _start(self, name):
        if name.endswith(".slice"):
            self.host.cgroups.start(name, self.units.get(name, {}).get("AllowedCPUs", ""))
            return
        assert not self._is_masked(name) and name not in self.seen_masked
        if not any(name in self.units[masked].get("TriggeredBy", "").split() for masked in self.seen_masked):
            self.units[name]["ActiveState"] = "active"

    def _try_restart(self, name):
        lines = (line for path in self._environment_files() for line in (self.host.get(path) or "").splitlines())
        variables = dict(line.split("=", 1) for line in lines)
        self.host.put(f"/proc/{self.units[name]['MainPID']}/environ", "\0".join(map("=".join, variables.items())))

    def _set_property(self, name, assignment):
        cpus = assignment.partition("=")[2]
        self.units.setdefault(name, {"ActiveState": "inactive"})["AllowedCPUs"] = cpus
        self.host.cgroups.set_cpus(name, cpus)

    def _ignore(self, *_):
        pass

    _daemon_reload = _restart = _reset_failed = _ignore
