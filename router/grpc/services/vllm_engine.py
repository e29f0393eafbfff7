"""vLLM's `VllmEngine`, which `vllm serve --grpc` offers."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace
from smg_grpc_proto import vllm_engine_pb2

from actors.blockkeys import pack_tokens
from messages.fleet import WorkerFacts
from router.engines.client import MAX_BLOCK_SIZE, MAX_RANKS, Declined, as_count
from router.grpc.services.sampling import Generation
from router.grpc.services.service import Ask, Service

_RANK_RANGE = re.compile(r"out of range \[0, (\d{1,4})\)")  # in its refusal of a rank


class VllmEngine(Service):
    name = "vllm.grpc.engine.VllmEngine"
    messages = vllm_engine_pb2

    def generate(self, id: str, asked: Generation, leg: Mapping[str, Any], number: int) -> bytes:
        sampling: dict[str, Any] = {"skip_special_tokens": True, **asked.sampling}
        if sampling.get("top_k", 0) < 0:
            del sampling["top_k"]
        if asked.constraint:
            kind, value = asked.constraint
            sampling[kind] = {"choice": {"choices": value}, "json_object": True}.get(kind, value)
        request = self.messages.GenerateRequest(
            request_id=id,
            stream=asked.streamed,
            data_parallel_rank=asked.rank,
            sampling_params=self.messages.SamplingParams(
                n=asked.n, logprobs=asked.logprobs, spaces_between_special_tokens=True, **sampling
            ),
        )
        if (handoff := leg.get("kv_transfer_params", UNSET)) is not UNSET:
            request.kv_transfer_params_json = msgspec.json.encode(handoff)
        return bytes(request.SerializeToString())

    def handed_over(self, complete: Any) -> bytes:
        params: str = complete.kv_transfer_params_json
        return b'"kv_transfer_params":%b,' % params.encode() if params else b""

    def reasoning(self, server: Any) -> tuple[str, str]:
        return server.engine_reasoning_parser, server.constrained_decoding_start

    def with_server_info(self, facts: WorkerFacts, server: Any) -> WorkerFacts:
        return replace(
            facts,
            block_size=as_count(server.block_size, MAX_BLOCK_SIZE),
            ranks=as_count(server.data_parallel_size, MAX_RANKS) or 1,
        )

    async def with_own_ranks(self, facts: WorkerFacts, loads: bytes, ask: Ask) -> WorkerFacts:
        listed = [load.rank for load in self.loads(loads)] or [0]
        ranks = len(listed)
        if ranks == 1 < facts.ranks:  # without statistics it lists only its first rank
            beyond = Generation({"max_tokens": 1}, rank=facts.ranks)
            request = self.prompt(pack_tokens([1])) + self.generate("count-ranks", beyond, {}, 0)
            try:
                await ask(self.method("Generate"), request)
            except Declined as refusal:
                if stated := _RANK_RANGE.search(str(refusal)):
                    ranks = as_count(stated[1], MAX_RANKS) or 1
        return replace(facts, ranks=ranks, first_rank=listed[0])


SERVICE = VllmEngine()
