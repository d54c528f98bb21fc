"""TuneD's real loader over a fake host, and a stand-in for what its stock plugins and a reboot then do."""

import importlib.util
import os
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

from fake_host import KERNEL, FakeHost, busy_host
from machines import ROOT
from tuned_epyc import cpulist
from tuned_epyc.bootloader import loaders
from tuned_epyc.bridge import active_profile, hooks, last_good
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.verify import run

UNPACKED = os.path.join(ROOT, "build/tuned")  # By `make setup`.
sys.path.insert(0, os.path.join(UNPACKED, "usr/lib/python3/dist-packages"))

import tuned.consts  # noqa: E402
import tuned.profiles.functions  # noqa: E402

tuned.profiles.functions.__path__.append(os.path.join(ROOT, "plugins"))

SYSTEM_PROFILES, SITE_PROFILES = getattr(tuned.consts, "CFG_DEF_PROFILE_DIRS", None) or tuned.consts.LOAD_DIRECTORIES
GRUB = "/boot/grub/grub.cfg"
THP = "/sys/kernel/mm/transparent_hugepage/enabled"
CLOCK = "/sys/devices/system/clocksource/clocksource0/current_clocksource"


def install(host: FakeHost):
    shutil.copytree(os.path.join(ROOT, "profiles"), host.path(SYSTEM_PROFILES))
    host.put(tuned.consts.GLOBAL_CONFIG_FILE, "daemon = 1")
    host.put("/sys/devices/system/memory/block_size_bytes", "80000000")
    host.put("/sys/devices/system/memory/memory0/online", "1")
    host.put("/proc/vmstat", "allocstall_normal 0\ncompact_stall 0\nnuma_miss 0")
    host.put(CLOCK, "tsc")
    host.put("/sys/kernel/mm/ksm/run", "0")
    write_entry(host, "")
    for cpu in host.machine.online:
        folder = f"{CPU_FOLDER}/cpu{cpu}"
        host.put(folder + "/cpufreq/scaling_governor", "performance")
        host.put(folder + "/cpufreq/scaling_max_freq", "3350000")
        for name, value in {"name": "C1", "latency": "1", "disable": "0"}.items():
            host.put(f"{folder}/cpuidle/state1/{name}", value)
    hold_latency(host, 1)
    return host


def hold_latency(host, microseconds):
    os.makedirs(host.path("/dev"), exist_ok=True)
    with open(host.path("/dev/cpu_dma_latency"), "wb") as device:
        device.write(struct.pack("i", microseconds))


def write_entry(host, arguments, own="ro quiet"):
    host.put("/etc/tuned/bootcmdline", f'TUNED_BOOT_CMDLINE="{arguments}"')
    entry = f"menuentry 'Linux' {{\n\tlinux /vmlinuz {own} $tuned_params\n}}"
    host.put(GRUB, f'### END /etc/grub.d/00_header ###\nset tuned_params="{arguments}"\n{entry}')


def load(host, names, settings=None):
    host.put(active_profile.ACTIVE, names)
    if settings is not None:
        host.put(f"/etc/tuned/{names}-variables.conf", settings)
    return active_profile.load(host)


def activate(host, names, settings=None):
    """Returns what the plugin tells the user."""
    active = load(host, names, settings)
    for name, value in active.options("sysctl").items():
        host.put("/proc/sys/" + name.replace(".", "/"), value.lstrip(">"))
    host.put(THP, f"[{active.options('vm').get('transparent_hugepages', 'madvise')}] other")
    loaded = last_good.unpack(active.options("epyc")["plan"])
    messages = start_plugin(loaded._replace(is_chosen=True).packed())
    life_cycle.apply(host, is_unattended=True)
    return messages


def daemon_variables(packed_plan):
    variables = tuned.profiles.variables.Variables()
    variables.add_variable("epyc_plan", packed_plan)
    return variables


def start_plugin(packed_plan):
    return hooks.activate(packed_plan, daemon_variables(packed_plan).expand, hooks.read_originals())


def _controller():
    """TuneD's real one. Its D-Bus decorators need a library that the tests' Python 3.6 lacks, so they do nothing."""
    path = os.path.join(os.path.dirname(tuned.__file__), "daemon/controller.py")
    spec = importlib.util.spec_from_file_location("tuned.daemon.controller", path)
    module, unchanged = importlib.util.module_from_spec(spec), lambda *_: lambda method: method
    exports = SimpleNamespace(
        export=unchanged, signal=unchanged, interfaces=SimpleNamespace(ExportableInterface=object)
    )
    with mock.patch.object(tuned, "exports", exports, create=True), mock.patch.dict(sys.modules, {spec.name: module}):
        spec.loader.exec_module(module)
    return module.Controller


def during(method, action, *arguments):
    """The result of an action that runs as a rollback does: in another thread, while this D-Bus method waits."""
    results = []

    def stop(**_):
        with ThreadPoolExecutor() as pool:
            results.append(pool.submit(action).result())
        return True

    getattr(_controller()(mock.Mock(stop=stop), mock.Mock()), method)(*arguments)
    return results[0]


def roll_back_for_off():
    return during("disable", hooks.deactivate)


def pack(plan):
    return last_good.Loaded(plan, "", None).packed()


def next_boot(host):
    return loaders.find(host).default_entry().arguments


def reboot(host, command_line=None):
    """Into the arguments of the boot entry, unless others are given; then TuneD starts."""
    plan = active_profile.load(host).plan
    host.put("/proc/cmdline", command_line or " ".join(next_boot(host)))
    host.put("/proc/sys/kernel/random/boot_id", host.boot_id() + "+")
    host.put(CPU_FOLDER + "/nohz_full", cpulist.to_text(plan.boot_cpus("nohz_full")))
    host.put(CPU_FOLDER + "/isolated", cpulist.to_text(plan.boot_cpus("isolcpus", "domain")))
    host.add_task(1, "systemd", mask=cpulist.to_text(plan.housekeeping), cgroup="/init.scope")
    for cpu in plan.boot_cpus("nohz_full"):
        host.add_task(1000 + cpu, f"rcuop/{cpu}", KERNEL, cpulist.to_text(plan.housekeeping))
    activate(host, host.read(active_profile.ACTIVE))


def boot(root, monkeypatch, profile="epyc-lowlatency", settings=None, topology=None):
    """A new host that has been rebooted into the profile."""
    host = install(FakeHost(root, topology) if topology else busy_host(root))
    monkeypatch.setattr(hooks, "Host", lambda: host)
    activate(host, profile, settings)
    reboot(host)
    return host


def verdict(host, *waive):
    """The exit status, and the checks by id."""
    host.changes = []
    result = run.verify(host, waive)
    assert host.changes == []
    assert len({check.id for check in result.checks}) == len(result.checks)
    return result.exit_status, {check.id: check for check in result.checks}
