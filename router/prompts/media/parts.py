"""Finds the media in a conversation, and puts text in their place."""

from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec
from xxhash import xxh3_128

from router.engines.chat_format import Json
from router.prompts.media.names import MEDIA_TYPES
from router.prompts.rough.flatten import Form
from router.prompts.turns import with_turns_decoded

_STAND_IN = "[media]"
_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")  # they change an item's hash and tokens


class MediaParts:
    """Making one hashes the whole conversation, so that is for a thread."""

    def __init__(self, form: Form, body: Json, model: str, root: int) -> None:
        self.keys: list[bytes] = []  # for each item: of the conversation up to its end
        self.linked: list[bool] = []  # whether only a URL names it, whose content may change
        self._body = with_turns_decoded(body)
        self._field = "input" if form == "responses" else "messages"
        self._text = {"type": "input_text" if form == "responses" else "text", "text": _STAND_IN}
        options = [form, model, *map(body.get, _OPTIONS)]
        hasher = xxh3_128(msgspec.json.encode(options), root)

        def note(part: Json) -> Json:
            # Clients move `cache_control` along from turn to turn.
            hasher.update(encoded := msgspec.json.encode(part | {"cache_control": None}))
            is_inline = b'"data:' in encoded or b'"data":' in encoded
            self.keys.append(hasher.digest())
            self.linked.append(not (is_inline or part.get("uuid")))
            return part

        def note_text(text: str) -> None:
            hasher.update(text.encode("utf-8", "surrogatepass"))

        _rewritten(self._body.get(self._field), note, note_text)

    def with_text_for(self, leading: int) -> Json:
        """The body, with a word in place of each of that many items."""
        seen = count()

        def replace(part: Json) -> Json:
            return self._text if next(seen) < leading else part

        return self._body | {self._field: _rewritten(self._body[self._field], replace, len)}


def _rewritten(value: Any, media: Callable[[Json], Json], text: Callable[[str], object]) -> Any:
    if isinstance(value, str):
        text(value)
    elif isinstance(value, list):
        return [_rewritten(item, media, text) for item in value]
    elif isinstance(value, dict):
        if value.get("type") in MEDIA_TYPES:
            return media(value)
        inner = (field for field in ("text", "content", "output") if field in value)
        return value | {field: _rewritten(value[field], media, text) for field in inner}
    return value
