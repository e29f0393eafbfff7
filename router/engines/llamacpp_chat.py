"""How llama.cpp makes a chat of another API's request, as of b9222."""

import re

from router.engines.chat_format import (
    BILLING_LINE,
    Json,
    Traits,
    UnknownShape,
    call_of_block,
    call_of_item,
    function_tool,
    input_items,
    text_part,
    text_parts,
    texts_of,
    tool_result,
)
from router.engines.vllm_chat import VllmChat

_REQUEST_HASH = re.compile(r"cch=\w{5};")
_DEFAULT_THINKING_BUDGET = 10000


class LlamaCppChat(VllmChat):
    """From a chat to the template, vLLM's way is the likeliest."""

    chat_fields = (*VllmChat.chat_fields, "parallel_tool_calls", "thinking_budget_tokens")

    def from_messages(self, body: Json, traits: Traits) -> Json:
        messages: list[Json] = []
        if (system := body.get("system")) is not None:
            text = "".join(map(with_steady_billing, texts_of(system)))
            messages.append({"role": "system", "content": text})
        for turn in body["messages"]:
            messages += [turn] if isinstance(turn["content"], str) else _from_blocks(turn)
        thinking = body.get("thinking") or {}
        budget = thinking.get("budget_tokens", _DEFAULT_THINKING_BUDGET)
        return {
            "messages": messages,
            "tools": list(map(_function, body.get("tools") or ())) or None,
            "chat_template_kwargs": body.get("chat_template_kwargs"),
            "thinking_budget_tokens": budget if thinking.get("type") == "enabled" else None,
        }

    def from_responses(self, body: Json, traits: Traits) -> Json:
        messages: list[Json] = []
        if "instructions" in body:
            messages.append({"role": "system", "content": body["instructions"] or ""})
        for item in input_items(body):
            _add_item(item, messages)
        tools = [
            function_tool({name: value for name, value in tool.items() if name != "type"})
            for tool in body.get("tools") or ()
            if tool["type"] == "function"
        ]
        chat = {name: body.get(name) for name in self.chat_fields}
        if messages[-1]["role"] == "assistant":
            chat |= {"continue_final_message": True, "add_generation_prompt": False}
        return chat | {"messages": messages, "tools": tools or None}


def with_steady_billing(text: str) -> str:
    is_billing = text.startswith(BILLING_LINE)
    return _REQUEST_HASH.sub("cch=fffff;", text, count=1) if is_billing else text


def _function(tool: Json) -> Json:
    about = {"description": tool.get("description", ""), "parameters": tool.get("input_schema", {})}
    return function_tool({"name": tool["name"], **about})


def _from_blocks(turn: Json) -> list[Json]:
    """Unlike vLLM, it puts a turn's tool results after its text."""
    blocks: dict[str, list[Json]] = {
        kind: [] for kind in ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
    }
    for block in turn["content"]:
        blocks[block["type"]].append(block)
    said = {
        "content": [text_part(block["text"]) for block in blocks["text"]],
        "reasoning_content": "".join(block["thinking"] for block in blocks["thinking"]),
        "tool_calls": list(map(call_of_block, blocks["tool_use"])),
    }
    results = [
        tool_result(block["tool_use_id"], "".join(texts_of(block.get("content"))))
        for block in blocks["tool_result"]
    ]
    if said := {name: value for name, value in said.items() if value}:
        return [{"role": turn["role"], "content": ""} | said, *results]
    return results


def _add_item(item: Json, messages: list[Json]) -> None:
    match item.get("type", "message"):
        case "function_call":
            _answer(messages).setdefault("tool_calls", []).append(call_of_item(item, item["name"]))
        case "function_call_output":
            messages.append(tool_result(item["call_id"], text_parts(item["output"])))
        case "reasoning":
            _answer(messages)["reasoning_content"] = item["content"][0]["text"]
        case "message":
            if item["role"] != "assistant":
                messages.append({"role": item["role"], "content": []})
            turn = _answer(messages) if item["role"] == "assistant" else messages[-1]
            turn["content"] += map(text_part, texts_of(item["content"]))
        case _:
            raise UnknownShape


def _answer(messages: list[Json]) -> Json:
    """All of the assistant's items in a row make one turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]
