"""What a target really keeps is learned from whether contexts survive there."""

from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from messages.fleet import WorkerFacts
from messages.routing import Finished, Overlaps, Usage
from tests.actors.selector.rig import Rig, prompt

CONTEXT, NOMINAL = 16_000, 160_000


class Engine:
    """One worker that keeps `real` tokens, whatever it says, and agents that take turns on it."""

    def __init__(self, real, nominal=NOMINAL, tells="usage", **spec):
        self.real, self.nominal, self.tells = real, nominal, tells
        self.rig, self._contexts = Rig(0, cache_wait_secs=0), []  # the newest last
        feed = {"kv_events": "ws://feed"} if "feed" in tells else {}
        self.rig.add(WorkerFacts(kv_capacity_tokens=nominal, block_size=64), **feed, **spec)
        self.rig.load(1, feed_trusted=bool(feed))

    @property
    def kept(self):
        return self.rig.selector.status(True, self.rig.now).workers[1].kept_tokens

    def turn(self, agent, spoiled=False):
        above = self._contexts[::-1].index(agent) * CONTEXT if agent in self._contexts else 10**9
        cached = 0 if spoiled else min(max(self.real - above, 0), CONTEXT)
        given, overlaps = prompt(CONTEXT, shared=CONTEXT, topic=agent), None
        if "feed" in self.tells:
            device = np.array([min(max(self.nominal - above, 0), cached)], float)
            host = np.array([cached], float) if self.tells == "feed" else None
            overlaps = Overlaps(self.rig.fleet.models["m"].targets, None, None, device, host)
            given = replace(given, chains={64: given.rough})
        call = self.rig.ask(given, overlaps=overlaps)
        usage = Usage(CONTEXT, cached if "usage" in self.tells else None, 0)
        self.rig.tell(Finished(call.attempt, "ok", self.rig.now, usage))
        self._contexts = [each for each in self._contexts if each != agent] + [agent]
        self.rig.wait(1)
        return call.heard[-1].credited_tokens, cached

    def work(self, agents, turns, seed=0):
        random = Random(seed)
        return [self.turn(random.randrange(agents)) for _ in range(turns)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("real", "nominal", "tells"),
    [
        (480_000, NOMINAL, "usage"),  # a host tier
        (480_000, NOMINAL, "feed"),
        (480_000, NOMINAL, "usage, and a feed of the device alone"),
        (80_000, NOMINAL, "usage"),  # a hybrid model
        (80_000, NOMINAL, "feed"),
        (240_000, None, "usage"),  # an engine that does not tell
    ],
)
def test_what_it_keeps_is_learned(real, nominal, tells, seed):
    engine = Engine(real, nominal, tells)
    engine.work(2 * real // CONTEXT, 400, seed)
    assert engine.kept == pytest.approx(real, rel=0.15)


@pytest.mark.parametrize("tells", ["usage", "feed", "nothing"])
def test_a_nominal_capacity_that_is_right_stands_and_is_seldom_tested(tells):
    engine = Engine(NOMINAL, tells=tells)
    turns = engine.work(30, 400)
    assert engine.kept == NOMINAL
    assert sum(credited > cached + 1000 for credited, cached in turns) <= 5


@pytest.mark.parametrize(("host", "kept"), [(300_000, 300_000), (0, NOMINAL), (1000, NOMINAL)])
def test_the_setting_overrides_what_would_be_learned(host, kept):
    engine = Engine(480_000, kv_host_capacity_tokens=host)
    engine.work(60, 300)
    assert engine.kept == kept


def test_misses_that_one_client_stages_do_not_shrink_it_for_the_others():
    engine, random = Engine(NOMINAL), Random(0)
    for _ in range(400):
        engine.turn(agent := random.randrange(10), spoiled=agent < 4)
        assert engine.kept > 0.8 * NOMINAL


def test_an_engine_that_reuses_nothing_teaches_nothing():
    engine, random = Engine(NOMINAL), Random(0)
    for _ in range(200):
        engine.turn(random.randrange(3), spoiled=True)
    assert engine.kept == NOMINAL


def test_it_follows_a_host_tier_that_goes_away():
    engine = Engine(480_000)
    engine.work(60, 300)
    engine.real = NOMINAL
    engine.work(60, 400)
    assert engine.kept == pytest.approx(NOMINAL, rel=0.15)


@pytest.mark.parametrize("outcome", ["declined", "cancelled", "ok"])
def test_a_prompt_that_was_never_computed_teaches_nothing(outcome):
    engine = Engine(NOMINAL)
    engine.work(5, 20)
    engine.rig.tell(Finished(engine.rig.ask(10**6).attempt, outcome, engine.rig.now, Usage(50)))
    assert all(credited >= 0.99 * cached for credited, cached in engine.work(5, 20))
    assert engine.kept == NOMINAL
