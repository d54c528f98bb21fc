"""A query in a large record, and the recorder in a storm. SQLite is real, and the trace is made up."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

UNIT_TESTS = Path(__file__).resolve().parents[1] / "unit"
sys.path[:0] = [str(UNIT_TESTS), str(UNIT_TESTS / "../../plugins")]

from test_jitter_blame import host, start  # noqa: E402, F401
from test_jitter_record import machine  # noqa: E402, F401
from tuned_epyc.jitter.blame.actors import Actor  # noqa: E402
from tuned_epyc.jitter.blame.attribution import Interruption, Origin  # noqa: E402
from tuned_epyc.jitter.blame.reasons import TICK  # noqa: E402
from tuned_epyc.jitter.clock import SECOND  # noqa: E402
from tuned_epyc.jitter.recorder import store  # noqa: E402
from tuned_epyc.jitter.recorder.storms import Row  # noqa: E402

# ruff: noqa: F811
EVENTS, FIRST = 10**6, 1700000000
COMMAND = """
import sys
from tuned_epyc.cli import jitter, main
from tuned_epyc.host.system import Host
jitter.Host = lambda: Host(sys.argv[1])
sys.exit(main.main(sys.argv[2:]))
"""


def test_ten_seconds_in_a_million_events(host):
    """They all lie in one hour, which is the worst case: a query must look back that far for sums."""
    with store.for_writing(host) as saved, saved.transaction():
        setup = store.Setup(dict.fromkeys(range(8, 32), "feed"), "6.12", None, [])
        saved.begin(store.Stretch(FIRST * SECOND, (FIRST + 3600) * SECOND, 0, setup))
        for number in range(EVENTS):
            origin = Origin(Actor(f"job{number % 500}", "", number, "cron.service"), TICK)
            saved.save(
                Row(Interruption(8 + number % 24, FIRST * SECOND + number * 3600000, False, origin, 9000), "feed")
            )
    asked = ["jitter", "--since", f"@{FIRST + 3580}", "--until", f"@{FIRST + 3590}", "--format", "json"]
    began = time.monotonic()
    printed = subprocess.check_output([sys.executable, "-c", COMMAND, host.root, *asked], cwd=sys.path[1])
    seconds, size = time.monotonic() - began, Path(host.path(store.PATH)).stat().st_size
    print(f"recorder: a query took {seconds:.2f} s, in a record of {size / 1e6:.0f} MB")
    assert sum(cpu["interrupts"] for cpu in json.loads(printed)["cpus"]) == 2778
    assert seconds < 2


def test_memory_stays_flat_in_a_storm(machine):
    sizes, began = [], time.process_time()
    for first in range(10000, 50000, 10000):
        for pid in range(first, first + 10000):
            machine.waiting += start(pid, f"job{pid}")
            for sender in (pid, *[300] * 9):
                machine.interrupt(sender=sender)
            if pid % 50 == 0:
                machine.run(0.1)
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20)
    print(f"recorder: {sizes} MB after each 100,000 interrupts, in {time.process_time() - began:.0f} s")
    assert sizes[-1] < sizes[1] + 2
