"""The engines' own routes. Their weight updates and cache flushes are left out on purpose."""

import re
from collections.abc import Iterator

from router.apis.api import Api, Endpoint

_ONE_PASS = (
    *("/v2/embed", "/embedding", "/pooling"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/reranking"),
    *("/score", "/v1/score", "/classify", "/v1/classify"),
)


class Native(Api):
    is_common = False
    finish = re.compile(rb'"finish_reason": ?["{]|"stop": ?true')
    generated = re.compile(
        rb'"(?:(?:content|text|reasoning|reasoning_content|arguments)": ?"|token_ids": ?\[(?=\d))'
        rb'((?:[^"\\\n]++|\\.)++).*'
    )

    def endpoints(self) -> Iterator[Endpoint]:
        yield Endpoint(
            "/generate", self, generates=True, hands_over=True, counts_each_sequence=True
        )
        yield Endpoint("/encode", self, counts_each_sequence=True)
        for path in ("/inference/v1/generate", "/invocations"):
            yield Endpoint(path, self, generates=True)
        for path in ("/completion", "/infill"):
            yield Endpoint(
                path, self, generates=True, takes_sampling_defaults=True, counts_each_sequence=True
            )
        for path in _ONE_PASS:
            yield Endpoint(path, self)
        for path in ("/tokenize", "/detokenize", "/apply-template"):
            yield Endpoint(path, self, prefills=False)
