"""Compares the time of `plan` with its unavoidable costs: starting Python, and loading the same file in hwloc."""

import os
import subprocess
import sys
import time
from pathlib import Path

COMMAND = Path(__file__).resolve().parents[2] / "scripts/epyc-tune"
# With every cache level, as a real capture has.
MACHINES = {
    768: "pack:2 [numa] l3:12 l2:16 l1d:1 l1i:1 core:1 pu:2",
    80: "pack:1 [numa] l3:5 l2:8 l1d:1 l1i:1 core:1 pu:2",
}
FLOOR = "import subprocess, sys; subprocess.run(['lstopo-no-graphics', '-i', sys.argv[1], '--of', 'xml'], stdout=-1)"
RUNS = 30


def seconds(arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, env=environment, check=True)
    return time.perf_counter() - start


def test_plan_costs_little_more_than_python_and_hwloc(tmp_path):
    files = {cpus: tmp_path / f"{cpus}.xml" for cpus in MACHINES}
    for cpus, path in files.items():
        subprocess.run(["lstopo-no-graphics", "-i", MACHINES[cpus], path], check=True)
    commands = {cpus: [COMMAND, "plan", "--profile", "lowlatency", "--topology", path] for cpus, path in files.items()}
    commands["floor"] = ["-c", FLOOR, files[768]]
    rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(RUNS)]
    best = {name: min(each[name] for each in rounds) for name in commands}
    print({name: f"{1000 * value:.0f} ms" for name, value in best.items()})
    assert best[768] <= 2 * best["floor"]
    assert best[768] <= 3 * best[80]
