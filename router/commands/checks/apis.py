"""Sends an engine what coding agents send, and compares its count of tokens with the router's."""

from contextlib import suppress

from actors.blockkeys import TOKEN_BYTES
from actors.findings import Cause
from actors.probe import ProbeFailed
from router.commands.checks.report import CheckReport
from router.engines import engine_for, engine_tokens
from router.engines.agent_flags import missing_for_agents
from router.engines.chat_format import Json, text_part
from router.engines.client import Declined, EngineClient, NotOffered, as_count, as_table
from router.prompts.exact.calibration import ask_traits
from router.prompts.exact.local import LocalTokenizer
from router.prompts.exact.samples import FUNCTION, reason

_QUESTION = {"role": "user", "content": "Will it rain?"}
_TOOL = {
    "name": "weather",
    "description": "Today's weather.",
    "input_schema": FUNCTION["parameters"],
}
_BODIES: dict[str, Json] = {
    "messages": {
        "max_tokens": 1,
        "system": [text_part("Be brief."), text_part("Be kind.")],
        "tools": [_TOOL, _TOOL | {"name": "tides", "defer_loading": True}],
        "messages": [_QUESTION, {"role": "system", "content": "It is Monday."}],
    },
    "responses": {
        "max_output_tokens": 16,  # the least that the API allows
        "store": False,
        "instructions": "Be brief.",
        "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "note"}],
        "input": [{"role": "developer", "content": "Be kind."}, _QUESTION],
    },
}
# The messages API counts cached tokens apart.
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


async def check_agent_flags(
    api: EngineClient, framework: str, model: str, found: CheckReport
) -> None:
    """No warnings: a fleet that serves no agents is right without them."""
    with suppress(ProbeFailed):  # the other checks tell of that
        for flag, loss in (await missing_for_agents(api, framework, model)).items():
            found.ok("agents", f"{model}: without {flag}, {loss}.", f"{flag} NAME")


async def check_apis(
    api: EngineClient, framework: str, model: str, local: LocalTokenizer | None, found: CheckReport
) -> None:
    await check_agent_flags(api, framework, model, found)
    for name, body in _BODIES.items():
        route = f"/v1/{name}"
        try:
            reply = await api.post_json(route, {"model": model, **body})
            ours = await _count(api, framework, model, local, name)
        except (Declined, NotOffered) as refusal:
            found.ok("apis", f"{model}: {route} with tools is not compared: {refusal}.")
            continue
        except Exception as error:  # a template can raise anything
            found.warning("apis", f"{model}: {route} cannot be compared: {reason(error)}")
            continue
        usage = as_table(as_table(reply).get("usage"))
        theirs = sum(as_count(usage.get(key)) or 0 for key in _PROMPT_COUNTS)
        if ours == theirs:
            found.ok("apis", f"{model}: {route} with tools is counted alike, at {ours} tokens.")
        else:
            detail = (
                f"{model}: {route} with tools has {ours} tokens here and {theirs} at the engine."
            )
            found.warning("apis", Cause.api_miscounted(detail))


async def _count(
    api: EngineClient, framework: str, model: str, local: LocalTokenizer | None, name: str
) -> int:
    chat_format, body = engine_for(framework).chat_format, _BODIES[name]
    if local and local.has_template:
        chat = chat_format.restate(name, body, local.template_for(body).traits)
        tokens = local.encode(local.render(chat, framework), add_special_tokens=False)
    else:
        chat = chat_format.restate(name, body, await ask_traits(api, framework, model))
        request = {"model": model, **chat_format.tokenize_request(chat)}
        tokens = await engine_tokens(api, framework, request)
    return len(tokens) // TOKEN_BYTES
