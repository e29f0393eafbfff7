"""Routing for hybrid models, which resume only at a checkpoint."""

import pytest
from msgspec.structs import replace

from actors.indexer.index import Index
from actors.load_tracker.state import WorkerState
from messages.cache import Stored
from messages.fleet import FeedShape, WorkerFacts
from messages.load import FeedStatus
from messages.routing import Constraints, Finished, Usage
from tests.actors.selector.rig import Rig, prompt

BLOCK = 640
HYBRID = WorkerFacts(block_size=BLOCK, kv_capacity_tokens=200_000, checkpoints="presumed")


class Hybrid(Rig):
    """Two workers and their index. `feed` is what their feeds say of checkpoints."""

    def __init__(self, feed=None, facts=HYBRID):
        super().__init__(0)
        for _ in range(2):
            number = self.add(facts, kv_events="ws://bridge" if feed else "off")
            if feed:
                incarnation = self.fleet.workers[number].incarnation
                self.roster.saw_feed_shape(FeedShape(number, incarnation, BLOCK, feed))
                self.publish()
                self.load(number, feed_trusted=True)
        self.has_feed, self.index = bool(feed), Index(2**30)
        self.index.follow(self.fleet.models["m"].targets)

    def announce(self, worker, asked, blocks, *checkpoints, tier="device"):
        keys, incarnation = asked.rough[9::10], self.fleet.workers[worker].incarnation
        event = Stored(0, tier, keys[:blocks], [keys[depth - 1] for depth in checkpoints])
        self.index.apply(worker, incarnation, event)

    def send(self, asked, worker=None, indexed=True):
        for routed in self.fleet.models["m"].indexer.queries.pending() if indexed else ():
            self.index.record(routed)
        asked = replace(asked, chains={BLOCK: asked.rough[9::10]} if self.has_feed else {})
        pin = Constraints(pinned_worker=worker) if worker else None
        return self.ask(asked, overlaps=self.index.match(asked), constraints=pin)

    def serve(self, asked, worker=1, reported=None):
        """Gives the prediction, in blocks. By default the reply bears it out."""
        call = self.send(asked, worker)
        predicted = call.heard[-1].cached_tokens
        usage = Usage(asked.tokens, predicted if reported is None else reported * BLOCK, 1)
        self.first_token(call)
        self.tell(Finished(call.attempt, "ok", self.now, usage))
        self.wait(5)
        return predicted / BLOCK


def question(blocks=12, topic=1):
    """On a document of so many blocks."""
    return prompt(blocks * BLOCK + 1000, shared=blocks * BLOCK, topic=topic)


@pytest.mark.parametrize("holder", [1, 2])
def test_twelve_blocks_without_state_lose_to_eight_with_it(holder):
    rig, asked = Hybrid("announced"), question()
    rig.announce(3 - holder, asked, 12)
    rig.announce(holder, asked, 8, 8)
    booking = rig.send(asked).heard[-1]
    assert (booking.worker.id, booking.cached_tokens) == (holder, 8 * BLOCK)


@pytest.mark.parametrize("holder", [1, 2])
def test_a_second_question_goes_where_it_leaves_a_checkpoint_although_it_gets_no_hit(holder):
    rig = Hybrid("announced")
    rig.announce(holder, question(), 12)
    rig.first_token(rig.send(prompt(2000), holder))
    booking = rig.send(question()).heard[-1]
    assert (booking.worker.id, booking.cached_tokens) == (holder, 0)


def test_a_checkpoint_after_the_last_token_is_of_no_use():
    rig, asked = Hybrid("announced"), prompt(12 * BLOCK)
    rig.announce(1, asked, 12, 4, 12)
    assert rig.serve(asked) == 4


def test_without_a_feed_state_is_presumed_at_each_end_and_fork():
    rig, first = Hybrid(), question()
    assert [rig.serve(each) for each in (first, question(), question(), first)] == [0, 0, 12, 13]
    assert [rig.serve(question(blocks)) for blocks in (6, 6, 20)] == [0, 6, 12]
    assert rig.serve(question(), worker=2) == 0


def test_siblings_in_flight_hit_only_from_the_third():
    rig = Hybrid()
    calls = [rig.send(question(), 1, indexed=False) for _ in range(3)]
    assert [call.heard[-1].credited_tokens for call in calls] == [0, 0, 12 * BLOCK]


def test_a_feed_without_checkpoints_limits_what_is_presumed():
    rig = Hybrid("presumed")
    rig.serve(question())
    rig.announce(1, question(), 12)
    assert [rig.serve(question()) for _ in range(2)] == [0, 12]
    assert [rig.serve(question(topic=2)) for _ in range(3)] == [0, 0, 0]
    assert rig.selector.placement.approximated["checkpoints_presumed"] == 6


def test_such_a_feed_is_believed_about_a_prompt_that_the_router_has_not_seen():
    rig = Hybrid("presumed")
    rig.announce(1, question(60), 60)
    assert rig.serve(question(62)) == 60


def test_such_a_feed_is_not_blamed_for_hits_below_its_blocks():
    rig = Hybrid("presumed")
    for topic in range(1, 12):
        rig.announce(1, question(topic=topic), 12)
        rig.serve(question(topic=topic), reported=0)
    state = WorkerState(rig.fleet.workers[1])
    state.feed_checks.feed_reported(FeedStatus(state="live", block_size=BLOCK))
    for activity in state.worker.tracker.pending(100):
        state.observed(activity, rig.config)
    assert not state.feed_checks.predictions.raised and state.feed_checks.predicted_tokens


def test_a_feed_that_shows_a_dense_model_has_the_last_word():
    rig = Hybrid("unneeded")
    rig.announce(1, question(), 12)
    assert not rig.fleet.models["m"].is_hybrid and rig.serve(question()) == 12


def test_replies_correct_what_is_presumed():
    rig = Hybrid()
    rig.serve(question())
    rig.serve(question())
    assert rig.serve(question(), reported=4) == 12
    assert rig.serve(question(6)) == 4
    assert rig.serve(question()) == 6


def test_an_engine_that_resumes_anywhere_is_soon_believed_and_later_doubted():
    rig, predicted = Hybrid(), []
    for topic, reported in enumerate([12, 12, 12, 0, 0], 1):
        rig.serve(question(topic=topic))
        predicted.append(rig.serve(question(topic=topic), reported=reported))
    assert predicted == [0, 0, 12, 12, 0]


def test_a_checkpoint_goes_with_its_blocks():
    rig = Hybrid(facts=replace(HYBRID, kv_capacity_tokens=20 * BLOCK))
    assert [rig.serve(question()) for _ in range(3)] == [0, 0, 12]
    rig.serve(prompt(20 * BLOCK))
    assert [rig.serve(question()) for _ in range(3)] == [0, 0, 12]


@pytest.mark.parametrize("tier", ["device", "host"])
@pytest.mark.parametrize("feed", [None, "announced", "presumed"])
def test_a_miss_for_want_of_a_checkpoint_does_not_shrink_the_learned_capacity(feed, tier):
    rig = Hybrid(feed)
    for topic in range(1, 9):
        rig.serve(question(topic=topic))
        rig.announce(1, question(topic=topic), 12, tier=tier)
        rig.serve(prompt(100_000))
        assert rig.serve(question(topic=topic)) == 0
    assert rig.selector.table.target(1, 0).cache.capacity.learned is None
