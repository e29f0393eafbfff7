"""Prepares the rows that a router recorded: one model's, in order, and in the engines' tokens."""

import math
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from messages.recording import LONGEST_TOKENS, TOKENS_PER_ID, RecordedRequest
from router.sim.replay.results import Result

_MODELS_NAMED = 10


def prepared(rows: list[RecordedRequest], model: str | None) -> list[RecordedRequest]:
    """Raises ValueError unless `model` settles which rows are meant."""
    models = Counter(row.model for row in rows)
    if model not in models and (model or len(models) > 1):
        named = ", ".join(f"{name!r} ({n} rows)" for name, n in models.most_common(_MODELS_NAMED))
        raise ValueError(f"has requests for {named}; choose one with --recorded-model")
    rows = sorted((row for row in rows if model in (None, row.model)), key=lambda r: r.timestamp)
    counted = [(row.prompt_tokens, row.input_length) for row in rows if row.prompt_tokens]
    # One ratio for all rows, so that those which shared a prefix still do.
    ratio = sum(real for real, _ in counted) / sum(own for _, own in counted) if counted else 1
    return [_scaled(row, ratio) for row in rows]


def with_delays(rows: list[RecordedRequest]) -> Iterator[tuple[RecordedRequest, float]]:
    """Each with the milliseconds since its session's previous answer ended."""
    ended: dict[str, float] = {}
    for row in rows:
        yield row, max(0.0, row.timestamp - ended.get(row.session_id, row.timestamp))
        ended[row.session_id] = row.timestamp + row.duration


def as_results(rows: list[RecordedRequest]) -> list[Result]:
    """What their clients saw. The first token of an answer that was not streamed is NaN."""
    return [
        Result(
            at=(row.timestamp - rows[0].timestamp) / 1000,
            prompt_tokens=row.prompt_tokens or row.input_length,
            first_token_secs=(row.first_token or math.nan) / 1000,
            total_secs=max(row.duration, 1) / 1000,
            cached_tokens=row.cached_tokens,
        )
        for row in rows
    ]


def _scaled(row: RecordedRequest, ratio: float) -> RecordedRequest:
    """A new block is named after the old one in which it ends."""
    length, old = min(max(1, round(row.input_length * ratio)), LONGEST_TOKENS), row.hash_ids
    ends = range(1, math.ceil(length / TOKENS_PER_ID) + 1)
    ids = [old[min(math.ceil(end / ratio), len(old)) - 1] << 16 | end for end in ends]
    return replace(row, input_length=length, hash_ids=ids)
