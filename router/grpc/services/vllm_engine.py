"""vLLM's `VllmEngine`, which `vllm serve --grpc` offers."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace
from smg_grpc_proto import vllm_engine_pb2

from messages.fleet import WorkerFacts
from router.engines.client import MAX_BLOCK_SIZE, MAX_RANKS, as_count
from router.grpc.services.sampling import Generation
from router.grpc.services.service import Service, with_reasoning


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

    def with_server_info(self, facts: WorkerFacts, server: Any) -> WorkerFacts:
        parser, start = server.engine_reasoning_parser, server.constrained_decoding_start
        return replace(
            with_reasoning(facts, parser, start),
            block_size=as_count(server.block_size, MAX_BLOCK_SIZE),
            ranks=as_count(server.data_parallel_size, MAX_RANKS) or 1,
        )


SERVICE = VllmEngine()
