"""One tool call written as {"name": ..., "arguments": {...}}, read as it arrives."""

import re
from collections.abc import Container
from typing import Literal

import msgspec

# A "call" holds a tool's name, and the "arguments" that follow it add up to its JSON.
Piece = tuple[Literal["content", "reasoning", "call", "arguments"], str]

MOST_HELD = 2**20  # characters, of what cannot be passed on before it has ended

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_LONGEST_HEAD = 512
_IN_STRING, _OUTSIDE = re.compile(r'["\\]'), re.compile(r'["{}\[\]<]')


class _Whole(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"")
    parameters: msgspec.Raw = msgspec.Raw(b"")


class _Nesting:
    """Finds where a JSON object ends. A tag outside its strings ends one that was left open."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._quoted = self._escaped = False

    def end_in(self, text: str) -> int | None:
        at = 0
        while at < len(text):
            if self._escaped:
                self._escaped, at = False, at + 1
                continue
            if not (found := (_IN_STRING if self._quoted else _OUTSIDE).search(text, at)):
                break
            sign, at = found[0], found.end()
            if sign == "<":
                return at - 1
            if sign == "\\":
                self._escaped = True
            elif sign == '"':
                self._quoted = not self._quoted
            else:
                self._depth += 1 if sign in "{[" else -1
                if self._depth <= 0:
                    return at
        return None


class JsonCall:
    """Feed it from the opening brace on, until `rest` is set.

    If the name comes first, the arguments are passed on as they come. Any other call is held to
    its end, and if it is no call after all, `text` has all that it was fed. Without `tools`, the
    call has been named, and the object is its arguments.
    """

    def __init__(self, tools: Container[str] | None = None) -> None:
        self.rest: str | None = None  # what followed the object
        self.is_call = self._in_arguments = tools is None
        self._tools = tools
        self._held: list[str] = []
        self._room = MOST_HELD
        self._head = ""
        self._nesting = _Nesting()

    @property
    def text(self) -> str:
        return "".join(self._held)

    def feed(self, text: str) -> list[Piece]:
        if self.is_call:
            return self._pass_on(text)
        if (seen := len(self._head)) < _LONGEST_HEAD:
            self._head += text[: _LONGEST_HEAD - seen]
            if head := _HEAD.match(self._head):
                self.is_call = self._in_arguments = True
                self._nesting = _Nesting()
                return [("call", head[1]), *self._pass_on(text[head.end() - seen :])]
        end = self._nesting.end_in(text[: self._room])
        if end is None and len(text) >= self._room:
            end = self._room
        self._held.append(text[:end])
        self._room -= len(text)
        if end is None:
            return []
        self.rest = text[end:]
        return self._read_whole()

    def _pass_on(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        if self._in_arguments:
            end = self._nesting.end_in(text)
            pieces.append(("arguments", text[:end]))
            if end is None:
                return pieces
            if self._tools is None:
                self.rest = text[end:]
                return pieces
            text, self._in_arguments, self._nesting = text[end:], False, _Nesting(depth=1)
        if (end := self._nesting.end_in(text)) is not None:
            self.rest = text[end:]
        return pieces

    def _read_whole(self) -> list[Piece]:
        try:
            call = msgspec.json.decode(self.text, type=_Whole)
            arguments = bytes(call.arguments or call.parameters).decode()
            if arguments.startswith('"'):  # some models quote them, as the API does
                arguments = msgspec.json.decode(arguments)
        except (ValueError, RecursionError):
            return []
        self.is_call = bool(call.name and (arguments or call.name in (self._tools or ())))
        return [("call", call.name), ("arguments", arguments or "{}")] if self.is_call else []
