"""OpenAI's replies, built from a worker's tokens and a small description of the request."""

import time
from base64 import b64encode
from typing import Any, Literal

import numpy as np
from msgspec import Raw, Struct, json

from messages.routing import Usage
from router.grpc.replies.choice import ChatChoice, Choice
from router.grpc.replies.parser import AnswerReading, Parser
from router.grpc.replies.states import markers_of
from router.grpc.replies.text import Stops, Text
from router.grpc.replies.vocabulary import Detokenizer, Vocabulary

_encode = json.Encoder().encode


class ReplyShape(Struct, frozen=True, kw_only=True):
    """All that is kept of a request while its answer is written."""

    kind: Literal["chat", "completion", "embedding"]
    model: str
    vocabulary: Vocabulary
    contexts: list[list[int]]  # the end of each prompt
    n: int = 1
    logprobs: int | None = None
    usage: Literal["never", "last", "always"] = "never"  # in a stream
    reading: AnswerReading | None = None  # None where all of the text is content
    base64: bool = False


class ReplyWriter:
    """`prompt` is a place in the batch. Each method returns what can be sent at once."""

    held_bytes = 0  # roughly, of what waits for the end

    def wants_more(self, prompt: int) -> bool:
        raise NotImplementedError

    def end(self) -> bytes:
        raise NotImplementedError

    def usage(self) -> Usage | None:
        return None


class EmbeddingsWriter(ReplyWriter):
    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._tokens = 0
        self._vectors: list[Raw | None] = [None] * len(shape.contexts)

    def add(self, prompt: int, vector: list[float], prompt_tokens: int) -> None:
        packed = self._shape.base64 and b64encode(np.array(vector, "<f4").tobytes()).decode()
        item = _encode({"index": prompt, "object": "embedding", "embedding": packed or vector})
        self._vectors[prompt] = Raw(item)
        self._tokens += prompt_tokens
        self.held_bytes += len(item)

    def wants_more(self, prompt: int) -> bool:
        return self._vectors[prompt] is None

    def end(self) -> bytes:
        tokens = self._tokens
        head = {"object": "list", "model": self._shape.model, "data": self._vectors}
        return _encode(head | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}})


class CompletionsWriter(ReplyWriter):
    """Of a chat too."""

    def __init__(
        self,
        shape: ReplyShape,
        id: str,
        streamed: bool,
        stops: Stops,
        skips_special: bool,
        may_reason: bool,
    ) -> None:
        self._shape = shape
        self._counts = [(0, 0)] * len(shape.contexts)  # tokens in each prompt, and cached ones
        self.more_fields = b""  # of a whole answer, each with a comma after it
        self._streamed = streamed
        self._unfinished = [shape.n] * len(shape.contexts)
        if not skips_special:  # not every engine names the tokens that end a turn
            stops = stops._replace(tokens=shape.vocabulary.special | stops.tokens)
        self._choices = [
            self._choice(index, stops, skips_special, may_reason)
            for index in range(len(shape.contexts) * shape.n)
        ]
        chat = "chat.completion.chunk" if streamed else "chat.completion"
        prefix, kind = ("chatcmpl", chat) if shape.kind == "chat" else ("cmpl", "text_completion")
        head = {"id": f"{prefix}-{id}", "object": kind, "created": int(time.time())}
        self._head = _encode(head | {"model": shape.model})[:-1] + b',"choices":['
        # Nearly every chunk is some text and nothing else.
        self._is_plain = streamed and shape.usage != "always"
        text = b'"delta":{"content":%b}' if shape.kind == "chat" else b'"text":%b'
        self._plain = b'data: %b{"index":%%d,%b,"logprobs":null,"finish_reason":null}]}\n\n' % (
            self._head.replace(b"%", b"%%"),
            text,
        )

    def _choice(self, index: int, stops: Stops, skips_special: bool, may_reason: bool) -> Choice:
        shape, vocabulary = self._shape, self._shape.vocabulary
        markers = markers_of(shape.reading.formats) if shape.reading else ()
        hidden, kept = vocabulary.special_but(markers) if skips_special else (frozenset(), ())
        text = Text(Detokenizer(vocabulary, shape.contexts[index // shape.n], hidden), stops)
        if shape.kind != "chat":
            return Choice(index, text, vocabulary, shape.logprobs is not None)
        choice = ChatChoice(index, text, vocabulary, shape.logprobs is not None)
        if shape.reading:
            choice.reading, choice.parser = shape.reading, Parser(shape.reading, kept, may_reason)
        return choice

    def wants_more(self, prompt: int) -> bool:
        return self._unfinished[prompt] > 0

    def has_tokens(self, prompt: int, copy: int) -> bool:
        return self._choices[prompt * self._shape.n + copy].text.tokens > 0

    def add(self, prompt: int, copy: int, tokens: list[int], message: Any) -> bytes:
        """`message` has `prompt_tokens`, `cached_tokens` and `output_logprobs`."""
        choice = self._choices[prompt * self._shape.n + copy]
        if choice.finish_reason:
            return b""
        if not choice.text.tokens:
            self._count(prompt, message)
        text = choice.text.feed(tokens)
        if self._shape.logprobs is not None:
            size = choice.add_logprobs(message.output_logprobs)
            self.held_bytes += 0 if self._streamed else size
        elif (
            self._is_plain
            and choice.opened
            and choice.text.matched is None
            and (choice.parser is None or choice.parser.is_content(text))
        ):
            return self._plain % (choice.index, _encode(text)) if text else b""
        choice.add(text)
        if not self._streamed:
            self.held_bytes += len(text)
        if choice.text.matched is not None:  # not every engine looks for stop strings
            return self.finish(prompt, copy, "stop", None, message)
        return self._event(choice)

    def finish(
        self, prompt: int, copy: int, reason: str, stop_reason: str | int | None, message: Any
    ) -> bytes:
        choice = self._choices[prompt * self._shape.n + copy]
        if choice.finish_reason:
            return b""
        self._count(prompt, message)
        self._unfinished[prompt] -= 1
        choice.finish(reason, stop_reason)
        return self._event(choice)

    def end(self) -> bytes:
        if not self._streamed:
            choices = b",".join([_encode(choice.take(False)) for choice in self._choices])
            return b'%b%b],%b"usage":%b}' % (self._head, choices, self.more_fields, self._usage())
        if self._shape.usage == "never":
            return b"data: [DONE]\n\n"
        return b'data: %b],"usage":%b}\n\ndata: [DONE]\n\n' % (self._head, self._usage())

    def _count(self, prompt: int, message: Any) -> None:
        if not self._counts[prompt][0]:  # a later choice may find the first one's blocks cached
            self._counts[prompt] = (message.prompt_tokens, message.cached_tokens)

    def _event(self, choice: Choice) -> bytes:
        if not (self._streamed and choice.has_news):
            return b""
        usage = b',"usage":%b' % self._usage() if self._shape.usage == "always" else b""
        return b"data: %b%b]%b}\n\n" % (self._head, _encode(choice.take(True)), usage)

    def usage(self) -> Usage:
        return Usage(*self._totals())

    def _totals(self) -> tuple[int, int, int]:
        prompt, cached = map(sum, zip(*self._counts, strict=True))
        return prompt, cached, sum(choice.text.tokens for choice in self._choices)

    def _usage(self) -> bytes:
        prompt, cached, output = self._totals()
        return (
            b'{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d,'
            b'"prompt_tokens_details":{"cached_tokens":%d}}'
        ) % (prompt, output, prompt + output, cached)
