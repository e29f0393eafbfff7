"""A row of a recorded trace. It is in Mooncake's format, with further fields."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

TOKENS_PER_ID = 512
LONGEST_TOKENS = 2**24

Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]
Length = Annotated[int, Meta(ge=0, le=LONGEST_TOKENS)]


class RecordedRequest(Struct, frozen=True, kw_only=True):
    recording: Literal[1] = 1  # the format's version
    timestamp: Milliseconds  # of its arrival, in Unix time
    duration: Milliseconds
    model: str
    session_id: str
    # Four bytes of text count as a token here, so that an id means the same in every row.
    input_length: Length
    hash_ids: list[int]
    prompt_tokens: Length | None = None  # the engine's own count
    output_length: Length
