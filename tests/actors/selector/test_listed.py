"""Among a few candidates the default policy works on plain numbers, and must choose alike."""

from collections import Counter
from random import Random

import pytest

from actors.selector.placement.choice import Chooser
from messages.fleet import WorkerFacts
from messages.load import Speed
from messages.routing import Leg, Overlaps
from tests.actors.selector.policies.pool import Pool
from tests.actors.selector.rig import prompt


def play(seed):
    """Conversations that return, on uneven workers, some of which are out at times."""
    random, rig, calls = Random(seed), Pool("fastest", []), []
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
            prompt(size, random.choice([0, size // 2, size]), topic=random.randrange(30)),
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


def test_both_ways_give_the_same_terms_and_choice(monkeypatch):
    run_listed, seen, pairs = Chooser._run_listed, Counter(), []

    def both(self, request, candidates):
        choice = run_listed(self, request, candidates)
        seen.update(choice.listed_terms.keys() if choice else ["left to the columns"])
        if choice:
            pairs.append((choice, self._run(request, candidates)))
            candidates._reads_load = candidates._reads_cache = True
        return choice

    monkeypatch.setattr(Chooser, "_run_listed", both)
    for seed in range(8):
        play(seed)
    for choice, expected in pairs:
        assert (choice.chosen, list(choice.listed_terms)) == (expected.chosen, list(expected.terms))
        for name, term in choice.listed_terms.items():
            assert term == pytest.approx(expected.terms[name].tolist(), rel=1e-12)
    assert seen.keys() == {"decoding", "prefill", "evictions", "backlog", "left to the columns"}
