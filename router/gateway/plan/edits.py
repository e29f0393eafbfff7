"""Reads and edits parts of a JSON body without decoding or copying the rest."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import replace

from router.apis.body import DecodedBody
from router.apis.large_json import members_of
from router.gateway.large_bodies import LARGE_BYTES, in_body_thread, in_thread_if_large
from router.http.wire import Body, Headers
from router.prompts.media.names import CHAT_MEDIA

Changes = Mapping[str, Any]  # top-level fields; UNSET removes one


class _Part(Struct):
    type: str = ""


class _Message(Struct):
    content: Raw = Raw(b"null")


async def with_model(body: DecodedBody, headers: Headers, model: str) -> DecodedBody:
    """The same body, which named another model. Workers do not know the router's aliases."""
    if body.endpoint.body == "form":
        from router.gateway.accept.multipart import form_with_model

        raw = await in_body_thread(form_with_model, body.raw, headers, model)
    else:
        raw = await in_thread_if_large(body.raw, _json_with_model, body.raw, model)
    return replace(body, raw=raw, parsed=body.parsed | {"model": model})


def _json_with_model(body: bytes, model: str) -> bytes:
    parts = edited(body, frozenset({"model"}), {"model": model})
    return parts if isinstance(parts, bytes) else b"".join(parts)


def edited(body: bytes, fields: frozenset[str], changes: Changes) -> Body:
    """`fields` names what the body has. Every other field keeps the client's own bytes."""
    added = {name: value for name, value in changes.items() if value is not UNSET}
    parts: list[bytes | memoryview]
    if not fields.isdisjoint(changes):
        parts = []
        for name, value in members_of(body).items():
            if name not in changes:
                parts += b"," if parts else b"{", msgspec.json.encode(name), b":", memoryview(value)
    else:
        parts = [memoryview(body)[: body.rindex(b"}")]] if fields else []
    closing = msgspec.json.encode(added)
    if parts:
        closing = b"," + closing[1:] if added else b"}"
    return (*parts, closing) if len(body) > LARGE_BYTES else b"".join((*parts, closing))


def suffixed(body: bytes, field: str, suffix: str) -> Changes:
    """The change that adds a suffix to a field's string, or to each string in its list."""
    try:
        text = memoryview(members_of(body)[field])[:LARGE_BYTES]
        given: str | list[str] = msgspec.json.decode(text, type=str | list[str])
    except ValueError:  # an odd one is for the worker to judge
        return {}
    return {field: given + suffix if isinstance(given, str) else [each + suffix for each in given]}


def media_only(body: bytes) -> bytes | None:
    """A chat of one token that holds this chat's media and none of its text."""
    members = members_of(body)
    try:
        media = [
            part
            for message in msgspec.json.decode(members["messages"], type=list[_Message])
            if memoryview(message.content)[0] == ord("[")
            for part in msgspec.json.decode(message.content, type=list[Raw])
            if msgspec.json.decode(part, type=_Part).type in CHAT_MEDIA
        ]
    except ValueError:  # an odd chat is for the worker that answers it to judge
        return None
    kept = ("model", "mm_processor_kwargs", "media_io_kwargs")
    chat = {"messages": [{"role": "user", "content": media}], "max_tokens": 1, "stream": False}
    return msgspec.json.encode({name: members[name] for name in kept if name in members} | chat)
