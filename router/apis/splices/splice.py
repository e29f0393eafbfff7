"""What every API's splice has: the answer so far, and the ways to go on with it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from messages.requests import Obstacle

Json = dict[str, Any]

# What an event or a body of an unexpected shape raises here.
ODD_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

_DATA = re.compile(rb"^data: ?(\{.*)$", re.MULTILINE)
_SHARED_SAMPLING = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "ignore_eos", "priority"),
    *("cache_salt", "extra_key", "lora_path", "parallel_tool_calls"),
)
_GRAMMARS = (
    *("structured_outputs", "regex", "ebnf", "grammar", "json_schema", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# These change the prompt, or what is shown of it, in ways that would not survive a move.
_OWN_PROMPTS = (
    *("echo", "suffix", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"),
    *("continue_final_message", "chat_template", "input_ids", "return_token_ids"),
    *("kv_transfer_params", "thinking_token_budget", "stop_regex"),
    *("include_stop_str_in_output", "no_stop_trim"),
)


class CannotMove(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle


class Chunk(Struct, frozen=True):
    """One chunk of a chat or a completion, and what it adds."""

    fields: Json
    reasoning: str = ""
    text: str = ""
    calls: list[Json] = []
    finish_reason: str | None = None
    stop: str | None = None  # the stop string that ended it

    @classmethod
    def of(cls, chunk: Json) -> "Chunk":
        choice = chunk["choices"][0] if chunk.get("choices") else {}
        delta = choice.get("delta") or {}
        stop = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's, and SGLang's
        return cls(
            chunk,
            delta.get("reasoning") or delta.get("reasoning_content") or "",
            delta.get("content") or choice.get("text") or "",
            delta.get("tool_calls") or [],
            choice.get("finish_reason"),
            stop if isinstance(stop, str) else None,
        )

    def without_first(self, size: int) -> "Chunk":
        """Of its reasoning, or else of its text. `fields` is changed."""
        choice = self.fields["choices"][0]
        holder = choice.get("delta") or choice
        for name in ("reasoning", "reasoning_content") if self.reasoning else ("content", "text"):
            if holder.get(name):
                holder[name] = holder[name][size:]
        return self.of(self.fields)


class Totals(Struct, frozen=True):
    """The tokens of the whole answer, as if one worker had made it."""

    prompt: int
    cached: int
    output: int


def data_in(events: bytes) -> Iterator[Json]:
    return map(msgspec.json.decode, _DATA.findall(events))


class Splice(ABC):
    """Made of a request's body and the events that its client has. May raise `CannotMove`."""

    api: str  # as `ChatFormat.restate` names it
    counting_route: str | None = None  # where an engine counts the tokens of such a body
    # Some engines heed these in any API, and others only in a chat.
    _lost_in_restating: tuple[str, ...] = (
        *("stop_token_ids", "mm_processor_kwargs", "min_tokens", "bad_words"),
    )

    def __init__(self, body: Json, sent: bytes, mirrors_reasoning: bool = False) -> None:
        self.body, self._mirrors_reasoning = body, mirrors_reasoning  # as in `Engine`
        self.is_finished = False  # only the counts and the closing events are missing
        self.ran_out = False  # it finished at its limit
        self.prompt_tokens: int | None = None  # if the stream has told
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._check_shared_fields()
        self._check_body()
        for event in data_in(sent):
            self._read(event)
        self.reasoning, self.text = "".join(self._reasoning), "".join(self._text)

    def sampling(self) -> Json:
        """The fields of a chat that generates as the body does, apart from its limit."""
        return {name: self.body[name] for name in _SHARED_SAMPLING if name in self.body}

    def forget_prompt(self) -> None:
        """Once the second request is made, since the splice lasts as long as the stream."""
        self.body = {"stream_options": self.body.get("stream_options")}

    @abstractmethod
    def add(self, step: Chunk) -> bytes: ...

    @abstractmethod
    def end(self, last: Chunk, totals: Totals) -> bytes:
        """`last` has the finish reason."""

    @abstractmethod
    def _check_body(self) -> None: ...

    @abstractmethod
    def _read(self, event: Json) -> None: ...

    def _check_shared_fields(self) -> None:
        body = self.body
        self._refuse("grammar", *_GRAMMARS)
        self._refuse("special_prompt", *_OWN_PROMPTS, *self._lost_in_restating)
        if self._lost_in_restating and body.get("skip_special_tokens") is False:
            raise CannotMove("special_prompt")
        if False in (body.get("include_reasoning"), body.get("stream_reasoning")):
            raise CannotMove("hidden_reasoning")

    def _note(self, reasoning: str, text: str) -> None:
        if reasoning and self._text:  # no template has a place for it
            raise CannotMove("unproven")
        self._reasoning += [reasoning] if reasoning else []
        self._text += [text] if text else []

    def _refuse(self, obstacle: Obstacle, *fields: str) -> None:
        if any(self.body.get(name) for name in fields):
            raise CannotMove(obstacle)
