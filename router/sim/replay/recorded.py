"""Prepares the rows that a router recorded: one model's, in order, and in the engines' tokens."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, takewhile

from msgspec.structs import replace

from messages.recording import LONGEST_TOKENS, RECORDING_VERSION, TOKENS_PER_ID, RecordedRequest
from router.sim.replay.results import Result
from router.sim.scheduler import KnownHit

_MODELS_NAMED = 10


def prepared(rows: list[RecordedRequest], model: str | None) -> list[RecordedRequest]:
    """Raises ValueError unless `model` settles which rows are meant."""
    if (version := max(row.recording for row in rows)) > RECORDING_VERSION:
        raise ValueError(f"is a recording of version {version}, which takes a newer warmroute")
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


def with_shown_tokens(rows: list[RecordedRequest]) -> Iterator[tuple[RecordedRequest, int]]:
    """Each with the leading tokens that its ids show it to share with an earlier row."""
    seen = set[int]()
    for row in rows:
        shared = len([*takewhile(seen.__contains__, row.hash_ids)])
        yield row, min(shared * TOKENS_PER_ID, row.input_length)
        seen.update(row.hash_ids)


def hidden_hits(rows: list[RecordedRequest]) -> Iterator[tuple[int, KnownHit | None]]:
    """For each row, what it found cached although its ids do not show that.

    First, the tokens that were cached before the recording began. Then its whole hit, if that went
    further still: into the previous answer, or part of the way through an id.
    """
    sessions = set[str]()
    for row, shown in with_shown_tokens(rows):
        # The replayed prompt may have another length, and it is the rest that takes the time.
        rest = max((row.prompt_tokens or row.input_length) - row.cached_tokens, 0)
        hit = row.input_length - rest if row.cached_tokens else 0
        whole = hit - hit % TOKENS_PER_ID
        warm = whole if whole > shown and row.session_id not in sessions else 0
        sessions.add(row.session_id)
        yield warm, KnownHit(hit, needs) if hit > (needs := max(shown, warm)) else None


def most_workers(rows: list[RecordedRequest]) -> int:
    """At one time. A worker that was replaced has another name from then on."""
    first = {row.worker: row.timestamp for row in reversed(rows)}
    last = {row.worker: row.timestamp + row.duration + 1 for row in rows}
    changes = [(at, 1) for at in first.values()] + [(at, -1) for at in last.values()]
    return max(accumulate(change for _, change in sorted(changes)))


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
