"""gRPC: the worker gets tokens and sends tokens, and the router writes the reply."""

import re
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import trio
from msgspec import UNSET

from messages.fleet import Worker
from messages.routing import Booking, Request
from router.grpc.client.channel import Channel
from router.grpc.replies.reply import Completions, Embeddings
from router.grpc.replies.text import Stops
from router.grpc.requests.tokenized import Tokenized
from router.grpc.services import service_for
from router.grpc.services.sampling import Generation, Sampling, sampling_in
from router.grpc.transport.receivers import EmbedReceiver, GenerateReceiver, Receiver
from router.grpc.transport.response import GrpcResponse
from router.http.client import HttpClient, HttpError
from router.http.wire import Headers

_COMPLETION_TOKENS = 16  # OpenAI's limit where a completion names none
_CALLS_A_TURN = 8  # of a batch, before other tasks run
_CHANNELS_KEPT = 8192
_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
_METADATA = re.compile(r"[ -~]{1,1024}")


Changes = Mapping[str, Any]  # to the fields at the top of a body


class GrpcPlan(Protocol):
    """What this needs of the gateway's `Plan`."""

    request: Request
    headers: Headers
    tokenized: Tokenized | None


class GrpcTransport:
    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._channels: dict[str, Channel] = {}

    async def send(
        self, plan: GrpcPlan, booking: Booking, retries: int, changes: Changes, deadline: float
    ) -> GrpcResponse:
        worker, tokenized = booking.worker, plan.tokenized
        assert tokenized  # or only HTTP workers would have been booked
        if worker.facts.tokens is None:
            raise HttpError("it has not been discovered yet")
        service, shape = service_for(worker.facts.framework), tokenized.shape
        rank = booking.rank if worker.facts.ranks > 1 else None
        # The client's id comes last: engines refuse one that is in use, and act on how one begins.
        ids = [f"{secrets.token_hex(6)}-{plan.request.id}" for _ in tokenized.prompts]
        streamed = plan.request.streamed and changes.get("stream") is not False
        receiver: Callable[[int], Receiver]
        try:
            _check_fit(tokenized, worker)
            if shape.kind == "embedding":
                vectors = Embeddings(shape)
                response = GrpcResponse(vectors, len(ids), streamed, deadline)
                method, receiver = "Embed", partial(EmbedReceiver, response, service, vectors)
                requests = (service.embed(each, rank) for each in ids)
            else:
                asked = _generation(tokenized, worker, changes, streamed, rank)
                reply = _reply(tokenized, worker, asked.sampling, plan.request.id, streamed)
                response = GrpcResponse(reply, len(ids), streamed, deadline)
                method = "Generate"
                hands_over = worker.role == "prefill"
                receiver = partial(GenerateReceiver, response, service, reply, asked, hands_over)
                requests = (service.generate(each, asked, changes, n) for n, each in enumerate(ids))
            first = next(requests)  # the rest are made in their turns, and fail only if it does
        except ValueError as error:
            return GrpcResponse.refusing(400, str(error))
        channel, key = self._channel(worker.url), worker.spec.api_key
        path, metadata = service.method(method), _trace_context(plan.headers)
        owners = (plan.request.tenant, ids[0]) if len(ids) > 1 else ()
        try:
            for number, prompt in enumerate(tokenized.prompts):
                if number and not number % _CALLS_A_TURN:
                    await trio.lowlevel.checkpoint()
                request = prompt + (next(requests) if number else first)
                call = await channel.call(
                    path,
                    request,
                    receiver(number),
                    key,
                    deadline,
                    metadata,
                    owners,
                    further=number > 0,
                )
                response.calls.append(call)
                if abort := service.abort(ids[number]):
                    response.aborts[number] = partial(channel.tell, *abort, key)
            await response.begun()
        except BaseException:
            response.release()
            raise
        return response

    def silent_secs(self, worker: str) -> float | None:
        heard = (response.heard_at for response in self._responses(worker))
        return min((trio.current_time() - at for at in heard if at is not None), default=None)

    def _responses(self, worker: str) -> list[GrpcResponse]:
        connections = self._channels[worker].connections if worker in self._channels else {}
        receivers = (call.receiver for each in connections for call in each.calls.values())
        return [each.response for each in receivers if isinstance(each, Receiver)]

    def _channel(self, url: str) -> Channel:
        if url not in self._channels:
            if len(self._channels) >= _CHANNELS_KEPT:
                self._channels = {at: one for at, one in self._channels.items() if one.connections}
            self._channels[url] = Channel(self._client, url)
        return self._channels[url]


def _trace_context(headers: Headers) -> list[tuple[bytes, bytes]]:
    """A value that gRPC does not allow would fail the call, or the connection that others share."""
    values = ((name, headers.get(name, "").strip()) for name in _TRACE_HEADERS)
    return [(name.encode(), value.encode()) for name, value in values if _METADATA.fullmatch(value)]


def _check_fit(tokenized: Tokenized, worker: Worker) -> None:
    """What an engine's HTTP server refuses, and its gRPC server may not."""
    assert worker.facts.tokens
    embeds = tokenized.shape.kind == "embedding"
    if worker.facts.tokens.generates is embeds:
        raise ValueError(f"This model {'gives no embeddings' if embeds else 'generates no text'}.")
    wanted, limit = tokenized.sampling.get("max_tokens", 0), worker.facts.context_tokens
    if limit and tokenized.longest + wanted > limit:
        raise ValueError(
            f"This model's maximum context length is {limit} tokens. However, the request has "
            f"{tokenized.longest} input tokens and asks for {wanted} output tokens."
        )


def _generation(
    tokenized: Tokenized, worker: Worker, changes: Changes, streamed: bool, rank: int | None
) -> Generation:
    assert worker.facts.tokens
    shape, sampling = tokenized.shape, dict(worker.facts.tokens.sampling_defaults)
    if shape.kind == "completion":
        sampling["max_tokens"] = _COMPLETION_TOKENS
    if worker.spec.sampling_defaults:
        sampling |= sampling_in(worker.spec.sampling_defaults)
    sampling |= tokenized.sampling
    for name in changes.keys() & Sampling.__annotations__:  # those of a prefill leg
        sampling[name] = changes[name]
        if changes[name] is UNSET:
            del sampling[name]
    # Logprobs are too slow to decode all at once, and a stop string must be seen as it comes.
    in_parts = streamed or shape.logprobs is not None or bool(sampling.get("stop"))
    in_parts &= changes.get("stream") is not False
    merged: Sampling = sampling  # type: ignore[assignment]
    return Generation(merged, shape.n, shape.logprobs, tokenized.constraint, in_parts, rank)


def _reply(
    tokenized: Tokenized, worker: Worker, sampling: Sampling, id: str, streamed: bool
) -> Completions:
    facts = worker.facts.tokens
    assert facts
    stops = Stops(
        strings=sorted(sampling.get("stop", ())),
        tokens={*facts.eos_tokens, *sampling.get("stop_token_ids", ())},
        min_tokens=sampling.get("min_tokens", 0),
        shown=sampling.get("include_stop_str_in_output", False),
    )
    skips_special = sampling.get("skip_special_tokens", True)
    may_reason = not tokenized.constraint or facts.constrains_after_reasoning
    return Completions(tokenized.shape, id, streamed, stops, skips_special, may_reason)
