"""OpenAI's responses, which a worker may store for later requests."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from router.apis.api import Api, Endpoint, named_event, text_in
from router.apis.usage import response_id
from router.http.wire import Headers, RefusalError

_BAD_REQUEST = (400, 413, 422)
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,10})\b')


class Responses(Api):
    prefix = "/v1/responses"
    content = re.compile(rb'"type": ?"response\.[\w.]+\.delta"')
    generated = text_in("delta")
    last_event = re.compile(rb'"type": ?"response\.(?:completed|incomplete|cancelled|failed)"')
    counted_event = re.compile(rb"^event: ?response\.(?:completed|incomplete)\r?$", re.MULTILINE)

    def endpoints(self) -> Iterator[Endpoint]:
        yield Endpoint(
            "/v1/responses",
            self,
            aliases=("/responses",),
            turns_field="input",
            generates=True,
            output_limits=("max_output_tokens",),
            takes_sampling_defaults=True,
            hands_over=True,
            stores=True,
        )
        yield Endpoint(
            "/v1/responses/input_tokens", self, ("/responses/input_tokens",), prefills=False
        )
        stored = partial(Endpoint, api=self, body="none", prefills=False)
        yield stored("/v1/responses/{id}", methods=("GET", "DELETE"))
        yield stored("/v1/responses/{id}/input_items", methods=("GET",))
        yield stored("/v1/responses/{id}/cancel")

    def follows(self, body: dict[str, Any]) -> str | None:
        previous = body.get("previous_response_id")
        return previous if previous and isinstance(previous, str) else None

    def one_token(self, fields: frozenset[str]) -> dict[str, Any]:
        return {"max_output_tokens": 1, "store": False}

    def keep_alive(self, headers: Headers) -> bytes:
        """Codex counts only events with data. OpenAI's SDKs fail on one that they do not know."""
        named = (headers.get(name, "").lower() for name in ("originator", "user-agent"))
        if any(name.startswith("codex") for name in named) or "x-codex-turn-metadata" in headers:
            return named_event("keepalive")
        return super().keep_alive(headers)

    def error_events(self, refusal: RefusalError, opening: bytes, tail: bytes) -> bytes:
        """OpenAI's SDKs raise on the first event. Codex reads only the second."""
        error = refusal.error
        cause = {"code": error["code"], "message": error["message"]}
        # Codex repeats a request that failed with a code that it does not know.
        final = refusal.status in _BAD_REQUEST and error["code"] != "context_length_exceeded"
        sent = max(map(int, _SEQUENCE_NUMBER.findall(tail)), default=-1)
        response: dict[str, Any] = {
            "id": response_id(opening),
            "object": "response",
            "status": "failed",
            "error": cause | {"code": "invalid_prompt"} if final else cause,
            "output": [],
        }
        first = named_event("error", **cause, error=error, sequence_number=sent + 1)
        return first + named_event("response.failed", response=response, sequence_number=sent + 2)
