"""A stored file that is damaged, or comes from a later release, gets a message and no traceback."""

import copy
import gzip
import json
import os
import random
import re
from pathlib import Path

import pytest

from fake_host import FakeHost
from machines import GUEST, M32_TEXT, ROOT
from planner import lstopo
from tuned_epyc.bridge import published
from tuned_epyc.cli.main import build_parser
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_daemon
from tuned_epyc.jitter import preflight
from tuned_epyc.jitter import result as found
from tuned_epyc.jitter.result import Bin, Cause, CpuResult, Event, Failure, Run, Slot
from tuned_epyc.machine import hwloc
from tuned_epyc.machine.model import Device
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.verify import run
from tuned_epyc.verify.report import archive
from tuned_host import activate, install, reboot

MISSING = object()
OF_EACH_TYPE = (None, True, 7, 0.5, float("inf"), "later", [], [[None]], {}, {"later": 1})
# Of the right type, so only a reader that looks at the value can refuse these.
ODD_VALUES = {int: (0, -1, 99, 2**63, 10**400), str: ("", "later", "99", "\ud800"), list: ([],), dict: ({},)}

MACHINE = GUEST._replace(
    dies=GUEST.ccxs,
    distances=((0, 0, 10), (0, 1, 32), (1, 0, 32), (1, 1, 10)),
    devices=(Device("0000:41:00.0", "network", ("eth0",), GUEST.nodes[1].cpus),),
    irqs=40,
    complaints=("Ignoring a node.",),
)
CAUSE = Cause("task", "cron", "task cron", 3, 900, "Stop it.")
CPU = CpuResult(8, 10**9, 10**7, 100, 3, *[500] * 5, 0, [CAUSE], [Bin(398, 3)], [Slot(5, 3, 500)], [Event(5, 500)])
RUN = Run("2026-01-01T00:00:00Z", "n7", "6.12", "epyc-hpc", False, False, [CPU], [Failure(9, "offline")], ("Odd.",))
TIME = "2026-01-01T00:00:01.000000Z"
CULPRIT = found.Culprit("ip", "", [812], "ssh.service", "other", "called f", "f", 3, 1, [8], TIME, TIME, "")
BLAME = found.Blame([CULPRIT], [found.Sibling(8, 9, 10**9, TIME, TIME, ["gzip (pid 4)"])], 600, 0)
SEEN = [found.WatchSlot(0, TIME, 3, 1, 1, "ip")], [found.WatchEvent(TIME, 3, "ip")]
WATCHED = found.WatchedCpu(8, "feed", 3, 1, 1, TIME, TIME, [CAUSE], *SEEN)
WATCH = found.Watch(*RUN[:4], False, 10**9, [WATCHED], RUN.unmeasured, RUN.warnings, BLAME)
EVENT = found.WatchEvent(TIME, 3, "ip", 9000, TIME, "feed", "ip", 812, "ssh.service", "other")
ANSWER = WATCH._replace(cpus=[WATCHED._replace(events=[EVENT], longest=EVENT)], gaps=[found.Gap(TIME, TIME, [8], 2)])
SUMMARY = {"schema_version": 1, "profile": "epyc-hpc", "irqs": 40, "cgroup_v1": False, "complaints": ["Odd."]}


def fields(data, path=()):
    """The path and value of every field. The first item of a list stands for the others."""
    children = data.items() if isinstance(data, dict) else enumerate(data[:1]) if isinstance(data, list) else ()
    for key, value in children:
        yield (*path, key), value
        yield from fields(value, (*path, key))


def changed(data, path, value):
    parent = result = copy.deepcopy(data)
    for key in path[:-1]:
        parent = parent[key]
    if value is MISSING:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return json.dumps(result).encode()


def broken(data, nullable, unread):
    """Files that a reader must refuse, each with a label. `nullable` and `unread` name fields, at any depth."""
    text, dice = json.dumps(data).encode(), random.Random(1)
    yield from ((f"cut at {end}", text[:end]) for end in [0, *dice.sample(range(len(text)), 5)])
    yield "not UTF-8", b"\xff\xfe\xfd" + text
    yield from ((f"nested {depth} deep", b"[" * depth + b"]" * depth) for depth in (900, 200000))
    yield from ((f"only {value}", json.dumps(value).encode()) for value in OF_EACH_TYPE)
    for path, good in fields(data):
        if path[-1] == "schema_version":
            yield f"{path} = 2", changed(data, path, 2)
        if path[-1] not in unread:
            others = [v for v in OF_EACH_TYPE if type(v) is not type(good)]
            others = [v for v in others if v is not None or path[-1] not in nullable]
            yield from ((f"{path} = {value}", changed(data, path, value)) for value in others)
            # An earlier release has fewer settings, knows less about a device, and drops hwloc's complaints.
            later = ("pci_class", "pci_id", "rdma", "complaints")
            if isinstance(path[-1], str) and path[0] != "settings" and path[-1] not in later:
                yield f"{path} missing", changed(data, path, MISSING)


def odd(data):
    """Files that a reader may refuse or accept."""
    for path, good in fields(data):
        for value in (MISSING, None, *ODD_VALUES.get(type(good), ())):
            yield f"{path} = {'missing' if value is MISSING else ascii(value)[:20]}", changed(data, path, value)


def with_new_fields(data):
    if isinstance(data, dict):
        return {"later": [{}], **{k: v if k == "settings" else with_new_fields(v) for k, v in data.items()}}
    return [with_new_fields(item) for item in data] if isinstance(data, list) else data


def command(*words):
    """Runs in this process, and lets a UserError through. A command keeps its machine in its arguments."""
    args = build_parser(words[:1]).parse_args([str(word) for word in words])
    return lambda: args.handler(copy.copy(args))


def outcome(consumer, path):
    try:
        consumer()
    except UserError as error:
        is_clear = str(path) in error.problem and error.fix and "Error(" not in error.problem
        return "refused" if is_clear else f"vague: {error.problem}"
    except Exception as error:
        return f"traceback: {error!r:.80}"
    return "accepted"


def unexpected(damages, save, consumers, path, *allowed):
    """A line for each damaged file and consumer whose outcome is not an allowed one."""
    found = []
    for label, data in damages:
        save(data)
        outcomes = {name: outcome(consumer, path) for name, consumer in consumers.items()}
        found += [f"{label}: {name}: {result}" for name, result in outcomes.items() if not result.startswith(allowed)]
    return found


class PublishedPlan:
    NULLABLE = ("hugepages", "family", "model", "l3_bytes", "id", "memory_bytes", "irqs")

    def __init__(self, host):
        self.host, self.good = host, json.loads(host.read(published.PLAN))
        self.save = Path(host.path(published.PLAN)).write_bytes
        self.reader = {"read_plan": lambda: published.read_plan(host)}
        self.consumers = {
            "apply": lambda: life_cycle.apply(host),
            "verify": lambda: run.verify(host),
            "plan": command("plan"),
            "vm": command("vm", "--vcpus", 2, "--memory", "512M"),
            "pin": command("pin", "--near", "eth0"),
            "pin for Slurm": command("pin", "--format", "slurm"),
            "jitter": lambda: preflight.place(host, None, False),
        }

    def unexpected(self, damages, consumers, *allowed):
        return unexpected(damages, self.save, consumers, published.PLAN, *allowed)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    host = install(FakeHost(tmp_path, MACHINE))
    host.put("/sys/fs/cgroup/cpuset.cpus.effective", host.everywhere)
    host.add_irq(30, "eth0-rx-0", node=1, device="0000:41:00.0")
    for module in ("bridge.hooks", "cli.options", "cli.pin", "cli.guest_inventory"):
        monkeypatch.setattr(f"tuned_epyc.{module}.Host", lambda: host)
    monkeypatch.setattr(hwloc, "load", lambda source: MACHINE)
    monkeypatch.setattr(libvirt_daemon, "domains", lambda uri: [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: MACHINE.online)
    activate(host, "epyc-lowlatency", "hugepages = 8\nnic = eth0\nhousekeeping = core-per-node")
    reboot(host)
    return PublishedPlan(host)


def test_every_consumer_takes_the_plan_with_fields_that_it_does_not_know(plan):
    before = published.read_plan(plan.host)
    damages = [("new fields", json.dumps(with_new_fields(plan.good)).encode())]
    assert plan.unexpected(damages, plan.consumers, "accepted") == []
    assert published.read_plan(plan.host) == before


def test_a_broken_plan_is_refused_by_every_consumer(plan):
    damages = list(broken(plan.good, plan.NULLABLE, unread=("online",)))
    assert plan.unexpected(damages, plan.reader, "refused") == []
    plan.host.changes = []
    assert plan.unexpected(random.Random(2).sample(damages, 10), plan.consumers, "refused") == []
    assert plan.host.changes == []


def test_a_plan_with_an_odd_value_is_refused_or_serves_every_consumer(plan):
    damages = list(odd(plan.good))
    assert plan.unexpected(damages, plan.reader, "refused", "accepted") == []
    accepted = [damage for damage in damages if plan.unexpected([damage], plan.reader, "refused")]
    assert len(accepted) > 50
    # A consumer may have a complaint that is not about the file, such as a device that is not there.
    assert plan.unexpected(accepted, plan.consumers, "accepted", "vague") == []


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("schema_version",), 2, "schema_version 2"),
        (("topology", "schema_version"), 2, "schema_version 2"),
        (("profile",), "epyc-later", "no profile 'epyc-later'"),
        (("settings", "later"), "on", "unknown setting 'later'"),
        (("settings", "idle"), "c6", "idle: 'c6' is not a valid value"),
        (("boot_args", 0), "nohz_full=2-N", "'2-N' is not a CPU list"),
        (("isolated",), None, "'isolated'"),
        (("housekeeping",), "", "housekeeping"),
        (("topology", "cores"), MISSING, "'cores'"),
        (("topology", "cores", 0), MISSING, "cores"),
    ],
)
def test_the_message_names_the_plan_the_cause_and_the_fix(plan, path, value, cause):
    plan.save(changed(plan.good, path, value))
    with pytest.raises(UserError) as caught:
        published.read_plan(plan.host)
    assert caught.value.problem.startswith(published.PLAN) and cause in caught.value.problem
    assert "`systemctl restart tuned`" in caught.value.fix


@pytest.mark.parametrize("result", [RUN, ANSWER], ids=["spin", "watch"])
def test_a_damaged_jitter_run_is_refused_or_serves_every_report(tmp_path, result):
    good, path = found.to_json(result, 1000, True), tmp_path / "run.json"
    derived = ("passed", "limit_ns", "max_ns", "per_second", "lost_percent", "loop_ns")
    forms = ("text", "json", "html")
    reports = {form: command("jitter", "--compare", path, path, "--format", form) for form in forms}
    damages = broken(good, ("profile", "total_ns", "blame", "workload", "first", "last", "longest"), derived)
    # An earlier release lacks these fields, and two more of them may be null.
    later = "'(more_pids|unparsed_lines|gaps|events_left_out|longest)'"
    later += "|'(time|cause|blame|mode)'" if result is RUN else "|'(events', 0|longest'), '(?!time|count|cause)\\w+'"
    null = "" if result is RUN else r"|('length_ns'|'gaps', 0, 'cpus')\) = None"
    damages = (each for each in damages if not re.search(rf"({later}),?\) missing{null}", each[0]))
    assert unexpected(damages, path.write_bytes, reports, path, "refused") == []
    assert unexpected(odd(good), path.write_bytes, reports, path, "refused", "accepted") == []
    path.write_text(json.dumps(with_new_fields(good)))
    assert found.load(str(path)) == result


def test_a_watch_that_1_5_0_saved_opens_whole():
    assert found.load(os.path.join(ROOT, "tests/unit/data/watch-1.5.0.json")) == WATCH


def test_a_damaged_report_is_refused_or_gives_a_plan(tmp_path):
    path, dice = tmp_path / "report.tar.gz", random.Random(4)
    members = {archive.TOPOLOGY: lstopo(M32_TEXT), archive.settings_name("epyc-hpc"): "idle = poll"}
    planner = {"plan": command("plan", "--topology", path)}

    def packed(summary, **others):
        return archive.pack({**members, archive.SUMMARY: summary.decode("latin-1"), **others})

    def found(damages, *allowed):
        return unexpected(damages, path.write_bytes, planner, path, *allowed)

    summary = json.dumps(with_new_fields(SUMMARY)).encode()
    good = packed(summary)
    assert found([("new fields", good)], "accepted") == []
    damages = [(label, packed(data)) for label, data in broken(SUMMARY, ("profile",), ())]
    damages += [("a later profile", packed(changed(SUMMARY, ("profile",), "epyc-later")))]
    damages += [("a later setting", packed(summary, **{archive.settings_name("epyc-hpc"): "later = on"}))]
    damages += [("half a topology", packed(summary, **{archive.TOPOLOGY: members[archive.TOPOLOGY][:2000]}))]
    damages += [(f"cut at {end}", good[:end]) for end in [0, 2, *dice.sample(range(len(good)), 5)]]
    assert found(damages, "refused") == []
    tar = gzip.decompress(good)
    places = dice.sample(range(len(tar.rstrip(b"\0"))), 30)
    damages = [(f"byte {at} of the tar", gzip.compress(tar[:at] + b"7" + tar[at + 1 :])) for at in places]
    assert found(damages + [(label, packed(data)) for label, data in odd(SUMMARY)], "refused", "accepted") == []
