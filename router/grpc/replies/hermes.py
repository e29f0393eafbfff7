"""Tool calls as JSON between <tool_call> and </tool_call>: Hermes, Qwen2.5, Qwen3 and others."""

from router.grpc.replies.json_call import JsonCall
from router.grpc.replies.parser import Parser, Piece, split_before_start

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_OTHER_FORMATS = ("<function=", "<arg_key>")  # these use the same tags, around XML


class Hermes(Parser):
    markers = (_OPEN, _CLOSE)

    def __init__(self, prompt_end: str = "") -> None:
        self._held = ""  # could be the start of a tag
        self._opening: list[str] = []  # the tag and its spaces, until a call is certain
        self._call: JsonCall | None = None
        self._after_call = False

    @staticmethod
    def fits(template: str) -> bool:
        return _OPEN in template and not any(sign in template for sign in _OTHER_FORMATS)

    def feed(self, text: str) -> list[Piece]:
        text, self._held = self._held + text, ""
        pieces: list[Piece] = []
        while text:
            if self._call:
                pieces += self._call.feed(text)
                if (rest := self._call.rest) is None:
                    break
                text, self._after_call = rest, self._call.is_call
                pieces += self._leave_call()
            elif self._opening:
                start = text.lstrip()
                self._opening.append(text[: len(text) - len(start)])
                if (text := start).startswith("{"):
                    self._call = JsonCall()
                elif text:
                    pieces += self._leave_call()
            elif self._after_call:
                text = self._skip_closing(text.lstrip())
            else:
                content, opened, text = text.partition(_OPEN)
                if opened:
                    self._opening.append(_OPEN)
                else:
                    content, self._held = split_before_start(content, _OPEN)
                pieces.append(("content", content))
        return pieces

    def finish(self) -> list[Piece]:
        return [*self._leave_call(), ("content", "" if self._after_call else self._held)]

    def _skip_closing(self, text: str) -> str:
        if text.startswith(_CLOSE):
            return text.removeprefix(_CLOSE)
        if _CLOSE.startswith(text):
            self._held = text
            return ""
        self._after_call = False
        return text

    def _leave_call(self) -> list[Piece]:
        """What looked like a call and is none goes to the client as the model wrote it."""
        call, opening = self._call, "".join(self._opening)
        self._call, self._opening = None, []
        return [] if call and call.is_call else [("content", opening + (call.text if call else ""))]
