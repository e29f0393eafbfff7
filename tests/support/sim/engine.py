"""A simulated engine that remembers what it was asked, and that a test can make misbehave."""

import re
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

import trio
from msgspec import Struct
from msgspec.structs import replace

from router.sim.dialects import ChatDialect, Json
from router.sim.engine import ODD_BODY, EngineError, SimEngine, invalid, parse_body
from router.sim.scheduler import Job
from router.sim.settings import EngineSettings
from router.sim.tokenizer import unpack
from tests.support.sim.vision import Images, features_of

REMEMBERED = 1000
_WAKE_POLL_SECS = 0.05
_HEALTH_ROUTES = ("/health", "/health_generate", "/ready")


class RiggedSettings(EngineSettings, frozen=True, kw_only=True):
    grpc: bool = False  # serve gRPC, and KV events over it, in place of HTTP
    image_tokens: int = 0  # makes it a vision model that renders chats, with this many an image
    first_rank: int = 0  # its server holds the ranks from this one on, of a vLLM group
    group_ranks: int = 0  # the size of that group, if it spans servers
    rust: bool = False  # vLLM's Rust front end, or over gRPC SGLang's Rust servicer


class Fault(Struct, frozen=True, kw_only=True):
    """Spoils one inference request."""

    hold: trio.Event | None = None  # do nothing until this is set
    status: int | None = None  # answer with this error
    cut_after_tokens: int | None = None  # close the connection; 0: before any byte
    cut_after_bytes: int | None = None  # likewise, of a stream's body
    stall: tuple[int, trio.Event] | None = None  # after so many tokens, until this is set
    last_words: bytes = b""  # sent just before that cut, which is then a proper end


class Received(Struct):
    """One inference request."""

    path: str
    headers: dict[str, str]
    body: Json
    rank: int = 0
    jobs: list[Job] = []  # empty if it was refused


class _Cut(Exception):
    """Leaves the response unfinished, which closes its connection."""


def _cut_after(exchange, size, last_words):
    send, end = exchange.send, exchange.end

    async def pass_on(whole, data=b""):
        nonlocal size
        if (size := size - len(data)) >= 0:
            return await whole(data)
        await (end if last_words else send)(data[:size] + last_words)
        raise _Cut

    exchange.send, exchange.end = partial(pass_on, send), partial(pass_on, end)


_serving = ContextVar("serving")  # the task's `Received` and `Fault`


class RiggedEngine(SimEngine):
    def __init__(self, settings):
        super().__init__(settings)
        self.received = deque(maxlen=REMEMBERED)
        self.rendered = deque(maxlen=REMEMBERED)
        self.faults = deque()  # each inference request takes the first
        self.healthy = True  # False makes health probes answer 503
        self.asleep = False  # as vLLM after POST /sleep: healthy, but new requests wait
        self.frozen = False  # as if its core had stopped: whatever is newly asked of that waits

    async def serve(self, *, task_status=trio.TASK_STATUS_IGNORED):
        self.asleep = False
        await super().serve(task_status=task_status)

    async def _core_answers(self):
        while self.asleep or self.frozen:
            await trio.sleep(_WAKE_POLL_SECS)

    async def _take_fault(self, received):
        """Note the request, and wait for as long as it is held up."""
        self.received.append(received)
        fault = self.faults.popleft() if self.faults else Fault()
        if fault.hold is not None:
            await fault.hold.wait()
        await self._core_answers()
        return fault

    async def _handle(self, exchange):
        if (self.settings.framework, exchange.path) == ("sglang", "/health"):
            await self._core_answers()
        await super()._handle(exchange)

    def _manage(self, method, path, body):
        if path in _HEALTH_ROUTES and not self.healthy:
            raise EngineError(503, "The engine is unhealthy.")
        if path == "/v1/chat/completions/render" and self.settings.image_tokens:
            self.rendered.append(chat := parse_body(body))
            job = self._read(ChatDialect, chat, "").jobs[0]
            return {"token_ids": unpack(job.tokens), "features": features_of(job)}
        answer, first = super()._manage(method, path, body), self.settings.first_rank
        if path == "/kv_event_sources":
            return {str(int(rank) + first): source for rank, source in answer.items()}
        if path == "/version" and self.settings.rust:
            return answer | {"rust_frontend_version": answer["version"]}
        if (self.settings.framework, path) == ("vllm", "/metrics"):
            answer = re.sub(r'(?<=engine=")\d+', lambda rank: str(int(rank[0]) + first), answer)
            awake = float(not self.asleep)
            answer += f'vllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {awake}\n'
        return answer

    def _read(self, dialect, body, request_id):
        if dialect is not ChatDialect or not self.settings.image_tokens:
            return super()._read(dialect, body, request_id)
        try:
            images = Images(body, self.settings.image_tokens)
            request = super()._read(dialect, images.chat, request_id)
            for job in request.jobs:
                images.locate(job)
        except ODD_BODY as error:
            raise invalid(error) from None
        return request

    async def _infer(self, exchange, dialect, body):
        received = Received(exchange.path, exchange.headers, body)
        fault = await self._take_fault(received)
        if fault.status:
            raise EngineError(fault.status, "An injected fault.")
        if fault.cut_after_tokens != 0:
            _serving.set((received, fault))
            if fault.cut_after_bytes is not None:
                _cut_after(exchange, fault.cut_after_bytes, fault.last_words)
            with suppress(_Cut):
                await super()._infer(exchange, dialect, body)

    def _rank_for(self, exchange, body):
        received, _ = _serving.get()
        if self.settings.rust and (named := exchange.headers.get("x-data-parallel-rank")):
            received.rank = int(named) - self.settings.first_rank
            if not 0 <= received.rank < len(self.ranks):
                problem = f"data parallel rank {named} is not connected to this frontend"
                raise EngineError(400, problem)
        else:
            received.rank = super()._rank_for(exchange, body)
        return received.rank

    async def _generate(self, exchange, request, rank):
        received, _ = _serving.get()
        received.jobs = request.jobs
        await super()._generate(exchange, request, rank)

    async def _pass_on(self, exchange, request, rank, index, seen):
        _, fault = _serving.get()
        if (most := fault.cut_after_tokens) and request.streamed:
            job = request.jobs[index]
            if await rank.progress(job, seen) > most:  # a fast engine may even have finished
                request.jobs[index] = replace(job, generated=most)
                events, request.jobs[index] = request.delta(index, seen), job
                await exchange.send(events)
                raise _Cut
        generated = await super()._pass_on(exchange, request, rank, index, seen)
        if fault.cut_after_tokens and generated >= fault.cut_after_tokens:
            raise _Cut
        if fault.stall and generated >= fault.stall[0]:
            await fault.stall[1].wait()
        return generated
