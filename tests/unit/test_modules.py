"""preload_modules, and the advice on a module that came late. The guest has the real modprobe."""

import os
from pathlib import Path

import pytest

from machines import M32, ROOT, plan_for
from planner import planned, refusal, warned
from test_workloads_host import FEED, MAIN, enact, host, running, start  # noqa: F401
from tuned_epyc.planning import modules
from tuned_epyc.process import Result
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.verify import output
from tuned_epyc.verify.check import FAILED, Check
from tuned_host import activate, verdict

# ruff: noqa: F811
LOWLATENCY = "epyc-lowlatency"


def install(host, *names, broken=(), steps=None):
    """Returns the list of what gets loaded. `steps` has what modprobe would do first for some modules."""
    loaded = []

    def modprobe(*words):
        assert "--use-blacklist" in words and not {"-r", "--remove", "--quiet"} & set(words)
        found = [word for word in words if word in names]
        if "--dry-run" in words:
            told = ((steps or {}).get(name, "") + f"insmod /lib/{name.replace('_', '-')}.ko.xz \n" for name in found)
            return Result(int(not found), "".join(told), "")
        for name in (name for name in found if name not in broken):
            loaded.append(name)
            host.put(f"/sys/module/{name}/initstate", "live")
        return Result(0, "", "")

    host.tools["/sbin/modprobe"] = modprobe
    return loaded


def load_at(host, **times):
    host.put("/proc/modules", "".join(f"{name} 16384 0 - Live 0x0\n" for name in times))
    for name, seconds in times.items():
        host.put(f"/run/udev/data/+module:{name}", f"I:{seconds * 10**6}\nG:tuned-epyc")


def names(profile="lowlatency", **chosen):
    return modules.names(plan_for(M32, profile, **chosen).settings.preload_modules)


def test_only_lowlatency_has_a_default_and_a_list_can_add_to_it():
    assert [bool(names(profile)) for profile in ("lowlatency", "hpc", "kvm-host", "eda")] == [True, False, False, False]
    assert names(preload_modules="Default, nf-log veth sctp sctp") == (*names(), "nf_log", "sctp")
    assert (names(preload_modules="none"), names(preload_modules="sctp")) == ((), ("sctp",))


def test_the_manual_lists_the_default():
    manual = Path(ROOT, "docs/settings.md").read_text(encoding="utf-8")
    assert [name for name in names() if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("-r veth", "not the name of a module"),
        ("veth.ko", "as `lsmod` shows them"),
        ("dummy numdummies=2", "not the name of a module"),
        ("+sctp", "default sctp"),
        ("none veth", "Take none out"),
        (" ".join(f"m{number}" for number in range(201)), "over 200"),
    ],
)
def test_anything_but_names_is_refused(value, words):
    assert words in refusal(M32, preload_modules=value)


def test_the_unit_loads_each_once_passes_over_a_missing_one_and_unloads_none(host):
    loaded = install(host, "veth", "tcp_diag", "sctp")
    assert warned(life_cycle.dry_run(host).changes, "the module tcp_diag") and loaded == []
    first, second = life_cycle.apply(host), life_cycle.apply(host)
    assert (sorted(loaded), len(first.changes), first.failures) == (["tcp_diag", "veth"], 2, [])
    assert (second.changes, warned(first.notes + second.notes, "module")) == ([], False)
    assert verdict(host)[0] == 0
    assert host.apply().failures == [] and host.exists("/sys/module/veth")


def test_a_module_stays_out_if_it_needs_one_that_is_blacklisted_or_turned_off(host):
    steps = {
        "tcp_diag": "insmod /lib/inet_diag.ko \n",
        "nf_tables": "install /bin/false \n",
        "tun": "insmod /lib/veth.ko \n",
    }
    loaded = install(host, "veth", *steps, steps=steps)
    assert (life_cycle.apply(host).notes, loaded) == ([], ["veth", "tun"])


def test_a_name_of_the_users_that_cannot_be_loaded_gets_a_note(host):
    activate(host, LOWLATENCY, "preload_modules = default sctpp")
    install(host)
    (note,) = life_cycle.apply(host).notes
    assert "sctpp is built in, missing or blacklisted" in note


def test_a_module_that_the_kernel_refuses_is_named(host):
    install(host, "veth", broken=["veth"])
    outcome = life_cycle.apply(host)
    assert (outcome.changes, outcome.failures, warned(outcome.notes, "modprobe veth")) == ([], [], True)


@pytest.mark.parametrize("is_named", [True, False])
def test_nothing_loads_beside_a_workload_or_a_task_that_was_pinned_by_hand(host, is_named):
    if is_named:
        enact(host, FEED)
        start(host)
    else:
        host.add_task(MAIN, "trader", mask="9")
    loaded = install(host, "veth")
    assert warned(life_cycle.apply(host).notes, "not loaded while a workload runs: veth") and loaded == []
    host.end_process(MAIN)
    life_cycle.apply(host)
    assert loaded == ["veth"]


def test_verify_gives_the_line_for_a_module_that_came_after_the_workload(running):
    running.change_task(MAIN, started=50 * os.sysconf("SC_CLK_TCK"))
    for tid in (MAIN + 1, MAIN + 2):
        running.change_task(tid, started=60 * os.sysconf("SC_CLK_TCK"))
    life_cycle.pin_threads(running, "feed.service")
    load_at(running, ext4=3, veth=49)
    assert verdict(running)[1]["kernel.modules"].status == "passed"
    load_at(running, ext4=3, veth=51)
    status, checks = verdict(running)
    assert (status, checks["kernel.modules"].status, "next boot" in checks["kernel.modules"].fix) == (0, "advice", True)
    load_at(running, ext4=3, veth=51, sctp=55, dummy=900)
    assert "`preload_modules = default dummy sctp`" in verdict(running)[1]["kernel.modules"].fix
    activate(running, LOWLATENCY, "preload_modules = none")
    assert "`preload_modules = dummy sctp veth`" in verdict(running)[1]["kernel.modules"].fix


def test_verify_passes_only_the_times_that_it_saw_and_counts_a_task_that_was_pinned_by_hand(host):
    load_at(host, veth=51)
    assert verdict(host)[1]["kernel.modules"].status == "unavailable"
    host.add_task(MAIN, "trader", mask="9")
    host.change_task(MAIN, started=50 * os.sysconf("SC_CLK_TCK"))
    assert verdict(host)[1]["kernel.modules"].status == "advice"
    host.remove("/run/udev/data/+module:veth")
    assert verdict(host)[1]["kernel.modules"].status == "unavailable"


def test_verify_counts_the_details_that_it_leaves_out():
    check = Check("kernel.modules", FAILED, "none", "many", "Reboot.", tuple(f"fault {n}" for n in range(12)))
    assert "and 4 more" in output._in_full("failed", check, False)[-2]
    assert "fault 11" in output._in_full("failed", check, True)[-2]


def test_no_unit_file_turns_cpusets_on_by_being_loaded():
    """Before Linux 6.2 that would reset the mask of every task, whatever the unit's conditions say."""
    lines = [line for unit in Path(ROOT, "systemd").iterdir() for line in unit.read_text(encoding="utf-8").splitlines()]
    assert [line for line in lines if line.startswith(("AllowedCPUs", "AllowedMemoryNodes", "Delegate"))] == []


def test_the_example_has_the_whole_of_amds_recipe():
    example = Path(ROOT, "contrib/examples/amd-low-latency-variables.conf")
    plan = planned("--config", str(example), topology="pack:2 [numa(memory=64GB)] l3:4 core:4 pu:2")
    wanted = "idle=poll tsc=reliable mce=ignore_ce rcu_nocb_poll audit=0 selinux=0 ipv6.disable=1"
    assert set(wanted.split()) <= set(plan["boot_args"])
    assert (plan["settings"]["boost"], plan["settings"]["hugepages"]) == ("off", "6000")
