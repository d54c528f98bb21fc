"""Workloads as real services on a booted kernel. The tests are steps, and run in order. No CPU number is typed: each
comes from `plan`, and is compared with what the kernel shows."""

import json

import pytest

import steps
from keeping import eventually
from services import FILE, OWN_CPUS, SERVICE, UNIT, enact, pid_of, planned, status, threads
from steps import activate, failed, out, verify
from tuned_epyc import cpulist

PROFILE = "epyc-lowlatency"
LEFT_BEHIND = "find /etc/systemd /run/systemd/system /var/lib -name '*epyc-workload*' -o -name workloads.json"

FEED = "[feed]\nunits = feed.service\nthreads = fh-rx:fifo50 fh-dec*:fifo40\nshare_l3 = true\n"
STRATEGY = "[strategy]\nunits = strategy\ncores = 1\nshare_l3 = true\n"
RISK = "[risk]\nunits = risk\ncores = 1\nshare_l3 = true\n"


@pytest.fixture(scope="module", autouse=True)
def _installed(guest):
    guest.install_ours()
    steps.configure_lowlatency(guest, "")
    guest.write("/usr/local/bin/vendor", SERVICE)
    guest.run("chmod 755 /usr/local/bin/vendor; useradd -m trader")
    feed = UNIT.format("/usr/local/bin/vendor fh-rx fh-decode fh-log", "User=trader")
    guest.write("/etc/systemd/system/feed.service", feed)
    for name in ("strategy", "risk"):
        guest.write(f"/etc/systemd/system/{name}.service", UNIT.format("/bin/sleep infinity", ""))
    guest.run("systemctl daemon-reload; systemctl enable feed strategy")


def memory_policy(guest, unit):
    return out(guest, f"awk 'NR == 1 {{print $2}}' /proc/{pid_of(guest, unit)}/numa_maps")


def assert_as_planned(guest, plan, *plain):
    steps.wait_for_jobs(guest)
    if "feed" in plan:
        hot, elsewhere = plan["feed"]["threads"], (steps.HOUSEKEEPING, 0)
        expected = {
            "vendor": elsewhere,
            "fh-log": elsewhere,
            "fh-rx": (str(hot["fh-rx"]), 50),
            "fh-decode": (str(hot["fh-dec*"]), 40),
        }
        eventually(lambda: threads(guest, "feed"), expected)
    for name in plain:
        assert threads(guest, name) == {"sleep": (plan[name]["cpus"], 0)}
        assert memory_policy(guest, name) == f"prefer:{plan[name]['node']}"


def restart(guest, *units):
    guest.run(f"systemctl stop {' '.join(units)}; " + "; ".join(f"systemctl start {unit}" for unit in units))


@pytest.fixture(scope="module")
def first_plan(guest):
    """What `plan` says before the profile has ever been active."""
    guest.write(FILE, FEED + STRATEGY)
    return planned(guest)


def test_before_the_first_boot_the_plan_is_used_with_a_warning(guest, first_plan):
    activate(guest, PROFILE)
    verify(guest, 3)
    done = guest.run(f"epyc-tune run --workload strategy -- {OWN_CPUS}")
    assert done.stdout.strip() == first_plan["strategy"]["cpus"]
    assert "No CPU is isolated until the next boot" in done.stderr


def test_after_a_reboot_the_services_are_where_plan_said(guest, first_plan):
    guest.reboot()
    assert_as_planned(guest, first_plan, "strategy")
    checks = verify(guest, 0)
    assert {checks["workloads." + name]["status"] for name in ("placement", "threads", "intruders")} == {"passed"}
    assert failed(verify(guest, 0, "runuser -u trader --")) == set()
    pid = pid_of(guest, "feed")
    assert out(guest, f"ps -o user= -p {pid}") == "trader"
    assert out(guest, f"prlimit -p {pid} --memlock --rtprio -o SOFT --noheadings --raw").split() == ["unlimited", "99"]
    variables = out(guest, f"tr '\\0' '\\n' </proc/{pid}/environ").splitlines()
    assert {f"EPYC_CPUS={first_plan['feed']['cpus']}", f"EPYC_HOUSEKEEPING={steps.HOUSEKEEPING}"} <= set(variables)
    assert memory_policy(guest, "feed") == f"prefer:{first_plan['feed']['node']}"
    assert out(guest, steps.read_only("epyc-tune apply")) == "Nothing to change."


@pytest.mark.parametrize("order", [("feed", "strategy"), ("strategy", "feed")], ids="-".join)
def test_the_order_of_starting_changes_nothing(guest, first_plan, order):
    restart(guest, *order)
    assert_as_planned(guest, first_plan, "strategy")


def test_named_threads_are_pinned_again_after_a_crash(guest, first_plan):
    pid = pid_of(guest, "feed")
    guest.run(f"kill -9 {pid}")
    steps.wait_for(guest, f"! systemctl show --value -p MainPID feed | grep -qxE '0|{pid}'")
    assert_as_planned(guest, first_plan, "strategy")


def test_status_shows_who_is_where_and_interrupts_no_isolated_cpu(guest, first_plan):
    counts = "grep -E '^ *(CAL|TLB|RES):' /proc/interrupts"
    before, shown, after = out(guest, f"{counts}; echo @; epyc-tune status --format json; echo @; {counts}").split("@")
    rows = [[line.split()[1:] for line in text.strip().splitlines()] for text in (before, after)]
    isolated = cpulist.parse(steps.ISOLATED)
    assert [[row[cpu] for cpu in isolated] for row in rows[0]] == [[row[cpu] for cpu in isolated] for row in rows[1]]
    found = json.loads(shown)
    assert {(o["name"], o["kind"], o["cpus"]) for o in found["owners"]} == {
        (name, "workload", first_plan[name]["cpus"]) for name in first_plan
    }
    (thread,) = next(c["threads"] for c in found["isolated_cpus"] if c["cpu"] == first_plan["feed"]["threads"]["fh-rx"])
    assert (thread["name"], thread["unit"], thread["priority"], found["free"]) == ("fh-rx", "feed.service", 50, "")
    done = guest.run("epyc-tune run --cores 1 -- true", check=False)
    assert (done.returncode, "the workload feed" in done.stderr) == (2, True)


def test_verify_fails_on_a_stray_thread_and_on_an_intruder(guest, first_plan):
    hot = first_plan["feed"]["threads"]["fh-rx"]
    guest.run("systemctl kill -s STOP epyc-keeper")
    guest.run(f"taskset -pc {steps.HOUSEKEEPING} $(ps -eLo tid,comm | awk '$2 == \"fh-rx\" {{print $1}}')")
    guest.run(f"taskset -pc {steps.HOUSEKEEPING} {pid_of(guest, 'strategy')}")
    sibling = max(next(core for core in map(cpulist.parse, first_plan["feed"]["cores"]) if hot in core))
    steps.start(guest, "backup", f"taskset -c {sibling} sleep infinity")
    checks = verify(guest, 1)
    guest.run("systemctl kill -s CONT epyc-keeper; systemctl stop backup; systemctl restart strategy; epyc-tune apply")
    assert failed(checks) == {"workloads.threads", "workloads.placement", "workloads.intruders"}
    assert "backup.service" in checks["workloads.intruders"]["actual"]
    assert_as_planned(guest, first_plan, "strategy")


def test_a_missing_thread_fails_verify_and_does_not_stop_the_service(guest, first_plan):
    enact(guest, FEED.replace("fh-dec*", "fh-gone") + STRATEGY)
    guest.run("systemctl restart feed")
    checks = verify(guest, 1)
    assert (failed(checks), out(guest, "systemctl is-active feed")) == ({"workloads.missing"}, "active")
    assert threads(guest, "feed")["fh-rx"] == (str(first_plan["feed"]["threads"]["fh-rx"]), 50)
    assert "no thread named fh-gone" in checks["workloads.missing"]["actual"]
    enact(guest, FEED + STRATEGY)


def test_a_bad_file_is_refused_and_the_last_good_placement_stays(guest, first_plan):
    guest.write(FILE, FEED + STRATEGY + RISK.replace("cores = 1", "cores = 2"))
    done = guest.run("epyc-tune apply", check=False)
    assert done.returncode == 1
    assert f"{FILE}, line 11: risk needs 2 cores" in done.stderr and "cores = 1" in done.stderr
    guest.run("systemctl restart tuned")
    assert failed(verify(guest, 1)) == {"workloads.file"}
    assert_as_planned(guest, first_plan, "strategy")


def test_adding_a_third_and_removing_the_first_moves_nothing_else(guest, first_plan):
    guest.run("systemctl start risk")
    pids = [pid_of(guest, unit) for unit in ("strategy", "risk")]
    assert "note: to finish, run: systemctl restart risk.service\n" in enact(guest, RISK + FEED + STRATEGY)
    assert [pid_of(guest, unit) for unit in ("strategy", "risk")] == pids
    assert failed(verify(guest, 1)) == {"workloads.restart"}
    guest.run("systemctl restart risk")
    three = planned(guest)
    assert {name: three[name] for name in first_plan} == first_plan
    assert_as_planned(guest, three, "strategy", "risk")
    assert "systemctl restart feed.service\n" in enact(guest, RISK + STRATEGY)
    del three["feed"]
    assert planned(guest) == three
    assert set(threads(guest, "feed").values()) == {(steps.HOUSEKEEPING, 0)}
    restart(guest, "risk", "strategy", "feed")
    assert_as_planned(guest, three, "strategy", "risk")
    assert status(guest)["free"] == first_plan["feed"]["held"]
    verify(guest, 0)


def test_huge_pages_are_on_the_node_where_the_service_runs(guest):
    guest.run("systemctl stop feed risk")
    enact(guest, STRATEGY + "hugepages = 16M\n")
    plan = planned(guest)
    pages = out(guest, "cat /sys/devices/system/node/node*/hugepages/hugepages-2048kB/nr_hugepages").split()
    assert pages == ["8" if node == plan["strategy"]["node"] else "0" for node in (0, 1)]
    assert_as_planned(guest, plan, "strategy")


def test_irqs_get_a_core_beside_the_workload_and_go_back(guest):
    irq = steps.irq_number(guest, "virtio.*input")
    enact(guest, STRATEGY + "irqs = virtio*-input*\n")
    strategy = planned(guest)["strategy"]
    guest.run("systemctl restart strategy")
    verify(guest, 0)
    (cpu,) = cpulist.parse(out(guest, f"cat /proc/irq/{irq}/effective_affinity_list"))
    assert cpu in cpulist.parse(strategy["irq_core"]) & cpulist.parse(strategy["held"]) - cpulist.parse(
        strategy["cpus"]
    )
    assert "--banirq=" + irq in out(guest, "tr '\\0' ' ' </proc/$(pgrep -x irqbalance)/cmdline")
    enact(guest, STRATEGY)
    assert cpulist.parse(out(guest, f"cat /proc/irq/{irq}/smp_affinity_list")) <= cpulist.parse(steps.HOUSEKEEPING)


def test_an_ordinary_user_runs_a_workload_and_apply_pins_its_threads(guest):
    guest.run("systemctl stop strategy")
    enact(guest, "[hand]\nthreads = hot:fifo10\nusers = trader\n")
    guest.run("systemd-run -q --collect --unit=hand --uid=trader epyc-tune run --workload hand -- vendor hot cold")
    steps.wait_for(guest, f"grep -qx cold /proc/{pid_of(guest, 'hand')}/task/*/comm")
    guest.run("epyc-tune apply")
    found, hand = threads(guest, "hand"), planned(guest)["hand"]
    assert (found["hot"], found["cold"]) == ((hand["cpus"], 10), (steps.HOUSEKEEPING, 0))
    assert memory_policy(guest, "hand") == f"prefer:{hand['node']}"
    verify(guest, 0)
    guest.run("systemctl stop hand")


@pytest.mark.parametrize("policy", ["", "chrt -f 10"], ids=["asleep", "real-time"])
def test_run_and_pin_leave_a_pinned_task_alone(guest, policy):
    enact(guest, "")
    first = out(guest, f"epyc-tune run -- {OWN_CPUS}")
    steps.start(guest, "old", f"taskset -c {first} {policy} sleep infinity")
    job, ranks = out(guest, f"epyc-tune run -- {OWN_CPUS}"), out(guest, "epyc-tune pin --smt --format cpulist")
    guest.run("systemctl stop old")
    assert cpulist.parse(job) == cpulist.parse(ranks) == cpulist.parse(steps.ISOLATED) - cpulist.parse(first)


def test_real_time_threads_and_a_backup_on_one_cpu_get_advice(guest):
    cpu = min(cpulist.parse(out(guest, "epyc-tune cpus free")))
    for number in range(3):
        steps.start(guest, f"hot{number}", f"taskset -c {cpu} chrt -f 10 sleep infinity")
    steps.start(guest, "backup", "sleep infinity", f"-p CPUAffinity={cpu}")
    checks = verify(guest, 0)
    guest.run("systemctl stop hot0 hot1 hot2 backup")
    assert checks["tasks.crowding"]["status"] == "advice"
    assert all(unit in checks["tasks.crowding"]["actual"] for unit in ("hot2.service", "backup.service"))
    assert not [name for name in checks if name.startswith("workloads.")]


def test_with_a_reboot_pending_nothing_goes_where_the_system_runs(guest):
    steps.configure_lowlatency(guest, "housekeeping = core-per-socket\n")
    activate(guest, PROFILE)
    now, later = cpulist.parse(steps.ISOLATED), cpulist.parse(out(guest, "epyc-tune cpus isolated"))
    assert later > now
    assert cpulist.parse(out(guest, "epyc-tune pin --smt --format cpulist")) == now
    assert cpulist.parse(out(guest, f"epyc-tune run --cores 4 -- {OWN_CPUS}")) == now
    said = enact(guest, FEED.replace("fh-rx", "fh-log fh-rx"))
    guest.run("systemctl start feed")
    verify(guest, 3)
    assert "feed waits for the reboot" in said
    assert set(threads(guest, "feed").values()) == {(steps.HOUSEKEEPING, 0)}


def test_a_service_that_waited_has_its_cpus_after_the_reboot(guest):
    hot = planned(guest)["feed"]["threads"]
    guest.reboot()
    verify(guest, 0)
    found = threads(guest, "feed")
    assert [found[name][0] for name in ("fh-log", "fh-rx", "fh-decode")] == [str(cpu) for cpu in hot.values()]


def test_stopping_tuned_keeps_the_placement_and_leaving_the_profile_removes_it(guest):
    guest.run("systemctl stop tuned")
    steps.wait_for_jobs(guest)
    assert len(out(guest, LEFT_BEHIND).split()) == 2
    guest.run("systemctl start tuned")
    verify(guest, 0)
    activate(guest, "balanced")
    assert out(guest, LEFT_BEHIND) == ""
    assert out(guest, "systemctl show --value -p DropInPaths feed") == ""
    assert threads(guest, "feed")["fh-rx"][1] == 0


def test_removing_the_package_leaves_nothing(guest):
    activate(guest, PROFILE)
    assert len(out(guest, LEFT_BEHIND).split()) == 2
    guest.run("dpkg -r tuned-profiles-epyc-jitter tuned-profiles-epyc", timeout=300)
    assert out(guest, f"{LEFT_BEHIND}; find /etc/systemd/system -name 'feed.service.d'") == ""
    guest.run("systemctl restart feed")
