"""Decodes large JSON piece by piece. Python holds up every other thread during one decode.

Engines parse with `json`, which also takes NaN, lone surrogates and a byte order mark. So does
this module, and no other needs to know: every string that it gives is valid text.
"""

import json
import math
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from router.http.wire import RefusalError
from router.process.threads import checkpoint

MAX_JSON_DEPTH = 128

_PIECE_BYTES = 2**16
_SCAN_BYTES = _STRING_PIECE_BYTES = 2**18
_LONGEST_PIECE_BYTES = 2**22  # only a number or blank space cannot be split to fit
_LONGEST_CHARACTER_BYTES = 12  # an escaped surrogate pair
_QUOTE, _OPEN, _CLOSE, _COMMA, _COLON = range(1, 6)
_KIND_OF = {'"': _QUOTE, "[": _OPEN, "{": _OPEN, "]": _CLOSE, "}": _CLOSE, ",": _COMMA, ":": _COLON}
_SURROGATE_PAIR = re.compile(rb"\\u[dD][89abAB]..\\u[dD][c-fC-F]")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = bytes(_KIND_OF.get(chr(byte), 0) for byte in range(256))


def too_deep() -> RefusalError:
    return RefusalError(400, "json_too_deep", f"The body nests over {MAX_JSON_DEPTH} levels deep.")


def members_of(text: bytes) -> dict[str, Raw]:
    """The client's own bytes for each field of a body that has been accepted."""
    try:
        return msgspec.json.decode(text, type=dict[str, Raw])
    except ValueError:
        return LargeJson(text).members()


class LargeJson:
    """Where a text's marks are: the brackets, commas and colons outside its strings.

    Too many values or levels raise `RefusalError` when they are met, and bad JSON `ValueError`.
    """

    def __init__(self, text: bytes, max_values: float = math.inf) -> None:
        self._text, self._bytes = memoryview(text), text
        found = []
        values, depth, quoted, escaped = 0, 0, 0, False
        for start in range(0, len(text) + 1, _SCAN_BYTES):
            first = start + escaped
            part = text[first : start + _SCAN_BYTES]
            if b"\\" in part:
                part = part.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            escaped = part.endswith(b"\\")
            kinds = np.frombuffer(part.translate(_KINDS), np.uint8)
            places = np.flatnonzero(kinds != 0)
            kinds = kinds[places]
            quotes = kinds == _QUOTE
            bare = ~(quotes | (np.logical_xor.accumulate(quotes) ^ bool(quoted)))
            quoted ^= int(np.count_nonzero(quotes)) & 1
            places, kinds = places[bare], kinds[bare]
            steps = (kinds == _OPEN).astype(np.int32) - (kinds == _CLOSE)
            depths = depth + steps.cumsum()
            depth += int(steps.sum())
            values += int(np.count_nonzero(kinds != _CLOSE))  # one follows every other mark
            if values > max_values:
                message = f"The body holds over {max_values} JSON values (max_json_values)."
                raise RefusalError(413, "too_many_json_values", message)
            if depths.max(initial=0) > MAX_JSON_DEPTH:
                raise too_deep()
            if depths.min(initial=0) < 0:
                raise ValueError("it closes a bracket that is not open")
            found.append((places + first, np.where(kinds == _COMMA, depths, 0).astype(np.uint8)))
        self._places = np.concatenate([places for places, _ in found])
        self._comma_depths = np.concatenate([depths for _, depths in found])

    def value(self) -> Any:
        return self._value(0, len(self._text), 1)

    def members(self) -> dict[str, Raw]:
        """The text of each field of a valid object."""
        if len(self._places) <= 2:
            return {}
        members = {}
        for before, end in pairwise(self._bounds(0, len(self._places), 1).tolist()):
            name, start = self._name(before + 1, end)
            members[name] = Raw(self._text[start:end])
        return members

    def _value(self, start: int, end: int, depth: int) -> Any:
        text = self._text
        low, high = self._places.searchsorted((start, end)).tolist()
        if end - start <= _PIECE_BYTES:
            return _piece(start, end, text[start:end])
        if high == low and self._bytes.find(b'"', start, end) >= 0:
            return self._string(start, end)
        if high - low < 2:
            return _piece(start, end, text[start:end])
        bounds = self._bounds(low, high, depth)
        left, right = text[bounds[0] :][:1], text[bounds[-1] :][:1]
        whole = _piece(start, end, text[start : bounds[0] + 1], text[bounds[-1] : end])  # empty
        if high - low == 2 and self._is_blank(int(bounds[0]) + 1, int(bounds[-1])):
            return whole
        add = whole.extend if isinstance(whole, list) else whole.update
        at = 0
        while at < len(bounds) - 1:
            checkpoint()
            start = int(bounds[at]) + 1
            at = max(int(bounds.searchsorted(start + _PIECE_BYTES, "right")) - 1, at + 1)
            end = int(bounds[at])
            if end - start <= _PIECE_BYTES:
                if not (items := _piece(start, end, left, text[start:end], right)):
                    raise _malformed(start, end)
                add(items)
            elif isinstance(whole, list):
                whole.append(self._value(start, end, depth + 1))
            else:
                name, start = self._name(start, end)
                whole[name] = self._value(start, end, depth + 1)
        return whole

    def _is_blank(self, start: int, end: int) -> bool:
        last = min(end, start + _LONGEST_PIECE_BYTES)
        return last == end and not self._bytes[start:last].strip(b" \t\r\n")

    def _string(self, start: int, end: int) -> str:
        text = self._text
        at, last = self._bytes.find(b'"', start, end) + 1, self._bytes.rfind(b'"', start, end)
        if not 0 < at <= last:
            raise _malformed(start, end)
        pieces = [_piece(start, end, text[start:at], text[last:end])]  # empty
        while at < last:
            # A cut inside a character leaves a piece that is not valid, or half a surrogate pair.
            wanted = min(at + _STRING_PIECE_BYTES, last)
            for cut in range(wanted, min(wanted + _LONGEST_CHARACTER_BYTES, last) + 1):
                with suppress(ValueError):
                    if not _SURROGATE_PAIR.match(text, cut - _LONGEST_CHARACTER_BYTES // 2):
                        piece = _decoded(b'"%b"' % self._bytes[at:cut])
                        break
            else:
                raise _malformed(at, wanted)
            pieces.append(piece)
            at = cut
        return "".join(pieces)

    def _bounds(self, low: int, high: int, depth: int) -> Any:
        """The places of a container's brackets, and of its own commas between them."""
        own = self._comma_depths[low:high] == depth
        own[0] = own[-1] = True
        return self._places[low:high][own]

    def _name(self, start: int, end: int) -> tuple[str, int]:
        """A member's name, and where its value starts."""
        colon = int(self._places[self._places.searchsorted(start)])
        if self._text[colon] != ord(":"):
            raise _malformed(start, end)
        return self._string(start, colon), colon + 1


def _piece(start: int, end: int, *parts: bytes | memoryview) -> Any:
    if sum(map(len, parts)) > _LONGEST_PIECE_BYTES:
        raise ValueError(f"a number or blank space near byte {start} is too long")
    try:
        return _decoded(b"".join(parts))
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg}, near byte {start + error.pos}") from None


def _decoded(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:
        value = json.loads(text.decode("utf-8-sig", "surrogatepass"))
        return json.loads(_LONE_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))


def _malformed(start: int, end: int) -> ValueError:
    return ValueError(f"it is malformed between bytes {start} and {end}")
