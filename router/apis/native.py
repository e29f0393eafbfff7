"""The engines' own routes. Their weight updates and cache flushes are left out on purpose."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from router.apis.api import Api, Endpoint

_GENERATING = ("/invocations", "/v1/chat/completions/batch", "/cohere/v2/chat")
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

        generating = partial(route, generates=True)
        yield generating(
            "/generate",
            output_limits=("max_new_tokens",),
            settings_field="sampling_params",
            hands_over=True,
            counts_each_sequence=True,
        )
        yield generating("/inference/v1/generate", settings_field="sampling_params")
        for path in ("/completion", "/infill"):
            yield generating(
                path,
                output_limits=("n_predict", "max_tokens"),
                takes_sampling_defaults=True,
                counts_each_sequence=True,
            )
        for path in ("/api/chat", "/api/generate"):
            yield generating(path, output_limits=("num_predict",), settings_field="options")
        yield from map(generating, _GENERATING)
        yield route("/encode", counts_each_sequence=True)
        yield from map(route, _ONE_PASS)
        yield from (route(path, prefills=False) for path in _COUNTING)
