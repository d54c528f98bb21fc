"""`epyc-tune compare` on 2,000 reports of two sockets with 96 cores each, and its false alarms over many fleets."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "unit"))

import fleets
from machines import SCRIPT
from tuned_epyc.compare import sources
from tuned_epyc.compare.fleet import Group
from tuned_epyc.verify.report import archive

DISTINCT = 100


def timed(paths):
    """The seconds and the peak memory in MB. GNU time is the parent, since a child of ours starts with our own peak."""
    began = time.monotonic()
    command = ["/usr/bin/time", "-f", "%M", sys.executable, SCRIPT, "compare", "--format", "json", *paths]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [len(group["files"]) for group in json.loads(done.stdout)["groups"]] == [len(paths)]
    return time.monotonic() - began, int(done.stderr.split()[-1]) / 1024


def test_2000_reports_take_under_a_minute_and_little_more_memory_than_200(tmp_path):
    healthy = fleets.members(fleets.capture(ccxs=12, cores=8))
    chance = random.Random(1)
    rows = (
        " ".join(str(chance.randrange(10**6) if cpu == irq % 384 else 0) for cpu in range(384)) for irq in range(1000)
    )
    healthy[archive.INTERRUPTS] = "\n".join(rows)
    paths = [tmp_path / f"n{number}.tar.gz" for number in range(2000)]
    for number, path in enumerate(paths):
        if number < DISTINCT:
            fleets.save(path, fleets.node(healthy, number))
        else:
            os.link(paths[number % DISTINCT], path)
    (_, few), (seconds, many) = timed(paths[:200]), timed(paths)
    print(f"\n2,000 reports: {seconds:.0f} s and {many:.0f} MB; 200 reports: {few:.0f} MB")
    assert seconds < 60
    assert many < few * 1.25


def test_noise_alone_seldom_names_a_node(tmp_path):
    facts = sources.read(str(fleets.save(tmp_path / "n", fleets.members(fleets.capture(ccxs=12, cores=8)))))
    measured, chance = (
        [fact for fact in facts.facts if fact.topic.kind in ("bandwidth", "latency", "clock")],
        random.Random(2),
    )

    def is_blamed():
        group = Group()
        for number in range(200):
            noisy = [fact._replace(value=fact.value * chance.gauss(1, 0.02)) for fact in measured]
            group.add(number, facts._replace(facts=noisy))
        return any(group.outliers())

    blamed = sum(is_blamed() for _ in range(500))
    print(f"\n{blamed} of 500 healthy fleets of 200 nodes, with {len(measured)} figures each, had a node named")
    assert blamed <= 10
