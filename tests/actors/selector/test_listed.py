"""Among a few candidates the default policy works on plain numbers, and must choose alike."""

from random import Random

import numpy as np

from actors.selector.placement.choice import Chooser
from actors.selector.placement.explain import decided
from actors.selector.waiting import Waiting
from messages.config import Config
from messages.fleet import WorkerFacts
from messages.load import Speed
from messages.routing import Leg, Overlaps, Route
from tests.actors.selector.policies.pool import Pool
from tests.actors.selector.rig import prompt


def play(seed):
    """Conversations that return, on uneven workers, some of which are out at times."""
    random, rig, calls = Random(seed), Pool("fastest", []), []
    topics = 30 if seed % 2 else 2
    facts = WorkerFacts(kv_capacity_tokens=random.choice([None, 60_000, 200_000]))
    workers = [rig.add(facts, kv_events="ws://feed") for _ in range(random.randint(1, 16))]
    for _ in range(300):
        speed = Speed(random.choice([1, 1, 0.4, 3]), 10, queues=random.random() < 0.5)
        health = random.choices(["ready", "unhealthy"], [9, 1])[0]
        rig.load(random.choice(workers), speed=speed, health=health)
        size = random.choice([640, 6400, 19200])
        held = [random.choice([0, 0, 128, size // 2]) for _ in workers]
        overlaps = Overlaps(rig.fleet.models["m"].targets, rig.announced(held).device)
        call = rig.ask(
            prompt(size, random.choice([0, size // 2, size]), topic=random.randrange(topics)),
            overlaps=random.choice([None, overlaps]),
            leg=Leg(prefills=random.random() < 0.9),
            streamed=random.random() < 0.7,
        )
        calls.append(call)
        rig.wait(random.choice([0, 0.01, 0.5]))
        rig.first_token(random.choice(calls))
        if len(calls) > len(workers):
            rig.finish(calls.pop(random.randrange(len(calls))))
    assert not rig.selector.placement.plugin_failures


def test_both_ways_give_the_same_choice_and_explanation(monkeypatch):
    run_listed, pairs = Chooser._run_listed, []

    def both(self, request, candidates):
        entry = Waiting(Route(1, request, candidates.leg, None), 0, Config())
        choice = run_listed(self, request, candidates)
        if choice:
            expected = self._run(request, candidates)
            candidates._reads_load = candidates._reads_cache = True
            pairs.append([decided(entry, each, each.chosen, (), 0) for each in (choice, expected)])
        return choice

    monkeypatch.setattr(Chooser, "_run_listed", both)
    for seed in range(8):
        play(seed)
    for choice, expected in pairs:
        assert (choice.chosen, choice.term_names) == (expected.chosen, expected.term_names)
        assert choice.cached_tokens == expected.cached_tokens
        assert choice.best_cached_tokens == expected.best_cached_tokens
        assert np.allclose(np.frombuffer(choice.figures), np.frombuffer(expected.figures), 1e-12, 0)
    seen = {name for choice, _ in pairs for name in choice.term_names}
    assert seen == {"decoding", "prefill", "evictions", "backlog", "hot_prefix", "kv_full"}
