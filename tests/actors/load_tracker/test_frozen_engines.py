"""An engine whose probes pass is judged by whether it computes, and never by its clients."""

import pytest
import trio
from msgspec.structs import replace

from messages.load import RankLoad
from messages.routing import Prompt, Usage
from tests.actors.load_tracker.rig import PINNED, Engine, condition, start


class PulsingEngine(Engine):
    def __init__(self, pulse="stopped", usage_per_sec=0):
        super().__init__()
        self.pulse, self.pulses, self._usage_per_sec = pulse, 0, usage_per_sec

    async def read_load(self):
        now = trio.current_time()
        return (RankLoad(running=1, waiting=int(now), kv_usage=self._usage_per_sec * now),)

    async def take_pulse(self, model):
        self.pulses += 1
        await trio.sleep(0.1 if self.pulse == "alive" else 10)
        return self.pulse


async def give_up_and_ask_again(core, patience=3):
    while True:
        with core.attempt() as attempt:
            await attempt.select(PINNED)
            await trio.sleep(patience)


async def count_tokens(core):
    while True:
        with core.attempt() as attempt:
            await attempt.select(replace(PINNED, prompt=Prompt(tokens=1), streamed=False))
            attempt.finish("ok", Usage(200))
        await trio.sleep(1)


async def is_frozen(core, after):
    load = await condition(core, after)
    assert (load.breaker == "open") == bool(load.degraded and load.degraded.cause == "frozen")
    return load.breaker == "open"


@pytest.mark.parametrize("phase", [0, 1.3, 2.6, 3.9, 4.9])
@pytest.mark.parametrize("patience", [0.5, 3, 600])
async def test_it_is_passed_over_within_35_seconds_and_returns_when_it_thaws(
    nursery, autojump_clock, phase, patience
):
    core = await start(nursery, engine := PulsingEngine(), PulsingEngine())
    await trio.sleep(phase)
    nursery.start_soon(give_up_and_ask_again, core, patience)
    nursery.start_soon(count_tokens, core)  # which its front end still answers
    assert not await is_frozen(core, after=24.9)
    assert await is_frozen(core, after=10)
    with core.attempt() as attempt:
        assert (await attempt.select(replace(PINNED, constraints=None))).worker.id == 2
    assert await is_frozen(core, after=200)
    engine.pulse = "alive"
    assert not await is_frozen(core, after=10.2)
    assert not engine.abandoned


async def test_it_stays_out_and_comes_back_without_any_traffic(nursery, autojump_clock):
    core = await start(nursery, engine := PulsingEngine(), PulsingEngine())
    with core.attempt() as attempt:
        await attempt.select(PINNED)
    assert await is_frozen(core, after=35) and await is_frozen(core, after=600)
    engine.pulse = "alive"
    assert not await is_frozen(core, after=10.2)
    engine.pulses = 0
    assert not await is_frozen(core, after=600) and not engine.pulses


async def test_hanging_up_ejects_no_engine_that_answers_and_costs_it_little(
    nursery, autojump_clock
):
    core = await start(nursery, engine := PulsingEngine("alive"), PulsingEngine())
    for _ in range(5):
        nursery.start_soon(give_up_and_ask_again, core, 0.5)
    for _ in range(150):
        assert not await is_frozen(core, after=1)
    assert 0 < engine.pulses <= 10


@pytest.mark.parametrize("sign", ["prefill", "stream"])
async def test_slow_progress_is_enough(nursery, autojump_clock, sign):
    engine = PulsingEngine(usage_per_sec=1e-4 * (sign == "prefill"))
    engine.silence = 5 if sign == "stream" else None
    core = await start(nursery, engine, PulsingEngine())
    nursery.start_soon(give_up_and_ask_again, core, 1000)
    for _ in range(100):
        assert not await is_frozen(core, after=9)
    assert engine.pulses == engine.abandoned == 0


async def test_an_engine_that_cannot_show_its_work_gets_two_minutes_and_keeps_its_requests(
    nursery, autojump_clock
):
    core = await start(nursery, engine := PulsingEngine("unknown"), PulsingEngine())
    nursery.start_soon(give_up_and_ask_again, core, 1000)
    assert not await is_frozen(core, after=119)
    assert await is_frozen(core, after=12) and await is_frozen(core, after=800)
    assert not engine.abandoned


@pytest.mark.parametrize("has_stand_in", [False, True])
async def test_patient_requests_are_given_up_in_the_end(nursery, autojump_clock, has_stand_in):
    core = await start(nursery, engine := PulsingEngine(), *[PulsingEngine()] * has_stand_in)
    nursery.start_soon(give_up_and_ask_again, core, 1000)
    assert await is_frozen(core, after=299) and not engine.abandoned
    assert await is_frozen(core, after=12) and engine.abandoned
    with core.attempt() as attempt:
        booking = await attempt.select(replace(PINNED, constraints=None))
        assert booking.worker.id == 1 + has_stand_in
