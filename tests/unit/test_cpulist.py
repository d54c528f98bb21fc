"""CPU lists, against the TuneD that `make setup` unpacks."""

import json
import os
import random
import sys

import pytest

from machines import ROOT
from tuned_epyc import cpulist, process
from tuned_epyc.errors import UserError

UNPACK = """
import json, sys
from tuned.utils.commands import commands
json.dump([commands().cpulist_unpack(text) for text in json.load(sys.stdin)], sys.stdout)
"""
FORMS = ["", "1,1,0", "2-2", "1,,3,", "1, 3 - 5", "007", "^3,1-5", "1-5,!2-3", "'1-3'", '"1,2"', "0xF0", "0X1,00000000"]


def random_list(dice):
    def item():
        first = dice.randrange(200)
        span = dice.choice([str(first), f"{first}-{first + dice.randrange(60)}"])
        mask = cpulist.to_mask(dice.sample(range(100), 9))
        return dice.choice([span, span, span, "^" + span, "!" + span, f"0x{mask},"])

    return ",".join(item() for _ in range(dice.randint(1, 6)))


def test_every_form_reads_as_in_tuned():
    dice = random.Random(1)
    texts = FORMS + [random_list(dice) for _ in range(500)]
    modules = {"PYTHONPATH": os.path.join(ROOT, "build/tuned/usr/lib/python3/dist-packages")}
    tuned = process.run([sys.executable, "-c", UNPACK], modules, stdin=json.dumps(texts))
    assert tuned.status == 0, tuned.err
    assert {text: sorted(cpulist.parse(text)) for text in texts} == dict(zip(texts, json.loads(tuned.out)))


@pytest.mark.parametrize("text", ["a", "1-", "-1", "1-2-3", "1.5", "0x", "0xg", "0xf,1-3", "^^1", "^", "1-9:2"])
def test_what_tuned_would_misread_or_drop_is_refused(text):
    with pytest.raises(UserError, match="not a CPU list"):
        cpulist.parse(text)


@pytest.mark.parametrize("text", ["16384", "0-99999999999", "9" * 5000, "0x1" + "0" * 4096], ids=range(4))
def test_the_highest_cpu(text):
    assert cpulist.parse("16383") == cpulist.parse("0x8" + "0" * 4095) == {16383}
    with pytest.raises(UserError, match="limit of 16,383"):
        cpulist.parse(text)


def test_lists_and_masks_read_back():
    dice = random.Random(2)
    for _ in range(200):
        cpus = frozenset(dice.sample(range(300), dice.randrange(300)))
        assert cpulist.parse(cpulist.to_text(cpus)) == cpulist.from_mask(cpulist.to_mask(cpus)) == cpus


def test_a_mask_has_a_comma_after_every_32_bits():
    mask = cpulist.to_mask(cpulist.parse("0-3,64-67,128-131,192-195"))
    assert mask == "0000000f,00000000,0000000f,00000000,0000000f,00000000,0000000f"
