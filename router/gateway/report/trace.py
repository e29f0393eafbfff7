"""Writes the traffic as a trace for `warmroute replay`: lengths and keyed hashes, and no text."""

import random
from collections.abc import Callable
from hashlib import blake2b

from msgspec import Struct

from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES
from messages.recording import LONGEST_TOKENS, TOKENS_PER_ID, RecordedRequest
from messages.requests import FinishedRequest
from messages.routing import Request

_BLOCK_TOKENS = ROUGH_BLOCK_BYTES // TOKEN_BYTES
_BLOCKS_PER_ID = TOKENS_PER_ID // _BLOCK_TOKENS
_ID_BYTES = 6  # any JSON reader keeps such a number whole
_MOST_IDS = 4096  # two million tokens; hashing more would stall the loop


class Outline(Struct, frozen=True):
    """What is kept of a request until it has ended."""

    session_id: str
    input_length: int
    hash_ids: list[int]
    secret: bytes


def outline(request: Request, secret: bytes) -> Outline:
    """Without `secret`, whoever reads the trace could test a guess at a prompt."""
    prompt, hashed = request.prompt, _hasher(secret)
    blocks = prompt.tokens / prompt.tokens_per_rough_block
    length = min(max(1, round(blocks * _BLOCK_TOKENS)), _MOST_IDS * TOKENS_PER_ID)
    ends = prompt.rough[_BLOCKS_PER_ID - 1 :: _BLOCKS_PER_ID][: length // TOKENS_PER_ID]
    ids = [hashed(key.to_bytes(8)) for key in ends]
    ids += [_unique() for _ in range(-(-length // TOKENS_PER_ID) - len(ids))]
    name = request.session or (request.agent.session if request.agent else request.conversation)
    session = hashed(repr((request.tenant, name)).encode()) if name else _unique()
    return Outline(f"{session:012x}", length, ids, secret)


def trace_row(outline: Outline, finished: FinishedRequest) -> RecordedRequest | None:
    """None if no engine worked on the request, since its answer's length is then unknown."""
    if finished.prompt_tokens is None or finished.model is None:
        return None
    first, cached = finished.first_token_secs, finished.cached_tokens
    if cached is None:
        cached = finished.predicted_cached_tokens or 0
    return RecordedRequest(
        timestamp=round(finished.time.timestamp() * 1000),
        duration=round(finished.duration_secs * 1000),
        model=finished.model,
        prompt_tokens=None if finished.estimated else min(finished.prompt_tokens, LONGEST_TOKENS),
        output_length=min(finished.completion_tokens or 0, LONGEST_TOKENS),
        session_id=outline.session_id,
        input_length=outline.input_length,
        hash_ids=outline.hash_ids,
        worker=finished.worker and f"{_hasher(outline.secret)(finished.worker.encode()):012x}",
        queued=round(finished.queue_secs * 1000),
        first_token=first and round(first * 1000, 1),
        cached_tokens=min(cached, LONGEST_TOKENS),
    )


def _hasher(secret: bytes) -> Callable[[bytes], int]:
    keyed = blake2b(key=secret, digest_size=_ID_BYTES)

    def hashed(data: bytes) -> int:
        (digest := keyed.copy()).update(data)
        return int.from_bytes(digest.digest())

    return hashed


def _unique() -> int:
    return random.getrandbits(8 * _ID_BYTES)
