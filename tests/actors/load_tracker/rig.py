"""A load tracker's state or actor, and the traffic that it hears of."""

from functools import partial
from itertools import count

import trio

from actors.load_tracker.state import WorkerState
from actors.probe import ProbeFailed
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import ask
from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from messages.fleet import Worker, WorkerFacts
from messages.load import (
    Activity,
    Ended,
    FeedStatus,
    InspectSelector,
    Prefill,
    RankLoad,
)
from messages.routing import BookedWork, Constraints, Prompt, Request
from router.tree import Core

PINNED = Request(
    id="r",
    model="m",
    prompt=Prompt(tokens=200, rough=[1, 2, 3]),
    streamed=True,
    constraints=Constraints(pinned_worker=1),
)


async def start(nursery, *engines):
    by_url = {f"http://w{n}": engine for n, engine in enumerate(engines)}
    core = Core(
        Published(Config(workers=tuple(WorkerSpec(url=u) for u in by_url))), lambda s: by_url[s.url]
    )
    nursery.start_soon(core.run, engines[0])
    await trio.sleep(1)
    return core


async def condition(core, after=0.01):
    await trio.sleep(after)
    return (await ask(core.selector, partial(InspectSelector, workers=True))).workers[1].load


CONFIG = Config()
LIVE = FeedStatus(state="live", block_size=16, heard_ranks=(0,))
_attempts = count(1)


def tracked(**spec):
    worker = Worker(
        id=1,
        incarnation=1,
        spec=WorkerSpec(url="http://a", **spec),
        origin="config",
        facts=WorkerFacts(block_size=16),
        tracker=Mailbox(1),
        subscriber=Mailbox(1),
    )
    return WorkerState(worker)


def book(at=0.0, work=0.3, predicted=0, rank=0, **fields):
    return BookedWork(
        attempt=next(_attempts),
        model="m",
        worker_id=1,
        rank=rank,
        at=at,
        prompt_tokens=1000,
        counted=True,
        uncached_tokens=1000 - predicted,
        work=work,
        streamed=True,
        holds_slot=True,
        feed_cached_tokens=predicted,
        **fields,
    )


def first_token(state, booked, at):
    state.observed(Activity(booked.at, [Prefill(booked, at, booked.work)]), CONFIG)


def finish(state, booked, at, outcome="ok", usage=None):
    state.observed(Activity(None, [], [Ended(booked, outcome, at, usage)]), CONFIG)


def serve(state, times, outcome="ok", usage=None, **booking):
    for _ in range(times):
        finish(state, book(**booking), 0.0, outcome, usage)


def cause(state, now=0.0):
    load = state.load(now)
    assert load.feed_trusted == (load.degraded is None)
    return load.degraded and load.degraded.cause


class Engine:
    def __init__(self, framework="vllm"):
        self.facts = WorkerFacts(models=("m",), framework=framework)
        self.fault = None
        self.frozen = False
        self.restarts = self.abandoned = self.discoveries = self.deep_checks = 0

    async def check_health(self, stalled=False):
        self.deep_checks += stalled
        if self.frozen:
            await trio.sleep(CONFIG.health_check_timeout_secs)
            raise ProbeFailed("timed out")
        if self.fault:
            raise self.fault

    async def discover(self):
        self.discoveries += 1
        await self.check_health()
        return self.facts

    async def read_load(self):
        await self.check_health()
        return (RankLoad(),)

    async def take_pulse(self, model):
        await trio.sleep(10)
        return "unknown"

    # It also stands for the gateway's connections to it.

    silence = None

    def silent_secs(self, worker):
        return self.silence

    def abandon(self, worker, reason):
        self.abandoned += 1
