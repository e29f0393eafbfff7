"""A place for one task to sleep until a deadline, at a fraction of a cancel scope's cost.

One task sweeps all deadlines, so a deadline may be moved freely, and is met a little late.
"""

import math

import trio
from trio.lowlevel import Abort, RunVar, Task

_SWEEP_SECS = 0.1


class Waiter:
    deadline = math.inf
    _task: Task | None = None

    async def wait(self) -> bool:
        """Sleep until `wake` is called. False means that the deadline came first."""
        if (sleepers := _sleepers.get(None)) is None:
            _sleepers.set(sleepers := set())
            trio.lowlevel.spawn_system_task(_sweep, sleepers)
        sleepers.add(self)
        self._task = trio.lowlevel.current_task()
        try:
            await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)
        finally:
            sleepers.discard(self)
        return trio.current_time() < self.deadline

    def wake(self) -> None:
        if task := self._task:
            self._task = None
            trio.lowlevel.reschedule(task)

    def _stop_waiting(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED


_sleepers: RunVar[set[Waiter] | None] = RunVar("sleepers")


async def _sweep(sleepers: set[Waiter]) -> None:
    while True:
        await trio.sleep(_SWEEP_SECS)
        if not sleepers:
            _sleepers.set(None)  # the next to wait starts another
            return
        now = trio.current_time()
        for waiter in sleepers:
            if waiter.deadline <= now:
                waiter.wake()
