"""What each generating route reads from a body, and the shape of its answer."""

import time
from typing import Any

import msgspec

from actors.blockkeys import pack_tokens
from router.engines import engine_for
from router.engines.chat_format import Traits, UnknownShape
from router.sim.scheduler import Job
from router.sim.tokenizer import OUTPUT_TEXT, encode, encode_chat

Json = dict[str, Any]

_DEFAULT_MAX_TOKENS = 16
_MAX_SEQUENCES = 2048
_DONE = b"data: [DONE]\n\n"


def event(data: Json, *, named: bool = False) -> bytes:
    name = b"event: %b\n" % data["type"].encode() if named else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))


def read_prompts(value: Any) -> list[bytes]:
    """Text, token ids, or a list of either."""
    match value:
        case str():
            return [encode(value)]
        case [int(), *_]:
            return [pack_tokens(value)]
        case [_, *_]:
            return [tokens for item in value for tokens in read_prompts(item)]
    raise ValueError("A prompt is text, token ids or a list of them.")


class Dialect:
    """One request. An odd body raises KeyError, TypeError, ValueError and the like."""

    id_prefix = "cmpl-"
    streams = True

    def __init__(
        self, body: Json, model: str, adapter: str | None, request_id: str, framework: str = "vllm"
    ) -> None:
        self.body = body
        self.framework = framework
        self.is_sglang = framework == "sglang"
        self.model = adapter or model
        self.id = self.id_prefix + request_id
        self.created = int(time.time())
        self.streamed = self.streams and bool(body.get("stream"))
        salt = str(body.get("cache_salt") or "") or None
        prompts, copies = self.prompts(), int(body.get("n") or 1)
        if not 0 < len(prompts) * copies <= _MAX_SEQUENCES:
            raise ValueError(f"A request has between 1 and {_MAX_SEQUENCES} sequences.")
        limit = self.max_tokens()
        limit = _DEFAULT_MAX_TOKENS if limit is None else int(limit)
        self.jobs = [
            Job(tokens, limit, self.streamed, adapter, salt)
            for tokens in prompts
            for _ in range(copies)
        ]

    def prompts(self) -> list[bytes]:
        raise NotImplementedError

    def restated(self, api: str, as_given: list[Json]) -> list[bytes]:
        """The prompt of the chat that the engine makes of this request."""
        try:
            chat = engine_for(self.framework).chat_format.restate(api, self.body, Traits())
        except UnknownShape:  # as a release that knows more than the router does
            chat = {"messages": as_given, "tools": self.body.get("tools")}
        return [encode_chat(chat["messages"], chat.get("tools"))]

    def max_tokens(self) -> Any:
        return self.body.get("max_completion_tokens", self.body.get("max_tokens"))

    def whole(self) -> Json:
        raise NotImplementedError

    def delta(self, index: int, seen: int) -> bytes:
        """The events that take a stream from `seen` tokens of a job to all that it has."""
        raise NotImplementedError

    def closing(self) -> bytes:
        return _DONE

    def counts(self) -> tuple[int, int, int]:
        """Prompt, cached and output tokens."""
        return (
            sum(job.prompt_tokens for job in self.jobs),
            sum(job.cached_tokens for job in self.jobs),
            sum(job.generated for job in self.jobs),
        )

    def text(self, index: int = 0, seen: int = 0) -> str:
        return OUTPUT_TEXT * (self.jobs[index].generated - seen)


class CompletionDialect(Dialect):
    whole_object = chunk_object = "text_completion"

    def prompts(self) -> list[bytes]:
        return read_prompts(self.body["prompt"])

    def whole(self) -> Json:
        choices = [self.choice(index, 0) for index in range(len(self.jobs))]
        return self.envelope(choices) | {"usage": self.usage()}

    def delta(self, index: int, seen: int) -> bytes:
        return event(self.envelope([self.choice(index, seen)]))

    def closing(self) -> bytes:
        options = self.body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            return event(self.envelope([]) | {"usage": self.usage()}) + _DONE
        return _DONE

    def content(self, text: str) -> Json:
        return {"text": text}

    def choice(self, index: int, seen: int) -> Json:
        reason = "length" if self.jobs[index].finished else None
        content = self.content(self.text(index, seen))
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def envelope(self, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def usage(self) -> Json:
        prompt, cached, output = self.counts()
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatDialect(CompletionDialect):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def prompts(self) -> list[bytes]:
        messages, begun = self.body["messages"], ""
        if self.body.get("continue_final_message"):
            *messages, last = messages
            begun = last["content"]
        return [encode_chat(messages, self.body.get("tools")) + encode(begun)]

    def content(self, text: str) -> Json:
        if self.streamed:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}

    def delta(self, index: int, seen: int) -> bytes:
        if seen:
            return super().delta(index, seen)
        role = {"role": "assistant", "content": ""}
        opening = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
        return event(self.envelope([opening])) + super().delta(index, seen)


class ResponsesDialect(Dialect):
    id_prefix = "resp_"
    _sent = 0  # events

    @staticmethod
    def items(body: Json) -> list[Json]:
        given = body["input"]
        return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)

    def prompts(self) -> list[bytes]:
        instructions = self.body.get("instructions")
        system = [{"role": "system", "content": instructions}] if instructions else []
        return self.restated("responses", system + self.items(self.body))

    def max_tokens(self) -> Any:
        return self.body.get("max_output_tokens")

    def whole(self) -> Json:
        prompt, cached, output = self.counts()
        part = _output_text(self.text())
        message = {"id": f"msg_{self.id}", "type": "message", "role": "assistant"}
        return self.envelope("incomplete") | {  # every simulated answer reaches its limit
            "output": [message | {"status": "completed", "content": [part]}],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + output,
            },
        }

    def envelope(self, status: str) -> Json:
        return {
            "id": self.id,
            "created_at": self.created,
            "model": self.model,
            "object": "response",
            "output": [],
            "previous_response_id": self.body.get("previous_response_id"),
            "status": status,
        }

    def delta(self, index: int, seen: int) -> bytes:
        opening = b""
        if not seen:
            item = self.whole()["output"][0] | {"status": "in_progress", "content": []}
            opening = self._event("created", response=self.envelope("in_progress"))
            opening += self._event("output_item.added", output_index=0, item=item)
            opening += self._of_part("content_part.added", part=_output_text(""))
        return opening + self._of_part("output_text.delta", delta=self.text(index, seen))

    def closing(self) -> bytes:
        response = self.whole()
        return (
            self._of_part("output_text.done", text=self.text())
            + self._of_part("content_part.done", part=_output_text(self.text()))
            + self._event("output_item.done", output_index=0, item=response["output"][0])
            + self._event(response["status"], response=response)
        )

    def _of_part(self, name: str, **fields: object) -> bytes:
        place = {"item_id": f"msg_{self.id}", "output_index": 0, "content_index": 0}
        return self._event(name, **place, **fields)

    def _event(self, name: str, **fields: object) -> bytes:
        self._sent += 1
        return _named([{"type": f"response.{name}", "sequence_number": self._sent - 1, **fields}])


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


class MessagesDialect(Dialect):
    id_prefix = "chatcmpl-"

    def prompts(self) -> list[bytes]:
        given = self.body.get("system")
        system = [{"role": "system", "content": given}] if given else []
        return self.restated("messages", system + self.body["messages"])

    def whole(self) -> Json:
        prompt, cached, output = self.counts()
        cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}
        if self.is_sglang:  # it leaves out counts of zero
            cache = {name: count for name, count in cache.items() if count}
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": self.text()}],
            "model": self.model,
            "stop_reason": "max_tokens",
            "usage": {"input_tokens": prompt - cached, "output_tokens": output, **cache},
        }

    def delta(self, index: int, seen: int) -> bytes:
        text = {"type": "text_delta", "text": self.text(index, seen)}
        events: list[Json] = [{"type": "content_block_delta", "index": 0, "delta": text}]
        if not seen:
            message: Json = self.whole() | {"content": [], "stop_reason": None}
            block = {"type": "text", "text": ""}
            events[:0] = [
                {"type": "message_start", "message": message},
                {"type": "content_block_start", "index": 0, "content_block": block},
            ]
        return _named(events)

    def closing(self) -> bytes:
        usage = self.whole()["usage"]
        if self.is_sglang:  # only its first event counts the prompt
            usage = {"output_tokens": usage["output_tokens"]}
        stop = {"delta": {"stop_reason": "max_tokens"}, "usage": usage}
        return _named(
            [
                {"type": "content_block_stop", "index": 0},
                {"type": "message_delta", **stop},
                {"type": "message_stop"},
            ]
        )


class GenerateDialect(Dialect):
    """SGLang's own route. Each event carries all of the text so far."""

    id_prefix = ""

    def prompts(self) -> list[bytes]:
        return read_prompts(self.body.get("input_ids") or self.body["text"])

    def max_tokens(self) -> Any:
        return (self.body.get("sampling_params") or {}).get("max_new_tokens")

    def whole(self) -> Any:
        results = [self._result(index) for index in range(len(self.jobs))]
        return results if len(results) > 1 else results[0]

    def delta(self, index: int, seen: int) -> bytes:
        return event(self._result(index))

    def _result(self, index: int) -> Json:
        job = self.jobs[index]
        meta_info = {
            "id": self.id,
            "finish_reason": {"type": "length", "length": job.generated} if job.finished else None,
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.generated,
            "cached_tokens": job.cached_tokens,
        }
        return {"text": self.text(index), "meta_info": meta_info}


def _named(events: list[Json]) -> bytes:
    return b"".join(event(data, named=True) for data in events)


GENERATING: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatDialect,
    "/v1/completions": CompletionDialect,
    "/v1/responses": ResponsesDialect,
    "/v1/messages": MessagesDialect,
}
