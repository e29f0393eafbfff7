"""Threads are shared between tenants, and work stops when its caller has gone."""

import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from router.process import threads
from router.process.threads import SharedThreads, TooMuchWork, checkpoint, in_thread, working_for
from tests.support.waiting import eventually


class Borrowers:
    def __init__(self, nursery, usual):
        self.threads, self.running, self._nursery = SharedThreads(usual), [], nursery

    async def ask(self, *names):
        """A name's first letter is its tenant."""

        async def borrow(name):
            working_for.set(name[0])
            await self.threads.acquire_on_behalf_of(name)
            self.running.append(name)

        for name in names:
            self._nursery.start_soon(borrow, name)
            await wait_all_tasks_blocked()

    async def end(self, name):
        self.running.remove(name)
        self.threads.release_on_behalf_of(name)
        await wait_all_tasks_blocked()


async def test_a_tenant_that_has_every_usual_thread_keeps_no_other_waiting(nursery):
    pool = Borrowers(nursery, usual=3)
    await pool.ask("a1", "a2", "a3", "a4", "a5", "b1", "b2", "c1")
    assert pool.running == ["a1", "a2", "a3", "b1", "c1"]
    for name in ("c1", "a1"):
        await pool.end(name)
    assert pool.running == ["a2", "a3", "b1"]
    await pool.end("b1")
    assert pool.running == ["a2", "a3", "b2"]
    await pool.end("b2")
    assert pool.running == ["a2", "a3", "a4"]


async def test_the_spare_threads_have_a_bound_and_then_tenants_take_turns(nursery, monkeypatch):
    monkeypatch.setattr(threads, "_SPARE_THREADS", 1)
    pool = Borrowers(nursery, usual=1)
    await pool.ask("a1", "b1", "c1", "c2", "d1")
    assert pool.running == ["a1", "b1"]
    await pool.end("b1")
    await pool.end("c1")
    assert pool.running == ["a1", "d1"]


async def test_a_waiter_that_gives_up_takes_no_thread(nursery):
    pool = Borrowers(nursery, usual=1)
    await pool.ask("a1")
    working_for.set("a")
    with trio.move_on_after(0):
        await pool.threads.acquire_on_behalf_of("gone")
    assert pool.threads.waiting == 0
    await pool.end("a1")
    await pool.ask("a2")
    assert pool.running == ["a2"]


def endless(ended):
    try:
        while True:
            checkpoint()
    finally:
        ended.set()


async def test_work_stops_when_its_caller_is_cancelled(monkeypatch):
    monkeypatch.setattr(threads, "MAX_CPU_SECS", 60)
    ended = threading.Event()
    with trio.move_on_after(0.05):
        await in_thread(endless, ended, abandon_on_cancel=True)
    await eventually(ended.is_set)


async def test_work_stops_at_the_limit_and_the_next_starts_afresh(monkeypatch):
    monkeypatch.setattr(threads, "MAX_CPU_SECS", 0.05)
    with pytest.raises(TooMuchWork):
        await in_thread(endless, threading.Event())
    await in_thread(lambda: [checkpoint() for _ in range(20_000)])
    checkpoint()  # on the event loop it does nothing
