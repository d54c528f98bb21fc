"""`epyc-tune measure` in turn with likwid-bench and core-to-core-latency, on this machine's real CPUs."""

import json
import os
import re
import subprocess
from pathlib import Path
from statistics import median

import pytest

from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc
from tuned_epyc.measure import schedule
from tuned_epyc.measure.meter import Meter
from tuned_epyc.measure.room import Room

ROOT = Path(__file__).resolve().parents[2]
TOPOLOGY = hwloc.load()
CORES = schedule.threads(TOPOLOGY, TOPOLOGY.online)[:2]
FLAGS = Path("/proc/cpuinfo").read_text().split()
# likwid's triads with non-temporal stores, and the CPU flag that each needs.
KERNELS = {
    "stream_mem_sse": "sse2",
    "stream_mem_avx": "avx",
    "stream_mem_avx_fma": "fma",
    "stream_mem_avx512": "avx512f",
}
# Our arrays ask for huge pages. With this, the C library asks for them for likwid's arrays too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
ROUNDS, PAIR_ROUNDS = 9, 300


def output(*command, **environment):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, env={**os.environ, **environment}, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def ours(cpus):
    options = ("--only", "bandwidth", "--cpus", ",".join(map(str, cpus)), "--format", "json")
    return json.loads(output(ROOT / "scripts/epyc-tune", "measure", *options))["bandwidth"][-1]


def likwid(kernel, cpus, size, iterations, environment):
    work = f"N:{size // 1000}kB:{len(cpus)}:1:{TOPOLOGY.threads_per_core}"
    text = output("likwid-bench", "-t", kernel, "-i", iterations, "-W", work, **environment)

    def number(name):
        return float(re.search(rf"^{re.escape(name)}:\s+(\S+)", text, re.MULTILINE)[1])

    assert sorted(set(map(int, re.findall(r"Global Thread \d+ running on hwthread (\d+)", text)))) == cpus
    # It counts as we do: each of the three arrays once for each time through them.
    assert number("Data volume (Byte)") == pytest.approx(size * iterations, rel=0.001)
    return number("MByte/s") * 1e6


@pytest.mark.parametrize("threads", [1, 2])
def test_triad_reaches_likwids_best_non_temporal_kernel(threads):
    cpus, own, theirs = CORES[:threads], [], {}
    for _ in range(ROUNDS):
        for pages, environment in (("default pages", {}), ("huge pages", HUGE_PAGES)):
            entry = ours(cpus)
            own.append(entry["triad_bytes_per_s"])
            iterations = max(round(0.9 * own[-1] / entry["bytes"]), 1)  # As long as our three passes.
            for kernel in (kernel for kernel, flag in KERNELS.items() if flag in FLAGS):
                theirs.setdefault((kernel, pages), []).append(
                    likwid(kernel, cpus, entry["bytes"], iterations, environment)
                )
    print(f"\n{TOPOLOGY.processor.name}, CPUs {cpus}, {entry['bytes']:,} bytes, GB/s as median (least to most)")
    for name, speeds in {("ours",): own, **theirs}.items():
        print(f"  {', '.join(name):36} {median(speeds) / 1e9:.1f} ({min(speeds) / 1e9:.1f} to {max(speeds) / 1e9:.1f})")
    ratio = median(own) / max(map(median, theirs.values()))
    print(f"  ours over the best: {ratio:.2f}")
    assert ratio >= 0.97


def test_core_to_core_latency_agrees_with_the_crates():
    """A hypervisor moves vCPUs between CCXs. So a round counts only if the crate's runs before and after ours agree."""
    output("cargo", "install", "--quiet", "--root", ROOT / "build/bench", "--version", "1.2.0", "core-to-core-latency")
    command = (ROOT / "build/bench/bin/core-to-core-latency", 200, 100, "--csv", "--cores", ",".join(map(str, CORES)))
    steps = schedule.make(TOPOLOGY, frozenset(CORES), [schedule.Part.CORES], Room({})).steps

    def crate():
        return float(output(*command).split()[-1].strip(","))

    rounds = [(crate(), Meter(Host(), False).run(steps[0]).figures[0], crate()) for _ in range(PAIR_ROUNDS)]
    still = [(own, (before + after) / 2) for before, own, after in rounds if abs(before / after - 1) < 0.15]
    print(f"\n{len(still)} of {PAIR_ROUNDS} rounds held still")
    assert len(still) >= 20
    for name, is_near in (("within a CCX", True), ("between CCXs", False)):
        part = [(own, theirs) for own, theirs in still if (theirs < 60) == is_near]
        if len(part) >= 10:
            ratio = median(own / theirs for own, theirs in part)
            own, theirs = map(median, zip(*part))
            print(
                f"  {name}, {len(part)} rounds: ours {own:.1f} ns, the crate {theirs:.1f} ns, median ratio {ratio:.2f}"
            )
            assert ratio == pytest.approx(1, abs=0.1)
