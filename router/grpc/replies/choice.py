"""One choice of a chat or a completion, as the JSON of a chunk or of a whole answer."""

from typing import Any

from msgspec import Raw, json

from router.grpc.replies.json_call import Piece
from router.grpc.replies.parser import AnswerReading, Ending, Parser
from router.grpc.replies.text import Text
from router.grpc.replies.vocabulary import Vocabulary

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Choice:
    """Of a completion. What `take` gives is not given again."""

    def __init__(self, index: int, text: Text, vocabulary: Vocabulary, logprobs: bool) -> None:
        self.index = index
        self.text = text
        self.finish_reason: str | None = None
        self.parser: Parser | None = None
        self.opened = False  # something has been taken
        self._stop_reason: str | int | None = None
        self._vocabulary = vocabulary
        self._logprobs: list[Any] | None = [] if logprobs else None
        self._pieces: list[Piece] = []
        self._offset = 0

    @property
    def has_news(self) -> bool:
        return bool(self._pieces or self._logprobs or self.finish_reason or not self.opened)

    def add(self, text: str, ending: Ending | None = None) -> None:
        if text:
            self._pieces.append(("content", text))

    def add_logprobs(self, given: Any) -> int:
        """`given` has `token_ids`, `token_logprobs` and `top_logprobs`. Returns the bytes added."""
        assert self._logprobs is not None
        size, tops = 0, list(given.top_logprobs)
        for at, (id, value) in enumerate(zip(given.token_ids, given.token_logprobs, strict=False)):
            top = zip(tops[at].token_ids, tops[at].values, strict=False) if at < len(tops) else ()
            others = [(each, max(p, _LEAST_LOGPROB)) for each, p in top]
            self._logprobs.append(self._logprob(id, max(value, _LEAST_LOGPROB), others))
            size += 96 * (1 + len(others))
        return size

    def finish(self, reason: str, stop_reason: str | int | None) -> None:
        by_token = reason == "stop" and not isinstance(stop_reason, str)
        rest = self.text.finish(by_token) if self.text.matched is None else ""
        self.add(rest, "natural" if by_token and self.text.matched is None else "cut")
        if self.text.matched is not None:
            reason, stop_reason = "stop", self.text.matched
        self.finish_reason, self._stop_reason = reason, stop_reason

    def take(self, streamed: bool) -> Json:
        pieces, self._pieces = self._pieces, []
        choice = {"index": self.index, **self._body(pieces, streamed), "logprobs": None}
        if self._logprobs or (self._logprobs is not None and not streamed):
            choice["logprobs"], self._logprobs = self._gathered(self._logprobs), []
        choice["finish_reason"] = self.finish_reason
        if self.finish_reason:
            choice["stop_reason"] = self._stop_reason
        self.opened = True
        return choice

    def _body(self, pieces: list[Piece], streamed: bool) -> Json:
        return {"text": "".join([text for _, text in pieces])}

    def _logprob(self, id: int, value: float, others: list[tuple[int, float]]) -> Any:
        token = self._vocabulary.token(id)
        top = {self._vocabulary.token(each): p for each, p in others}
        offset, self._offset = self._offset, self._offset + len(token)
        return offset, value, token, Raw(json.encode(top | {token: value}))

    def _gathered(self, logprobs: list[Any]) -> Json:
        names = ("text_offset", "token_logprobs", "tokens", "top_logprobs")
        return {name: [each[at] for each in logprobs] for at, name in enumerate(names)}


class ChatChoice(Choice):
    reading = AnswerReading(formats=())

    _calls = _calls_taken = 0

    def add(self, text: str, ending: Ending | None = None) -> None:
        if not self.parser:
            super().add(text)
            return
        for piece in self.parser.feed(text, ending):
            self._calls += piece[0] == "call"
            if self._calls < 2 or not self.reading.one_call or piece[0] in ("content", "reasoning"):
                self._pieces.append(piece)

    def finish(self, reason: str, stop_reason: str | int | None) -> None:
        super().finish(reason, stop_reason)
        if self._calls and not self.reading.named and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"

    def _body(self, pieces: list[Piece], streamed: bool) -> Json:
        message: Json = {} if self.opened else {"role": "assistant", "content": ""}
        texts: dict[str, list[str]] = {}
        calls: dict[int, tuple[str | None, list[str]]] = {}
        for kind, text in pieces:
            if kind == "call":
                calls[self._calls_taken] = (text, [])
                self._calls_taken += 1
            elif kind == "arguments":
                calls.setdefault(self._calls_taken - 1, (None, []))[1].append(text)
            else:
                texts.setdefault(kind, []).append(text)
        message |= {field: "".join(parts) for field, parts in texts.items()}
        if "reasoning" in message:  # engines, and so clients, are split over its name
            message["reasoning_content"] = message["reasoning"]
        if calls:
            message["tool_calls"] = [
                self._call(index, name, "".join(arguments)) | ({"index": index} if streamed else {})
                for index, (name, arguments) in calls.items()
            ]
            if not streamed and not message["content"].strip():
                message["content"] = None
        return {"delta" if streamed else "message": message}

    def _call(self, index: int, name: str | None, arguments: str) -> Json:
        if name is None:
            return {"function": {"arguments": arguments}}
        id = self.reading.call_id(name, self.reading.earlier_calls + index)
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _logprob(self, id: int, value: float, others: list[tuple[int, float]]) -> Any:
        top = [self._entry(*other) for other in others]
        return Raw(json.encode(self._entry(id, value) | {"top_logprobs": top}))

    def _entry(self, id: int, logprob: float) -> Json:
        token = self._vocabulary.token(id)
        written = self._vocabulary.token_bytes(id, token)
        return {"token": token, "logprob": logprob, "bytes": list(written)}

    def _gathered(self, logprobs: list[Any]) -> Json:
        return {"content": logprobs}
