"""The costs that trackers and the selector learn together, on engines unlike the reference."""

import math
from random import Random
from typing import NamedTuple

import pytest

from messages.routing import Constraints
from tests.actors.selector.rig import QUEUES, Rig


class Costs(NamedTuple):
    """Over the reference engine's."""

    tokens: float = 1.0
    attention: float = 1.0
    decoding: float = 1.0
    overhead_secs: float = 0.02

    def prefill_secs(self, size, cached):
        new = size - cached
        return new * (32e-6 * self.tokens + 1.05e-9 * self.attention * (cached + new / 2))

    def first_token_secs(self, size, cached, others):
        steps = 0.5 + math.ceil((size - cached) / 8192)
        beside = steps * others * 50e-9 * self.decoding
        return self.overhead_secs + self.prefill_secs(size, cached) + beside


FLAT, STEEP = Costs(0.6, 0.0), Costs(1.0, 10.0)
PROMPTS = [(4096, 0), (16384, 0), (65536, 0), (65536, 57344)]


def send(rig, worker, size, cached=0):
    overlaps = [cached] * len(rig.fleet.workers)
    return rig.ask(size, overlaps, constraints=Constraints(pinned_worker=worker))


def serve(rig, engines, times, distort=lambda random, secs: secs, decoders=0):
    """Each engine takes one prompt at a time, beside up to so many that are decoding."""
    random = Random(0)
    for _ in range(times):
        for worker, costs in enumerate(engines, 1):
            calls = []
            for _ in range(random.randint(0, decoders)):
                calls.append(send(rig, worker, 128_000))
                rig.selector.bookings.prefilled(calls[-1].attempt, rig.now, timed=False)
            size = 64 * int(2 ** random.uniform(4, 10.5))
            cached = random.choice([0, 0, 64 * int(size / 64 * random.random())])
            secs = costs.first_token_secs(size, cached, 128_000 * len(calls))
            calls.append(send(rig, worker, size, cached))
            rig.wait(distort(random, secs * random.uniform(0.85, 1.15)))
            rig.first_token(calls[-1])
            for call in calls:
                rig.finish(call, "cancelled")
            rig.wait(0.1)
        rig.learn()


def expected_secs(rig, worker, size, cached):
    rig.wait(1)
    call = send(rig, worker, size, cached)
    booking = rig.selector.bookings.by_attempt[call.attempt]
    secs = booking.booked.work * rig.selector.table.slowness(booking.target)
    rig.finish(call, "cancelled")
    return secs


def assert_knows(rig, worker, costs, rel=0.2):
    for prompt in PROMPTS:
        assert expected_secs(rig, worker, *prompt) == pytest.approx(
            costs.prefill_secs(*prompt), rel=rel
        ), prompt


@pytest.mark.parametrize(
    "costs", [Costs(), FLAT, STEEP, Costs(30, 30), Costs(0.3, 1, 1, 0.2)], ids=str
)
def test_prefill_times_are_learned_whatever_their_shape(costs):
    rig = Rig(4)
    serve(rig, [costs] * 4, 50)
    assert_knows(rig, 1, costs)


def test_a_new_worker_is_taken_to_be_like_its_pool():
    rig = Rig(4)
    serve(rig, [STEEP] * 4, 30)
    assert_knows(rig, rig.add(), STEEP)


def test_a_worker_unlike_its_pool_gets_its_own_shape():
    rig = Rig(3)
    serve(rig, [Costs(), Costs(), STEEP], 150)
    assert_knows(rig, 1, Costs())
    assert_knows(rig, 3, STEEP)


@pytest.mark.parametrize("decoding", [0.25, 4.0])
def test_decoding_beside_a_prefill_is_not_taken_for_slowness(decoding):
    rig, costs = Rig(2), Costs(decoding=decoding)
    serve(rig, [costs] * 2, 80, decoders=6)
    assert_knows(rig, 1, costs)
    assert rig.selector.table.models["m"].shape.decoding == pytest.approx(decoding, rel=0.5)


@pytest.mark.parametrize("factor", [0.001, 100])
def test_one_wild_time_in_ten_does_little(factor):
    rig = Rig(4)
    serve(rig, [FLAT] * 4, 80, lambda random, secs: secs * factor ** (random.random() < 0.1))
    assert_knows(rig, 1, FLAT, rel=0.3)


@pytest.mark.parametrize("factor", [0.2, 5])
def test_a_change_of_speed_is_followed(factor):
    rig, later = Rig(1), Costs(factor, factor)
    serve(rig, [Costs()], 100)
    serve(rig, [later], 40)
    assert_knows(rig, 1, later, rel=0.3)


def test_short_prompts_ride_along_with_a_long_one_but_only_a_few():
    rig = Rig(1, QUEUES)
    rig.ask(64_000)
    assert rig.ask(6400).waiting
    calls = [rig.ask(1280) for _ in range(4)]
    rig.wait(0.01)
    assert [call.waiting for call in calls] == [False, False, True, True]


def test_a_stream_of_short_prompts_does_not_keep_a_long_one_waiting():
    rig = Rig(1, QUEUES)
    running = rig.ask(1280)
    assert rig.ask(1280).waiting and running.worker
