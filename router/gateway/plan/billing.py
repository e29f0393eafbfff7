"""What a body says of the tokens that its request may use."""

from typing import Any

from msgspec import Struct

from messages.config import ClientKey
from messages.routing import Prompt
from router.apis import Endpoint, is_on
from router.apis.body import MOST_OUTPUT_TOKENS, DecodedBody
from router.gateway.plan.contents import BYTES_A_TOKEN, FoundMedia, text_bytes_of
from router.http.wire import RefusalError
from router.prompts.turn_cache import TurnCache

_MOST_BYTES_A_TOKEN = 8  # with more, the router's count has missed something
_FORM_BYTES_A_TOKEN = 512  # of sound or of an image
_SETTINGS_BYTES = 128  # of a usual body: the model's name, limits and so on
_USUAL_OUTPUT_TOKENS = 1024  # reserved for a request that sets no limit


class Billing(Struct, frozen=True, kw_only=True):
    prompt_tokens: int  # an estimate, of all its prompts
    prompts: int
    windows: int | None  # the most context windows that its prompts can fill, if that is known
    sequences: int
    reserved_output: int  # tokens to set aside, if its key has a limit on them
    background_output: int  # the most that it generates, if it runs in the background
    shows_all_output: bool


def billing_of(body: DecodedBody, key: ClientKey | None, prompt_tokens: int) -> Billing:
    endpoint, fields, parsed = body.endpoint, body.fields, body.parsed
    # A limit that some engine ignores can raise the reservation, but not lower it.
    one = fields.output_limit or max(_USUAL_OUTPUT_TOKENS, fields.highest_limit)
    most = min(one * fields.sequences, MOST_OUTPUT_TOKENS) if endpoint.generates else 0
    limit = (key and key.tokens_per_minute) or 0
    in_background = endpoint.stores and fields.background
    if in_background and limit and not fields.output_limit:
        # The router never learns what a background response has used, so it needs a bound.
        message = "This key has a token limit, so a background response needs max_output_tokens."
        raise RefusalError(400, "max_output_tokens_required", message)
    return Billing(
        prompt_tokens=prompt_tokens,
        prompts=fields.batch or 1,
        windows=_windows(endpoint, parsed),
        sequences=fields.sequences,
        reserved_output=min(most, limit),
        background_output=most if in_background else 0,
        shows_all_output=is_on(parsed.get("include_reasoning", True)),
    )


async def estimate_prompt(
    body: DecodedBody, media: FoundMedia, prompt: Prompt, turn_cache: TurnCache
) -> int:
    """What it costs if its engine gives no count.

    Routing leaves out text on purpose, so this starts from the whole body, less its media.
    """
    if body.endpoint.body == "form":
        return max(prompt.tokens, len(body.raw) // _FORM_BYTES_A_TOKEN)
    text_bytes = len(body.raw) - _SETTINGS_BYTES
    if text_bytes > _MOST_BYTES_A_TOKEN * prompt.tokens or media.tokens:
        text_bytes = await text_bytes_of(body, turn_cache)
    if prompt.counted and text_bytes <= _MOST_BYTES_A_TOKEN * prompt.tokens:
        return prompt.tokens
    return max(prompt.tokens, text_bytes // BYTES_A_TOKEN + media.tokens)


def _windows(endpoint: Endpoint, parsed: dict[str, Any]) -> int | None:
    if endpoint.body == "form":  # sound is cut into as many windows as it needs
        return None
    if endpoint.turns_field:
        return 1
    # Whatever a route calls its prompts, they are the items of one field.
    return max([1, *(len(each) for each in parsed.values() if isinstance(each, list | dict))])
