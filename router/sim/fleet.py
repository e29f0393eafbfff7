"""Runs simulated engines, each with its feed."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Literal

import trio
from msgspec.structs import replace

from messages.config import WorkerSpec
from router.bridge import BridgeSettings, run_bridge
from router.sim.engine import SimEngine
from router.sim.settings import EngineSettings

Feed = Literal["bridge", "zmq", "none"]


class SimWorker:
    """An engine, and the way by which its KV events reach a router."""

    def __init__(self, engine: SimEngine, feed: Feed) -> None:
        self.engine = engine
        self.feed = feed
        self._bridge_port = 0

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

    async def run_bridge(self, task_status: trio.TaskStatus[None]) -> None:
        """Run again, it keeps its port."""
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
        workers = []
        for settings in engines:
            engine = SimEngine(replace(settings, events=feed != "none"))
            workers.append(worker := SimWorker(engine, feed))
            await nursery.start(engine.serve)
            if feed == "bridge":
                await nursery.start(worker.run_bridge)
        yield workers
        nursery.cancel_scope.cancel()
