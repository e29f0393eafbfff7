"""llama.cpp's server has slots in place of blocks, and publishes no KV events."""

import re
from functools import partial
from typing import Any

from actors.probe import ProbeFailed
from messages.fleet import WorkerFacts
from messages.load import RankLoad
from router.engines.client import EngineClient, as_count, as_name, as_table
from router.engines.engine import Engine, tokens_in
from router.engines.handoff import Amend
from router.engines.llamacpp_chat import LlamaCppChat, with_steady_billing
from router.engines.prometheus import samples

_SLOT = re.compile(rb'"id_slot": ?\d+')
_NAME_THEIR_SLOT = ("/completion", "/infill")
# /v1/messages drops `cache_prompt`. So do embeddings, which reuse prompts with `--pooling last`.
_CAN_SKIP_REUSE = ("/v1/chat/completions", "/v1/completions", "/v1/responses", *_NAME_THEIR_SLOT)
_ENCODER_VOCABULARIES = (3, 4)  # WordPiece and Unigram: BERT and its kin, which have no KV cache
_DEFAULT_SLOTS = 4  # without -np; these share one cache, and each reports all of it


class LlamaCpp(Engine):
    misreported_errors = (
        (b"input is not supported", 400),  # an image or a clip, for a model of text
        (b"Failed to parse tool call arguments", 400),
        (b"[json.exception.", 400),
        (b"Jinja Exception", 400),  # the template refuses the conversation
        (b"is too large to process", 400),  # for an embedding
    )
    chat_format = LlamaCppChat()
    restates_exactly = True
    stream_usage = "unasked"  # as `timings`, which asking would move to the hidden chunk
    partly_counted_routes = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
    reuses_in_isolation = trusts_media_ids = False
    default_completion_tokens = None
    detokenized_field = "content"
    load_flag = "--metrics"

    def kept_of_billing(self, text: str) -> str:
        return with_steady_billing(text)

    def isolating_fields(
        self, path: str, given: frozenset[str], version: str | None, salt: str | None
    ) -> dict[str, Any] | None:
        # A prompt stays in its slot whatever its request says, so no key may reuse one. And the
        # slot is chosen for its likeness to the prompt, so a client may neither see nor name it.
        fields = {"cache_prompt": False, "id_slot": -1, "verbose": False}
        return fields if path in _CAN_SKIP_REUSE else None

    def caches_prompts(self, facts: WorkerFacts) -> bool:
        kinds = [as_table(card.get("meta")).get("vocab_type") for card in facts.model_cards]
        return not kinds or any(kind not in _ENCODER_VOCABULARIES for kind in kinds)

    def trace_remover(self, path: str) -> Amend | None:
        return partial(_SLOT.sub, b'"id_slot":-1') if path in _NAME_THEIR_SLOT else None

    async def describe(self, client: EngineClient) -> WorkerFacts:
        props = as_table(await client.first_json("/props"))
        per_slot = as_count(as_table(props.get("default_generation_settings")).get("n_ctx")) or 0
        slots = as_count(props.get("total_slots")) or 1
        capacity = per_slot if slots == _DEFAULT_SLOTS else per_slot * slots
        return WorkerFacts(kv_capacity_tokens=as_count(capacity), context_tokens=per_slot or None)

    async def identify(self, client: EngineClient) -> None:
        props = as_table(await client.first_json("/props"))
        client.history.saw_mark(
            "media_marker", as_name(props.get("media_marker"))
        )  # drawn at start

    async def read_load(self, client: EngineClient) -> tuple[RankLoad, ...]:
        metrics = await client.metrics()
        computed = samples(metrics, "llamacpp:prompt_tokens_total")
        client.history.saw_work_done([sample.value for sample in computed])
        running = samples(metrics, "llamacpp:requests_processing")
        waiting = samples(metrics, "llamacpp:requests_deferred")
        if not running or not waiting:
            client.not_offered.setdefault("/metrics", "/metrics holds no load")
            return ()
        return (RankLoad(running=int(running[0].value), waiting=int(waiting[0].value)),)

    async def tokenize(self, client: EngineClient, request: dict[str, Any]) -> list[Any]:
        if "messages" in request:
            request = as_table(await client.post_json("/apply-template", request))
        text = request.get("prompt")
        if not isinstance(text, str):
            raise ProbeFailed("/apply-template answered without a prompt")
        asked = {"content": text, "add_special": request.get("add_special_tokens", True)}
        return tokens_in(await client.post_json("/tokenize", asked))
