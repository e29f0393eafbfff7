"""Spares a worker's /tokenize the earlier turns of a long chat that has grown by tool calls.

The worker tokenizes the chat's last known step, without and with the new messages, and the
difference is added to the known tokens. The template is not known here, so each chat proves that
this is right against its whole text: at first, and again every so often. Any other new message,
such as a user's, often changes how earlier turns are rendered, so that chat is sent whole.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128, xxh3_128_digest

from actors.blockkeys import TOKEN_BYTES
from router.engines.chat_format import Json
from router.prompts.turn_cache import Memo

Tokenize = Callable[[Json], Awaitable[bytes | None]]

_MIN_BYTES = 2**16
_MAX_MESSAGES = 8192
_TURNS_A_PROOF = 16
_UNPROVEN, _DISPROVEN = 0, -1
_MAX_NEW_MESSAGES = 64
_MAX_CUE_BYTES = 16 * TOKEN_BYTES  # the cue for an answer, which the answer may replace
_SEAM_BYTES = 8 * TOKEN_BYTES
_PIECE_BYTES = 2**14  # tokens are kept in pieces, which a chat's turns share
_QUESTION = {"role": "user", "content": "Go on."}  # templates want one before an answer


class _EarlierTurn(NamedTuple):
    pieces: list[bytes]  # the keys of its tokens
    trust: int  # how many further turns need no proof


def is_worth_splicing(request: Json, text_bytes: int) -> bool:
    messages = request.get("messages")
    return (
        text_bytes >= _MIN_BYTES and type(messages) is list and 0 < len(messages) <= _MAX_MESSAGES
    )


class Splicer:
    def __init__(self, request: Json, memo: Memo, root: int) -> None:
        """This hashes the whole chat."""
        self._request, self._memo, self._root = request, memo, root
        messages: list[Json] = request["messages"]
        first_new = len(messages)
        while first_new > max(1, len(messages) - _MAX_NEW_MESSAGES):
            if not _is_tool_step(messages[first_new - 1]):
                break
            first_new -= 1
        hasher = xxh3_128(msgspec.json.encode(request | {"messages": None}), root)
        self._keys = {}  # by how many messages the chat had
        for length, message in enumerate(messages, 1):
            hasher.update(msgspec.json.encode(message))
            if length >= first_new:
                self._keys[length] = ("chat", hasher.digest())

    async def pieces(self, tokenize: Tokenize) -> list[bytes]:
        """The chat's tokens, cut where earlier turns' were; none if the worker gave none."""
        length, before, trust = self._longest_known()
        if trust > _UNPROVEN and (tokens := await self._spliced(tokenize, length, before)):
            trust -= 1
        elif not (tokens := await tokenize(self._request)):
            return []
        elif before and trust == _UNPROVEN:
            spliced = await self._spliced(tokenize, length, before)
            trust = _TURNS_A_PROOF if spliced == tokens else _DISPROVEN if spliced else trust
        pieces = [tokens[at : at + _PIECE_BYTES] for at in range(0, len(tokens), _PIECE_BYTES)]
        keys = [xxh3_128_digest(piece, self._root) for piece in pieces]
        self._memo.put(self._keys[len(self._request["messages"])], _EarlierTurn(keys, trust))
        return [self._memo.get(key, bytes, piece) for key, piece in zip(keys, pieces, strict=True)]

    async def _spliced(self, tokenize: Tokenize, length: int, before: bytes) -> bytes | None:
        messages, start = self._request["messages"], length - 1
        while start and _role(messages[start]) not in ("user", "assistant"):
            start -= 1
        step = [_QUESTION] * (_role(messages[start]) == "assistant") + messages[start:length]
        rest = {k: v for k, v in self._request.items() if k not in ("tools", "tool_choice")}
        old = await tokenize(rest | {"messages": step})
        new = old and await tokenize(rest | {"messages": step + messages[length:]})
        return _splice(before, old, new) if old and new else None

    def _longest_known(self) -> tuple[int, bytes, int]:
        """How many messages that turn had, its tokens, and the trust in it."""
        for length, key in list(self._keys.items())[-2::-1]:  # the last is this turn's own
            known = self._memo.peek(key)
            if known and all(pieces := list(map(self._memo.peek, known.pieces))):
                return length, b"".join(pieces), known.trust
        return 0, b"", _UNPROVEN


def _splice(before: bytes, old: bytes, new: bytes) -> bytes | None:
    """`before`, changed at its end as `old` was changed into `new`; None if more was changed."""
    kept = max(len(old) - _MAX_CUE_BYTES, 0)
    if not new.startswith(old[:kept]):
        return None
    while kept < len(old) and new.startswith(old[kept : kept + TOKEN_BYTES], kept):
        kept += TOKEN_BYTES
    if kept < _SEAM_BYTES or not before.endswith(old[kept - _SEAM_BYTES :]):
        return None
    return before[: len(before) - (len(old) - kept)] + new[kept:]


def _is_tool_step(message: Any) -> bool:
    role = _role(message)
    return role == "tool" or (role == "assistant" and bool(message.get("tool_calls")))


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None
