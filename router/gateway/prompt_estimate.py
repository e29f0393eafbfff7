"""What a prompt costs if its engine gives no count.

Routing leaves out text on purpose, so this starts from the whole body, and leaves out only media.
"""

import re
from collections import OrderedDict
from functools import partial
from typing import Any

from xxhash import xxh3_128_intdigest

from messages.routing import Prompt
from router.apis import Endpoint
from router.gateway.body import aside
from router.prompts.turns import with_turns_decoded

BYTES_A_TOKEN = 4

_MOST_BYTES_A_TOKEN = 8  # with more, the router's count has missed something
_FORM_BYTES_A_TOKEN = 512  # of sound or of an image
_SETTINGS_BYTES = 128  # of a usual body: the model's name, limits and so on
_QUICK_BYTES = 2**14
_IMAGE_TOKENS, _CLIP_TOKENS = 1024, 8192
_MEDIA_TOKENS = {
    **dict.fromkeys(("image", "image_url", "image_data", "multimodal_data"), _IMAGE_TOKENS),
    **dict.fromkeys(("audio_url", "audio_data", "input_audio", "ref_audio"), _CLIP_TOKENS),
    **dict.fromkeys(("video_url", "video_data", "prompt_embeds", "input_embeds"), _CLIP_TOKENS),
}
# Anywhere else, as in a tool's schema, what looks like media reaches the model as text.
_MEDIA_AT_TOP, _MEDIA_WITHIN = ("messages", "input", "prompt"), ("content", "output")
_ABRIDGED = re.compile(r"(?:data:.{1,99};base64,)?[0-9a-f]{32}")
_RESPONSES_KEPT = 65536


async def estimate_prompt(
    endpoint: Endpoint, body: bytes, parsed: dict[str, Any], prompt: Prompt
) -> int:
    if endpoint.body == "form":
        return max(prompt.tokens, len(body) // _FORM_BYTES_A_TOKEN)
    text_bytes, media_tokens = len(body) - _SETTINGS_BYTES, 0
    if (
        text_bytes > _MOST_BYTES_A_TOKEN * prompt.tokens
        or b'_url"' in body
        or not _MEDIA_TOKENS.keys().isdisjoint(parsed)
    ):
        measure = partial(_sizes, parsed, len(body))
        text_bytes, media_tokens = measure() if len(body) <= _QUICK_BYTES else await aside(measure)
    if prompt.counted and text_bytes <= _MOST_BYTES_A_TOKEN * prompt.tokens:
        return prompt.tokens
    return max(prompt.tokens, text_bytes // BYTES_A_TOKEN + media_tokens)


def _sizes(parsed: dict[str, Any], body_bytes: int) -> tuple[int, int]:
    """The bytes that are not media, and an allowance of tokens for those that are."""
    text_bytes = media_tokens = 0
    hides_text = False
    top = with_turns_decoded(parsed)
    pending: list[tuple[Any, bool]] = [(top, True)]
    while pending:
        value, holds_media = pending.pop()
        if isinstance(value, str):
            text_bytes += len(value.encode(errors="surrogatepass")) + 1
            hides_text |= value.startswith("data:") and _is_abridged(value)
        elif isinstance(value, list):
            text_bytes += 1
            pending += ((item, holds_media) for item in value)
        elif isinstance(value, dict):
            holders = _MEDIA_AT_TOP if value is top else _MEDIA_WITHIN
            for name, item in value.items():
                kind = "image" if name == "source" and value.get("type") == "image" else name
                if holds_media and item and kind in _MEDIA_TOKENS:
                    items = len(item) if isinstance(item, list) and kind != "input_embeds" else 1
                    media_tokens += items * _MEDIA_TOKENS[kind]
                else:
                    hides_text |= name == "data" and _is_abridged(item)
                    pending += (name, False), (item, holds_media and name in holders)
        else:
            text_bytes += BYTES_A_TOKEN  # it may be a token's id
    return body_bytes if hides_text else text_bytes, media_tokens


def _is_abridged(value: object) -> bool:
    return isinstance(value, str) and _ABRIDGED.fullmatch(value) is not None


class ResponseSizes:
    """The tokens of recent stored responses, which a request that continues one has to pay for."""

    def __init__(self) -> None:
        self._tokens = OrderedDict[int, int]()

    def get(self, tenant: str, response_id: str) -> int | None:
        return self._tokens.get(_name(tenant, response_id))

    def note(self, tenant: str, response_id: str, tokens: int) -> None:
        self._tokens[_name(tenant, response_id)] = tokens
        if len(self._tokens) > _RESPONSES_KEPT:
            self._tokens.popitem(last=False)


def _name(tenant: str, response_id: str) -> int:
    return xxh3_128_intdigest(f"{tenant}\0{response_id}".encode())
