"""Loads the modules of `preload_modules`. Loading one interrupts every CPU, so it must be over before the work starts.

No module is ever unloaded, since that would interrupt every CPU again, and something may have come to rely on it.
"""

import contextlib
import re
import socket

from tuned_epyc.bridge.limits_driver import MODPROBE
from tuned_epyc.host.system import Host
from tuned_epyc.owners import snapshot
from tuned_epyc.planning import modules
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.workloads import record

_LOAD = (MODPROBE, "--use-blacklist")
_TURNED_OFF = re.compile(r"^install (\S*/)?(true|false)\b", re.MULTILINE)


def preload(host: Host, plan: Plan, outcome: Outcome, dry_run: bool = False) -> None:
    absent = [name for name in modules.names(plan.settings.preload_modules) if not _is_loaded(host, name)]
    names = [name for name in absent if _may_load(host, name)]
    for name in (name for name in plan.settings.preload_modules if name in absent and name not in names):
        outcome.notes.append(f"the module {name} is built in, missing or blacklisted, so it is passed over")
    if not names:
        return
    if snapshot.take(host, record.read(host), plan.isolated, but_not=plan.housekeeping).threads:
        outcome.notes.append(f"these modules are not loaded while a workload runs: {' '.join(names)}")
        return
    if not dry_run:
        host.run(*_LOAD, "--all", *names)
        _use_loopback(host)
    for name in names:
        if dry_run or _is_loaded(host, name):
            outcome.changes.append(f"the module {name}: not loaded -> loaded")
        else:
            outcome.notes.append(f"the kernel did not load the module {name}. `modprobe {name}` gives the reason")


def _is_loaded(host: Host, name: str) -> bool:
    return host.exists(f"/sys/module/{name}")


def _steps(host: Host, name: str) -> str:
    """Empty for a module that is built in, missing or blacklisted."""
    return host.run(*_LOAD, "--dry-run", "--verbose", name).out


def _may_load(host: Host, name: str) -> bool:
    """modprobe would load a blacklisted module that another needs, so each of those is asked about too."""
    steps = _steps(host, name)
    needed = {each.replace("-", "_") for each in re.findall(r"^insmod \S*/([\w-]+)\.ko", steps, re.MULTILINE)}
    return bool(steps) and not _TURNED_OFF.search(steps) and all(_steps(host, each) for each in needed - {name})


def _use_loopback(host: Host) -> None:
    """The kernel draws the secrets of a protocol at its first use, and then patches its code on every CPU."""
    addresses = {socket.AF_INET: "127.0.0.1", **({socket.AF_INET6: "::1"} if host.exists("/proc/net/if_inet6") else {})}
    for family, address in addresses.items():
        for kind, listens in ((socket.SOCK_STREAM, True), (socket.SOCK_STREAM, False), (socket.SOCK_DGRAM, False)):
            with contextlib.suppress(OSError):  # One connection is meant to be refused, and a firewall may drop any.
                _send_to_self(family, kind, address, listens)


def _send_to_self(family: int, kind: int, address: str, listens: bool) -> None:
    with socket.socket(family, kind) as server, socket.socket(family, kind) as client:
        server.bind((address, 0))
        if listens:
            server.listen()
        client.settimeout(1)
        client.connect(server.getsockname())
        client.send(b".")
