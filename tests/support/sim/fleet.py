"""Simulated workers that a test can stop and start again."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio
from msgspec.structs import replace

from router.sim.fleet import SimWorker
from tests.support.sim.engine import RiggedEngine
from tests.support.sim.grpc_engine import GrpcEngine


class StoppableTask:
    """A task that reports when it is ready, and can be stopped and started again."""

    def __init__(self, nursery: trio.Nursery, run: Callable[..., Awaitable[object]]) -> None:
        self._nursery = nursery
        self._run = run
        self._scope = trio.CancelScope()
        self._stopped = trio.Event()
        self._stopped.set()

    async def start(self) -> Any:
        return await self._nursery.start(self._run_until_stopped)

    async def stop(self) -> None:
        """Abruptly, as a kill would. Its ports are free on return."""
        self._scope.cancel()
        await self._stopped.wait()

    async def _run_until_stopped(self, task_status: trio.TaskStatus[Any]) -> None:
        self._stopped = trio.Event()
        try:
            with trio.CancelScope() as self._scope:
                await self._run(task_status=task_status)
        finally:
            self._stopped.set()


class RiggedWorker(SimWorker):
    """`server` and `bridge` come back on the ports that they had."""

    def __init__(self, nursery, settings, feed):
        kind = GrpcEngine if settings.grpc else RiggedEngine
        if settings.grpc and feed != "none":
            feed = "grpc"
        super().__init__(kind(replace(settings, events=feed != "none")), feed)
        self.server = StoppableTask(nursery, self.engine.serve)
        self.bridge = StoppableTask(nursery, self.run_bridge)

    async def start(self):
        await self.server.start()
        if self.feed == "bridge":
            await self.bridge.start()
