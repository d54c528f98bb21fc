"""The keeper interrupts no isolated CPU."""

import json

import keeping
from keeping import home, order, serve, settles
from services import pid_of
from steps import out

RELEASE = "13"
SECONDS = 600
COUNTS = "awk -v n={} 'NR > 1 && $(n + 2) ~ /^[0-9]+$/ {{print $1, $(n + 2)}}' /proc/interrupts"


def counts(guest, cpu):
    return {name: int(count) for name, count in map(str.split, out(guest, COUNTS.format(cpu)).splitlines())}


def test_ten_minutes_beside_a_spinning_thread(guest):
    keeping.boot(guest, "boot\nboot_args_add = mce=ignore_ce")
    feed = serve(guest, "threads = hot:fifo50 late", "+hot")
    hot, keeper = feed["threads"]["hot"], pid_of(guest, "epyc-keeper")
    settles(guest, [("program", home(feed), 0), ("hot", str(hot), 50)])
    order(guest, "late")
    guest.run("sleep 20")
    before = counts(guest, hot)
    guest.run(f"sleep {SECONDS}", timeout=SECONDS + 60)
    after = counts(guest, hot)
    assert {name: after[name] - before[name] for name in after if after[name] != before[name]} == {}
    assert pid_of(guest, "epyc-keeper") == keeper
    assert json.loads(out(guest, "epyc-tune status --format json"))["owners"][0]["differences"] == []
