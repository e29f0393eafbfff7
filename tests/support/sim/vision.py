"""A simulated vision model: each image becomes a run of placeholder tokens, and has a hash."""

from hashlib import sha256
from typing import Any

from actors.blockkeys import TOKEN_BYTES
from messages.media import MediaSpan
from router.sim.scheduler import Job
from router.sim.tokenizer import encode

Json = dict[str, Any]

_PLACEHOLDER = "\x01" * TOKEN_BYTES


class Images:
    """Those of one chat. No URL is fetched: it stands for its content."""

    def __init__(self, chat: Json, tokens_each: int) -> None:
        self._tokens_each = tokens_each
        self._hashes: list[str] = []
        self.chat = chat | {"messages": list(map(self._message, chat["messages"]))}  # as text

    def locate(self, job: Job) -> None:
        run, end = encode(_PLACEHOLDER) * self._tokens_each, 0
        for identifier in self._hashes:
            start = job.tokens.index(run, end)
            job.media.append(MediaSpan(start // TOKEN_BYTES, self._tokens_each, identifier))
            end = start + len(run)

    def _message(self, message: Json) -> Json:
        content = message.get("content")
        if not isinstance(content, list):
            return message
        return message | {"content": list(map(self._part, content))}

    def _part(self, part: Json) -> Json:
        if part["type"] != "image_url":
            return part
        self._hashes.append(
            part.get("uuid") or sha256(part["image_url"]["url"].encode()).hexdigest()
        )
        # Wherever it starts, this holds that many whole tokens.
        return {"type": "text", "text": (_PLACEHOLDER * (self._tokens_each + 1))[1:]}


def features_of(job: Job) -> Json | None:
    hashes = [span.identifier for span in job.media]
    places = [{"offset": span.offset, "length": span.length} for span in job.media]
    return (
        {"mm_hashes": {"image": hashes}, "mm_placeholders": {"image": places}} if hashes else None
    )
