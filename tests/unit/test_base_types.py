"""Warnings and words, which every layer passes on."""

import copy
import json

import pytest

from tuned_epyc import stored_json
from tuned_epyc.errors import Warnings
from tuned_epyc.words import Word


class Colour(Word):
    RED = "red"


def test_warnings_join_sentences_and_lists_in_order_and_say_each_once():
    found = Warnings("b.", None, (text for text in ("a.", "b.")), Warnings("c."))
    assert found == copy.deepcopy(found) == ("b.", "a.", "c.")
    assert stored_json.typed(json.loads(json.dumps(found)), "warnings", Warnings) == found


def test_a_word_prints_as_its_value():
    red = Colour.RED
    assert [str(red), f"{red}", f"{red:4}", f"{red!r}", json.dumps({red: red})] == [
        "red",
        "red",
        "red ",
        "'red'",
        '{"red": "red"}',
    ]


def test_a_stored_word_is_checked():
    assert stored_json.typed("red", "colour", Colour) is Colour.RED
    with pytest.raises(ValueError, match="blue"):
        stored_json.typed("blue", "colour", Colour)
