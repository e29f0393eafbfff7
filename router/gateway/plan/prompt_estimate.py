"""What a prompt costs if its engine gives no count.

Routing leaves out text on purpose, so this starts from the whole body, and leaves out only media.
"""

from messages.routing import Prompt
from router.apis import Endpoint
from router.gateway.accept.large_bodies import sized_for
from router.gateway.plan.media_survey import BYTES_A_TOKEN, Surveyor
from router.prompts.media.blobs import blob_sizes

_MOST_BYTES_A_TOKEN = 8  # with more, the router's count has missed something
_FORM_BYTES_A_TOKEN = 512  # of sound or of an image
_SETTINGS_BYTES = 128  # of a usual body: the model's name, limits and so on


async def estimate_prompt(
    endpoint: Endpoint, body: bytes, surveyor: Surveyor, prompt: Prompt
) -> int:
    if endpoint.body == "form":
        return max(prompt.tokens, len(body) // _FORM_BYTES_A_TOKEN)
    text_bytes, media_tokens = len(body) - _SETTINGS_BYTES, 0
    if text_bytes > _MOST_BYTES_A_TOKEN * prompt.tokens or (await surveyor.media()).media_tokens:
        found = await surveyor.measure()
        text_bytes, media_tokens = found.text_bytes, found.media_tokens
        if found.digests:
            text_bytes += await sized_for(body, _hidden_bytes, body, found.digests)
    if prompt.counted and text_bytes <= _MOST_BYTES_A_TOKEN * prompt.tokens:
        return prompt.tokens
    return max(prompt.tokens, text_bytes // BYTES_A_TOKEN + media_tokens)


def _hidden_bytes(body: bytes, digests: list[str]) -> int:
    sizes = blob_sizes(body)
    return min(sum(sizes.get(digest, 0) for digest in digests), len(body))
