"""Deadlines on the request path, at a fraction of a cancel scope's cost.

One task sweeps them all, so a deadline may be moved freely, and is met a little late. Work that is
rare, or that must be cancelled wherever it stands, uses trio's scopes: they are exact and simpler.
"""

import math

import trio
from trio.lowlevel import Abort, RunVar, Task

_SWEEP_SECS = 0.1


class Timer:
    deadline = math.inf

    def start(self) -> None:
        """Until `stop`, each sweep that finds `deadline` past calls `expire`."""
        if (running := _running.get(None)) is None:
            _running.set(running := set())
            trio.lowlevel.spawn_system_task(_sweep, running)
        running.add(self)
        self._among = running

    def stop(self) -> None:
        self._among.discard(self)

    def expire(self) -> None:
        """Must neither raise, nor start or stop a timer."""
        raise NotImplementedError


class Waiter(Timer):
    """A place for one task to sleep."""

    _task: Task | None = None
    _expired = False

    async def wait(self) -> bool:
        """Sleep until `wake` is called. False means that the deadline came first."""
        self.start()
        self._task, self._expired = trio.lowlevel.current_task(), False
        try:
            await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)
        finally:
            self._among.discard(self)
        return not self._expired or trio.current_time() < self.deadline

    def wake(self) -> None:
        if task := self._task:
            self._task = None
            trio.lowlevel.reschedule(task)

    def expire(self) -> None:
        self._expired = True
        self.wake()

    def _stop_waiting(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED


_running: RunVar[set[Timer] | None] = RunVar("timers")


async def _sweep(running: set[Timer]) -> None:
    while True:
        await trio.sleep(_SWEEP_SECS)
        if not running:
            _running.set(None)  # the next timer starts another
            return
        now = trio.current_time()
        for timer in running:
            if timer.deadline <= now:
                timer.expire()
