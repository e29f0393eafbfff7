"""The calls that one leg of a request makes to one worker: one for each prompt."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from operator import add
from typing import Any, NamedTuple

from msgspec import UNSET

from messages.fleet import Worker
from messages.routing import Booking, Request
from router.grpc.replies.reply import CompletionsWriter, EmbeddingsWriter
from router.grpc.replies.text import Stops
from router.grpc.requests.tokenized import Tokenized
from router.grpc.services import service_for
from router.grpc.services.sampling import Generation, Sampling, sampling_in
from router.grpc.transport.receivers import EmbedReceiver, GenerateReceiver, ReplyReceiver
from router.grpc.transport.response import GrpcResponse

_COMPLETION_TOKENS = 16  # OpenAI's limit where a completion names none

Changes = Mapping[str, Any]  # to the fields at the top of a body


class Calls(NamedTuple):
    method: str
    ids: list[str]
    requests: Iterator[bytes]
    receiver: Callable[[int], ReplyReceiver]  # by the number of the prompt
    response: GrpcResponse  # into which they all write


def calls_for(
    tokenized: Tokenized, request: Request, booking: Booking, changes: Changes, deadline: float
) -> Calls:
    """Raises `ValueError` if this worker cannot take the request."""
    worker, service = booking.worker, service_for(booking.worker.facts.framework)
    _check_fit(tokenized, worker)
    rank = booking.rank if worker.facts.ranks > 1 else None
    # The client's id comes last: engines refuse one that is in use, and act on how one begins.
    ids = [f"{secrets.token_hex(6)}-{request.id}" for _ in tokenized.prompts]
    streamed = request.streamed and changes.get("stream") is not False
    receiver: Callable[[int], ReplyReceiver]
    if tokenized.shape.kind == "embedding":
        vectors = EmbeddingsWriter(tokenized.shape)
        response = GrpcResponse(vectors, len(ids), streamed, deadline)
        method, receiver = "Embed", partial(EmbedReceiver, response, service, vectors)
        options = (service.embed(each, rank) for each in ids)
    else:
        asked = _generation(tokenized, worker, changes, streamed, rank)
        reply = _reply(tokenized, worker, asked.sampling, request.id, streamed)
        response = GrpcResponse(reply, len(ids), streamed, deadline)
        method, hands_over = "Generate", worker.role == "prefill"
        receiver = partial(GenerateReceiver, response, service, reply, asked, hands_over)
        options = (service.generate(each, asked, changes, n) for n, each in enumerate(ids))
    first = next(options)  # the rest are made in their turns, and fail only if it does
    requests = map(add, tokenized.prompts, chain([first], options))
    return Calls(method, ids, requests, receiver, response)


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
    reasons = tokenized.reasons_first and worker.facts.tokens.constrains_after_reasoning
    return Generation(
        merged, shape.n, shape.logprobs, tokenized.constraint, in_parts, rank, reasons
    )


def _reply(
    tokenized: Tokenized, worker: Worker, sampling: Sampling, id: str, streamed: bool
) -> CompletionsWriter:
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
    return CompletionsWriter(tokenized.shape, id, streamed, stops, skips_special, may_reason)
