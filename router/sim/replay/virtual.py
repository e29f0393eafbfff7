"""Replays in virtual time: the daemon's own actors, with simulated engines and no socket."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random

import numpy as np
import trio
from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from actors.attempt import Attempt
from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES, chain, root_key
from actors.runtime.mailbox import Mailbox
from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from messages.fleet import ModelPools, Worker
from messages.inboxes import SubscriberInbox
from messages.recording import TOKENS_PER_ID
from messages.routing import Booking, Prompt, Refusal, Request, Usage
from router.sim.replay.agents import ClosedLoop, Patience, Send
from router.sim.replay.results import Record, Result
from router.sim.replay.trace import TraceRow, arrivals
from router.sim.replay.virtual_engine import VirtualEngine
from router.sim.scheduler import Job
from router.sim.settings import EngineSettings
from router.tree import Core, Run

_START_SECS = 5.0  # for the workers to be discovered
_HOP_SECS = 0.0005  # between the router and an engine
# Each request keeps its own slightly different time, so that those of one instant keep their order.
_SKEW_SECS = 1e-9
_HEAD_TOKENS = 256
_LONGEST_WARM_UP_SECS = 3600.0
_LONGEST_PAUSE_SECS = 7200.0  # an idle fleet is still probed, which takes real time

# Makes a client, from the name of its key, if it has one, and whether it asks for streams.
Clients = Callable[[str, bool], Send]


class _SimulatedCore(Core):
    def __init__(self, config: Config, engines: list[EngineSettings], seed: int) -> None:
        self.engines = {
            f"http://engine-{n}": VirtualEngine(each) for n, each in enumerate(engines, 1)
        }
        workers = tuple(
            WorkerSpec(
                url=url,
                kv_events="ws://feed" if engine.settings.events else "off",
                kv_p2p="tcp://p2p:5710" if engine.settings.p2p_tokens_per_sec else None,
            )
            for url, engine in self.engines.items()
        )
        config = replace(config, workers=workers, worker_urls=())
        super().__init__(Published(config), lambda spec: self.engines[spec.url], seed=seed)

    def subscriber(self, worker: Worker, inbox: Mailbox[SubscriberInbox]) -> Run:
        return partial(self.engines[worker.url].feed, worker, self.fleet, self.registry)


def replay_virtual(
    rows: list[TraceRow],
    config: Config,
    engines: list[EngineSettings],
    record: Record,
    *,
    speedup: float = 1.0,
    streamed: bool = True,
    seed: int = 0,
) -> None:
    """Calls `record` once for each row. Engines without `events` are routed to as by text."""

    async def arrive(clients: Clients) -> None:
        send = clients("", streamed)

        async def one(row: TraceRow, at: float) -> None:
            record(await send(row, at, Patience(), ""))

        await _warm_up(rows, clients("", True), len(engines))
        start, previous, skipped = trio.current_time(), 0.0, 0.0
        async with trio.open_nursery() as requests:
            for number, (row, at) in enumerate(zip(rows, arrivals(rows, speedup), strict=True)):
                skipped += max(at - previous - _LONGEST_PAUSE_SECS, 0)
                previous = at
                await trio.sleep_until(start + (at - skipped) + (number + 1) * _SKEW_SECS)
                requests.start_soon(one, row, at)

    simulate(arrive, config, engines, seed)


async def _warm_up(rows: list[TraceRow], send: Send, workers: int) -> None:
    """Sends what was cached before the trace began, so that the router knows where it is too.

    What is needed first goes last, and so is the last to be evicted.
    """
    earlier = [row for row in rows if row.warm_tokens]
    until = Patience(trio.current_time() + _LONGEST_WARM_UP_SECS)

    async def keep_sending() -> None:
        while earlier and trio.current_time() < until.whole:
            row = earlier.pop()
            prefix = TraceRow(0, row.warm_tokens, 1, row.hash_ids, row.tokens_per_id)
            await send(prefix, 0, until, "")

    async with trio.open_nursery() as senders:
        for _ in range(min(workers, len(earlier))):
            senders.start_soon(keep_sending)


def replay_agents(
    loop: ClosedLoop,
    config: Config,
    engines: list[EngineSettings],
    record: Record,
    *,
    streamed: bool = True,
) -> None:
    """Calls `record` once for each turn that was sent."""
    simulate(lambda clients: loop.run(clients("", streamed), record), config, engines, loop.seed)


def simulate(
    drive: Callable[[Clients], Awaitable[None]],
    config: Config,
    engines: list[EngineSettings],
    seed: int,
) -> None:
    """Runs the fleet for as long as `drive` sends it requests."""

    async def run() -> None:
        core = _SimulatedCore(config, engines, seed)
        async with trio.open_nursery() as services:
            services.start_soon(core.run)
            for engine in core.engines.values():
                services.start_soon(engine.rank.run)
            await trio.sleep_until(_START_SECS + len(engines) / 100)
            numbers = count()
            await drive(lambda key, streamed: _Gateway(core, numbers, key, streamed).send)
            services.cancel_scope.cancel()

    with _repeatable_scheduling(seed):
        trio.run(run, clock=_JumpingClock())


class _JumpingClock(trio.abc.Clock):
    """Jumps to the next deadline when no task can run.

    Trio's `MockClock` first waits a turn of the loop for sockets and threads, and there are none.
    """

    _now = 0.0

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        self._now = max(self._now, deadline)
        return 0.0


@contextmanager
def _repeatable_scheduling(seed: int) -> Iterator[None]:
    """Trio runs the tasks of one instant in a random order, which can change a decision.

    It has no public way to seed that. These are the two switches that it keeps for Hypothesis.
    """
    scheduler = vars(trio._core._run)
    scheduler.update(_ALLOW_DETERMINISTIC_SCHEDULING=True, _r=Random(seed))
    try:
        yield
    finally:
        scheduler.update(_ALLOW_DETERMINISTIC_SCHEDULING=False, _r=Random())


@dataclass
class _Passage:
    """How far one request has got."""

    job: Job
    keys: dict[int, list[int]]  # of its prompt, by block size
    hop_secs: float
    scope: trio.CancelScope
    ends_by: float  # once it has begun
    worker: str = ""
    queued_secs: float = math.inf
    first_token_at: float = math.inf


class _Gateway:
    """Takes a request to the selector and then to an engine, as the real one does over HTTP."""

    def __init__(
        self, core: _SimulatedCore, numbers: Iterator[int], key: str, streamed: bool
    ) -> None:
        engines = [engine.settings for engine in core.engines.values()]
        self._core = core
        self._key = key
        priorities = {each.name: each.priority for each in core.config.value.keys}
        self._priority = priorities.get(key) or 0
        self._model = engines[0].model
        # Blocks as coarse as the trace's own ask for a quick run, so the router's are as coarse.
        coarse = all(engine.block_size >= TOKENS_PER_ID for engine in engines)
        self._rough_tokens = TOKENS_PER_ID if coarse else ROUGH_BLOCK_BYTES // TOKEN_BYTES
        self._streamed = streamed
        self._numbers = numbers

    async def send(self, row: TraceRow, at: float, until: Patience, session: str) -> Result:
        began = trio.current_time()
        job = Job(_stand_in_tokens(row), row.max_tokens, salt=self._key or None)
        job.known_hit = row.known_hit
        pools = self._core.fleet.value.models[self._model]
        prompt, keys = _prompt(row, job, pools, self._rough_tokens)
        request = Request(
            id=str(number := next(self._numbers)),
            model=self._model,
            prompt=prompt,
            tenant=self._key,
            strict_priority=self._priority,
            streamed=self._streamed,
            expected_output_tokens=row.max_tokens,
            takes_hint=pools.has_p2p,
        )
        run = trio.move_on_at(min(until))
        passage = _Passage(job, keys, _HOP_SECS + number * _SKEW_SECS, run, until.whole)
        error: str | None = None
        with run, self._core.attempt() as attempt:
            booking = await attempt.select(request)
            if isinstance(booking, Refusal):
                error = booking.code
            else:
                error = await self._generate(attempt, booking, passage)
        total = trio.current_time() - began
        if error:
            return Result(at, row.input_length, total, total, error=error, queued_secs=total)
        return Result(
            at=at,
            prompt_tokens=row.input_length,
            first_token_secs=min(passage.first_token_at - began, total),
            total_secs=total,
            cached_tokens=job.cached_tokens,
            worker=passage.worker,
            queued_secs=min(passage.queued_secs, total),
            unfinished=run.cancelled_caught,
        )

    async def _generate(self, attempt: Attempt, booking: Booking, passage: _Passage) -> str | None:
        """Run the job on the booked engine. Returns why not, if it cannot be run."""
        engines, url, job = self._core.engines, booking.worker.url, passage.job
        passage.queued_secs, passage.worker = booking.queued_secs, url.removeprefix("http://")
        rank, every = engines[url].rank, booking.progress_every
        job.keys = passage.keys.get(rank.scheduler.settings.block_size, []).copy()
        job.streamed = self._streamed and every > 0
        await trio.sleep(passage.hop_secs + rank.scheduler.settings.costs.overhead_secs)
        try:
            rank.scheduler.check(job)
        except ValueError:
            attempt.finish("declined")
            return "longer than the engine's KV cache"
        if booking.hint:
            await rank.copy_from_peer(job, engines[booking.hint.url].rank.copy_to_peer)
        with rank.generating(job):
            if self._streamed:
                await rank.progress(job, 0)
                await trio.sleep(passage.hop_secs)
                attempt.first_token()
                passage.first_token_at = trio.current_time()
                passage.scope.deadline = passage.ends_by
            if job.streamed:
                for seen in range(every, job.max_tokens, every):
                    attempt.progress(await rank.progress(job, seen - 1))
            await rank.progress(job, job.max_tokens - 1)
        await trio.sleep(passage.hop_secs)
        attempt.finish("ok", Usage(job.prompt_tokens, job.cached_tokens, job.generated))
        return None


def _stand_in_tokens(row: TraceRow) -> bytes:
    """Alike wherever the row's real tokens are alike, which is all that a cache can tell."""
    marks = np.frombuffer(b"".join([xxh3_64_digest(b"%d" % id_) for id_ in row.hash_ids]), "u8")
    size = min(row.tokens_per_id, row.input_length)
    by_id = marks.repeat(-(-size // 2)).view("u4").reshape(len(marks), -1)  # a mark is two tokens
    return by_id[:, :size].reshape(-1)[: row.input_length].tobytes()


def _prompt(
    row: TraceRow, job: Job, pools: ModelPools, rough_tokens: int
) -> tuple[Prompt, dict[int, list[int]]]:
    """What the gateway would make of it, without the threads that virtual time cannot wait for.

    Also gives all the keys, by block size.
    """
    sizes, tokens, root = set(pools.block_sizes), job.tokens, root_key(salt=job.salt)
    wanted = sizes | {rough_tokens} if pools.indexer else sizes
    keys = {size: chain(tokens, size * TOKEN_BYTES, root) for size in wanted}
    head = replace(row, input_length=min(row.input_length, _HEAD_TOKENS))
    prompt = Prompt(
        tokens=row.input_length,
        counted=bool(sizes),
        characters=0 if sizes else len(tokens),
        chains={size: keys[size] for size in sizes},
        rough=keys.get(rough_tokens, []),
        tokens_per_rough_block=rough_tokens,
        head=xxh3_64_intdigest(head.token_ids().tobytes()),
    )
    return prompt, keys
