"""Measures one rank's bandwidth: of its memory, of all-reduce with changing partners, and of all-reduce with all ranks.

All ranks go through the same phases, and before each sample they vote on whether there is time for it. A rank that
went by its own clock would leave the others waiting in a collective.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_uint32, c_void_p
from typing import NamedTuple, Optional, Tuple

from a5_operator.preflight import measurement, pairs, sums
from a5_operator.preflight.cann import CommConfig, CommLink, Unsupported
from a5_operator.preflight.device import ELEMENT_BYTES, Device
from a5_operator.preflight.measurement import ALL_REDUCE, MEMORY, Measurement
from a5_operator.preflight.outcome import Failure
from a5_operator.preflight.pairs import Link, Pair
from a5_operator.preflight.parent import Parent

_MIN_SAMPLES = 4  # One to warm up, and three so that the median survives a stall.
_TIMED_CALLS = 8  # In one sample. It is even, so that copies back and forth end in the second buffer.
# Successive all-reduces read from different offsets, so that no result can be left over from an earlier call.
_OFFSETS, _OFFSET_ELEMENTS = 61, 128
_COPIES = 7  # Of each number that the ranks agree on through HCCL.
_NO_SUB_COMM = 0xFFFFFFFF
_ADVICE = "Do not train on these NPUs. `a5ctl validate` finds the one that corrupts."

_Sample = Tuple[float, Optional[str]]  # The seconds that one call took, and what was wrong with the result.


class Settings(NamedTuple):
    """The part of a child's assignment that measuring needs. `measure` is in seconds, and `devices` are the pod's."""

    rank: int
    ranks: int
    device: int
    devices: int
    npu: int | None
    measure: int
    buffer_bytes: int


class Benchmark:
    def __init__(self, device: Device, parent: Parent, comm: int, settings: Settings) -> None:
        self._device, self._cann, self._parent, self._comm, self._settings = device, device.cann, parent, comm, settings
        self._size = settings.buffer_bytes
        self._padded_size = self._size + _OFFSETS * _OFFSET_ELEMENTS * ELEMENT_BYTES
        self._send, self._receive = device.allocate(self._padded_size), device.allocate(self._size)
        self._phase = 0
        self._phases_left = 0
        self._end = time.monotonic() + settings.measure

    def run(self) -> None:
        rank, ranks = self._settings.rank, self._settings.ranks
        first = int(self._settings.device == 0)
        pods, second_pod = self._agree([first, first * rank])
        candidates = pairs.candidates(ranks, pods, second_pod)
        links = self._links(candidates)
        pairings = pairs.pairings(links, ranks)
        with_memory, with_all = pods == 1, ranks > 2
        self._phases_left = with_memory + len(pairings) + with_all
        if with_memory:
            self._measure(MEMORY, [rank], self._copy)
        for pairing in pairings:
            self._measure_pair(next((pair for pair in pairing if rank in pair), None), links)
        if with_all:
            everyone = list(range(ranks))
            self._measure(ALL_REDUCE, everyone, self._all_reduce(self._comm, everyone))
        if len(links) < len(candidates):
            unlinked = len(candidates) - len(links)
            self._parent.send("skipped", ["pairs", f"HCCL has no link for {unlinked} of {len(candidates)} pairs"])

    def _agree(self, values: list[int]) -> list[int]:
        """Returns the sums of every rank's values, and must do so even on NPUs that add wrongly."""
        if self._settings.devices == self._settings.ranks:
            self._parent.enter("waiting for the other NPUs")
            self._parent.send("add", values)
            return list(self._parent.receive())
        # Only HCCL connects the pods. Each number travels several times, and the majority counts.
        row = [1, *values]  # The first sum is known, which shows an error that all copies share.
        copies = self._device.add(self._comm, row * _COPIES)
        votes = [Counter(copies[index :: len(row)]).most_common(1)[0] for index in range(len(row))]
        ranks, *totals = (total for total, _ in votes)
        if any(count < _COPIES for _, count in votes):
            self._parent.send("wrong", ["sums", f"Equal inputs gave different sums. {_ADVICE}"])
        if ranks != self._settings.ranks or any(2 * count < _COPIES for _, count in votes):
            raise Failure("agreeing", f"So many sums are wrong that the pods cannot keep in step. {_ADVICE}")
        return totals

    def _links(self, candidates: list[Pair]) -> dict[Pair, Link]:
        """Returns the pairs that have a link. HCCL knows only a rank's own links, so each pair's lower rank asks."""
        if not candidates:
            return {}
        own = [self._link(*pair) if pair[0] == self._settings.rank else None for pair in candidates]
        totals = self._agree([number for link in own for number in ((1, *link) if link else (0, 0, 0, 0))])
        rows = (totals[start : start + 4] for start in range(0, len(totals), 4))
        return {pair: Link(*link) for pair, (found, *link) in zip(candidates, rows) if found}

    def _link(self, rank: int, peer: int) -> Link | None:
        try:
            for layer in self._cann.layers(self._comm):
                array = POINTER(CommLink)()
                count = self._cann.get(c_uint32, "HcclRankGraphGetLinks", self._comm, layer, rank, peer, byref(array))
                if count:
                    return min(Link(layer, link.hops, link.protocol) for link in array[:count])
        except Unsupported:
            return pairs.UNKNOWN
        return None

    def _measure_pair(self, pair: Pair | None, links: dict[Pair, Link]) -> None:
        comm = self._sub_comm(pair)
        if pair is None:
            for _ in self._samples():  # A rank without a partner still votes.
                pass
            return
        self._measure(ALL_REDUCE, list(pair), self._all_reduce(comm, list(pair)), links[pair])
        self._cann.call("HcclCommDestroy", comm)

    def _sub_comm(self, pair: Pair | None) -> int:
        """Splits the pair's communicator off the gang's. HCCL wants the call from ranks without a partner too."""
        members: tuple[object, ...] = (0, None, _NO_SUB_COMM, 0)
        if pair:
            unique_id = self._phase * self._settings.ranks + pair[0]
            members = (2, (c_uint32 * 2)(*pair), unique_id, pair.index(self._settings.rank))
        world, config = c_void_p(self._comm), CommConfig.default()
        return int(self._cann.get(c_void_p, "HcclCreateSubCommConfig", byref(world), *members, byref(config)) or 0)

    def _samples(self) -> Iterator[int]:
        """Yields the numbers of one phase's samples, the same on every rank, until its share of the time is used."""
        now = time.monotonic()
        end = now + (self._end - now) / self._phases_left
        number = 0
        while self._agree([int(number >= _MIN_SAMPLES and time.monotonic() >= end)]) == [0]:
            yield number
            number += 1
        self._phase += 1
        self._phases_left -= 1

    def _measure(
        self, kind: str, group: list[int], sample: Callable[[int], _Sample], link: Link = pairs.UNKNOWN
    ) -> None:
        times, correct = [], True
        for number in self._samples():
            self._parent.send("pair", group if len(group) == 2 else None)
            seconds, difference = sample(number)
            self._parent.send("pair", None)
            times.append(seconds)
            if difference and correct:
                correct = False
                self._parent.send("wrong", _wrong(kind, group, difference))
        speed = measurement.bandwidth(measurement.bytes_moved(kind, self._size, len(group)), times)
        where = (None, None) if link == pairs.UNKNOWN else (link.layer, link.describe())
        own = self._settings
        self._parent.send("measured", Measurement(kind, group, own.rank, own.npu, speed, correct, *where))

    def _copy(self, number: int) -> _Sample:
        """Copies new contents back and forth, so that an error in any of the copies is in the last one."""
        contents, buffers = sums.noise(number), (self._send, self._receive)
        self._device.fill(self._send, self._size, contents)

        def enqueue(call: int) -> None:
            self._device.enqueue_copy(buffers[call % 2], buffers[1 - call % 2], self._size)

        seconds = self._device.time(enqueue, _TIMED_CALLS)
        return seconds, self._device.first_difference(self._receive, self._size, contents)

    def _all_reduce(self, comm: int, group: list[int]) -> Callable[[int], _Sample]:
        """Fills the send buffer for a phase, and returns the function that takes one of its samples."""
        inputs, expected = sums.measured(self._phase, group, self._settings.rank)
        self._device.fill(self._send, self._padded_size, inputs)

        def sample(number: int) -> _Sample:
            def offset(call: int) -> int:
                return (number * (_TIMED_CALLS + 1) + call) % _OFFSETS * _OFFSET_ELEMENTS

            def enqueue(call: int) -> None:
                send = self._send + offset(call) * ELEMENT_BYTES
                self._device.enqueue_all_reduce(comm, send, self._receive, self._size)

            seconds = self._device.time(enqueue, _TIMED_CALLS)
            start = offset(_TIMED_CALLS) % sums.PERIOD
            return seconds, self._device.first_difference(
                self._receive, self._size, expected[start:] + expected[:start]
            )

        return sample


def _wrong(kind: str, group: list[int], difference: str) -> tuple[str, str]:
    """Returns the step and message of the failure for wrong data."""
    if kind == MEMORY:
        return "memory", f"A copy in device memory is wrong: {difference}. Do not train on this NPU."
    who = "ranks {} and {}".format(*group) if len(group) == 2 else "all ranks"
    return "sums", f"The all-reduce of {who} is wrong: {difference}. {_ADVICE}"
