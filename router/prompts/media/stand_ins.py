"""Finds the media in a conversation, and puts a word in the place of each."""

from typing import Any

import msgspec
from xxhash import xxh3_128

from router.apis.body import DecodedBody, Table, decoded_body
from router.prompts.media.names import MEDIA_TYPES

_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")  # they change an item's hash and tokens


class WithoutMedia:
    """Making one hashes the whole conversation, so that is for a thread."""

    def __init__(self, body: DecodedBody, model: str, root: int) -> None:
        self.key = b""  # of the conversation up to the end of its last item, if it has any
        self.has_links = False  # only a URL names some item, whose content may change
        endpoint, whole = body.endpoint, body.whole()
        field = str(endpoint.turns_field)
        self._stand_in = {"type": "input_text" if field == "input" else "text", "text": "[media]"}
        options = [endpoint.name, model, *map(whole.get, _OPTIONS)]
        self._hasher = xxh3_128(msgspec.json.encode(options), root)
        self.body = decoded_body(endpoint, b"", whole | {field: self._rewritten(whole.get(field))})

    def _rewritten(self, value: Any) -> Any:
        if isinstance(value, str):
            self._hasher.update(value.encode())
        elif isinstance(value, list):
            return list(map(self._rewritten, value))
        elif isinstance(value, dict):
            if value.get("type") in MEDIA_TYPES:
                self._note(value)
                return self._stand_in
            inner = (field for field in ("text", "content", "output") if field in value)
            return value | {field: self._rewritten(value[field]) for field in inner}
        return value

    def _note(self, item: Table) -> None:
        # Clients move `cache_control` along from turn to turn.
        self._hasher.update(encoded := msgspec.json.encode(item | {"cache_control": None}))
        self.key = self._hasher.digest()
        self.has_links |= not (b'"data:' in encoded or b'"data":' in encoded or item.get("uuid"))
