"""A simulated engine's HTTP server, on loopback. It answers as vLLM or SGLang does."""

import secrets
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import msgspec
import trio
from cachetools import FIFOCache

from actors.runtime.snapshots import Published
from messages.config import Config
from router.http.server import Exchange, HttpServer
from router.http.wire import JSON
from router.sim.dialects import (
    GENERATING,
    ChatDialect,
    CompletionDialect,
    Dialect,
    GenerateDialect,
    Json,
    ResponsesDialect,
)
from router.sim.handoff import Handoffs, TransferFailed
from router.sim.kv_events import KvEvent
from router.sim.p2p import P2pTier, open_p2p_ports
from router.sim.pooling import POOLING
from router.sim.publisher import Publisher, open_publishers
from router.sim.rank import SimRank
from router.sim.reports import report
from router.sim.settings import EngineSettings
from router.sim.tokenizer import unpack

_SERVER_LIMITS = Config(client_keep_alive_secs=5)  # as the real engines
_STORED_RESPONSES = 1024
_RESPONSES = "/v1/responses/"
_TEXT = {"content-type": "text/plain; charset=utf-8"}
_EVENT_STREAM = {"content-type": "text/event-stream; charset=utf-8"}
_ERROR_TYPES = {400: "BadRequestError", 401: "AuthenticationError", 404: "NotFoundError"}
ODD_BODY = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


class EngineError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class SimEngine:
    """`await nursery.start(engine.serve)`. Served again, it keeps its ports and loses its cache."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.ranks: list[SimRank] = []
        self.publishers: list[Publisher] = []
        # By id: a response, and its conversation.
        self._stored = FIFOCache[str, tuple[Json, list[Json]]](_STORED_RESPONSES)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.settings.port}"

    @property
    def in_flight(self) -> int:
        return sum(map(_requests_on, self.ranks))

    async def serve(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        listeners = await trio.open_tcp_listeners(self.settings.port, host="127.0.0.1")
        with ExitStack() as stack:
            ports = {"port": stack.enter_context(listeners[0].socket).getsockname()[1]}
            side = []
            if self.settings.role == "prefill":
                side = await trio.open_tcp_listeners(self.settings.bootstrap_port, host="127.0.0.1")
                ports["bootstrap_port"] = stack.enter_context(side[0].socket).getsockname()[1]
            p2p_ports = []
            if self.settings.p2p_tokens_per_sec:
                opening = open_p2p_ports(self.settings.p2p_port, self.settings.ranks)
                p2p_ports = stack.enter_context(opening)
                ports["p2p_port"] = p2p_ports[0].socket.getsockname()[1]
            if self.settings.events:
                self.publishers = stack.enter_context(open_publishers(self.settings))
                first = self.publishers[0]
                ports |= {"events_port": first.port, "replay_port": first.replay_port}
            settings = self.settings = msgspec.structs.replace(self.settings, **ports)
            self.ranks = [SimRank(settings, self._publisher(n)) for n in range(settings.ranks)]
            self._stored.clear()
            self._started_at = time.time()
            self._handoffs = Handoffs(settings)
            self._p2p = P2pTier() if p2p_ports else None
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._handoffs.serve, side)
                if self._p2p:
                    nursery.start_soon(self._p2p.serve, self.ranks, p2p_ports)
                for rank in self.ranks:
                    nursery.start_soon(rank.run)
                for publisher in self.publishers:
                    nursery.start_soon(publisher.serve_replay)
                task_status.started()
                await self._listen(listeners)

    def _publisher(self, rank: int) -> Callable[[list[KvEvent]], None] | None:
        return self.publishers[rank].publish if self.settings.events else None

    async def _listen(self, listeners: list[trio.SocketListener]) -> None:
        await HttpServer(self._handle, Published(_SERVER_LIMITS)).serve(listeners)

    async def _handle(self, exchange: Exchange) -> None:
        body = await exchange.read_body()
        try:
            self._authorise(exchange)
            if exchange.method == "POST" and (dialect := self._dialect_for(exchange.path)):
                await self._infer(exchange, dialect, parse_body(body))
            else:
                await _respond(exchange, 200, self._manage(exchange.method, exchange.path, body))
        except EngineError as error:
            kind = _ERROR_TYPES.get(error.status, "InternalServerError")
            fields = {"message": str(error), "type": kind, "param": None, "code": error.status}
            flat = self.settings.framework == "sglang"
            reply = {"object": "error", **fields} if flat else {"error": fields}
            await _respond(exchange, error.status, reply)

    def _authorise(self, exchange: Exchange) -> None:
        key, path = self.settings.api_key, exchange.path
        if self.settings.framework == "vllm":
            guarded = path.startswith(("/v1", "/v2"))
        else:
            guarded = not path.startswith(("/health", "/ready", "/metrics"))
        if key and guarded and exchange.headers.get("authorization") != f"Bearer {key}":
            raise EngineError(401, "Unauthorized")

    def _dialect_for(self, path: str) -> type[Dialect] | None:
        if path == "/generate" and self.settings.framework == "sglang":
            return GenerateDialect
        return GENERATING.get(path) or POOLING.get(path)

    def _manage(self, method: str, path: str, body: bytes) -> Any:
        """Every route that runs no job."""
        match method, path:
            case "POST", "/tokenize" | "/v1/tokenize":
                tokens = self._tokenize(parse_body(body))
                limit = self.ranks[0].scheduler.max_context
                return {"count": len(tokens), "max_model_len": limit, "tokens": tokens}
            case "POST", "/v1/messages/count_tokens":
                counted = self._read(GENERATING["/v1/messages"], parse_body(body), "")
                return {"input_tokens": counted.jobs[0].prompt_tokens}
            case "POST", "/reset_prefix_cache" | "/flush_cache":
                cleared = [rank.reset_cache() for rank in self.ranks]
                return {"success": all(cleared)}
            case "GET", _ if path.startswith(_RESPONSES):
                return self._recall(path.removeprefix(_RESPONSES))[0]
            case "POST", _ if path.startswith(_RESPONSES) and path.endswith("/cancel"):
                response, _ = self._recall(path.removeprefix(_RESPONSES).removesuffix("/cancel"))
                response["status"] = "cancelled"
                return response
            case "GET", _:
                schedulers = [rank.scheduler for rank in self.ranks]
                found = report(path, self.settings, schedulers, self.publishers, self._started_at)
                if found is not None:
                    return found
        raise EngineError(404, "Not Found")

    def _tokenize(self, body: Json) -> list[int]:
        return unpack(
            self._read(ChatDialect if "messages" in body else CompletionDialect, body, "")
            .jobs[0]
            .tokens
        )

    def _recall(self, response_id: str) -> tuple[Json, list[Json]]:
        if response_id not in self._stored:
            raise EngineError(404, f"Response with id '{response_id}' not found.")
        return self._stored[response_id]

    def _store(self, request: ResponsesDialect) -> None:
        reply = {"role": "assistant", "content": request.text()}
        self._stored[request.id] = request.whole(), [*request.items(request.body), reply]

    def _read(self, dialect: type[Dialect], body: Json, request_id: str) -> Dialect:
        try:
            if dialect is ResponsesDialect and (previous := body.get("previous_response_id")):
                body = body | {"input": self._recall(previous)[1] + ResponsesDialect.items(body)}
            return dialect(
                body, self.settings.model, self._adapter(body), request_id, self.settings.framework
            )
        except ODD_BODY as error:
            raise invalid(error) from None

    def _adapter(self, body: Json) -> str | None:
        settings = self.settings
        name: str = body.get("model") or settings.model
        if settings.framework == "sglang":  # which serves its one model under any name
            name = body.get("lora_path") or name.partition(":")[2] or settings.model
        if name != settings.model and name not in settings.adapters:
            raise EngineError(404, f"The model `{name}` does not exist.")
        return None if name == settings.model else name

    def _rank_for(self, exchange: Exchange, body: Json) -> int:
        named = exchange.headers.get("x-data-parallel-rank")
        if self.settings.framework == "sglang" and (named is None or exchange.path == "/generate"):
            named = body.get("routed_dp_rank")
        try:
            rank = int(str(named))
        except ValueError:
            return self.ranks.index(min(self.ranks, key=_requests_on))
        if not 0 <= rank < len(self.ranks):
            raise EngineError(400, f"data_parallel_rank {rank} is out of range.")
        return rank

    async def _infer(self, exchange: Exchange, dialect: type[Dialect], body: Json) -> None:
        request_id = (
            exchange.headers.get("x-request-id") if dialect is not ResponsesDialect else None
        )
        request = self._read(dialect, body, request_id or secrets.token_hex(8))
        rank = self.ranks[number := self._rank_for(exchange, body)]
        async with AsyncExitStack() as running:
            try:
                added = await running.enter_async_context(self._handoffs.leg(request, number))
                if self._p2p:
                    await self._p2p.follow_hint(request, rank)
            except TransferFailed as error:
                raise EngineError(500, str(error)) from None
            except ODD_BODY as error:
                raise invalid(error) from None
            try:
                for job in request.jobs:
                    running.enter_context(rank.generating(job))
            except ValueError as error:
                raise EngineError(400, str(error)) from None
            await self._generate(exchange, request, rank)
        if isinstance(request, ResponsesDialect) and body.get("store") is not False:
            self._store(request)
        if request.streamed:
            await exchange.end(request.closing())
        else:
            await _respond(exchange, 200, request.whole() | added if added else request.whole())

    async def _generate(self, exchange: Exchange, request: Dialect, rank: SimRank) -> None:
        if request.streamed:
            exchange.start(200, _EVENT_STREAM)
            if self.settings.framework == "vllm":  # SGLang's head waits for the first token
                await exchange.send(b"")
        for index, job in enumerate(request.jobs):
            seen = 0
            while seen < job.max_tokens:
                seen = await self._pass_on(exchange, request, rank, index, seen)

    async def _pass_on(
        self, exchange: Exchange, request: Dialect, rank: SimRank, index: int, seen: int
    ) -> int:
        """Wait for more than `seen` tokens of one job, and return how many it has."""
        generated = await rank.progress(request.jobs[index], seen)
        if request.streamed:
            await exchange.send(request.delta(index, seen))
        return generated


def invalid(error: Exception) -> EngineError:
    problem = f"{error} is required" if isinstance(error, KeyError) else error
    return EngineError(400, f"Invalid request: {problem}")


def _requests_on(rank: SimRank) -> int:
    return rank.scheduler.running + len(rank.scheduler.waiting)


def parse_body(body: bytes) -> Json:
    try:
        return msgspec.json.decode(body, type=Json)
    except (ValueError, RecursionError) as error:
        raise EngineError(400, f"Invalid JSON body: {error}") from None


async def _respond(exchange: Exchange, status: int, reply: Any) -> None:
    if isinstance(reply, str):
        await exchange.respond(status, _TEXT, reply.encode())
    else:
        await exchange.respond(status, JSON, msgspec.json.encode(reply))
