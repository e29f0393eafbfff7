"""What the gateway must know of an API. The defaults are OpenAI's, which most routes follow."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import UNSET, Struct, json

from messages.routing import Usage
from router.apis.usage import token_counts, usage_from
from router.http.wire import Headers, RefusalError

_TRUE = ("1", "true", "t", "yes", "y", "on")


def is_on(switch: object) -> bool:
    """As engines read a field that should be true or false."""
    return switch[:5].lower() in _TRUE if isinstance(switch, str) else switch == 1


class Endpoint(Struct, frozen=True):
    """A route that is relayed."""

    name: str  # the path, and the label in metrics; "{id}" stands for a stored response
    api: "Api"
    aliases: tuple[str, ...] = ()  # further paths that some engine has; workers get `name`
    methods: tuple[str, ...] = ("POST",)
    body: Literal["json", "form", "none"] = "json"
    prefills: bool = True  # the model reads its prompt, which may then be cached
    turns_field: str | None = None  # holds a conversation, which comes back longer each turn
    generates: bool = False
    output_limits: tuple[str, ...] = ("max_tokens",)  # the names that all its engines obey
    settings_field: str | None = None  # holds those, if they are not at the top of its body
    takes_sampling_defaults: bool = False  # sampling fields are at the top of its body
    hands_over: bool = False  # a prefill worker can compute its prompt for a decode worker
    usage_on_request: bool = False  # its streams have counts only with `stream_options`
    counts_each_sequence: bool = False  # so a batch's reply has no total
    stores: bool = False  # its response has an id by which later requests name it


def text_in(*fields: str) -> re.Pattern[bytes]:
    """Finds the text of one of these fields, once in each event that has any."""
    return re.compile(rb'"(?:%b)": ?"((?:[^"\\\n]++|\\.)++)".*' % "|".join(fields).encode())


class Api:
    """Streams are followed by searching their bytes.

    Each pattern holds a bare quote or line break, which generated text cannot.
    """

    prefix: str | None = None  # errors on paths under it come in this API's envelope
    is_common = True  # every engine that has one of its routes reads a body there alike
    content = re.compile(rb"^data:", re.MULTILINE)  # events before the first of these only open
    generated = text_in("content", "text", "reasoning", "reasoning_content", "arguments")
    last_event = re.compile(rb"\[DONE\]\r?\n")
    finish: re.Pattern[bytes] | None = None  # shows a stream whole that lacks its last event
    # Set if replies repeat the client's JSON, which may imitate counts. The real ones follow this.
    counted_event: re.Pattern[bytes] | None = None

    def endpoints(self) -> Iterable[Endpoint]:
        raise NotImplementedError

    def follows(self, body: dict[str, Any]) -> str | None:
        """The id of the stored response that a request continues."""
        return None

    def one_token(self, fields: frozenset[str]) -> dict[str, Any]:
        """The changes that stop a body with these fields after one token."""
        also = 1 if "max_completion_tokens" in fields else UNSET
        return {"max_tokens": 1, "max_completion_tokens": also}

    def usage(self, opening: bytes, tail: bytes) -> Usage | None:
        """From the start of a stream's opening events, and the end of the response."""
        return usage_from(token_counts(tail))

    def keep_alive(self, headers: Headers) -> bytes:
        """What the client that sent these headers takes as a sign of life, and then ignores."""
        return b": keep-alive\n\n"

    def error_body(self, refusal: RefusalError) -> bytes:
        return refusal.body

    def error_events(self, refusal: RefusalError, opening: bytes, tail: bytes) -> bytes:
        """End a stream that began with `opening`, and has got as far as `tail`."""
        return b"data: %b\n\n" % refusal.body


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), json.encode({"type": name, **fields}))
