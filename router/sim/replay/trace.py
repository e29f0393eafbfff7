"""Requests to replay: read from a trace of arrivals or of sessions, and turned into prompts."""

import math
from collections.abc import Callable, Iterator
from hashlib import shake_128
from itertools import islice
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from messages.recording import TOKENS_PER_ID, Length, Milliseconds, RecordedRequest
from router.sim.replay.recorded import hidden_hits, prepared, with_delays
from router.sim.replay.trace_file import (
    AZURE_HEADER,
    AzureTable,
    TraceError,
    TraceFormat,
    filled_lines,
    format_of,
)
from router.sim.scheduler import KnownHit

TimeUnit = Literal["ms", "s"]

_MOST_CSV_ROWS = 1_000_000  # a week of Azure's has tens of millions
_CHARACTERS_PER_MESSAGE = 8192
_FIRST_TOKEN, _TOKENS = 1000, 30_000  # ordinary tokens in any common vocabulary
# With its space, each word is one token for most tokenizers, the simulated one included.
_WORDS = np.frombuffer(
    b" the and for are but not you all any can had her was one our out day get has him his how"
    b" man new now old see two way who boy did its let put say she too use red sun top run",
    "S4",
)


class TraceRow(Struct, frozen=True):
    """One request. Rows whose `hash_ids` start alike share that prefix."""

    timestamp: Milliseconds
    input_length: Length
    output_length: Length
    hash_ids: list[int]
    tokens_per_id: int = TOKENS_PER_ID
    warm_tokens: Length = 0  # leading ones, that were cached before the trace began
    known_hit: KnownHit | None = None

    @property
    def max_tokens(self) -> int:
        return max(1, self.output_length)

    def token_ids(self) -> NDArray[np.uint32]:
        size = min(self.tokens_per_id, self.input_length)
        ids = self.hash_ids[: -(-self.input_length // size)]
        noise = b"".join(shake_128(b"%d" % id_).digest(2 * size) for id_ in ids)
        drawn: NDArray[np.uint32] = np.frombuffer(noise, "<u2", self.input_length).astype("<u4")
        return drawn % _TOKENS + _FIRST_TOKEN

    def text(self) -> str:
        return _WORDS[self.token_ids() % len(_WORDS)].tobytes().decode()

    def chat(self) -> list[dict[str, str]]:
        """The text, cut into messages at fixed places, so a longer chat extends a shorter one."""
        text, messages = self.text(), []
        for start in range(0, len(text), _CHARACTERS_PER_MESSAGE):
            content = text[start : start + _CHARACTERS_PER_MESSAGE]
            messages += [
                {"role": "user", "content": content},
                {"role": "assistant", "content": "ok"},
            ]
        return messages[:-1]


class SessionTurn(Struct, frozen=True):
    """One request of a session."""

    session_id: str | int
    input_length: Length
    output_length: Length
    hash_ids: list[int]
    delay: Milliseconds = 0  # from the end of the previous answer
    tokens_per_id: int = TOKENS_PER_ID

    def row(self) -> TraceRow:
        return TraceRow(0, self.input_length, self.output_length, self.hash_ids, self.tokens_per_id)


Session = list[SessionTurn]
_Line = TypeVar("_Line", TraceRow, SessionTurn, RecordedRequest)
_Sized = TypeVar("_Sized", TraceRow, SessionTurn)


def read_trace(
    path: Path,
    skip: int = 0,
    limit: int | None = None,
    model: str | None = None,
    unit: TimeUnit | None = None,
) -> list[TraceRow]:
    """Up to `limit` rows after the first `skip`, in order of arrival, timed in milliseconds."""
    form = _checked_format(path, model)
    if form == "recorded":
        rows = as_trace(read_recorded(path, model, skip, limit))
    elif form == "azure":
        rows = _read_azure(path, skip, limit)
    else:
        rows = _read_json(path, TraceRow, skip, limit)
    if form != "azure" and (unit == "s" or (form == "alibaba" and not unit)):
        rows = [replace(row, timestamp=row.timestamp * 1000) for row in rows]
    return sorted(rows, key=lambda row: row.timestamp)


def read_sessions(path: Path, model: str | None = None) -> list[Session]:
    if (form := _checked_format(path, model)) == "azure":
        raise TraceError(f"{path} has no sessions; replay it without --agents")
    recorded = [
        SessionTurn(row.session_id, row.input_length, row.output_length, row.hash_ids, delay)
        for row, delay in with_delays(read_recorded(path, model) if form == "recorded" else [])
    ]
    sessions: dict[str | int, Session] = {}
    for turn in recorded or _read_json(path, SessionTurn):
        sessions.setdefault(turn.session_id, []).append(turn)
    return list(sessions.values())


def read_recorded(
    path: Path, model: str | None = None, skip: int = 0, limit: int | None = None
) -> list[RecordedRequest]:
    size = _IdSize(TOKENS_PER_ID, TOKENS_PER_ID)
    most = None if model else limit  # other models' rows do not count
    rows = _read(
        path, filled_lines(path), lambda _, line: _parse(line, RecordedRequest, size), skip, most
    )
    try:
        return prepared(rows, model)[:limit]
    except ValueError as error:
        raise TraceError(f"{path} {error}") from None


def as_trace(rows: list[RecordedRequest]) -> list[TraceRow]:
    return [
        TraceRow(r.timestamp, r.input_length, r.output_length, r.hash_ids, TOKENS_PER_ID, *hidden)
        for r, hidden in zip(rows, hidden_hits(rows), strict=True)
    ]


def _checked_format(path: Path, model: str | None) -> TraceFormat:
    if (form := format_of(path)) != "recorded" and model:
        raise TraceError(f"{path} is not a recording, so --recorded-model has no effect")
    return form


class _IdSize(Struct):
    """The numbers of tokens that an id may stand for, going by the rows so far."""

    least: int = 1
    most: float = math.inf

    @property
    def likeliest(self) -> int:
        usual = (TOKENS_PER_ID, 1 << (self.least - 1).bit_length(), self.least)
        return next(size for size in usual if self.least <= size <= self.most)

    def narrow(self, tokens: int, ids: int) -> None:
        """Only the last id of a row may stand for fewer."""
        least = max(self.least, -(-tokens // max(ids, 1)))
        most = min(self.most, (tokens - 1) // (ids - 1)) if ids > 1 else self.most
        if least > most or not ids:
            raise ValueError(
                f"{tokens} tokens need {-(-tokens // self.likeliest)} hash_ids, "
                f"one for each {self.likeliest}, and the row has {ids}"
            )
        self.least, self.most = least, most


def _read_json(
    path: Path, kind: type[_Sized], skip: int = 0, limit: int | None = None
) -> list[_Sized]:
    size = _IdSize()
    rows = _read(path, filled_lines(path), lambda _, line: _parse(line, kind, size), skip, limit)
    return [replace(row, tokens_per_id=size.likeliest) for row in rows]


def _read_azure(path: Path, skip: int, limit: int | None) -> list[TraceRow]:
    table = AzureTable(path)

    def parse(number: int, line: str) -> TraceRow:
        """One id of its own stands for the whole prompt."""
        time, prompt, answer = table.parse(line)
        return TraceRow(time, max(prompt, 1), answer, [number], max(prompt, 1))

    rows = _read(path, table.rows, parse, skip, limit or _MOST_CSV_ROWS + 1)
    if len(rows) > _MOST_CSV_ROWS:
        raise TraceError(f"{path} has over {_MOST_CSV_ROWS:,} rows; take some with --requests")
    return rows


def _read(
    path: Path,
    lines: Iterator[tuple[int, str]],
    parse: Callable[[int, str], _Line],
    skip: int,
    limit: int | None,
) -> list[_Line]:
    rows: list[_Line] = []
    for number, line in islice(lines, skip, limit and skip + limit):
        try:
            rows.append(parse(number, line))
        except (ValueError, RecursionError) as error:
            raise TraceError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise TraceError(f"{path} has no rows" + (f" after the first {skip}" if skip else ""))
    return rows


def _parse(line: str, kind: type[_Line], size: _IdSize) -> _Line:
    if not line.lstrip().startswith("{"):
        raise ValueError(
            "each line must hold one JSON object, with no array or comment around it; "
            f"a CSV file needs the columns {AZURE_HEADER}"
        )
    fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    if kind is TraceRow and "session_id" in fields and "timestamp" not in fields:
        raise ValueError("a trace of sessions has no timestamps; replay it with --agents N")
    if kind is SessionTurn and "timestamp" in fields and "session_id" not in fields:
        raise ValueError("--agents needs a session_id in each row; replay this trace without it")
    row = msgspec.json.decode(line, type=kind, strict=False)
    if not row.input_length:
        raise ValueError("input_length must be at least 1")
    size.narrow(row.input_length, len(row.hash_ids))
    return row


def arrivals(rows: list[TraceRow], speedup: float) -> list[float]:
    """Seconds from the first row."""
    return [(row.timestamp - rows[0].timestamp) / 1000 / speedup for row in rows]


def describe_pace(rows: list[TraceRow]) -> str:
    span = arrivals(rows, 1)[-1]
    rate = f", {(len(rows) - 1) / span:,.2f} requests a second" if span else ""
    return f"The trace spans {span:,.3f} s{rate}."


def is_dated_in_seconds(rows: list[TraceRow]) -> bool:
    """Read as milliseconds, such a trace would be from January 1970."""
    return 1e9 <= rows[0].timestamp < 1e10


def is_brief_flood(rows: list[TraceRow]) -> bool:
    """As a trace in seconds is, when it is read as milliseconds."""
    span = arrivals(rows, 1)[-1]
    fractional = any(row.timestamp % 1 for row in rows)
    return span > 0 and (len(rows) - 1) / span > (10 if fractional else 100)
