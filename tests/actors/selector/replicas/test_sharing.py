"""Two selectors that hear each other, or fail to, with no I/O."""

import math
import random

import msgspec
import pytest
from msgspec.structs import replace

from actors.blockkeys import unpack_keys
from actors.load_tracker.state import WorkerState
from actors.selector.policy import prefill_secs
from messages.cluster import Batch
from messages.config import ClusterSettings
from messages.routing import Finished, FirstToken, ResponseStored, Routed
from tests.actors.selector.replica_rig import Replica, exchange
from tests.actors.selector.rig import QUEUES, prompt


def all_lost():
    return True


@pytest.fixture
def pair():
    a, b = Replica(1, speed=QUEUES), Replica(2, speed=QUEUES)
    b.now += 5000  # their clocks have nothing in common
    exchange(a, b)
    return a, b


def test_a_remote_booking_counts_as_load_and_backlog_until_it_ends(pair):
    a, b = pair
    call = a.ask(64000)
    exchange(a, b)
    for name in ("running", "active_tokens", "prefill_tokens"):
        assert b.column(name) == a.column(name) and any(a.column(name))
    theirs, ours = (each.selector.status(True, each.now) for each in pair)
    backlog = theirs.workers[call.worker].backlog_secs
    assert ours.workers[call.worker].backlog_secs == pytest.approx(backlog) and backlog > 1
    assert (theirs.in_flight, ours.in_flight, b.selector.bookings.slots_taken) == (1, 0, 0)

    a.first_token(call)
    exchange(a, b)
    assert (sum(b.column("running")), sum(b.column("prefill_tokens"))) == (1, 0)
    a.finish(call)
    exchange(a, b)
    assert b.column("running") == b.column("active_tokens") == [0, 0]


def test_a_request_waits_for_a_remote_prefill_and_goes_at_its_first_token(pair):
    a, b = pair
    first, second = a.ask(64000), a.ask(64000)
    exchange(a, b)
    held = b.ask(6400)
    assert held.waiting
    a.first_token(second)
    exchange(a, b)
    assert held.worker == second.worker != first.worker


def test_the_shortest_request_of_any_replica_goes_first():
    a, b = (Replica(number, workers=1, speed=QUEUES) for number in (1, 2))
    exchange(a, b, secs=1.1)
    first = a.ask(32000)
    exchange(a, b)
    long, short = a.ask(32000), b.ask(6400)
    while long.waiting and short.waiting:
        exchange(a, b, secs=0.01)
    exchange(a, b, secs=0.15)
    assert first.worker and short.worker and long.waiting


def test_a_remote_prefix_is_in_flight_and_reaches_the_index(pair):
    a, b = pair
    first = a.ask(prompt(1280, shared=1280))
    exchange(a, b)
    told = b.fleet.models["m"].indexer.queries.pending()
    (routed,) = (each for each in told if isinstance(each, Routed))
    [change] = routed.changes
    assert (change.worker_id, len(unpack_keys(change.stored))) == (first.worker, 20)
    sibling = b.ask(prompt(1344, shared=1280))
    b.wait(0.1)
    assert (sibling.worker, sibling.heard[-1].credited_tokens) == (first.worker, 1280)


def test_remote_bookings_are_never_passed_on(pair):
    a, b = pair
    a.ask()
    exchange(a, b, secs=2.5)
    assert sum(a.column("running")) == sum(b.column("running")) == 1


def test_a_tracker_learns_speed_from_remote_requests_but_never_their_failures(pair):
    a, b = pair
    states = {number: WorkerState(worker) for number, worker in b.fleet.workers.items()}
    for size in (3200, 3200, 12800, 12800) * 5:
        call = a.ask(size)
        exchange(a, b, secs=3 * prefill_secs(size, 0.0))
        a.first_token(call)
        exchange(a, b)
        a.finish(call, "failed")
        b.wait(0.02)
        exchange(a, b)
    for number, state in states.items():
        for message in b.tracker_heard(number):
            state.observed(message, b.config)
        load = state.load(b.now)
        assert (load.breaker, state.suspect, state.progress.is_awaited) == ("closed", False, False)
        assert load.speed.slowness == pytest.approx(3, rel=0.1)


def test_remote_tokens_do_not_excuse_a_worker_that_this_replica_cannot_reach(pair):
    a, b = pair
    call = a.ask()
    a.first_token(call)
    exchange(a, b)
    state = WorkerState(b.fleet.workers[call.worker])
    activity = b.selector.bookings.activity(call.worker)
    state.observed(activity, b.config)
    assert activity.prefills and state.answered_at == -math.inf


def test_what_is_heard_late_counts_as_load_and_teaches_no_speed(pair):
    a, b = pair
    timely = a.ask()
    exchange(a, b)
    a.first_token(timely)
    late = a.ask()
    exchange(a, b, lost=all_lost)
    exchange(a, b, secs=1.1)
    assert b.column("running") == [1, 1] and b.column("prefill_tokens") == a.column(
        "prefill_tokens"
    )
    a.first_token(late)
    exchange(a, b)
    assert [b.selector.bookings.activity(call.worker).prefills for call in (timely, late)] == [
        [],
        [],
    ]


def test_a_silent_replicas_bookings_expire_and_return_with_it(pair):
    a, b = pair
    a.ask()
    exchange(a, b)
    exchange(a, b, secs=3, lost=all_lost)
    assert sum(b.column("running")) == 1
    exchange(a, b, secs=1.6, lost=all_lost)
    assert sum(b.column("running")) == 0
    exchange(a, b, secs=1.1)
    assert sum(b.column("running")) == 1


def test_a_new_selector_takes_remote_bookings_from_the_next_summary(pair):
    a, b = pair
    a.ask()
    exchange(a, b)
    b.restart()
    b.selector.recover([], b.now)
    assert sum(b.column("running")) == 0
    exchange(a, b, secs=1.1)
    assert sum(b.column("running")) == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_count_drifts_whatever_is_lost(seed):
    chance, replicas = random.Random(seed), [Replica(n, workers=3) for n in range(3)]
    calls = []
    for _ in range(300):
        replica = chance.choice(replicas)
        calls.append((replica, replica.ask(streamed=chance.random() < 0.7)))
        owner, call = chance.choice(calls)
        owner.tell(FirstToken(call.attempt, owner.now))
        if chance.random() < 0.8:
            owner, call = calls.pop(chance.randrange(len(calls)))
            owner.tell(Finished(call.attempt, "ok", owner.now))
        exchange(*replicas, lost=lambda: chance.random() < 0.3)
    exchange(*replicas, secs=1.1)
    expected = [sum(call.worker == number for _, call in calls) for number in (1, 2, 3)]
    assert [each.column("running") for each in replicas] == [expected] * 3
    for owner, call in calls:
        owner.tell(Finished(call.attempt, "cancelled", owner.now))
    exchange(*replicas, lost=all_lost)
    exchange(*replicas, secs=3.2)
    for each in replicas:
        for name in ("running", "active_tokens", "prefill_tokens", "work_behind"):
            assert each.column(name) == [0, 0, 0]
        bookings = each.selector.bookings
        assert not (bookings.by_attempt or bookings.running or len(bookings.in_flight))


def test_workers_are_matched_by_url_and_an_unknown_one_is_booked_once_known():
    a, b = Replica(1), Replica(2, workers=1)
    b.roster.remove(1)
    b.publish()
    b.add()  # http://w2, and all that it has
    calls = [a.ask(), a.ask(1280)]
    exchange(a, b)
    assert [call.worker for call in calls] == [1, 2] and b.column("active_tokens") == [1280]
    worker = b.roster.add(a.fleet.workers[1].spec, "api")
    b.roster.discovered(worker.id, a.fleet.workers[1].discovered)
    b.publish()
    exchange(a, b, secs=1.1)
    assert (worker.id, b.column("active_tokens")) == (3, [1280, 640])


@pytest.mark.parametrize("how", ["at once", "after a loss", "by a later replica"])
def test_sessions_and_stored_responses_are_shared_as_hashes(pair, how):
    a, b = pair
    owners = {}
    for number in range(500):
        call = a.ask(session=f"secret-{number}")
        a.tell(ResponseStored(f"resp-{number}", "", call.worker, 0))
        a.tell(Finished(call.attempt, "ok", a.now))
        owners[number] = call.worker
    a.wait(0.01)
    b.wait(0.01)
    assert not any(b"secret" in each or b"resp-" in each for each in a.sent)
    if how != "at once":
        a.sent.clear()
    if how == "by a later replica":
        b = Replica(3)
    exchange(a, b, secs=1.2)
    for number in random.Random(0).sample(range(500), 40):
        for given in ({"session": f"secret-{number}"}, {"follows_response": f"resp-{number}"}):
            assert b.ask(streamed=False, **given).worker == owners[number]


def test_an_older_binding_does_not_replace_a_newer(pair):
    a, b = pair
    old = a.ask(session="s")
    a.finish(old)
    b.wait(1)
    a.wait(1)
    sessions = b.selector.placement.sessions
    sessions.bind(sessions.key("m\0regular\0s"), 0, 3 - old.worker, 0, b.now, 10)
    exchange(a, b, secs=0.1)
    assert b.ask(session="s").worker == 3 - old.worker


def test_a_burst_goes_at_once_and_a_flood_in_batches():
    a = Replica(1)
    a.config = replace(a.config, cluster=ClusterSettings(url="redis://store", batch_ms=50))
    a.wait(5.5)
    a.sent.clear()
    for _ in range(100):
        a.ask()
    a.wait(0.06)
    *burst, rest = (len(msgspec.msgpack.decode(each, type=Batch).items) for each in a.sent)
    assert set(burst) == {1} and len(burst) >= 20 and rest == 100 - len(burst) > 70


def test_replicas_that_choose_at_the_same_moment_learn_to_choose_apart():
    replicas = [Replica(number, workers=3) for number in range(3)]
    exchange(*replicas, secs=1.1)
    spread = []
    for _ in range(30):
        calls = [each.ask(12800) for each in replicas]
        spread.append(len({call.worker for call in calls}))
        exchange(*replicas)
        for each, call in zip(replicas, calls, strict=True):
            each.tell(Finished(call.attempt, "cancelled", each.now))
        exchange(*replicas)
    assert spread[0] == 1 and set(spread[10:]) == {3}
