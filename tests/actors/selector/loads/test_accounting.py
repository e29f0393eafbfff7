from hypothesis import given, settings
from hypothesis import strategies as st

from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import Answers
from actors.selector.loads.in_flight import PrefixesInFlight
from actors.selector.state import Selector
from messages.load import InspectSelector, RankLoad, Republish
from messages.routing import Announce, Announced, Finished
from tests.actors.selector.rig import QUEUES, Rig, prompt


def assert_idle(rig):
    for column in ("running", "active_tokens", "prefill_tokens", "work_behind"):
        assert not any(rig.column(column)), column
    bookings = rig.selector.bookings
    assert (bookings.by_attempt, bookings.slots_taken, bookings.running) == ({}, 0, {})
    assert len(bookings.in_flight) == len(rig.selector.admission.queue) == 0


STEP = st.tuples(
    st.sampled_from(["ask", "ask", "ask", "first", "finish", "add", "remove", "wait"]),
    st.integers(0, 30000),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(STEP, max_size=60))
def test_counts_never_go_negative_and_return_to_zero(steps):
    rig, calls = Rig(2, speed=QUEUES, worker_max_concurrent_requests=3), []
    for step, number in steps:
        call = calls[number % len(calls)] if calls else None
        if step == "ask":
            calls.append(rig.ask(number, streamed=number % 3 > 0))
        elif step == "first" and call and call.worker:
            rig.first_token(call)
        elif step == "finish" and call:
            rig.finish(call, ("ok", "failed", "cancelled")[number % 3])
        elif step == "add":
            rig.add()
        elif step == "remove":
            rig.roster.remove(number % 4)
            rig.publish()
        elif step == "wait":
            rig.wait(number / 20000)
        assert min(rig.column("running") + rig.column("prefill_tokens"), default=0) >= 0
    for call in calls:
        rig.finish(call, "cancelled")
    rig.wait(10)
    assert_idle(rig)


def test_a_new_selector_takes_over_bookings_from_their_callers():
    rig, caller = Rig(1), Mailbox(1)
    worker = rig.fleet.workers[1]
    staying, leaving = rig.ask(), rig.ask()

    rig.selector = Selector(rig.config)
    rig.tell()
    rig.selector.recover([caller], rig.now)
    assert [*worker.tracker.pending(), *caller.pending()] == [Republish(), Announce()]
    early = rig.ask()
    rig.load(1)
    rig.tell(InspectSelector(status := Answers()))
    assert not early.heard and not status.unread
    rig.tell(Finished(leaving.attempt, "ok", rig.now), Announced([staying.heard[-1].booked], []))

    assert (early.worker, rig.column("running")) == (1, [2])
    assert status.unread[0].in_flight == 2
    rig.finish(staying)
    rig.finish(early)
    rig.wait(10)
    assert_idle(rig)


def test_a_booking_whose_release_was_lost_expires():
    rig = Rig(1, request_timeout_secs=100)
    rig.ask()
    rig.wait(150)
    assert rig.column("running") == [1]
    rig.wait(100)
    assert_idle(rig)


def test_a_report_clears_only_the_credit_that_it_includes():
    rig = Rig(1)
    rig.ask(1000)
    rig.wait(1)
    asked_at = rig.now
    rig.wait(1)
    rig.ask(300)
    rig.load(1, report=(RankLoad(running=1),), reported_at=asked_at)
    assert (rig.column("sent_requests"), rig.column("sent_tokens")) == ([1], [300])


def test_a_busy_workers_tracker_hears_of_every_end_in_few_messages_and_of_a_failure_at_once():
    rig = Rig(1)
    tracker, calls = rig.fleet.workers[1].tracker, [rig.ask() for _ in range(200)]
    for call in calls[:100]:
        rig.tell(Finished(call.attempt, "ok", rig.now))
    rig.tell(Finished(calls[100].attempt, "failed", rig.now))
    told = list(tracker.pending())
    assert len(told) < 10
    ends = [ended.booked.attempt for activity in told for ended in activity.ended]
    assert ends == [call.attempt for call in calls[:101]]
    rig.tell(Finished(calls[101].attempt, "ok", rig.now))
    assert (tracker.depth, len(rig.selector.bookings.activity(1).ended)) == (0, 1)


def test_a_prefix_in_flight_is_found_at_its_exact_length_behind_a_crowded_head():
    in_flight, first = PrefixesInFlight(), prompt(6400, shared=640).rough
    for attempt in range(40):
        in_flight.add(attempt, ("crowded", prompt(6400, shared=640).rough, None), 0)
    in_flight.add(40, ("sibling", first, None), 0)
    assert in_flight.match([*first[:77], 1, 2]) == ({"crowded": 10, "sibling": 77}, {})
