"""OpenAI's responses: a chat's chunks become the stream's further output items."""

import secrets
from contextlib import suppress

import msgspec

from router.apis.api import named_event
from router.apis.splices.splice import ODD_SHAPE, CannotMove, Chunk, Json, Splice, Totals

# By the type of an item: the name of its text in events, and how its id begins.
_KINDS = {
    "message": ("output_text", "msg"),
    "reasoning": ("reasoning_text", "rs"),
    "function_call": ("function_call_arguments", "fc"),
    "custom_tool_call": ("custom_tool_call_input", "ctc"),
}
_ITEM_DONE = "response.output_item.done"


class _OutputItem:
    def __init__(self, fields: Json, index: int, summarises: bool) -> None:
        self.fields, self.kind = fields, fields["type"]
        self.pieces: list[str] = []
        self.told: set[str] = set()  # the types of the events that the client has had of it
        self.is_summary = summarises and self.kind == "reasoning"
        self.name = "reasoning_summary_text" if self.is_summary else _KINDS[self.kind][0]
        self.part_event = f"response.{'reasoning_summary' if self.is_summary else 'content'}_part"
        self.place = {"output_index": index, "item_id": fields["id"]}
        if self.has_parts:
            self.place["summary_index" if self.is_summary else "content_index"] = 0

    @property
    def has_parts(self) -> bool:
        return self.kind in ("message", "reasoning")

    @property
    def takes_more(self) -> bool:
        return not any(kind.endswith(".done") for kind in self.told)

    def part(self, text: str) -> Json:
        notes: Json = {"annotations": []} if self.kind == "message" else {}
        return {"type": "summary_text" if self.is_summary else self.name, "text": text, **notes}

    def closing(self) -> list[tuple[str, Json]]:
        """All the events that end it, each with its own fields."""
        text, done = "".join(self.pieces), f"response.{self.name}.done"
        whole: Json = {"arguments": text}
        events: list[tuple[str, Json]] = [(done, whole | {"name": self.fields.get("name")})]
        if self.has_parts:
            whole, part = {"content": [self.part(text)]}, {"part": self.part(text)}
            events = [(done, {"text": text, "logprobs": []}), (f"{self.part_event}.done", part)]
            if self.is_summary:
                content = [{"type": "reasoning_text", "text": text}]
                whole = {"summary": [self.part(text)], "content": content}
        elif self.kind == "custom_tool_call":
            with suppress(*ODD_SHAPE):  # the template was shown a function of one argument
                text = msgspec.json.decode(text)["input"]
            whole = {"input": text}
            events = [(f"response.{self.name}.delta", {"delta": text}), (done, whole)]
        self.fields = self.fields | whole | {"status": "completed"}
        return [*events, (_ITEM_DONE, {"item": self.fields})]


class ResponsesSplice(Splice):
    api = "responses"
    counting_route = "/v1/responses/input_tokens"

    def __init__(self, body: Json, sent: bytes, mirrors_reasoning: bool = False) -> None:
        self._response: Json = {}
        self._items: list[_OutputItem] = []
        self._sequence_number = -1
        super().__init__(body, sent, mirrors_reasoning)
        if not self._response:
            raise CannotMove("unproven")

    def _check_body(self) -> None:
        body = self.body
        is_free = ((body.get("text") or {}).get("format") or {}).get("type", "text") == "text"
        if not is_free or body.get("tool_choice") not in (None, "auto", "none"):
            raise CannotMove("grammar")
        self._refuse("special_prompt", "top_logprobs", "prompt", "conversation")
        tools = body.get("tools") or ()
        # Each engine has its own way to name the tools of a namespace.
        if body.get("truncation") == "auto" or any(tool["type"] == "namespace" for tool in tools):
            raise CannotMove("special_prompt")
        self._summarises = self._mirrors_reasoning and bool(
            (body.get("reasoning") or {}).get("summary")
        )
        self._custom_tools = {tool["name"] for tool in tools if tool["type"] == "custom"}

    def _read(self, event: Json) -> None:
        kind = event["type"]
        self._sequence_number = event.get("sequence_number", self._sequence_number + 1)
        if kind in ("response.created", "response.in_progress"):
            self._response = event["response"]
        elif kind == "response.output_item.added":
            if event["item"]["type"] not in ("message", "reasoning"):
                raise CannotMove("tool_call")
            self._items.append(_OutputItem(event["item"], len(self._items), self._summarises))
        elif "summary" in kind and not self._summarises:
            raise CannotMove("hidden_reasoning")
        elif name := event.get("item_id") or (event.get("item") or {}).get("id"):
            item = next(each for each in self._items if each.fields["id"] == name)
            item.told.add(kind)
            item.fields = event.get("item") or item.fields
            if kind.endswith(".delta"):
                item.pieces.append(text := event["delta"])
                self._note(*((text, "") if item.kind == "reasoning" else ("", text)))

    def add(self, step: Chunk) -> bytes:
        events = b""
        for kind, text in ("reasoning", step.reasoning), ("message", step.text):
            if text:
                if not (
                    self._items and self._items[-1].kind == kind and self._items[-1].takes_more
                ):
                    own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
                    events += self._open(kind, own | {"content": []})
                events += self._delta(text)
        for call in step.calls:
            function = call.get("function") or {}
            if name := function.get("name"):
                own = {"call_id": call.get("id") or f"call_{secrets.token_hex(12)}", "name": name}
                if name in self._custom_tools:
                    events += self._open("custom_tool_call", own | {"input": ""})
                else:
                    events += self._open("function_call", own | {"arguments": ""})
            if arguments := function.get("arguments"):
                events += self._delta(arguments)
        return events

    def end(self, last: Chunk, totals: Totals) -> bytes:
        events, is_cut = self._close(), last.finish_reason == "length"
        response = self._response | {
            "status": (status := "incomplete" if is_cut else "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [item.fields for item in self._items],
            "usage": {
                "input_tokens": totals.prompt,
                "input_tokens_details": {"cached_tokens": totals.cached},
                "output_tokens": totals.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": totals.prompt + totals.output,
            },
        }
        return events + self._event(f"response.{status}", {"response": response})

    def _open(self, kind: str, own: Json) -> bytes:
        events, index = self._close(), len(self._items)
        item_id = f"{_KINDS[kind][1]}_{secrets.token_hex(12)}"
        fields = {"id": item_id, "type": kind, "status": "in_progress", **own}
        self._items.append(_OutputItem(fields, index, self._summarises))
        added = {"output_index": index, "item": fields}
        return events + self._event("response.output_item.added", added)

    def _delta(self, text: str) -> bytes:
        (item := self._items[-1]).pieces.append(text)
        if item.kind == "custom_tool_call":  # its input is known only at its end
            return b""
        delta: Json = {"delta": text, "logprobs": []} if item.kind == "message" else {"delta": text}
        return self._add_part(item) + self._event(f"response.{item.name}.delta", item.place | delta)

    def _add_part(self, item: _OutputItem) -> bytes:
        if not item.has_parts or (kind := f"{item.part_event}.added") in item.told:
            return b""
        item.told.add(kind)
        return self._event(kind, item.place | {"part": item.part("")})

    def _close(self) -> bytes:
        events = b""
        for item in self._items:
            if _ITEM_DONE not in item.told:
                events += self._add_part(item)
                for kind, fields in item.closing():
                    events += b"" if kind in item.told else self._event(kind, item.place | fields)
                item.told.add(_ITEM_DONE)
        return events

    def _event(self, kind: str, fields: Json) -> bytes:
        self._sequence_number += 1
        return named_event(kind, **fields, sequence_number=self._sequence_number)
