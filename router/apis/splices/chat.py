"""Chats and completions: the second worker's own chunks, under the first one's id."""

import msgspec

from router.apis.api import is_on
from router.apis.splices.splice import CannotMove, Chunk, Json, Splice, Totals

_ENVELOPE = ("id", "object", "created", "model")
_OF_SECOND_REQUEST = ("prompt_token_ids", "prompt_text", "timings")


class ChatSplice(Splice):
    api = "chat"
    _lost_in_restating = ()
    _nothing: Json = {"delta": {}}  # noqa: RUF012
    _envelope: Json | None = None

    def sampling(self) -> Json:
        return dict(self.body)

    def _check_body(self) -> None:
        body = self.body
        is_free = (body.get("response_format") or {}).get("type", "text") == "text"
        if not is_free or body.get("tool_choice") not in (None, "auto", "none"):
            raise CannotMove("grammar")
        if body.get("add_generation_prompt") is False or self._ends_with_answer():
            raise CannotMove("special_prompt")

    def _ends_with_answer(self) -> bool:
        return bool(self.body["messages"][-1]["role"] == "assistant")

    def _read(self, event: Json) -> None:
        self._envelope = self._envelope or {key: event[key] for key in _ENVELOPE if key in event}
        step = Chunk.of(event)
        if step.calls:
            raise CannotMove("tool_call")
        self._note(step.reasoning, step.text)
        self._note_ending(step)

    def _note_ending(self, step: Chunk) -> None:
        self.is_finished |= step.finish_reason is not None
        self.ran_out |= step.finish_reason == "length"
        is_running_count = (self.body.get("stream_options") or {}).get("continuous_usage_stats")
        # llama.cpp gives a completion's counts with its finish reason.
        is_last = not step.fields.get("choices") or (step.finish_reason and not is_running_count)
        if is_last and step.fields.get("usage"):
            self.body = self.body | {"stream_options": None}  # it has had its counts

    def add(self, step: Chunk) -> bytes:
        chunk = {key: value for key, value in step.fields.items() if key not in _OF_SECOND_REQUEST}
        if not chunk.get("choices"):
            return b""
        (choice := chunk["choices"][0]).pop("token_ids", None)
        if self._envelope is None:
            self._envelope = {key: chunk[key] for key in _ENVELOPE if key in chunk}
        elif "role" in (choice.get("delta") or ()):
            del choice["delta"]["role"]
            if not (step.reasoning or step.text or step.calls or step.finish_reason):
                return b""
        self._note_ending(step)
        return _event(chunk | self._envelope)

    def end(self, last: Chunk, totals: Totals) -> bytes:
        events, envelope = b"", self._envelope or {}
        if not self.is_finished:
            choice = {"index": 0, **self._nothing, "finish_reason": last.finish_reason}
            events = _event(envelope | {"choices": [choice]})
        if is_on((self.body.get("stream_options") or {}).get("include_usage")):
            events += _event(envelope | {"choices": [], "usage": usage_of(totals)})
        return events + b"data: [DONE]\n\n"


class CompletionSplice(ChatSplice):
    api = "completion"
    _nothing: Json = {"text": ""}  # noqa: RUF012

    def _ends_with_answer(self) -> bool:
        return False


def usage_of(totals: Totals) -> Json:
    return {
        "prompt_tokens": totals.prompt,
        "completion_tokens": totals.output,
        "total_tokens": totals.prompt + totals.output,
        "prompt_tokens_details": {"cached_tokens": totals.cached},
    }


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)
