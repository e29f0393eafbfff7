"""What the gateway asks of the limiter. Keys are known by name here, never by their secret."""

from typing import Literal

from msgspec import Struct

from messages.address import Reply


class Limited(Struct, frozen=True):
    code: Literal["rate_limit_exceeded", "concurrency_limit_exceeded", "token_limit_exceeded"]
    message: str
    retry_after_secs: float


class Enter(Struct, frozen=True):
    """Before the request's body is read."""

    ticket: int
    key_name: str
    reply: Reply[Limited | None]
    needs_tokens: bool = True  # False to read, cancel or delete a stored response


class Reserve(Struct, frozen=True):
    """After that, for a key with `tokens_per_minute`: set aside what the request may use."""

    ticket: int
    key_name: str
    tokens: int
    reply: Reply[Limited | None]


class Leave(Struct, frozen=True):
    """Follows every `Enter`, whatever the answer was and whether or not it was read."""

    ticket: int
    key_name: str
    tokens: int | None = None  # what it used; None: not known, so all that it reserved
