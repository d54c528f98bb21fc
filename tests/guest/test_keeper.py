"""A workload over its whole life, in both kinds of isolation. The tests are steps, and run in order."""

import json

import pytest

import keeping
import steps
from keeping import eventually, home, look, order, places, serve, settles
from services import FILE, enact, pid_of, planned
from steps import HOUSEKEEPING, failed, out, verify
from tuned_epyc import cpulist

RELEASE = "13"
EXTRA_PACKAGES = ["podman", "crun", "docker.io", "docker-cli", "redis-server"]


@pytest.fixture(scope="module", autouse=True, params=["boot", "dynamic"])
def isolation(request, guest):
    guest.rollback("booted")
    guest.run("systemctl disable --now redis-server docker.socket docker containerd")
    keeping.boot(guest, request.param)
    return request.param


def test_a_late_thread_has_its_core_for_as_long_as_it_has_its_name(guest):
    feed = serve(guest, "threads = rx:fifo50")
    main, pinned = ("program", home(feed), 0), ("rx", str(feed["threads"]["rx"]), 50)
    assert failed(verify(guest, 1)) == {"workloads.missing"}
    shown = out(guest, "epyc-tune status")
    assert "! feed has no thread named rx" in shown and "managed by the kernel, and has" in shown
    guest.run(f"until [ $(ps -o etimes= -p {pid_of(guest, 'feed')}) -gt 75 ]; do sleep 1; done")
    for words, thread in (
        ("rx", pinned),
        ("-rx rx", pinned),
        ("rx=idle", ("idle", home(feed), 0)),
        ("idle=rx", pinned),
    ):
        order(guest, words)
        settles(guest, [main, thread])
    assert keeping.log(guest).count(f"-> CPU {pinned[1]} at FIFO 50") == 3


def test_a_killed_keeper_comes_back_and_a_stopped_one_fails_verify(guest):
    before, pid = places(guest, pid_of(guest, "feed")), pid_of(guest, "epyc-keeper")
    guest.run(f"kill -9 {pid}")
    steps.wait_for(guest, f"! systemctl show --value -p MainPID epyc-keeper | grep -qxE '0|{pid}'")
    assert steps.affinity(guest, pid_of(guest, "epyc-keeper")) == HOUSEKEEPING
    guest.run("systemctl stop epyc-keeper")
    assert places(guest, pid_of(guest, "feed")) == before
    order(guest, "-rx rx")
    assert failed(verify(guest, 1)) == {"tasks.keeper", "workloads.threads"}
    guest.run("epyc-tune apply")
    assert places(guest, pid_of(guest, "feed")) == before


def test_tuned_and_devices_move_no_thread_and_enact_no_draft(guest):
    pid, moves = pid_of(guest, "feed"), keeping.log(guest).count("->")
    before, text = places(guest, pid), out(guest, f"cat {FILE}")
    guest.write(FILE, text.replace("fifo50", "fifo9") + "\n")
    for command in ("udevadm trigger -w -c add -s block", "systemctl stop tuned", "systemctl start tuned"):
        guest.run(command)
        steps.wait_for_jobs(guest)
        assert places(guest, pid) == before, command
    assert failed(verify(guest, 1)) == {"workloads.applied"}
    assert keeping.log(guest).count("->") == moves
    steps.activate(guest, "epyc-lowlatency")
    assert look(guest, pid)[1].priority == 9


def test_the_child_of_a_spinning_thread_runs_and_the_parent_keeps_its_core(guest):
    feed = serve(guest, "threads = hot:fifo50", "+hot")
    expected = [("program", home(feed), 0), ("hot", str(feed["threads"]["hot"]), 50)]
    settles(guest, expected)
    order(guest, "hot/")
    settles(guest, [*expected, ("hot", home(feed), 0)])
    eventually(lambda: look(guest, pid_of(guest, "feed"))[2].state, "S")
    verify(guest, 0, options="--strict")


@pytest.mark.parametrize("section", ["threads = worker-*:x2:fifo50", "cores = 2\nthreads = worker-*:fifo50"])
def test_a_pool_has_a_core_for_each_and_one_too_many_fails(guest, isolation, section):
    if isolation == "dynamic":  # A partition needs one more core than the two of a CCX.
        steps.configure_lowlatency(guest, "isolation = dynamic\nisolated_cores = 4-15\n")
        guest.run("systemctl stop feed")
        steps.activate(guest, "epyc-lowlatency")
    feed = serve(guest, section, "worker-0 worker-1 worker-2")
    first, second = map(str, sorted(cpulist.parse(feed["cpus"]))[:2])
    rest = [("program", home(feed), 0), ("worker-2", home(feed), 0)]
    settles(guest, [rest[0], ("worker-0", first, 50), ("worker-1", second, 50), rest[1]])
    assert "worker-2" in verify(guest, 1)["workloads.threads"]["actual"]
    order(guest, "-worker-0")
    settles(guest, [rest[0], ("worker-1", second, 50), ("worker-2", first, 50)])


def test_redis_gets_a_core_for_each_io_thread(guest, isolation):
    options = "--io-threads 3 --port 0 --unixsocket /run/r"
    feed = serve(guest, "threads = io_thd_*:x2:fifo10", options, "/usr/bin/redis-server")
    pid, expected = pid_of(guest, "feed"), [(str(cpu), 10) for cpu in feed["pools"]["io_thd_*"]]
    eventually(lambda: [each[1:] for each in places(guest, pid) if each[2]], expected)
    assert out(guest, "redis-cli -s /run/r ping") == "PONG"
    guest.run("systemctl stop feed")
    enact(guest, "")
    steps.configure_lowlatency(guest, f"isolation = {isolation}\n")
    steps.activate(guest, "epyc-lowlatency")


def test_busy_threads_without_a_name_use_every_core(guest):
    feed = serve(guest, "ccxs = 1", "+one +two")
    pid = pid_of(guest, "feed")
    eventually(lambda: {each.cpu for each in look(guest, pid) if each.state == "R"}, cpulist.parse(feed["cpus"]))
    assert {each.cpus for each in look(guest, pid)} == {feed["cpus"]}
    verify(guest, 0)


def test_the_instances_of_a_template_share_a_pool_beside_another_workload(guest, isolation):
    guest.run("systemctl stop feed")
    keeping.write_unit(guest, "gateway@", "/usr/local/bin/program gw")
    shared = "cores = 1\nshare_l3 = true\n"
    enact(guest, f"[gateway]\nunits = gateway@*.service\nnear = feed\n{shared}[feed]\nunits = feed\nnode = 1\n{shared}")
    plan = planned(guest)
    assert plan["gateway"]["held"] == plan["feed"]["held"]
    guest.run("systemctl start gateway@a gateway@b")
    for name in "ab":
        settles(
            guest, [(each, plan["gateway"]["cpus"], 0) for each in ("program", "gw")], pid_of(guest, f"gateway@{name}")
        )
    assert verify(guest, 0)["workloads.running"]["actual"] == "feed is not running"
    assert failed(verify(guest, 1, options="--strict")) == {"workloads.running"}
    guest.run("systemctl stop 'gateway@*'")


def test_verify_fails_for_a_crash_and_is_not_held_up_by_a_crash_loop(guest):
    serve(guest, "threads = rx", "rx")
    guest.run("systemctl kill -s SEGV feed")
    assert failed(verify(guest, 1)) == {"workloads.running"}
    serve(guest, "threads = rx", command="/bin/false", more="Restart=always\nRestartSec=1\nStartLimitInterval=0")
    assert "workloads.running" in failed(verify(guest, 1, "timeout 80"))


def test_verify_fails_for_a_program_that_su_has_taken_out_of_its_unit(guest):
    serve(guest, "threads = rx", command="/bin/su - trader -c '/usr/local/bin/program rx'")
    check = verify(guest, 1)["workloads.reach"]
    guest.run("systemctl stop feed; pkill -u trader", check=False)
    assert (check["status"], "/user.slice/" in check["actual"], "User=" in check["fix"]) == ("failed", True, True)


@pytest.mark.parametrize("is_removed", [False, True])
def test_verify_fails_for_memory_on_another_node(guest, is_removed):
    path = "/etc/systemd/system/feed.service.d/zzz.conf"
    node = serve(guest, "ccxs = 1")["node"]
    guest.write(path, f"[Service]\nNUMAPolicy=bind\nNUMAMask=\nNUMAMask={1 - node}\n")
    remove = f"rm {path}; systemctl daemon-reload"
    guest.run(f"systemctl daemon-reload; systemctl restart feed; {remove if is_removed else ''}")
    assert failed(verify(guest, 1)) == {"workloads.memory"}
    guest.run("true" if is_removed else remove)


def test_verify_fails_for_an_intruder_that_calls_itself_runuser(guest):
    feed = serve(guest, "ccxs = 1")
    guest.run("cp /usr/local/bin/program /usr/local/runuser")
    where = f"--slice={feed['slice']}" if "slice" in feed else ""
    guest.run(f"systemd-run -q --collect --unit=rival {where} taskset -c {feed['cpus']} /usr/local/runuser")
    checks = verify(guest, 1)
    guest.run("systemctl stop rival feed")
    assert failed(checks) == {"workloads.intruders"}


@pytest.mark.parametrize(("users", "priority"), [("", 0), ("trader", 50)])
def test_only_a_listed_user_gets_the_priority_by_hand(guest, isolation, users, priority):
    enact(guest, f"[hand]\nthreads = hot:fifo50\nusers = {users}\n")
    hand = planned(guest)["hand"]
    where = f"--slice={hand['slice']}" if isolation == "dynamic" else ""
    guest.run(f"systemd-run -q --collect --unit=hand {where} --uid=trader epyc-tune run --workload hand -- program hot")
    pid, expected = pid_of(guest, "hand"), [("program", home(hand), 0), ("hot", str(hand["threads"]["hot"]), priority)]
    eventually(lambda: places(guest, pid), expected, 60)
    assert failed(verify(guest, 0 if users else 1)) <= {"workloads.threads"}
    guest.run("systemctl stop hand")


def test_a_loan_that_a_killed_reclaim_has_ended_stays_ended(guest, isolation):
    feed = serve(guest, "ccxs = 1")
    guest.run("systemctl stop feed")
    if isolation == "boot":
        assert guest.run("epyc-tune lend feed", check=False).returncode == 2
        return
    guest.run("epyc-tune lend feed")
    assert "lent" in verify(guest, 1, options="--strict")["workloads.running"]["actual"]
    guest.run("flock /run/tuned-epyc/lock sleep 20 >/dev/null 2>&1 & systemctl --no-block start feed")
    steps.wait_for(guest, "systemctl kill --kill-who=main -s KILL epyc-reclaim@feed")
    steps.wait_for(guest, "systemctl -q is-active feed")
    assert (out(guest, "cat /run/tuned-epyc/lent"), verify(guest, 0)["partitions.state"]["status"]) == ("", "passed")
    guest.run("systemctl stop feed; epyc-tune lend feed")
    guest.run(f"systemd-run -q --unit=inside --slice={feed['slice']} sleep infinity; epyc-tune apply")
    guest.run("systemctl stop inside; epyc-tune apply")
    assert "loan" not in [owner["kind"] for owner in json.loads(out(guest, "epyc-tune status --format json"))["owners"]]
