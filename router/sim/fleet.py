"""Runs simulated engines, each with its feed, and stops and restarts any of them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Literal

import trio
from msgspec.structs import replace

from messages.config import WorkerSpec
from router.bridge import BridgeSettings, run_bridge
from router.sim.engine import SimEngine
from router.sim.settings import EngineSettings

Feed = Literal["bridge", "zmq", "none"]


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


class SimWorker:
    """An engine and its bridge. `server` and `bridge` come back on the ports that they had."""

    def __init__(
        self, nursery: trio.Nursery, settings: EngineSettings, feed: Feed, remember: int = 0
    ) -> None:
        self.feed: Feed | Literal["grpc"] = feed
        kind = SimEngine
        if settings.grpc:
            from router.sim.grpc_engine import GrpcEngine  # it needs an extra

            self.feed, kind = "none" if feed == "none" else "grpc", GrpcEngine
        self.engine = kind(replace(settings, events=feed != "none"), remember)
        self.server = StoppableTask(nursery, self.engine.serve)
        self.bridge = StoppableTask(nursery, self._run_bridge)
        self._bridge_port = 0

    async def start(self) -> None:
        await self.server.start()
        if self.feed == "bridge":
            await self.bridge.start()

    @property
    def url(self) -> str:
        return self.engine.url

    @property
    def events(self) -> str:
        return f"tcp://127.0.0.1:{self.engine.settings.events_port}"

    @property
    def replay(self) -> str:
        return f"tcp://127.0.0.1:{self.engine.settings.replay_port}"

    @property
    def spec(self) -> WorkerSpec:
        """How to tell a router about it."""
        settings = self.engine.settings
        spec = WorkerSpec(url=self.url, api_key=settings.api_key)
        if settings.framework == "vllm":  # which does not tell these itself
            spec = replace(
                spec,
                role=settings.role,
                kv_connector=settings.kv_connector,
                bootstrap_port=settings.bootstrap_port or None,
            )
        if settings.p2p_tokens_per_sec:
            spec = replace(spec, kv_p2p=f"tcp://127.0.0.1:{settings.p2p_port}")
        if self.feed == "bridge":
            return replace(spec, kv_events=f"ws://127.0.0.1:{self._bridge_port}")
        if self.feed == "zmq":
            return replace(spec, kv_events=self.events, kv_replay=self.replay)
        return spec

    async def _run_bridge(self, task_status: trio.TaskStatus[None]) -> None:
        settings = BridgeSettings(
            source=self.events,
            replay=self.replay,
            port=self._bridge_port,
            ranks=self.engine.settings.ranks,
        )
        async with trio.open_nursery() as nursery:
            self._bridge_port = await nursery.start(run_bridge, settings)
            task_status.started()


@asynccontextmanager
async def open_fleet(
    engines: Iterable[EngineSettings], feed: Feed = "bridge"
) -> AsyncIterator[list[SimWorker]]:
    async with trio.open_nursery() as nursery:
        workers = [SimWorker(nursery, settings, feed) for settings in engines]
        for worker in workers:
            await worker.start()
        yield workers
        nursery.cancel_scope.cancel()
