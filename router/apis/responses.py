"""OpenAI's responses, which a worker may store for later requests."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from router.apis.api import Api, Endpoint, named_event
from router.apis.usage import response_id
from router.http.wire import RefusalError

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,10})\b')


class Responses(Api):
    prefix = "/v1/responses"
    content = re.compile(rb'"type": ?"response\.[\w.]+\.delta"')
    last_event = re.compile(rb'"type": ?"response\.(?:completed|incomplete|cancelled|failed)"')

    def endpoints(self) -> Iterator[Endpoint]:
        yield Endpoint(
            "/v1/responses",
            self,
            generates=True,
            takes_sampling_defaults=True,
            hands_over=True,
            stores=True,
        )
        yield Endpoint("/v1/responses/input_tokens", self, prefills=False)
        stored = partial(Endpoint, api=self, body="none", prefills=False)
        yield stored("/v1/responses/{id}", methods=("GET", "DELETE"))
        yield stored("/v1/responses/{id}/input_items", methods=("GET",))
        yield stored("/v1/responses/{id}/cancel")

    def follows(self, body: dict[str, Any]) -> str | None:
        previous = body.get("previous_response_id")
        return previous if previous and isinstance(previous, str) else None

    def one_token(self, fields: frozenset[str]) -> dict[str, Any]:
        return {"max_output_tokens": 1, "store": False}

    def error_events(self, refusal: RefusalError, opening: bytes, tail: bytes) -> bytes:
        """OpenAI's SDKs raise on the first event. Codex reads only the second."""
        error = refusal.error
        cause = {"code": error["code"], "message": error["message"]}
        sent = max(map(int, _SEQUENCE_NUMBER.findall(tail)), default=-1)
        response: dict[str, Any] = {
            "id": response_id(opening),
            "object": "response",
            "status": "failed",
            "error": cause,
            "output": [],
        }
        first = named_event("error", **cause, error=error, sequence_number=sent + 1)
        return first + named_event("response.failed", response=response, sequence_number=sent + 2)
