"""Requests to replay: read from a trace of arrivals or of sessions, and turned into prompts."""

import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from hashlib import shake_128
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from messages.recording import TOKENS_PER_ID, Length, Milliseconds, RecordedRequest
from router.sim.replay.recorded import prepared, with_delays

_LONGEST_LINE = 2**20
_RECORDED = re.compile(r'"recording"\s*:\s*"?\d')
_CHARACTERS_PER_MESSAGE = 8192
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
_FIRST_TOKEN, _TOKENS = 1000, 30_000  # ordinary tokens in any common vocabulary
# With its space, each word is one token for most tokenizers, the simulated one included.
_WORDS = np.frombuffer(
    b" the and for are but not you all any can had her was one our out day get has him his how"
    b" man new now old see two way who boy did its let put say she too use red sun top run",
    "S4",
)


class TraceError(ValueError):
    """The message names the file, the line and the cause."""


class TraceRow(Struct, frozen=True):
    """One request. Rows whose `hash_ids` start alike share that prefix."""

    timestamp: Milliseconds
    input_length: Length
    output_length: Length
    hash_ids: list[int]

    @property
    def max_tokens(self) -> int:
        return max(1, self.output_length)

    def token_ids(self) -> NDArray[np.uint32]:
        noise = b"".join(shake_128(b"%d" % id_).digest(2 * TOKENS_PER_ID) for id_ in self.hash_ids)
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

    def row(self) -> TraceRow:
        return TraceRow(0, self.input_length, self.output_length, self.hash_ids)


Session = list[SessionTurn]
_Line = TypeVar("_Line", TraceRow, SessionTurn, RecordedRequest)


def read_trace(
    path: Path, skip: int = 0, limit: int | None = None, model: str | None = None
) -> list[TraceRow]:
    """Up to `limit` rows after the first `skip`, in order of arrival."""
    if recorded := _read_recorded(path, model, skip, limit):
        return [
            TraceRow(r.timestamp, r.input_length, r.output_length, r.hash_ids) for r in recorded
        ]
    return sorted(_read(path, TraceRow, skip, limit), key=lambda row: row.timestamp)


def read_sessions(path: Path, model: str | None = None) -> list[Session]:
    recorded = [
        SessionTurn(row.session_id, row.input_length, row.output_length, row.hash_ids, delay)
        for row, delay in with_delays(_read_recorded(path, model))
    ]
    sessions: dict[str | int, Session] = {}
    for turn in recorded or _read(path, SessionTurn):
        sessions.setdefault(turn.session_id, []).append(turn)
    return list(sessions.values())


def _read_recorded(
    path: Path, model: str | None, skip: int = 0, limit: int | None = None
) -> list[RecordedRequest]:
    """Empty if the trace is not one that a router recorded."""
    with closing(_lines(path)) as lines:
        if not _RECORDED.search(next((line for line in lines if line.strip()), "")):
            return []
    rows = _read(path, RecordedRequest, skip, limit)
    try:
        return prepared(rows, model)
    except ValueError as error:
        raise TraceError(f"{path} {error}") from None


def _read(path: Path, kind: type[_Line], skip: int = 0, limit: int | None = None) -> list[_Line]:
    rows: list[_Line] = []
    filled = ((number, line) for number, line in enumerate(_lines(path), 1) if line.strip())
    for number, line in islice(filled, skip, limit and skip + limit):
        try:
            rows.append(_parse(line, kind))
        except (ValueError, RecursionError) as error:
            raise TraceError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise TraceError(f"{path} has no rows" + (f" after the first {skip}" if skip else ""))
    return rows


def _lines(path: Path) -> Generator[str]:
    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as raw:
        try:
            file = TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))
            yield from iter(lambda: file.readline(_LONGEST_LINE), "")
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
            raise TraceError(f"{path} cannot be read: {error}") from None


def _parse(line: str, kind: type[_Line]) -> _Line:
    if not line.lstrip().startswith("{"):
        raise ValueError("each line must hold one JSON object, with no array or comment around it")
    fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    if kind is TraceRow and "session_id" in fields and "timestamp" not in fields:
        raise ValueError("a trace of sessions has no timestamps; replay it with --agents N")
    if kind is SessionTurn and "timestamp" in fields and "session_id" not in fields:
        raise ValueError("--agents needs a session_id in each row; replay this trace without it")
    row = msgspec.json.decode(line, type=kind, strict=False)
    if not row.input_length:
        raise ValueError("input_length must be at least 1")
    if len(row.hash_ids) != (needed := -(-row.input_length // TOKENS_PER_ID)):
        raise ValueError(
            f"{row.input_length} tokens need {needed} hash_ids, one for each {TOKENS_PER_ID}, "
            f"and the row has {len(row.hash_ids)}"
        )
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
