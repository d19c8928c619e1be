"""The decisions about shared NPUs."""

import itertools

import pytest

from a5_operator.agent.config import SharingConfig
from a5_operator.agent.sharing import choice, vcann
from a5_operator.agent.sharing.transition import NpuState, Step, Wait, next_step
from a5_operator.api import keys
from a5_operator.api.reasons import Reason
from a5_operator.errors import UserError
from a5_operator.fabric.hardware import Chip
from a5_operator.fabric.ids import Share

FOUR, EIGHT = SharingConfig(), SharingConfig(shares_per_npu=8)
TROUBLE = Wait(Reason.DRIVER_ERROR, "trouble")


def every_state():
    choices = {
        "wanted": (None, FOUR),
        "withdrawn": (False, True),
        "divided": (None, FOUR, EIGHT),
        "share_mode": (False, True, TROUBLE),
        "whole_holders": ((), ("n/big",)),
        "share_holders": ((), ("n/small",)),
        "has_listed_share": (False, True),
        "has_claim": (False, True),
        "holders_known": (False, True),
        "confirmed": (False, True),
        "obstacle": (None, TROUBLE),
    }
    states = (NpuState(**dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values()))
    return [npu for npu in states if npu.withdrawn or not npu.divided]


def test_no_state_leads_to_an_npu_that_is_both_whole_and_shared():
    steps = {npu: next_step(npu) for npu in every_state()}
    assert set(Step) <= set(steps.values())
    for npu, step in steps.items():
        is_certain = npu.withdrawn and npu.confirmed and npu.holders_known
        if step is Step.DIVIDE or (step is Step.ENABLE and not npu.divided):
            assert is_certain and not (npu.whole_holders or npu.share_holders or npu.obstacle), npu
        if step in (Step.ENABLE, Step.DIVIDE, Step.OFFER):
            assert not npu.has_claim, npu
        if step is Step.YIELD:
            assert npu.share_mode is False and npu.holders_known and not (npu.divided or npu.has_listed_share), npu
        if step is Step.MERGE:
            assert is_certain and not npu.share_holders, npu
        if step in (Step.DIVIDE, Step.OFFER):
            assert npu.share_mode is True and npu.wanted and not npu.obstacle, npu
        if step is Step.OFFER:
            assert npu.divided == npu.wanted, npu
        if step in (Step.DISABLE, Step.RELEASE, Step.KEEP_WHOLE):
            assert not (npu.divided or npu.has_listed_share), npu
            assert not npu.wanted or (step is Step.DISABLE and npu.has_claim), npu
        if step is Step.RELEASE:
            assert npu.share_mode is False and npu.holders_known, npu


def test_a_choice_that_is_taken_back_does_not_wait_for_the_whole_holder():
    assert next_step(NpuState(None, withdrawn=True, whole_holders=("n/big",))) is Step.RELEASE


def chosen(annotation=None, label=None, known=range(8)):
    metadata = {"annotations": {keys.SHARED_NPUS: annotation}, "labels": {keys.SHARED_NPUS: label}}
    return choice.npus_to_share(metadata, list(known), 8)


@pytest.mark.parametrize(
    ("annotation", "label", "npus"),
    [
        (None, None, set()),
        (" NPU-1, 4 - 5\r\n", None, {1, 4, 5}),
        (None, "All", set(range(8))),
        ("7", "0-3", {7}),
        (" None ", "all", set()),
        ("", "all", set()),
    ],
)
def test_the_annotation_wins_over_the_label(annotation, label, npus):
    assert chosen(annotation, label) == npus


def test_a_wrong_choice_is_named_unless_the_npu_may_only_be_late():
    with pytest.raises(UserError, match=r"label a5-operator.io/shared-npus is ignored: the node has no npu-8\."):
        chosen(label="7-8")
    with pytest.raises(UserError, match=r"annotation .* found 'true'"):
        chosen("true")
    assert chosen("6-7", known=range(7)) == {6}


def test_an_init_containers_share_is_kept_over_the_least_used_npu():
    available = [Share(0, 3), Share(1, 3), Share(1, 2)]
    assert choice.preferred(1, available, []) == [Share(1, 2)]
    assert choice.preferred(1, available, [Share(0, 3)]) == [Share(0, 3)]


@pytest.mark.parametrize("shares", range(2, 33))
def test_quotas_fit_the_npu_and_the_librarys_ranges(shares):
    settings = SharingConfig(shares_per_npu=shares)
    memory = vcann.memory_mib(settings, Chip("Ascend950PR", memory_mib=114688))
    values = dict(
        line.split("=") for line in vcann.config_file(Share(63, shares - 1), settings, memory).decode().split()
    )
    assert 114688 - shares < int(values["memory-quota"]) * shares + 2048 <= 114688
    assert shares <= int(values["aicore-quota"]) * shares <= 100
    assert int(values["physical-npu-id"]) <= 15


@pytest.mark.parametrize(("memory", "message"), [(None, "does not report"), (2048, "reservedMemoryMiB is 2048")])
def test_memory_that_cannot_be_divided_is_explained(memory, message):
    with pytest.raises(UserError, match=message):
        vcann.memory_mib(FOUR, Chip("Ascend950PR", memory_mib=memory))
