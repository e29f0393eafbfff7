"""Drives one scheduler on trio's clock, real or mock. It uses no socket."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import trio

from router.sim.kv_events import KvEvent
from router.sim.scheduler import Job, Scheduler
from router.sim.settings import EngineSettings

_LOOK_UP_SECS = 0.02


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
        self._link_free_at = 0.0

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

    async def copy_from_peer(self, job: Job, ask: Callable[[list[int]], Awaitable[int]]) -> None:
        """Before `generating`. `ask` is the peer's `copy_to_peer`."""
        held = self.scheduler.blocks_held(job)
        if copied := await ask(job.keys[held:]):
            job.copied = held + copied

    async def copy_to_peer(self, keys: list[int]) -> int:
        """How many leading blocks it has sent. Copies take turns on its link, and use no GPU."""
        host, settings = self.scheduler.host, self.scheduler.settings
        if not (host.capacity and settings.p2p_tokens_per_sec):
            return 0
        await trio.sleep(_LOOK_UP_SECS)
        blocks = len(host.match(keys))
        secs = blocks * settings.block_size / settings.p2p_tokens_per_sec
        self._link_free_at = max(self._link_free_at, trio.current_time()) + secs
        await trio.sleep_until(self._link_free_at)
        return blocks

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
