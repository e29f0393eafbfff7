"""Anthropic's messages."""

import re
from collections.abc import Iterator

import msgspec

from messages.routing import Usage
from router.apis.api import Api, Endpoint, named_event, text_in
from router.apis.usage import token_counts, usage_from
from router.http.wire import Headers, RefusalError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Messages(Api):
    prefix = "/v1/messages"
    content = re.compile(rb'"type": ?"content_block_delta"')
    generated = text_in("text", "thinking", "partial_json")
    last_event = re.compile(rb'"type": ?"message_stop"')

    def endpoints(self) -> Iterator[Endpoint]:
        yield Endpoint(
            "/v1/messages",
            self,
            turns_field="messages",
            generates=True,
            takes_sampling_defaults=True,
            hands_over=True,
        )
        yield Endpoint("/v1/messages/count_tokens", self, prefills=False)

    def usage(self, opening: bytes, tail: bytes) -> Usage | None:
        return usage_from(token_counts(opening) | token_counts(tail))  # the prompt's comes first

    def keep_alive(self, headers: Headers) -> bytes:
        return named_event("ping")

    def error_body(self, refusal: RefusalError) -> bytes:
        return msgspec.json.encode({"type": "error", "error": _error(refusal)})

    def error_events(self, refusal: RefusalError, opening: bytes, tail: bytes) -> bytes:
        error = _error(refusal)
        return named_event("error", code=error["code"], message=error["message"], error=error)


def _error(refusal: RefusalError) -> dict[str, str]:
    other = "api_error" if refusal.status >= 500 else "invalid_request_error"
    return refusal.error | {"type": _ERROR_TYPES.get(refusal.status, other)}
