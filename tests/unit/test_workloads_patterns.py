"""Patterns of threads and IRQs, pools, and the other lists of names in the workloads file."""

import fnmatch
import itertools
import json
import random
import time

import pytest

from machines import M32, machine, plan_for
from tuned_epyc.errors import UserError
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.planning import patterns, plan, settings, settings_file
from tuned_epyc.workloads import file, record, report
from workload_cases import place

WIDE = plan_for(machine(ccxs=3, cores=8, threads=1))  # Housekeeping is 0-7.


def read(lines):
    return file.parse("[a]\n" + lines, "w.conf")[0]


@pytest.mark.parametrize("text", ["w-*:x4:fifo50", "w-*:fifo50:x4", "w-* : X 4 : FIFO 50", '"w-*":Fifo50 :X4#four'])
def test_a_pool_reserves_a_core_for_each_thread(text):
    found = place(WIDE, f"[a]\ncores = 6\nthreads = rx {text}").workloads
    (a,) = record.parse(record.to_text(found))
    assert a.workload.threads == (("rx", 0, 0), ("w-*", 50, 4))
    assert (a.reserved("rx"), a.reserved("w-*"), a.spare) == ([8], [9, 10, 11, 12], {13})
    assert (record.to_json(a)["threads"], record.to_json(a)["pools"]) == ({"rx": 8, "w-*": 9}, {"w-*": [9, 10, 11, 12]})
    assert "w-* on 9-12 at FIFO 50" in report.describe(a)


def test_a_changed_count_keeps_as_many_cores_as_it_can():
    found = None
    for count, expected in ((":x3", [8, 9, 10]), (":x5", [8, 9, 10, 12, 13]), (":x2", [8, 9]), ("", [8])):
        found = place(WIDE, f"[a]\nthreads = w*{count} rx", found)
        assert (found.workloads[0].reserved("w*"), found.workloads[0].reserved("rx")) == (expected, [11])


def test_a_record_with_a_short_pool_is_damaged():
    data = json.loads(record.to_text(place(WIDE, "[a]\nthreads = w*:x2").workloads))
    data["workloads"][0]["pools"]["w*"].pop()
    with pytest.raises(UserError, match="damaged"):
        record.parse(json.dumps(data))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("timer:fifo96 pool#0:fifo90 pool#1:fifo90", ["timer", "pool#0", "pool#1"]),
        ("pool#0 GC?Thread#* a[#]b c#d:x2 # pool#2", ["pool#0", "GC?Thread#*", "a[#]b", "c#d"]),
        ("rx:fifo 50#hot", ["rx"]),
        ("rx## it's hot", ["rx"]),
        ('"rx tx"#hot', ["rx", "tx"]),
        ("rx ; hot#1", ["rx"]),
        ("#rx", []),
        (".NET* java.* w[!0] [{]a[[] (sd-pam) a:xfer", [".NET*", "java.*", "w[!0]", "[{]a[[]", "(sd-pam)", "a:xfer"]),
    ],
)
def test_names_are_told_from_comments_and_mistakes(text, expected):
    assert [thread.pattern for thread in read(f"threads = {text}").threads] == expected


def test_other_keys_take_a_comment_without_a_space_and_irqs_take_a_pci_device():
    found = read("cores = 2#two\nunits = x@*,x@1 y#why\nirqs = 0000:c1:00.*# all\nusers = al, 1000\ncontainers = d.b")
    assert (found.cores, found.units, found.irqs) == (2, ("x@*.service", "y.service"), ("0000:c1:00.*",))
    assert (found.users, found.containers) == (("al", "1000"), ("d.b",))
    units = ("x@7.service", "y.service", "x.service", "xx@7.service", "y@1.service", "x@7.socket")
    assert [unit for unit in units if found.has_unit(unit)] == ["x@7.service", "y.service"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("threads = w-* x4", "'x4' stands apart"),
        ("threads = rx fifo50", "'fifo50' stands apart"),
        ("threads = w-*:xN", "a count or a priority that is wrong"),
        *((f"threads = {text}", "braces") for text in ("worker-{0..3}", "{a,b}")),
        *((f"threads = {text}", "regular") for text in ("worker-.*", r"^w\d+$", "w[0-9]+", "(a|b)", "w[^0]", ".*")),
        *((f"threads = {text}", "not closed") for text in ("w[0-3", "w[1,2]", "w[]", "w[!]", '"pool #0":fifo9')),
        *((f"threads = {text}", "NAME:x4:fifoN") for text in ("w:x0", "w:x2:x3", "w:4x", "w:fifo5:fifo6", ":x4")),
        ("threads = rx tx#hot path", "[#]"),
        ("threads = w[0..3]", "one character"),
        ("irqs = eth0#1", "cuts"),
        ("irqs = eth0-.*", "regular"),
        ("irqs = eth[0", "not closed"),
        ("irqs = eth{0,1}", "not a name or pattern"),
    ],
)
def test_a_pattern_that_is_cut_or_cannot_match_is_refused(line, words):
    with pytest.raises(UserError, match=r"^w\.conf, line 2: ") as caught:
        read(line)
    assert words in str(caught.value)


@pytest.mark.parametrize("text", ["sfc#1", "mlx5_.*", "mlx5_comp[8-15]", "eth[0"])
def test_such_a_pattern_in_irq_keep_gives_a_warning(text):
    made = plan.from_entries(M32, "epyc-lowlatency", settings_file.parse(f"irq_keep = {text}", "s.conf"))
    assert [warning[:26] for warning in made.warnings] == ["s.conf, line 1: irq_keep: "]


def test_a_pattern_behind_a_wider_one_gives_a_warning():
    found = place(WIDE, "[a]\nthreads = w-0 w-* w-[12]\nirqs = eth* eth0\n[b]\ncores = 1\nirqs = eth1-* *-rx")
    assert [text.partition(" comes before")[0] for text in found.warnings] == [
        "'w-[12]' of a gets nothing, because 'w-*'",
        "'eth1-*' of b gets nothing, because 'eth*'",
    ]


def test_a_pattern_that_has_a_name_of_its_own_is_never_called_shadowed():
    rng, pairs = random.Random(0), 0
    names = ["".join(name) for size in range(5) for name in itertools.product("abc", repeat=size)]
    for _ in range(1500):
        wide, narrow = ("".join(rng.choices(["a", "b", "*", "?", "[a-b]", "[!a]"], k=rng.randint(1, 3))) for _ in "12")
        if list(patterns.shadowed([wide], [narrow])):
            assert set(fnmatch.filter(names, narrow)) <= set(fnmatch.filter(names, wide)), (wide, narrow)
            pairs += 1
    assert pairs > 100


@pytest.mark.parametrize("piece", ["[", "*", " ", "#", ":", '"', "1"])
def test_no_key_takes_long_over_a_huge_value(piece):
    value, start = f"a{piece * 100_000}a", time.process_time()
    for key in ("threads", "irqs", "units", "containers", "users", "hugepages", "cores"):
        try:
            read(f"{key} = {value}")
        except UserError:
            pass
    for key in settings.Settings._fields:
        try:
            settings.build("epyc-lowlatency", settings_file.parse(f"{key} = {value}", "s.conf"))
        except UserError:
            pass
    assert not Irq(1, "eth0", "", "").matches([value])
    assert time.process_time() - start < 10


def test_every_name_gives_a_slice_that_systemd_takes_and_a_short_one_keeps_its_slice():
    names = ["a" + "-" * 58, "a" + "-" * 58 + "b", "a" + "-" * 63, "a_" + "-" * 62, "a-_" + "-" * 61]
    dynamic = plan_for(M32, isolation="dynamic")
    slices = [place(dynamic, f"[{name}]").workloads[0].slice for name in names]
    assert slices[0] == "epyc_workload_a" + "\\x2d" * 58 + ".slice"
    assert len(set(slices)) == 5 and all(len(name + ".d") <= 255 and "-" not in name for name in slices)
