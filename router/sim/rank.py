"""Drives one scheduler on trio's clock, real or mock. It uses no socket."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from router.sim.scheduler import Job, KvEvent, Scheduler
from router.sim.settings import EngineSettings


class SimRank:
    """With `run` started:

    with rank.generating(job):
        await rank.progress(job, 0)  # the first token
        await rank.progress(job, job.max_tokens - 1)  # the last
    """

    def __init__(
        self, settings: EngineSettings, publish: Callable[[list[KvEvent]], object] | None = None
    ) -> None:
        self.scheduler = Scheduler(settings)
        self._publish = publish
        self._alarm = trio.CancelScope()
        self._listeners: dict[Job, trio.Event] = {}

    async def run(self) -> None:
        while True:
            with trio.CancelScope(deadline=self.scheduler.wake_at) as self._alarm:
                await trio.sleep_forever()
            self.scheduler.advance(trio.current_time())
            self._hand_out()

    @contextmanager
    def generating(self, job: Job) -> Iterator[None]:
        """Leaving the block early aborts the job. Raises ValueError if it could never run."""
        self.scheduler.submit(job, trio.current_time())
        try:
            self._hand_out()
            yield
        finally:
            self._listeners.pop(job, None)
            if not job.finished:
                self.scheduler.abort(job, trio.current_time())
                self._hand_out()

    async def progress(self, job: Job, seen: int) -> int:
        """Wait until more than `seen` tokens are reported, and return how many."""
        while job.generated <= seen:
            self._listeners[job] = reported = trio.Event()
            await reported.wait()
        return job.generated

    def reset_cache(self) -> bool:
        cleared = self.scheduler.reset_cache()
        self._hand_out()
        return cleared

    def _hand_out(self) -> None:
        scheduler = self.scheduler
        if self._publish:
            for batch in scheduler.batches:
                self._publish(batch)
        for job in scheduler.progressed:
            if job in self._listeners:
                self._listeners.pop(job).set()
        scheduler.batches.clear()
        scheduler.progressed.clear()
        self._alarm.deadline = scheduler.wake_at
