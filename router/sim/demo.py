"""The real daemon in front of a small simulated fleet, with sample chats to watch."""

import random
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import cycle

import msgspec
import structlog
import trio

from actors.runtime.replies import NoAnswer, ask
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.supervision import RestartChild
from router.daemon import Daemon, serve
from router.http.client import HttpClient, HttpError
from router.http.wire import JSON
from router.sim.fleet import open_fleet
from router.sim.settings import EngineSettings
from router.sim.tokenizer import OUTPUT_TEXT
from router.storage.state_folder import OFF
from router.tree import Core

MODEL = "demo"
FIRST_DRILL_SECS = 20.0
DRILL_INTERVAL_SECS = 60.0

_ENGINE_SPEEDS = (1.0, 1.0, 1.0, 0.5)
_USERS = 8
_SHOPS = ("bicycle", "camera", "garden", "music", "book", "kitchen")
_TOPICS = ("returns", "delivery", "repairs", "sizes", "payment", "warranties", "opening hours")
_SAMPLE_QUESTION = (
    "A router sends each request to one of several engines. Each engine keeps the prompts that "
    "it has read lately in its KV cache, and reads them again at almost no cost. Which engine "
    "should get this question when I ask it a second time?"
)

log = structlog.get_logger()


async def run_demo(
    config: Config, *, task_status: trio.TaskStatus[Daemon] = trio.TASK_STATUS_IGNORED
) -> None:
    """Run until cancelled. The simulated workers replace any in `config`."""
    engine = partial(
        EngineSettings, model=MODEL, block_size=16, kv_capacity_tokens=65536, tokens_per_chunk=4
    )
    engines = [engine(speed=speed) for speed in _ENGINE_SPEEDS]
    async with open_demo(config, engines) as (daemon, client), trio.open_nursery() as nursery:
        print(_welcome(daemon, len(engines)), flush=True)
        task_status.started(daemon)
        key = {"authorization": f"Bearer {config.api_key}"} if config.api_key else {}
        for _ in range(_USERS):
            nursery.start_soon(_keep_chatting, client, daemon.url, JSON | key)
        await _run_drills(daemon.core)


@asynccontextmanager
async def open_demo(
    config: Config, engines: list[EngineSettings]
) -> AsyncIterator[tuple[Daemon, HttpClient]]:
    """A daemon that is ready to route to these engines, and a client for it."""
    async with open_fleet(engines) as workers, trio.open_nursery() as nursery:
        specs = tuple(worker.spec for worker in workers)
        config = msgspec.structs.replace(
            config, workers=specs, worker_urls=(), min_initial_workers=len(specs), state_dir=OFF
        )
        daemon: Daemon = await nursery.start(serve, config)
        client = HttpClient(Published(config))
        nursery.start_soon(client.run)
        await _await_readiness(client, daemon.url)
        yield daemon, client
        nursery.cancel_scope.cancel()


async def _await_readiness(client: HttpClient, url: str) -> None:
    with trio.move_on_after(10), suppress(HttpError):
        while (await client.fetch("GET", f"{url}/readiness", timeout=5)).status != 200:
            await trio.sleep(0.05)


def _welcome(daemon: Daemon, engines: int) -> str:
    body = {"model": MODEL, "messages": [{"role": "user", "content": _SAMPLE_QUESTION}]}
    return f"""
warmroute is routing sample chats to {engines} simulated engines.

  Gateway    {daemon.url}
  Dashboard  {daemon.dashboard_url}

Run this twice. The second time, x-warmroute-cached-tokens shows what the engine already holds:

  curl -i {daemon.url}/v1/chat/completions -H 'content-type: application/json' \\
    -d {shlex.quote(msgspec.json.encode(body).decode())}

About once a minute a feed's subscriber is crashed on purpose, to show it recover.
The dashboard keeps each crash, with its traceback, under Supervision.
Press Ctrl-C to stop.
"""


async def _keep_chatting(client: HttpClient, url: str, headers: dict[str, str]) -> None:
    while True:
        try:
            await _chat(client, f"{url}/v1/chat/completions", headers)
        except HttpError as error:
            log.warning("a sample chat failed", error=str(error))
            await trio.sleep(5)


async def _chat(client: HttpClient, url: str, headers: dict[str, str]) -> None:
    shop = random.choice(_SHOPS)
    rules = (f"Rule {n} of the {shop} shop: be exact about {_TOPICS[n % 7]}." for n in range(120))
    messages = [{"role": "system", "content": " ".join(rules)}]
    for _ in range(random.randint(3, 8)):
        await trio.sleep(random.uniform(0.2, 3))
        details = f"This is about order {random.randrange(10**6)}. " * random.randint(5, 80)
        messages.append({"role": "user", "content": f"{details}Explain {random.choice(_TOPICS)}."})
        length = random.randint(40, 240)
        body = {"model": MODEL, "messages": messages, "max_tokens": length, "stream": True}
        encoded = msgspec.json.encode(body | {"stream_options": {"include_usage": True}})
        await client.fetch("POST", url, body=encoded, headers=headers, timeout=60)
        messages.append({"role": "assistant", "content": OUTPUT_TEXT * length})


async def _run_drills(core: Core) -> None:
    await trio.sleep(FIRST_DRILL_SECS)
    for worker_id in cycle(list(core.fleet.value.workers)):
        with suppress(NoAnswer):
            await ask(core.supervisor, partial(RestartChild, f"subscriber:{worker_id}", "drill"))
        await trio.sleep(DRILL_INTERVAL_SECS)
