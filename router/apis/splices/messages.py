"""Anthropic's messages: a chat's chunks become the stream's further content blocks."""

import secrets

from router.apis.api import named_event
from router.apis.splices.splice import CannotMove, Chunk, Json, Splice, Totals

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class MessagesSplice(Splice):
    api = "messages"
    counting_route = "/v1/messages/count_tokens"

    _index = -1  # of the last block
    _takes: str | None = None  # its type, while more can be added to it
    _cached: int | None = None

    def __init__(self, body: Json, sent: bytes, mirrors_reasoning: bool = False) -> None:
        # Whether each block that has not stopped lacks a signature. llama.cpp stops all at its end.
        self._open: dict[int, bool] = {}
        super().__init__(body, sent, mirrors_reasoning)
        if self.prompt_tokens is None:
            raise CannotMove("unproven")
        self.prompt_tokens = self.prompt_tokens or None  # some engines open with a count of 0

    def sampling(self) -> Json:
        fields, choice = super().sampling(), self.body.get("tool_choice") or {}
        if choice.get("disable_parallel_tool_use"):
            fields["parallel_tool_calls"] = False
        return fields | {"stop": self.body.get("stop_sequences") or []}

    def _check_body(self) -> None:
        body = self.body
        self._refuse("grammar", "output_format")
        is_forced = (body.get("tool_choice") or {}).get("type") in ("any", "tool")
        if is_forced or (body.get("output_config") or {}).get("format"):
            raise CannotMove("grammar")
        if body["messages"][-1]["role"] == "assistant":
            raise CannotMove("special_prompt")
        if (body.get("thinking") or {}).get("display") == "omitted":
            raise CannotMove("hidden_reasoning")

    def _read(self, event: Json) -> None:
        match event:
            case {"type": "message_start"}:
                usage = event["message"].get("usage") or {}
                self.prompt_tokens = sum(usage.get(name) or 0 for name in _PROMPT_COUNTS)
                self._cached = usage.get("cache_read_input_tokens")
            case {"type": "content_block_start", "content_block": block}:
                if block["type"] not in ("text", "thinking"):
                    raise CannotMove("tool_call")
                self._note_start(event["index"], block["type"])
                self._note(block.get("thinking", ""), block.get("text", ""))
            case {"type": "content_block_delta", "delta": delta}:
                self._note(delta.get("thinking", ""), delta.get("text", ""))
                if delta["type"] == "signature_delta":
                    self._open[event["index"]] = False
                    self._takes = None if event["index"] == self._index else self._takes
            case {"type": "content_block_stop"}:
                del self._open[event["index"]]
                self._takes = None if event["index"] == self._index else self._takes
            case {"type": "message_delta"}:
                self.is_finished = True

    def add(self, step: Chunk) -> bytes:
        events = b""
        for kind, text in ("thinking", step.reasoning), ("text", step.text):
            if text:
                if self._takes != kind:
                    events += self._start({"type": kind, kind: ""})
                events += self._delta({"type": f"{kind}_delta", kind: text})
        for call in step.calls:
            function = call.get("function") or {}
            if name := function.get("name"):
                call_id = call.get("id") or f"toolu_{secrets.token_hex(12)}"
                events += self._start(
                    {"type": "tool_use", "id": call_id, "name": name, "input": {}}
                )
            if arguments := function.get("arguments"):
                events += self._delta({"type": "input_json_delta", "partial_json": arguments})
        return events

    def end(self, last: Chunk, totals: Totals) -> bytes:
        events = self._stop()
        if not self.is_finished:
            reason = _STOP_REASONS.get(last.finish_reason or "")
            reason = reason or ("stop_sequence" if last.stop else "end_turn")
            cached = totals.cached if self._cached is None else self._cached
            usage = {"input_tokens": totals.prompt - cached, "cache_read_input_tokens": cached}
            events += named_event(
                "message_delta",
                delta={"stop_reason": reason, "stop_sequence": last.stop},
                usage=usage | {"output_tokens": totals.output},
            )
        return events + named_event("message_stop")

    def _start(self, block: Json) -> bytes:
        events = self._stop()
        self._note_start(self._index + 1, block["type"])
        return events + named_event("content_block_start", index=self._index, content_block=block)

    def _note_start(self, index: int, kind: str) -> None:
        self._index, self._takes, self._open[index] = index, kind, kind == "thinking"

    def _delta(self, delta: Json) -> bytes:
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _stop(self) -> bytes:
        events = b""
        for index, lacks_signature in self._open.items():
            if lacks_signature:  # clients send it back, and engines ignore it
                delta = {"type": "signature_delta", "signature": secrets.token_hex(16)}
                events += named_event("content_block_delta", index=index, delta=delta)
            events += named_event("content_block_stop", index=index)
        self._open, self._takes = {}, None
        return events
