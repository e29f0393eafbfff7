"""The engines' own routes. Their weight updates and cache flushes are left out on purpose."""

import re
from collections.abc import Iterator
from typing import Any

from router.apis.api import Api, Endpoint

_GENERATING = (
    *("/inference/v1/generate", "/invocations", "/v1/chat/completions/batch"),
    *("/cohere/v2/chat", "/api/chat", "/api/generate"),
)
_ONE_PASS = (
    *("/v2/embed", "/embedding", "/pooling", "/tts"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/reranking"),
    *("/score", "/v1/score", "/generative_scoring", "/classify", "/v1/classify"),
    *("/v1/decisions", "/v1/systemone"),
)
_COUNTING = ("/tokenize", "/detokenize", "/apply-template", "/v1/chat/completions/input_tokens")
_ALIASES = {
    "/completion": ("/completions",),
    "/embedding": ("/embeddings",),
    "/reranking": ("/v1/reranking",),
    "/tokenize": ("/v1/tokenize",),
    "/detokenize": ("/v1/detokenize",),
    "/v1/chat/completions/input_tokens": ("/chat/completions/input_tokens",),
}


class Native(Api):
    is_common = False
    finish = re.compile(rb'"finish_reason": ?["{]|"stop": ?true')
    generated = re.compile(
        rb'"(?:(?:content|text|reasoning|reasoning_content|arguments)": ?"|token_ids": ?\[(?=\d))'
        rb'((?:[^"\\\n]++|\\.)++).*'
    )

    def endpoints(self) -> Iterator[Endpoint]:
        def route(path: str, **traits: Any) -> Endpoint:
            return Endpoint(path, self, _ALIASES.get(path, ()), **traits)

        yield route("/generate", generates=True, hands_over=True, counts_each_sequence=True)
        yield route("/encode", counts_each_sequence=True)
        for path in ("/completion", "/infill"):
            yield route(
                path, generates=True, takes_sampling_defaults=True, counts_each_sequence=True
            )
        yield from (route(path, generates=True) for path in _GENERATING)
        yield from map(route, _ONE_PASS)
        yield from (route(path, prefills=False) for path in _COUNTING)
