"""The routes that are relayed. Engines serve weight updates and cache flushes on the same port."""

import re
from typing import Literal

from msgspec import Struct

from router.http.wire import Rejection

Dialect = Literal["openai", "responses", "messages"]


class Endpoint(Struct, frozen=True):
    name: str  # the path, and the label in metrics
    generates: bool = False
    dialect: Dialect = "openai"  # of its event streams
    body: Literal["json", "form", "none"] = "json"
    takes_sampling_defaults: bool = False  # sampling fields are at the top of its body

    @property
    def hands_over(self) -> bool:
        """Whether a prefill worker can compute its prompt for a decode worker."""
        return self.name == "/generate" or (self.generates and self.name.startswith("/v1/"))


_SAMPLED: dict[str, Dialect] = {
    "/v1/chat/completions": "openai",
    "/v1/completions": "openai",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/completion": "openai",
    "/infill": "openai",
}
_NATIVE = ("/generate", "/inference/v1/generate", "/invocations")
_AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
_ONE_PASS = (
    *("/v1/embeddings", "/v2/embed", "/embedding", "/encode", "/pooling"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/reranking"),
    *("/score", "/v1/score", "/classify", "/v1/classify"),
    *("/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens"),
)
_POSTED = {
    endpoint.name: endpoint
    for endpoint in (
        *(Endpoint(p, True, d, takes_sampling_defaults=True) for p, d in _SAMPLED.items()),
        *(Endpoint(path, generates=True) for path in _NATIVE),
        *(Endpoint(path, body="form") for path in _AUDIO),
        *(Endpoint(path) for path in _ONE_PASS),
    )
}

_STORED_PATH = re.compile(r"/v1/responses/([\w-]{1,256})(/cancel)?", re.ASCII)
_STORED = Endpoint("/v1/responses/{id}", dialect="responses", body="none")
_CANCEL = Endpoint("/v1/responses/{id}/cancel", dialect="responses", body="none")


def find_endpoint(method: str, path: str) -> Endpoint:
    allowed: tuple[str, ...] = ("POST",)
    if (endpoint := _POSTED.get(path)) is None:
        if not (stored := _STORED_PATH.fullmatch(path)):
            raise Rejection(404, "route_not_found", f"The router does not serve {path[:200]!r}.")
        endpoint, allowed = (_CANCEL, allowed) if stored[2] else (_STORED, ("GET", "DELETE"))
    if method not in allowed:
        raise wrong_method(path, allowed)
    return endpoint


def stored_response_id(path: str) -> str | None:
    stored = _STORED_PATH.fullmatch(path)
    return stored[1] if stored else None


def wrong_method(path: str, allowed: tuple[str, ...]) -> Rejection:
    message = f"{path} takes {' or '.join(allowed)}."
    return Rejection(405, "method_not_allowed", message, {"allow": ", ".join(allowed)})
