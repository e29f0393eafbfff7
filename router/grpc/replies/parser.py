"""Reads one choice's text as it arrives, in any of the formats of `formats.py`."""

import re
from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from router.grpc.replies.json_call import MOST_HELD, JsonCall, Piece
from router.grpc.replies.states import Format, steps_of
from router.grpc.replies.values import Types, as_json, is_text, quoted, with_quoted_keys

Ending = Literal["natural", "cut"]  # by the model, or by a limit or a stop string

_READ_AT_ONCE = 4096  # characters: what follows a call may be copied, or searched again
_UNDECIDED = frozenset({"space", "name", "header", "json call"})  # they may turn out to be content
_ROOM = {
    "space": 512,
    "name": 512,
    "header": 512,
    "key": 512,
    "value": MOST_HELD,
    "bare": 2**16,
}
_TOOL_NAME = re.compile(r"[\w.:/-]+")
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")
_HEADER_WORDS = re.compile(
    r"<\|end\|>|<\|(start|channel|constrain)\|>(assistant|analysis|commentary|final|\w*) ?"
)


class AnswerReading(Struct, frozen=True, kw_only=True):
    """How one request's answers are read."""

    formats: tuple[Format, ...]
    start: str = "answer"  # a state
    written: str = ""  # the answer's beginning from that state on, which is in the prompt
    tools: Mapping[str, Mapping[str, Types]] = {}  # those that may be called, and their arguments
    named: str | None = None  # the tool that the client asked for
    one_call: bool = False
    call_id: Callable[[str, int], str] = Format.call_id
    earlier_calls: int = 0


def _unsure(text: str) -> bool:
    return False


class Parser:
    """How the text is cut does not change what is read in it.

    `hidden` are the special tokens that are decoded only because they are in markers.
    """

    def __init__(
        self, reading: AnswerReading, hidden: tuple[str, ...] = (), may_reason: bool = True
    ):
        self._reading, self._hidden = reading, hidden
        self._steps = steps_of(reading.formats, hidden)
        # Harmony's headers are part of any grammar that it is given.
        start = reading.start if may_reason or reading.start == "header" else "answer"
        self._step = self._steps[start]
        self._room = _ROOM.get(self._step.role)  # for more held text; None where none is held
        self._pieces: list[Piece] = []
        self._begun = ""  # could be the start of a marker
        self._held: list[str] = []  # as it was written, with markers
        self._own = 0  # where the present state's text begins in that
        self._json: JsonCall | None = None
        self._tool = ""
        self._key: str | None = None  # of the argument whose value comes next
        self._types: Types = frozenset()
        self._closing = ""  # what the arguments so far lack
        self.is_content: Callable[[str], bool] = _unsure  # if so, the next text need not be fed
        self._came_from = self._step.role
        self._of_prompt = 0  # characters of the held text, which the client must not get again
        self._open_call: list[Piece] = []  # as far as the prompt has it
        if reading.written:
            self._resume(reading.written)

    @property
    def settled_in(self) -> str | None:
        """The state, if it is all that the parser knows."""
        role = self._step.role
        return role if role in ("content", "reasoning") and not self._begun else None

    def feed(self, text: str, ending: Ending | None = None) -> list[Piece]:
        pieces, self._open_call = self._open_call, []
        self._pieces = pieces
        for start in range(0, len(text), _READ_AT_ONCE):
            self._read(text[start : start + _READ_AT_ONCE], last=False)
        if ending:
            self._read("", last=True)
            self._end(ending)
        is_plain = self._step.role == "content" and not self._begun
        self.is_content = self._step.begins_no_marker if is_plain else _unsure
        return pieces

    def _resume(self, written: str) -> None:
        """Nothing of it is passed on, except a call that the answer will finish."""
        pieces, role = self.feed(written), self._step.role
        call = self._json
        if call.is_call if call else self._closing or role in ("bare", "string", "arguments"):
            last = max(at for at, (kind, _) in enumerate(pieces) if kind == "call")
            self._open_call = pieces[last:]
        else:
            held = "".join(self._held) + (call.text if call else "") + self._begun
            self._of_prompt = len(self._shown(held))

    def _read(self, text: str, last: bool) -> None:
        text, self._begun, at = self._begun + text, "", 0
        while at < len(text):
            call = self._json
            at = self._read_json(call, text, at) if call else self._read_state(text, at, last)

    def _read_state(self, text: str, at: int, last: bool) -> int:
        """Up to the next state at most. Returns how far it came."""
        step = self._step
        found = (step.search_whole if last else step.search)(text, at)
        end = found.start() if found else len(text)
        if self._room is not None and end - at > self._room:
            end = at + max(self._room, 0)
            self._take(text[at:end])
            self._fall_to(step.otherwise)
            return end
        self._take(text[at:end])
        if not found:
            return end
        marker = found[0]
        if not last and found.end() == len(text) and marker in step.beginnings:
            self._begun = marker
            return len(text)
        if marker not in step.exits:
            self._fall_to(step.otherwise)
            return end
        taken = "" if marker == "{" else marker
        if (state := self._completed(step.exits[marker])) is None:
            self._fall_to("content")
            return end
        self._enter(state, taken)
        if self._step.role not in _UNDECIDED:
            self._of_prompt = 0
        return end + len(taken)

    def _read_json(self, call: JsonCall, text: str, at: int) -> int:
        self._pieces += [piece for piece in call.feed(text[at:]) if piece[1]]
        if call.rest is None:
            return len(text)
        self._json = None
        if call.is_call:
            self._held, self._of_prompt = [], 0
            self._enter(self._step.otherwise)
        else:
            self._held.append(call.text)
            self._fall_to("content")
        return len(text) - len(call.rest)

    def _take(self, text: str) -> None:
        role = self._step.role
        if self._room is not None:
            self._held += [text] if text else []
            self._room -= len(text)
        elif not text:
            return
        elif role == "content" or role == "reasoning" or role == "arguments":
            if known := self._of_prompt:
                text, self._of_prompt = text[known:], max(known - len(text), 0)
            self._pieces += [(role, text)] if text else []
        elif role == "string":
            self._pieces.append(("arguments", quoted(text)[1:-1]))

    def _completed(self, state: str) -> str | None:
        """A marker that leads to `state` ends this one. Returns the next, or None for no call."""
        match self._step.role:
            case "string":
                self._pieces.append(("arguments", '"'))
            case "value":
                self._pieces.append(("arguments", as_json(self._text(), self._types)))
            case "bare":
                self._pieces.append(("arguments", with_quoted_keys(self._text())))
            case "key":
                self._key = self._text().strip()
            case "name":
                name = self._text().strip()
                may_be_any = not self._step.declared_only
                if not (name in self._reading.tools or (may_be_any and _TOOL_NAME.fullmatch(name))):
                    return None
                self._call(name)
            case "header" if state != "header":
                return self._body_after("".join(self._held))
        return state

    def _body_after(self, header: str) -> str:
        self._held = []
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] and "named" in self._steps:
            self._call(recipient[2])
            return "named"
        return "reasoning" if recipient or "<|channel|>analysis" in header else "answer"

    def _call(self, name: str) -> None:
        self._close()
        self._pieces.append(("call", name))
        self._tool, self._closing, self._held, self._key = name, "{}", [], None

    def _close(self) -> None:
        if self._closing:
            self._pieces.append(("arguments", self._closing))
            self._closing = ""

    def _fall_to(self, state: str) -> None:
        """No marker came, so what was held is text of `state`."""
        now, held = self._step.role, "".join(self._held)
        if (now == "name" and self._came_from == "reasoning") or (
            now == "header" and "<|channel|>analysis" in held
        ):
            state = "reasoning"
        role = self._steps[state].role
        if role in _UNDECIDED:
            if self._room is not None and self._room <= 0:
                self._fall_to("content")
            else:
                self._enter(state)
            return
        text = self._text() if role == "string" else self._shown(held)
        self._enter(state)
        self._take("" if role == "arguments" else text)

    def _shown(self, held: str) -> str:
        text = _HEADER_WORDS.sub("", held) if self._step.role == "header" else held
        for token in self._hidden:
            text = text.replace(token, "")
        return text

    def _enter(self, state: str, marker: str = "") -> None:
        step = self._steps[state]
        role = step.role
        if not (self._held and role in _UNDECIDED and self._step.role in _UNDECIDED):
            self._held, self._room = [], _ROOM.get(role)
        self._came_from, self._step = self._step.role, step
        if self._room is not None:
            self._held.append(marker)
            self._own, self._room = len(self._held), self._room - len(marker)
        if role in _UNDECIDED or role == "content" or state == "calls":
            self._close()
        if role == "value" or role == "string":
            self._begin_value()
        elif role == "json call":
            self._json = JsonCall(self._reading.tools)
        elif role == "json arguments":
            self._json, self._closing = JsonCall(), ""
        elif role == "bare":
            self._closing = ""
        elif role == "arguments":
            self._pieces.append(("call", self._reading.named or ""))

    def _begin_value(self) -> None:
        if self._key is not None:
            before = "{" if self._closing == "{}" else ", "
            self._pieces.append(("arguments", f"{before}{quoted(self._key)}: "))
            self._types = self._reading.tools.get(self._tool, {}).get(self._key, frozenset())
            self._key, self._closing = None, "}"
        if self._step.role == "string":
            self._pieces.append(("arguments", '"'))
        elif is_text(self._types):
            self._room = len("null")

    def _text(self) -> str:
        return "".join(self._held[self._own :])

    def _end(self, ending: Ending) -> None:
        """Arguments that were cut short stay unclosed, so that nobody takes them for whole."""
        role = self._step.role
        if self._json and not self._json.is_call:
            self._held.append(self._json.text)
            self._fall_to("content")
        elif role == "space":
            self._fall_to("reasoning" if self._step.otherwise == "reasoning" else "content")
        elif role == "name" or role == "header":
            if ending == "natural" or not self._began_call():
                self._fall_to("content")
        elif ending == "natural":
            self._completed("calls")
            self._close()

    def _began_call(self) -> bool:
        if self._step.role == "header":
            return bool(_RECIPIENT.search("".join(self._held)))
        begun = self._text().strip()
        if self._came_from == "space":  # within a call's tags
            return bool(_TOOL_NAME.fullmatch(begun or "_"))
        return any(name.startswith(begun) for name in self._reading.tools)
