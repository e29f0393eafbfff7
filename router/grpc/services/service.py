"""What the gRPC services have in common. Their messages differ in numbers more than in names."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from messages.fleet import TokenFacts, WorkerFacts
from messages.load import RankLoad
from router.engines.client import MAX_RANKS, as_amount, as_count, as_name, as_table
from router.grpc.client.wire import Code, Status
from router.grpc.services.sampling import Generation, Sampling, sampling_in

__all__ = ["DecodeError", "Service"]

Ask = Callable[[str, bytes], Awaitable[bytes]]  # a method and its request; raises `ProbeFailed`

_HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.CANCELLED: 503,  # by a server that is shutting down
    Code.DEADLINE_EXCEEDED: 504,
}
_MAX_EOS_TOKENS = 256
_TOKENS_AT_ONCE = 65536  # the loop cannot run while a thread converts them


class Service:
    """Reading a message that is not one raises `DecodeError`."""

    name: str
    messages: Any  # the module of its protobuf classes
    health_generates = False  # so its HealthCheck is too costly for routine
    lacks: tuple[str, ...] = ()  # of the fields of `Sampling`

    def method(self, name: str) -> str:
        return f"/{self.name}/{name}"

    def prompt(self, packed: bytes) -> bytes:
        """The part of a request that holds the prompt. Protobuf lets the rest be appended.

        It is the same for every service and method, so retries share it.
        """
        request = self.messages.GenerateRequest()
        tokens = np.frombuffer(packed, "<u4")
        for at in range(0, len(tokens), _TOKENS_AT_ONCE):
            request.tokenized.input_ids.extend(tokens[at : at + _TOKENS_AT_ONCE].tolist())
        return bytes(request.SerializeToString())

    def generate(self, id: str, asked: Generation, leg: Mapping[str, Any], number: int) -> bytes:
        """`leg` has a hand-off's fields as in a body; `number` is the prompt's place in a batch.

        Raises ValueError for what it cannot do.
        """
        raise NotImplementedError

    def embed(self, id: str, rank: int | None) -> bytes:
        return bytes(self.messages.EmbedRequest(request_id=id).SerializeToString())

    def abort(self, id: str) -> tuple[str, bytes] | None:
        """The method and the request that stop a generation, if cancelling its call may not."""
        return None

    def handed_over(self, complete: Any) -> bytes:
        """The JSON fields, each with a comma after it, that a prefill leg's reply must have."""
        return b""

    def http_status(self, status: Status) -> int:
        blames_request = b"smg-constraint-failed" in status.trailers
        return 400 if blames_request else _HTTP_STATUS.get(status.code, 500)

    def complaint(self, health: bytes) -> str | None:
        reply = self.messages.HealthCheckResponse.FromString(health)
        return None if reply.healthy else as_name(reply.message[:200]) or "it is not healthy"

    def facts(self, model_info: bytes, server_info: bytes, loads: bytes) -> WorkerFacts:
        """Any of these replies is empty if it was not offered."""
        model = self.messages.GetModelInfoResponse.FromString(model_info)
        server = self.messages.GetServerInfoResponse.FromString(server_info)
        name = as_name(model.served_model_name or model.model_path)
        sizes = (load.max_total_num_tokens for load in self._loads(loads))
        parser, grammar_start = self.reasoning(server)
        tokens = TokenFacts(
            generates=model.is_generation if model_info else None,
            vocabulary=self.vocabulary(model),
            eos_tokens=tuple(model.eos_token_ids[:_MAX_EOS_TOKENS]),
            sampling_defaults=dict(self.model_defaults(model)),
            reasoning_parser=as_name(parser) or None,
            constrains_after_reasoning=grammar_start == "after_reasoning",
        )
        facts = WorkerFacts(
            models=(name,) if name else (),
            context_tokens=self.context_tokens(model),
            kv_capacity_tokens=as_count(min(sizes, default=0)),
            tokens=tokens,
        )
        return self.with_server_info(facts, server)

    def vocabulary(self, model: Any) -> int | None:
        return as_count(model.vocab_size)

    def context_tokens(self, model: Any) -> int | None:
        return as_count(model.max_context_length)

    def reasoning(self, server: Any) -> tuple[str, str]:
        """The parser that it runs, and where it starts a grammar."""
        raise NotImplementedError

    async def with_own_ranks(self, facts: WorkerFacts, loads: bytes, ask: Ask) -> WorkerFacts:
        """`facts` count the ranks of the whole group, of which this server may hold a part."""
        return facts

    def with_server_info(self, facts: WorkerFacts, server: Any) -> WorkerFacts:
        raise NotImplementedError

    def model_defaults(self, model: Any) -> Sampling:
        return defaults_in(model.default_sampling_params_json)

    def loads(self, reply: bytes, first_rank: int = 0) -> tuple[RankLoad, ...]:
        by_rank = {load.dp_rank - first_rank: load for load in self._loads(reply)}
        return tuple(
            RankLoad(
                rank=rank,
                running=max(load.num_running_reqs, 0),
                waiting=max(load.num_waiting_reqs, 0),
                waiting_tokens=max(load.num_waiting_uncached_tokens, 0),
                kv_usage=as_amount(load.token_usage, 1.0),
                tokens_per_second=as_amount(load.gen_throughput),
            )
            for rank, load in sorted(by_rank.items())
            if 0 <= rank < MAX_RANKS
        )

    def _loads(self, reply: bytes) -> Any:
        return self.messages.GetLoadsResponse.FromString(reply).loads[:MAX_RANKS]


def defaults_in(text: str) -> Sampling:
    """Each field stands alone, since a generation_config.json may hold anything."""
    defaults: Sampling = {}
    with suppress(ValueError, RecursionError):
        for name, value in as_table(msgspec.json.decode(text)).items():
            with suppress(ValueError):
                defaults |= sampling_in({name: value})
    return defaults
