import socket
from collections import Counter
from contextlib import ExitStack

import pytest
import trio
import trio.testing

from actors.runtime import pacing
from actors.runtime.pacing import STEPS_A_TURN, stay_attentive, take_turn, wait_readable

TASKS = 200


class Turns(trio.abc.Instrument):
    def __init__(self):
        self.number, self.steps = 0, Counter()
        trio.lowlevel.add_instrument(self)

    def after_io_wait(self, timeout):
        self.number += 1

    def step(self):
        self.steps[self.number] += 1

    def check(self):
        assert self.steps.total() == TASKS and max(self.steps.values()) <= 2 * STEPS_A_TURN


async def test_tasks_that_are_ready_together_work_a_few_at_a_time():
    turns = Turns()

    async def work():
        await take_turn()
        turns.step()

    async with trio.open_nursery() as nursery:
        for _ in range(TASKS):
            nursery.start_soon(work)
    turns.check()


@pytest.mark.parametrize("epoll", sorted({pacing.USE_EPOLL, False}))
async def test_sockets_that_are_readable_together_are_read_a_few_at_a_time(monkeypatch, epoll):
    monkeypatch.setattr(pacing, "USE_EPOLL", epoll)
    turns = Turns()

    async def read(sock):
        with trio.move_on_after(0):  # a wait that is given up leaves nothing behind
            await wait_readable(sock.fileno())
        await wait_readable(sock.fileno())
        assert sock.recv(1, socket.MSG_DONTWAIT) == b"x"
        turns.step()

    with ExitStack() as stack:
        pairs = [list(map(stack.enter_context, socket.socketpair())) for _ in range(TASKS)]
        async with trio.open_nursery() as nursery:
            for ours, _ in pairs:
                nursery.start_soon(read, ours)
            await trio.testing.wait_all_tasks_blocked()
            for _, theirs in pairs:
                theirs.send(b"x")
    turns.check()


async def test_tasks_that_stall_or_are_cancelled_hold_up_no_other(nursery, autojump_clock):
    async def stall(patience):
        with trio.move_on_after(patience):
            await take_turn()
            await trio.sleep_forever()

    for number in range(TASKS):
        nursery.start_soon(stall, number % 2 * 100)
    await trio.lowlevel.checkpoint()
    await take_turn()
    assert trio.current_time() == 0


@pytest.mark.skipif(not pacing.USE_EPOLL, reason="needs epoll")
@pytest.mark.parametrize("news", ["heartbeat", "event", "hang-up"])
async def test_only_a_quiet_fleets_heartbeats_wait_for_a_round(monkeypatch, mock_clock, news):
    monkeypatch.setattr(pacing, "MANY_READERS", 1)
    ours, theirs = socket.socketpair()
    reads = []

    async def read():
        while b"" not in reads:
            await wait_readable(ours.fileno())
            reads.append(ours.recv(1))

    with ours, theirs:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            if news == "event":
                stay_attentive()
            theirs.send(b"x")
            await trio.testing.wait_all_tasks_blocked()
            theirs.close() if news == "hang-up" else theirs.send(b"y")
            await trio.testing.wait_all_tasks_blocked()
            assert len(reads) == (1 if news == "heartbeat" else 2)
            mock_clock.jump(pacing.ROUND_SECS)
            await trio.testing.wait_all_tasks_blocked()
            assert len(reads) == 2
            nursery.cancel_scope.cancel()
