"""What a body says of the tokens that its request may use."""

from typing import Any

from msgspec import Struct

from messages.config import ClientKey
from router.apis import Endpoint, is_on
from router.http.wire import RefusalError

OUTPUT_LIMITS = (
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
)

_USUAL_OUTPUT_TOKENS = 1024  # reserved for a request that sets no limit
_MOST_OUTPUT_TOKENS = 2**31
_COPIES = ("n", "best_of", "n_cmpl")
_PROMPTS = ("prompt", "text", "input_ids")


class Billing(Struct, frozen=True, kw_only=True):
    prompt_tokens: int  # an estimate, of all its prompts
    prompts: int
    sequences: int
    reserved_output: int  # tokens to set aside, if its key has a limit on them
    background_output: int  # the most that it generates, if it runs in the background
    shows_all_output: bool


def billing_of(
    endpoint: Endpoint, parsed: dict[str, Any], key: ClientKey | None, prompt_tokens: int
) -> Billing:
    prompts = _prompts_in(parsed)
    sequences = prompts * (_largest(parsed, _COPIES) or 1)
    one = _largest(parsed, OUTPUT_LIMITS) or _USUAL_OUTPUT_TOKENS
    most = min(one * sequences, _MOST_OUTPUT_TOKENS) if endpoint.generates else 0
    limit = (key and key.tokens_per_minute) or 0
    in_background = endpoint.stores and is_on(parsed.get("background"))
    if in_background and limit and not _count(parsed.get("max_output_tokens")):
        # The router never learns what a background response has used, so it needs a bound.
        message = "This key has a token limit, so a background response needs max_output_tokens."
        raise RefusalError(400, "max_output_tokens_required", message)
    return Billing(
        prompt_tokens=prompt_tokens,
        prompts=prompts,
        sequences=sequences,
        reserved_output=min(most, limit),
        background_output=most if in_background else 0,
        shows_all_output=is_on(parsed.get("include_reasoning", True)),
    )


def _prompts_in(parsed: dict[str, Any]) -> int:
    prompts = (parsed.get(name) for name in _PROMPTS)
    batches = (each for each in prompts if isinstance(each, list) and each)
    return max((len(each) for each in batches if isinstance(each[0], str | list | dict)), default=1)


def _largest(parsed: dict[str, Any], names: tuple[str, ...]) -> int:
    """Engines differ in which fields they read, so the largest counts."""
    nested = parsed.get("sampling_params")
    if isinstance(nested, list) and nested:  # one for each prompt, and all must agree on `n`
        nested = nested[0]
    tables = (parsed, nested) if isinstance(nested, dict) else (parsed,)
    return max(
        (_count(table[name]) for table in tables for name in names if name in table), default=0
    )


def _count(value: Any) -> int:
    """Engines also take 5.0 and "5" for 5."""
    try:
        return max(int(float(value[:64]) if isinstance(value, str) else value), 0)
    except (TypeError, ValueError, OverflowError):
        return 0
