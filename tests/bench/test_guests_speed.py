"""Times the repacking of 500 guests, from their files to the new ones."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

COMMAND = Path(__file__).resolve().parents[2] / "scripts/epyc-tune"
# No EPYC has cores for 500 pinned guests, so the first machine is larger than any. The second is shaped as 2 x 9965.
CASES = {
    "pinned": ("pack:2 [numa(memory=4TiB)] l3:48 core:16 pu:2", {"vcpus=2": 330, "vcpus=4": 230, "vcpus=8": 140}),
    "mixed": (
        "pack:2 [numa(memory=4TiB)] l3:12 core:16 pu:2",
        {"vcpus=2": 130, "vcpus=4": 50, "vcpus=1,mode=shared": 520},
    ),
}


def vm(*arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, COMMAND, "vm", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout, time.perf_counter() - start


@pytest.mark.parametrize("case", CASES)
def test_repacking_500_guests_takes_under_10_seconds(case, tmp_path):
    machine, mix = CASES[case]
    host = ("--topology", machine)
    guests = (f"--guest={spec},memory=2G,count={count},packing=dense" for spec, count in mix.items())
    made = vm(*host, *guests, "--format", "libvirt", "--output", tmp_path / "old")[0].split()
    kept = ("--domain", *sorted(random.Random(1).sample(made, 500)))
    printed, seconds = vm(*host, *kept, "--defragment", "--format", "json")
    room = vm(*host, *kept, "--defragment", "--vcpus", "64")[1]
    retunes = [vm(*host, *kept, *options, "--diff")[1] for options in ([], ["--keep-shape"])]
    moves = len(json.loads(printed)["changes"])
    print(f"{case}: {moves} moves in {seconds:.1f} s, and room in {room:.1f} s")
    print(f"a retune in {retunes[0]:.1f} s, and with --keep-shape in {retunes[1]:.1f} s")
    assert moves and max(seconds, room, *retunes) < 10
