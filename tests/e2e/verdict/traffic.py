"""Clients that time their own requests, before a router on a simulated clock."""

import math
from itertools import count
from random import Random
from statistics import median
from typing import NamedTuple

import trio

from messages.config import Config
from tests.support.cluster import Cluster, start_worker

CHAT = "/v1/chat/completions"
DEFAULTS = Config()
ENGINE = {"speed": 0.2, "block_size": 64, "tokens_per_chunk": 8}  # 1,000 tokens in 0.2 s


class Seen(NamedTuple):
    ended: float
    waited: float  # until its first output, or until it gave up
    status: int | None  # None if it gave up
    cached_share: float = 0.0
    worker: str | None = None


async def start_fleet(nursery, feeds, engine=None, **config):
    workers = [await start_worker(nursery, feed, **ENGINE | (engine or {})) for feed in feeds]
    for name in ("health_check_interval_secs", "load_monitor_interval"):
        config.setdefault(name, getattr(DEFAULTS, name))
    cluster = Cluster(nursery, workers, state_dir="off", **config)
    await cluster.start_router()
    await cluster.settled()
    cluster.client.timeout = 3600
    return cluster


class Traffic:
    def __init__(self, cluster, nursery, seed):
        self.seen, self.verdicts = [], []
        self._cluster, self._nursery = cluster, nursery
        self.random, self._names = Random(seed), count()

    def text(self, tokens):
        return self.random.randbytes(2 * tokens).hex()

    async def ask(self, messages, patience=math.inf, stream=True, headers=None):
        client, began, waited = self._cluster.client, trio.current_time(), None
        body = client.chat_body(messages, stream, max_tokens=8)
        with trio.move_on_after(patience) as scope:
            async with client.open("POST", CHAT, body, headers) as reply:
                await reply.read(events=1 if stream else None)
                waited, scope.deadline = trio.current_time() - began, math.inf
                await reply.read()
        if waited is None:
            seen = Seen(trio.current_time(), patience, None)
        elif reply.status != 200:
            seen = Seen(trio.current_time(), waited, reply.status)
        else:
            cached = reply.cached_tokens / reply.usage["prompt_tokens"]
            seen = Seen(trio.current_time(), waited, 200, cached, reply.worker)
        self.seen.append(seen)
        return seen

    def arrivals(self, a_second, tokens=1000, **options):
        """Unrelated prompts, at random times. Gives the scope that ends them."""

        async def arrive():
            with scope:
                while True:
                    await trio.sleep(self.random.expovariate(a_second))
                    size = self.random.randint(tokens // 2, tokens * 3 // 2)
                    self._nursery.start_soon(lambda size=size: self.ask(self.text(size), **options))

        scope = trio.CancelScope()
        self._nursery.start_soon(arrive)
        return scope

    def agents(self, number, tokens, pause):
        """Each sends its whole chat again, a little longer each time."""

        async def agent():
            messages = [{"role": "user", "content": self.text(tokens)}]
            while True:
                await trio.sleep(self.random.uniform(0.5, 1.5) * pause)
                await self.ask(messages)
                messages += [{"role": role, "content": self.text(8)} for role in _TURN]

        for _ in range(number):
            self._nursery.start_soon(agent)

    async def watch(self, secs):
        """Gives the last verdict."""
        until = trio.current_time() + secs
        while trio.current_time() < until:
            await trio.sleep(2)
            self.verdicts.append((await self._cluster.admin.get("/status")).json)
        return self.verdicts[-1]

    def lately(self, secs=60):
        return [each for each in self.seen if each.ended > trio.current_time() - secs]

    def median_wait(self):
        return median(each.waited for each in self.lately())

    def changes(self):
        """How often the verdict has gone from well to not well, or back."""
        is_well = [each["headline"] == "All is well" for each in self.verdicts]
        return sum(a != b for a, b in zip([True, *is_well], is_well, strict=False))

    async def workers_needed(self):
        return (await self._cluster.admin.get("/queue")).json["pressure"]["sim"]["workers_needed"]


_TURN = ("assistant", "user")


def problems(verdict):
    return {each["cause"]: each for each in verdict["findings"] if each["level"] != "info"}
