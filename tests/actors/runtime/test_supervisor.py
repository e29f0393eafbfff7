from functools import partial
from itertools import pairwise

import pytest
import trio
from structlog.testing import capture_logs

from actors.runtime.failure import ActorFailure
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import NoAnswer, ask
from actors.runtime.supervisor import ChildSpec, CrashLoop, Supervisor
from messages.supervision import InspectCrashes, InspectSupervisor, RestartChild, StopChild


def crashing(starts, error, **spec):
    async def run():
        starts.append(trio.current_time())
        raise error

    return ChildSpec(name="subscriber:1", run=run, **spec)


async def test_a_crash_is_logged_counted_and_restarted_with_backoff(nursery, autojump_clock):
    inbox, starts = Mailbox(8), []
    child = crashing(starts, KeyError("x"), escalates=False, worker="http://a", backoff=0.25)
    with capture_logs() as logs:
        nursery.start_soon(Supervisor(inbox).run, [child])
        await trio.sleep(3)
    status = await ask(inbox, InspectSupervisor)
    assert [later - earlier for earlier, later in pairwise(starts)] == [0.25, 0.5, 1, 1]
    assert status.failures == {"subscriber": {"KeyError": 5}}
    assert (status.actors[1].state, status.actors[1].restarts) == ("restarting", 5)
    assert "raise error" in status.actors[1].last_traceback
    assert [entry["worker"] for entry in logs] == ["http://a"] * 5


async def test_an_essential_actors_crash_loop_ends_the_tree(autojump_clock):
    inbox, starts = Mailbox(8), []
    child = crashing(starts, ActorFailure("refused", "no"), intensity=3)
    with pytest.RaisesGroup(CrashLoop):
        await Supervisor(inbox).run([child])
    assert len(starts) == 4


async def test_requested_restarts_are_counted_and_never_escalate(nursery, autojump_clock):
    inbox = Mailbox(8)
    child = ChildSpec(name="a", run=trio.sleep_forever, intensity=1)
    nursery.start_soon(Supervisor(inbox).run, [child])
    for _ in range(5):
        await trio.sleep(1)
        assert await ask(inbox, partial(RestartChild, "a", "drill"))
    await trio.sleep(1)
    inbox.deliver(StopChild("a"))
    assert not await ask(inbox, partial(RestartChild, "a", "drill"))
    status = await ask(inbox, InspectSupervisor)
    assert (status.failures, len(status.actors)) == ({"a": {"drill": 5}}, 1)


async def test_a_restart_cuts_the_pause_after_a_crash_short(nursery, autojump_clock):
    inbox, starts = Mailbox(8), []
    child = crashing(starts, KeyError("x"), backoff=60, max_backoff=60)
    nursery.start_soon(Supervisor(inbox).run, [child])
    await trio.sleep(1)
    assert await ask(inbox, partial(RestartChild, "subscriber:1", "operator"))
    await trio.sleep(1)
    assert starts == [0, 1]


async def test_no_number_of_expected_failures_erases_a_traceback(nursery, autojump_clock):
    inbox, errors = Mailbox(8), [KeyError("the bug")]

    async def run():
        raise errors.pop() if errors else ActorFailure("refused", "no")

    child = ChildSpec(name="a", run=run, escalates=False)
    nursery.start_soon(Supervisor(inbox).run, [child])
    await trio.sleep(300)
    first, *later = await ask(inbox, partial(InspectCrashes, "a"))
    assert "the bug" in first.traceback and [each.traceback for each in later] == [None] * 10
    assert (await ask(inbox, InspectSupervisor)).crashes[0] == first
    inbox.deliver(StopChild("a"))
    assert (await ask(inbox, partial(InspectCrashes, "a")))[0] == first
    assert await ask(inbox, partial(InspectCrashes, "b")) is None


async def test_a_full_mailbox_refuses_offers_and_keeps_deliveries(autojump_clock):
    mailbox = Mailbox(2, reserve=1)
    assert [mailbox.offer(number) for number in range(3)] == [True, True, False]
    mailbox.deliver("release")
    assert (mailbox.depth, mailbox.dropped) == (3, 1)
    assert list(await mailbox.batch()) == [0, 1, "release"]
    with pytest.raises(NoAnswer):
        await ask(mailbox, InspectSupervisor)


async def test_a_failure_while_an_actor_is_being_stopped_harms_no_other(nursery, autojump_clock):
    inbox = Mailbox(8)

    async def run():
        async with trio.open_nursery() as tasks:
            tasks.start_soon(trio.sleep_forever)
            with trio.CancelScope(shield=True):
                inbox.deliver(StopChild("a"))
                await trio.sleep(1)
            raise ActorFailure("lost", "the feed closed the connection")

    child = ChildSpec(name="a", run=run, escalates=False)
    nursery.start_soon(Supervisor(inbox).run, [child])
    await trio.sleep(10)
    status = await ask(inbox, InspectSupervisor)
    assert (status.failures, len(status.actors)) == ({"a": {"lost": 1}}, 1)


async def test_a_branch_is_restarted_and_stopped_with_all_below_it(nursery, autojump_clock):
    inbox = Mailbox(8)
    leaves = [ChildSpec(name=n, run=trio.sleep_forever, parent="branch") for n in "ab"]
    nursery.start_soon(Supervisor(inbox).run, [ChildSpec(name="branch"), *leaves])
    await trio.sleep(1)
    assert await ask(inbox, partial(RestartChild, "branch", "operator"))
    await trio.sleep(1)
    status = await ask(inbox, InspectSupervisor)
    assert status.failures == {n: {"operator": 1} for n in "ab"}
    assert all(actor.uptime_secs <= 1 for actor in status.actors if actor.name != "supervisor")
    inbox.deliver(StopChild("branch"))
    assert [actor.name for actor in (await ask(inbox, InspectSupervisor)).actors] == ["supervisor"]
