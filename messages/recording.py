"""A row of a recorded trace. It is in Mooncake's format, with further fields."""

from typing import Annotated

from msgspec import Meta, Struct

RECORDING_VERSION = 2
TOKENS_PER_ID = 512
LONGEST_TOKENS = 2**24

Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]
Length = Annotated[int, Meta(ge=0, le=LONGEST_TOKENS)]


class RecordedRequest(Struct, frozen=True, kw_only=True):
    recording: Annotated[int, Meta(ge=1)] = RECORDING_VERSION
    timestamp: Milliseconds  # of its arrival, in Unix time
    duration: Milliseconds
    model: str
    session_id: str
    # Four bytes of text count as a token here, so that an id means the same in every row.
    input_length: Length
    hash_ids: list[int]
    prompt_tokens: Length | None = None  # the engine's own count
    output_length: Length
    # Since version 2. With these, a replay can fit the simulated engine to the real ones.
    worker: str | None = None  # a keyed hash of its URL
    queued: Milliseconds = 0  # in the router
    first_token: Milliseconds | None = None  # from its arrival; only streams show one
    cached_tokens: Length = 0  # the engine's count, or else the router's
