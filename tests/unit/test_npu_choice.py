"""The NPUs that `a5ctl npu quarantine` and `release` are given."""

import random
import shlex

import pytest

from a5_operator.errors import UserError
from a5_operator.health import npu_choice


def chosen(typed, listed=range(8), expected=8):
    status = {"npus": [{"physicalId": npu} for npu in listed], "summary": {"npus": expected}}
    return npu_choice.on_node(npu_choice.parse(shlex.split(typed)), {"metadata": {"name": "a"}, "status": status})


@pytest.mark.parametrize(
    ("typed", "npus"),
    [
        ("3", [3]),
        ("NPU-4 npu3 03", [3, 4]),
        ("0-3", [0, 1, 2, 3]),
        ("0,2,4-7", [0, 2, 4, 5, 6, 7]),
        ("0, 2, 6 - 7,", [0, 2, 6, 7]),
        ("npu-1-npu-2 npu-2-3 5..6", [1, 2, 3, 5, 6]),
        ("0\N{FULLWIDTH COMMA}2\N{IDEOGRAPHIC COMMA}4\N{EN DASH}5 6~7", [0, 2, 4, 5, 6, 7]),
        ("' ALL '", list(range(8))),
    ],
)
def test_what_users_type(typed, npus):
    assert chosen(typed) == npus


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("3-1", "runs backwards; write 1-3"),
        ("all 3", "not both"),
        ("6-9", "node a has no npu-8, npu-9; its NPUs are 0, 1"),
        *((typed, "must be a physical id") for typed in ("''", ",", "3-", "0-99", "1-2-3", "al", "0-999999999999")),
    ],
)
def test_what_is_refused(typed, words):
    with pytest.raises(UserError, match=words):
        chosen(typed)


def test_all_includes_the_npus_that_the_driver_has_lost():
    assert chosen("all", listed=[0, 2], expected=4) == [0, 1, 2, 3]
    assert chosen("all", listed=[4, 5], expected=2) == [4, 5]
    with pytest.raises(UserError, match="has reported no NPUs"):
        chosen("all", listed=[], expected=0)


def test_only_the_word_all_chooses_all():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices([*"0179-, .~", "npu", "all"], k=rng.randrange(5)))
        try:
            npus = npu_choice.parse([text])
        except UserError:
            continue
        assert (npus is None) == ("all" in text), text
