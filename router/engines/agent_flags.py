"""The flags that an engine must be started with before it can serve coding agents."""

from contextlib import suppress

from router.engines.chat_format import Json, function_tool
from router.engines.client import Declined, EngineClient, as_table

_SGLANG = {  # by their names in /server_info
    "tool_call_parser": ("--tool-call-parser", "tool calls come back as plain text"),
    "reasoning_parser": ("--reasoning-parser", "Claude Code gets 400, as it asks for thinking"),
}
_VLLM = {"--enable-auto-tool-choice --tool-call-parser": "a chat with tools gets 400"}
_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_TOOL = function_tool({"name": "f", "description": "F", "parameters": {"type": "object"}})


async def missing_for_agents(client: EngineClient, framework: str, model: str) -> dict[str, str]:
    """Each flag, which takes the name of the model's parser, and what happens without it."""
    if framework == "sglang":
        info = as_table(await client.first_json("/server_info", "/get_server_info"))
        return dict(missing for name, missing in _SGLANG.items() if info.get(name, "") is None)
    if framework == "vllm":  # it does not tell its flags
        chat = _CHAT | {"model": model, "tools": [_TOOL]}
        if not await _takes(client, chat) and await _takes(client, chat | {"tool_choice": "none"}):
            return _VLLM
    return {}


async def _takes(client: EngineClient, chat: Json) -> bool:
    with suppress(Declined):
        await client.post_json("/v1/chat/completions", chat)
        return True
    return False
