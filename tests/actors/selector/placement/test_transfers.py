"""When a worker is told to copy a prefix from a peer, and what `fastest` makes of that."""

import numpy as np
import pytest
from msgspec.structs import replace

from messages.fleet import WorkerFacts
from messages.routing import Constraints, Leg, TransferHint
from tests.actors.selector.policies.pool import ASKING, Pool
from tests.actors.selector.rig import prompt

FACTS = WorkerFacts(block_size=16, takes_transfer_hints=True)
TOKENS, HELD = 20_000, 16_000
SECOND = Constraints(pinned_worker=2)


class Peers(Pool):
    """Worker 1 holds most of the prompt. `second` overrides worker 2's settings."""

    def __init__(self, workers=2, facts=FACTS, **second):
        super().__init__("fastest", [])
        for number in range(1, workers + 1):
            spec = {"kv_events": "ws://feed", "kv_p2p": f"tcp://gpu{number}:5710"}
            odd = number == 2
            self.add(facts if odd else FACTS, **spec | (second if odd else {}))
            self.load(number, feed_trusted=True)

    def asked(self, held=HELD, own=0, on_host=True, **fields):
        column = [held, own] + [0] * (len(self.fleet.workers) - 2)
        overlaps = self.announced(column, column)
        if on_host:
            overlaps = replace(overlaps, host_alone=np.array(column, dtype=float))
        given = replace(prompt(TOKENS), chains={16: [1]})
        fields = {"leg": ASKING, "takes_hint": True, **fields}
        booking = self.ask(given, overlaps=overlaps, **fields).heard[-1]
        assert not self.selector.placement.plugin_failures
        return booking


def test_a_hint_names_the_holder_and_only_what_is_missing():
    booking = Peers().asked(own=1000, constraints=SECOND)
    assert booking.hint == TransferHint(1, "http://w1", 0, "gpu1", 5710, HELD - 1000)
    assert booking.decision.hint == booking.hint


@pytest.mark.parametrize("workers", [2, 200], ids=["plain numbers", "numpy"])
def test_fastest_counts_the_copy_in_place_of_the_prefill(workers):
    with_copy, without = (Peers(workers).asked(takes_hint=on).decision for on in (True, False))
    assert "transfer" not in without.terms
    holder, other = (list(with_copy.candidates).index(position) for position in (0, 1))
    assert with_copy.terms["transfer"][holder] == 0
    assert with_copy.terms["transfer"][other] == pytest.approx(0.02 + HELD / 100_000)
    assert with_copy.terms["prefill"][holder] == without.terms["prefill"][holder]
    assert with_copy.terms["prefill"][other] < 0.5 * max(without.terms["prefill"])


@pytest.mark.parametrize("workers", [2, 200], ids=["plain numbers", "numpy"])
def test_a_copy_lets_a_request_leave_a_busy_holder(workers):
    rig = Peers(workers)
    assert (rig.asked().worker.id, rig.asked().hint) == (1, None)
    rig.run(1, 50_000)
    assert rig.asked(takes_hint=False).worker.id == 1
    assert rig.asked().hint.worker_id == 1


@pytest.mark.parametrize(
    ("peers", "asked"),
    [
        ({"kv_p2p": None}, {}),
        ({"facts": replace(FACTS, takes_transfer_hints=False)}, {}),
        ({"facts": replace(FACTS, block_size=32)}, {}),
        ({}, {"on_host": False}),
        ({}, {"own": HELD - 2000}),
        ({}, {"leg": Leg(books=False, prefills=False)}),
        ({}, {"leg": Leg(books=False, tried=frozenset({3}))}),
    ],
    ids=["not opted in", "another engine", "block size", "device only", "short", "decode", "retry"],
)
def test_no_hint_is_given_that_cannot_help(peers, asked):
    assert Peers(**peers).asked(constraints=SECOND, **asked).hint is None


@pytest.mark.parametrize(
    "load", [{"health": "unhealthy"}, {"breaker": "open"}, {"feed_trusted": False}]
)
def test_a_doubtful_peer_is_not_named(load):
    rig = Peers()
    rig.load(1, **{"feed_trusted": True} | load)
    assert rig.asked(constraints=SECOND).hint is None


def test_a_copy_that_is_slower_than_the_prefill_is_not_made():
    rig = Peers()
    rig.config = replace(rig.config, p2p_tokens_per_sec=10_000)
    assert rig.asked(constraints=SECOND).hint is None


def test_a_worker_whose_copies_fail_gets_hints_but_no_credit():
    rig = Peers()
    rig.run(1, 50_000)
    rig.load(2, feed_trusted=True, transfers_fail=True)
    assert rig.asked().worker.id == 1
    assert rig.asked(constraints=SECOND).hint.tokens == HELD
