"""`SglangScheduler`, which SGLang's 0.5 releases offer with `--grpc-mode`."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from smg_grpc_proto import sglang_scheduler_pb2

from messages.config import Role
from messages.fleet import WorkerFacts
from router.engines.client import MAX_BLOCK_SIZE, MAX_PORT, MAX_RANKS, as_count, as_name
from router.grpc.services.sampling import Constraint, Generation, Sampling
from router.grpc.services.service import Service, defaults_in

_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode"}
_ITS_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "include_stop_str_in_output": "no_stop_trim",
}
_RESERVED_TOKENS = 6  # by which its limit on a prompt is below the context length
_BY_ROOM = ("", "auto", "follow_bootstrap_room")  # how a prefill worker may choose its rank
_UNSET = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0}
_UNSET |= {"skip_special_tokens": True, "spaces_between_special_tokens": True}


class SglangScheduler(Service):
    name = "sglang.grpc.scheduler.SglangScheduler"
    messages = sglang_scheduler_pb2
    health_generates = True
    lacks = ("seed",)

    def generate(self, id: str, asked: Generation, leg: Mapping[str, Any], number: int) -> bytes:
        given: dict[str, Any] = {_ITS_NAMES.get(k, k): v for k, v in asked.sampling.items()}
        if "seed" in given:
            raise ValueError("SGLang takes no seed over gRPC.")
        if bias := given.get("logit_bias"):
            given["logit_bias"] = {str(token): value for token, value in bias.items()}
        given |= _constraint(asked.constraint) if asked.constraint else {}
        request = self.messages.GenerateRequest(
            request_id=id,
            stream=asked.streamed,
            data_parallel_rank=asked.rank,
            sampling_params=self.messages.SamplingParams(n=asked.n, **_UNSET | given),
            return_logprob=asked.logprobs is not None,
            top_logprobs_num=asked.logprobs,
            logprob_start_len=-1,
            log_metrics=True,
            require_reasoning=asked.reasons_first,
        )
        if "bootstrap_room" in leg:
            if asked.n > 1:  # they would all wait in one room
                raise ValueError("A prefill and decode pair of SGLang cannot take n above 1.")
            for field in ("bootstrap_host", "bootstrap_port", "bootstrap_room"):
                value = leg[field][number] if isinstance(leg[field], list) else leg[field]
                setattr(request.disaggregated_params, field, value)
        return bytes(request.SerializeToString())

    def embed(self, id: str, rank: int | None) -> bytes:
        request = self.messages.EmbedRequest(request_id=id, data_parallel_rank=rank)
        return bytes(request.SerializeToString())

    def abort(self, id: str) -> tuple[str, bytes]:
        # A cancelled call reaches its scheduler only if it was not being written to just then.
        return self.method("Abort"), self.messages.AbortRequest(request_id=id).SerializeToString()

    def model_defaults(self, model: Any) -> Sampling:
        return super().model_defaults(model) | defaults_in(model.preferred_sampling_params)

    def vocabulary(self, model: Any) -> int | None:
        # The Python servicer knows neither the stop tokens nor the size, and makes a size up.
        return super().vocabulary(model) if model.eos_token_ids else None

    def context_tokens(self, model: Any) -> int | None:
        # The Python servicer gives the size of the KV cache for the context length.
        by_prompt = model.max_req_input_len and model.max_req_input_len + _RESERVED_TOKENS
        return as_count(min(filter(None, (model.max_context_length, by_prompt)), default=0))

    def reasoning(self, server: Any) -> tuple[str, str]:
        flags = server.server_args.fields
        # Newer servicers add the parser as resolved; the flag itself may say "auto".
        parser = flags["engine_reasoning_parser"].string_value
        parser = parser or flags["reasoning_parser"].string_value.removeprefix("auto")
        return parser, "after_reasoning" if parser else ""

    def with_server_info(self, facts: WorkerFacts, server: Any) -> WorkerFacts:
        flags = server.server_args.fields

        def count(name: str, limit: int) -> int | None:
            value = flags[name].number_value  # a Struct's numbers are all floats
            return int(value) if 1 <= value <= limit else None

        role = _ROLES.get(flags["disaggregation_mode"].string_value)
        port = count("disaggregation_bootstrap_port", MAX_PORT)
        capacity = as_count(server.max_total_num_tokens) or facts.kv_capacity_tokens
        ranks = (count("dp_size", MAX_RANKS) or 1) * (count("attn_dp_size", MAX_RANKS) or 1)
        # Only the Python servicer passes its scheduler's greeting on. It drops a request's rank.
        by_room = role == "prefill" and flags["load_balance_method"].string_value in _BY_ROOM
        deals = ranks > 1 and "status" in server.scheduler_info.fields and not by_room
        return replace(
            facts,
            block_size=count("page_size", MAX_BLOCK_SIZE),
            kv_capacity_tokens=capacity * ranks if capacity and deals else capacity,
            version=as_name(server.sglang_version),
            process=str(server.start_time.seconds) if server.start_time.seconds else None,
            ranks=1 if deals else min(ranks, MAX_RANKS),
            unpinnable_ranks=ranks if deals else 0,
            role=role,
            bootstrap_port=port if role == "prefill" else None,
        )


def _constraint(constraint: Constraint) -> dict[str, str]:
    match constraint.kind:
        case "json_object":
            return {"json_schema": '{"type":"object"}'}
        case "choice":
            return {"regex": f"({'|'.join(map(_escaped, constraint.value))})"}
        case "grammar":
            return {"ebnf_grammar": constraint.value}
    return {constraint.kind: constraint.value}


def _escaped(text: str) -> str:
    """A regular expression takes a second over megabytes, and this runs on the loop."""
    for sign in "\\[]^$.|?*+(){}":
        text = text.replace(sign, "\\" + sign)
    return text


SERVICE = SglangScheduler()
