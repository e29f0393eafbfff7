"""What gRPC workers can take. All else is refused, so that nothing is dropped in silence."""

from typing import Literal

from router.apis.body import DecodedBody, Table
from router.engines.client import as_tables
from router.grpc.services.pool import GrpcPool
from router.grpc.services.sampling import SAMPLING_FIELDS, Sampling
from router.http.wire import RefusalError

Kind = Literal["chat", "completion", "embedding"]

KINDS: dict[str, Kind] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
    "/v1/embeddings": "embedding",
}

_LABELS = (  # they change no answer, and engines pass over them too
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "add_special_tokens"),
)
_GENERATING = (
    *(*_LABELS, *SAMPLING_FIELDS, "n", "stream", "stream_options", "logprobs"),
    *("response_format", "structured_outputs", "regex", "ebnf"),
)
_CARRIED = {
    "chat": frozenset(_GENERATING).union(
        ("messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "documents"),
        ("reasoning_effort", "chat_template_kwargs"),
        ("add_generation_prompt", "continue_final_message"),
    ),
    "completion": frozenset({*_GENERATING, "prompt"}),
    "embedding": frozenset({*_LABELS, "input", "encoding_format"}),
}
_WITHOUT_EFFECT = {  # the values that clients send for "off"
    **dict.fromkeys(("echo", "use_beam_search", "return_token_ids"), False),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), True),
    "best_of": 1,
    "length_penalty": 1,
    "priority": 0,
    "suffix": "",
    "modalities": ["text"],
    "spaces_between_special_tokens": True,
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


class NotCarried(RefusalError):
    def __init__(self, what: str, remedy: str = "") -> None:
        message = f"This model has only gRPC workers, which cannot take {what}. {remedy}"
        super().__init__(400, "not_supported_over_grpc", message.rstrip())


def carried_kind(body: DecodedBody, adapter: str | None) -> Kind:
    """The quick refusals, which need no tokenizer."""
    if (kind := KINDS.get(body.endpoint.name)) is None:
        raise NotCarried(body.endpoint.name, f"They serve {', '.join(KINDS)}.")
    if adapter:
        raise NotCarried("an adapter")
    for name in body.fields.names - _CARRIED[kind]:
        if body.parsed[name] not in (None, _WITHOUT_EFFECT.get(name)):
            raise NotCarried(f"the field {name[:100]!r}")
    return kind


def refuse_media(body: Table) -> None:
    for message in as_tables(body.get("messages")):
        for part in as_tables(message.get("content")):
            if (kind := part.get("type")) not in _TEXT_PARTS:
                raise NotCarried(f"content of the type {str(kind)[:100]!r}")


def able_workers(pool: GrpcPool, sampling: Sampling) -> frozenset[int] | None:
    """None if all can take this sampling."""
    able = None
    for name in pool.lacking.keys() & sampling.keys():
        if not (able := (able or pool.workers) - pool.lacking[name]):
            raise NotCarried(f"the field {name!r}")
    return able
