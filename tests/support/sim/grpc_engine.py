"""A simulated engine's gRPC server: vLLM's `VllmEngine`, or SGLang's `SglangScheduler`."""

import hashlib
import json
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from typing import Any

import trio
from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import common_pb2

from actors.blockkeys import TOKEN_BYTES
from router.grpc.client.wire import Code
from router.grpc.services import NOT_SERVING, STANDARD_HEALTH, service_for
from router.sim.dialects import CompletionDialect, Dialect, Json
from router.sim.engine import ODD_BODY
from router.sim.handoff import TransferFailed
from router.sim.kv_events import AllCleared, BlocksRemoved, BlocksStored, KvEvent
from router.sim.settings import EngineSettings
from router.sim.tokenizer import OUTPUT_TOKEN, unpack
from tests.support.sim import grpc_tokenizer
from tests.support.sim.engine import REMEMBERED, Fault, Received, RiggedEngine
from tests.support.sim.grpc_reports import report
from tests.support.sim.grpc_server import Abort, ServerCall, serve_grpc

_CODES = {400: Code.INVALID_ARGUMENT, 429: Code.RESOURCE_EXHAUSTED, 503: Code.UNAVAILABLE}
_SERVING = b"\x08\x01"
_CHUNK_BYTES = 1024
_BATCHES_BEHIND = 10_000


class GrpcEngine(RiggedEngine):
    """It looks for no stop string, and gives its events live only, as the Python servers do."""

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.says = deque[str]()  # each request takes the first, in place of " sim sim ..."
        self.generates = True  # as it tells; else it embeds
        self.aborted = deque[bytes](maxlen=REMEMBERED)  # the requests of Abort, for tests
        self.model_defaults: Json = {}
        self.flags: Json = {}  # further ones of SGLang's
        self.reasoning_parser = ""
        self.has_statistics = True  # else vLLM lists only its first rank's load
        self.serving = True  # else it is warming up
        self.context_tokens: int | None = None  # the model's limit, if the cache has room for more
        self.archive = grpc_tokenizer.archive()
        self._service = service_for(settings.framework)
        self._messages = self._service.messages
        self._sglang = settings.framework == "sglang"
        self._turns = count()
        self._subscribers: list[trio.MemorySendChannel[bytes]] = []

    @property
    def url(self) -> str:
        return f"grpc://127.0.0.1:{self.settings.port}"

    def lose_events(self) -> None:
        """A fault: its subscribers are told of a gap."""
        while self._subscribers:
            self._subscribers.pop().close()

    async def warm_up(self) -> None:
        """Prompts of its own, and then a flush, as both servicers do before they serve."""
        for rank in self.ranks:
            body = {"prompt": [7] * 4 * self.settings.block_size, "max_tokens": 1}
            [job] = CompletionDialect(body, self.settings.model, None, "warm-up").jobs
            with rank.generating(job):
                await rank.progress(job, 0)
            rank.reset_cache()

    def _publisher(self, rank: int) -> Callable[[list[KvEvent]], None] | None:
        return partial(self._publish, rank, iter(range(2**63))) if self.settings.events else None

    async def _listen(self, listeners: list[trio.SocketListener]) -> None:
        await serve_grpc(self._answer, listeners)

    async def _answer(self, call: ServerCall) -> None:
        service, _, method = call.method[1:].partition("/")
        if (key := self.settings.api_key) and call.headers.get("authorization") != f"Bearer {key}":
            raise Abort(Code.UNAUTHENTICATED, "Unauthorized")
        match method if service == self._service.name else None:
            case None if call.method == STANDARD_HEALTH and self.healthy:
                await call.send(_SERVING if self.serving else NOT_SERVING)
            case "Generate" | "Embed":
                await self._run(call, method)
            case "Abort":  # the call's cancellation follows, and does the work
                self.aborted.append(call.request)
                await call.send(b"")
            case "GetTokenizer":
                await self._send_archive(call)
            case "SubscribeKvEvents" if self.settings.events:
                await self._send_events(call)
            case "HealthCheck" | "GetModelInfo" | "GetServerInfo" | "GetLoads":
                if self._sglang and method == "HealthCheck":
                    await self._core_answers()
                await call.send(self._encoded(f"{method}Response", **report(self, method)))
            case _:
                raise Abort(Code.UNIMPLEMENTED, "Method not found!")

    def _encoded(self, kind: str, **fields: Any) -> bytes:
        return bytes(getattr(self._messages, kind)(**fields).SerializeToString())

    async def _send_archive(self, call: ServerCall) -> None:
        archive, chunk = self.archive, common_pb2.GetTokenizerChunk
        for start in range(0, len(archive), _CHUNK_BYTES):
            await call.send(chunk(data=archive[start : start + _CHUNK_BYTES]).SerializeToString())
        await call.send(chunk(sha256=hashlib.sha256(archive).hexdigest()).SerializeToString())

    async def _send_events(self, call: ServerCall) -> None:
        publish, batches = trio.open_memory_channel[bytes](_BATCHES_BEHIND)
        self._subscribers.append(publish)
        try:
            call.accept()
            async for batch in batches:
                await call.send(batch)
        finally:
            self._subscribers = [each for each in self._subscribers if each is not publish]
        raise Abort(Code.DATA_LOSS, "events were lost")

    def _publish(self, rank: int, numbers: Any, events: list[KvEvent]) -> None:
        spares = [each.keys[: each.repeated] for each in events if isinstance(each, BlocksStored)]
        events = [*events, *map(BlocksRemoved, filter(None, spares))]
        batch = common_pb2.KvEventBatch(
            sequence_number=next(numbers),
            timestamp=time.time(),
            dp_rank=rank + self.settings.first_rank,
            events=list(filter(None, map(self._on_the_wire, events))),
        )
        try:
            for subscriber in self._subscribers:
                subscriber.send_nowait(batch.SerializeToString())
        except trio.WouldBlock:
            self.lose_events()

    def _on_the_wire(self, event: KvEvent) -> Json | None:
        if isinstance(event, AllCleared):
            return {"cleared": {}}
        if isinstance(event, BlocksRemoved):
            return {"removed": {"block_hashes": [key - 2**63 for key in event.keys]}}
        if not isinstance(event, BlocksStored):
            return None
        # A hybrid model's sparse group, which comes first, is not relayed.
        group = {} if self._sglang else {"group_idx": int(self.settings.layers != "dense")}
        size = self.settings.block_size
        step = size * TOKEN_BYTES
        blocks = [
            {
                "block_hash": key - 2**63,
                "token_ids": unpack(event.tokens[n * step : (n + 1) * step]),
                "block_size": size,
            }
            for n, key in enumerate(event.keys)
        ]
        parent = None if event.parent is None else event.parent - 2**63
        return {"stored": {"blocks": blocks, "parent_block_hash": parent, "medium": "GPU", **group}}

    async def _run(self, call: ServerCall, method: str) -> None:
        asked = getattr(self._messages, f"{method}Request").FromString(call.request)
        seen = MessageToDict(asked, preserving_proto_field_name=True)
        number = self._rank_named(seen)
        fault = await self._take_fault(received := Received(method, call.headers, seen))
        if fault.status:
            raise Abort(_CODES.get(fault.status, Code.INTERNAL), "An injected fault.")
        if fault.cut_after_tokens == 0:
            raise Abort(None)
        said = self._said() if method == "Generate" and self.says else None
        body: Json = self._as_body(seen, said) if method == "Generate" else {"max_tokens": 1}
        body["prompt"] = asked.tokenized.input_ids[:]
        rank = self.ranks[number]
        async with AsyncExitStack() as running:
            try:
                request = CompletionDialect(body, self.settings.model, None, asked.request_id)
                added = await running.enter_async_context(self._handoffs.leg(request, number))
                for job in request.jobs:
                    running.enter_context(rank.generating(job))
            except TransferFailed as error:
                raise Abort(Code.INTERNAL, str(error)) from None
            except ODD_BODY as error:
                raise Abort(Code.INVALID_ARGUMENT, str(error)) from None
            received.rank, received.jobs = number, request.jobs
            if method == "Embed":
                await rank.progress(job := request.jobs[0], 0)
                vector = [token / 256 for token in body["prompt"][:8]]
                counted = {"prompt_tokens": job.prompt_tokens}
                replies = [self._encoded("EmbedResponse", embedding=vector, **counted)]
            else:
                handed_over = added.get("kv_transfer_params")
                ending = {"kv_transfer_params_json": json.dumps(handed_over)} if handed_over else {}
                replies = await self._generate_tokens(call, request, number, said, fault, ending)
        for reply in replies:  # a hand-off is ready by now
            await call.send(reply)

    def _rank_named(self, seen: Json) -> int:
        ranks, named = len(self.ranks), seen.get("data_parallel_rank")
        if self._sglang and not self.settings.rust:  # this servicer drops the field
            is_prefill = self.settings.role == "prefill"
            room = seen.get("disaggregated_params", {}).get("bootstrap_room", 0)
            named = room % ranks if is_prefill else None
        if named is None:
            return next(self._turns) % ranks
        if named >= ranks:
            problem = f"data_parallel_rank {named} is out of range [0, {ranks})."
            raise Abort(Code.INVALID_ARGUMENT, problem)
        return named

    def _said(self) -> list[int]:
        tokens = grpc_tokenizer.tokenizer().encode(self.says.popleft()).ids
        return [*tokens, grpc_tokenizer.EOS_TOKEN]

    def _as_body(self, seen: Json, said: list[int] | None) -> Json:
        """The completion that it stands for."""
        sampling = seen.get("sampling_params", {})
        limit = sampling.get("max_new_tokens" if self._sglang else "max_tokens")
        body: Json = {"n": sampling.get("n"), "stream": seen.get("stream")}
        body["max_tokens"] = min(limit or len(said), len(said)) if said else limit
        body["kv_transfer_params"] = json.loads(seen.get("kv_transfer_params_json", "null"))
        if self._sglang:
            wanted = seen.get("return_logprob")
            body["logprobs"] = seen.get("top_logprobs_num", 0) if wanted else None
            return {**body, **seen.get("disaggregated_params", {})}
        return body | {"logprobs": sampling.get("logprobs")}

    async def _generate_tokens(
        self,
        call: ServerCall,
        request: Dialect,
        rank: int,
        said: list[int] | None,
        fault: Fault,
        ending: Json,
    ) -> list[bytes]:
        """Send the chunks, and return each choice's `complete`."""
        completes = []
        for index, job in enumerate(request.jobs):
            output = (said or unpack(OUTPUT_TOKEN) * job.max_tokens)[: job.max_tokens]
            for at in range(job.max_tokens) if request.streamed else [job.max_tokens - 1]:
                await self.ranks[rank].progress(job, at)
                tokens = output[at : at + 1] if request.streamed else output
                fields: Json = {
                    "prompt_tokens": job.prompt_tokens,
                    "cached_tokens": job.cached_tokens,
                    "completion_tokens": at + 1 if self._sglang else len(tokens),
                    "index": 0 if self._sglang and not request.streamed else index,
                    "output_logprobs": _logprobs(tokens, request.body["logprobs"]),
                }
                if request.streamed:
                    chunk = fields | {"token_ids": tokens}
                    await call.send(self._encoded("GenerateResponse", chunk=chunk))
                if fault.cut_after_tokens and at + 1 >= fault.cut_after_tokens:
                    raise Abort(None)
            reason = "stop" if output[-1] == grpc_tokenizer.EOS_TOKEN else "length"
            fields |= {"output_ids": output if self._sglang else tokens, "finish_reason": reason}
            completes.append(self._encoded("GenerateResponse", complete=fields | ending))
        return completes


def _logprobs(tokens: list[int], alternatives: int | None) -> Json | None:
    if alternatives is None:
        return None
    values = [-0.5 * (place + 1) for place in range(alternatives)]
    tops = [
        {"values": values, "token_ids": [token, *range(97, 96 + len(values))]} for token in tokens
    ]
    chosen = {"token_ids": tokens, "token_logprobs": [-0.5] * len(tokens)}
    return chosen | {"top_logprobs": tops if alternatives else []}
