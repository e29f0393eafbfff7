"""A worker is not blamed for what is sound, nor twice for one fault."""

from msgspec.structs import replace

from messages.routing import Usage
from tests.actors.load_tracker.rig import LIVE, book, cause, finish, tracked

MISS, HIT = Usage(1000, 0), Usage(1000, 992)


def reply(state, attempt, at, usage):
    finish(state, attempt, at, usage=usage)


def serve(state, times, usage, **booking):
    for at in times:
        reply(state, book(at, **booking), at + 0.5, usage)


def live(**spec):
    state = tracked(**spec)
    state.feed_checks.feed_reported(LIVE)
    return state


def test_replies_that_end_long_after_their_events_are_no_silence():
    state = live()
    attempts = [book() for _ in range(5)]
    state.feed_checks.feed_reported(replace(LIVE, stored_blocks=300))
    for attempt in attempts:
        reply(state, attempt, 5, MISS)
    assert cause(state, now=60) is None
    serve(state, range(60, 63), MISS)
    assert cause(state, now=70) == "feed_silent"


def test_late_events_contradict_nothing_but_a_feed_that_misses_most_blocks_does():
    state = live()
    serve(state, range(10), HIT, predicted=640)
    assert cause(state) is None
    serve(state, range(10), HIT, predicted=160)
    assert cause(state) == "predictions_contradicted"
    assert (
        "predicted 160 cached_tokens where the engine reported 992" in state.load(0).degraded.detail
    )


def test_predictions_that_failed_for_silence_are_forgiven_with_it():
    state = live()
    serve(state, range(3), MISS)
    serve(state, range(10, 20), HIT)
    assert cause(state, now=20) == "feed_silent"
    state.feed_checks.feed_reported(replace(LIVE, stored_blocks=60))
    assert cause(state, now=21) is None


def test_predictions_that_failed_for_a_template_are_forgiven_with_it():
    state = live()
    serve(state, range(10), Usage(1003, 992))
    assert cause(state) == "template_mismatch"
    serve(state, range(6), MISS)
    assert cause(state) is None


def test_the_counts_of_several_sequences_say_nothing_of_a_feed():
    state = live()
    for at in range(10):
        reply(state, replace(book(at, predicted=160), sequences=4), at + 0.5, Usage(250, 240))
    assert cause(state, now=20) is None
