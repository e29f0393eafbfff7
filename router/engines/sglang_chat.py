"""SGLang's way from a conversation to a template's input, as of 1.0."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from router.engines.chat_format import (
    CUSTOM_PARAMETERS,
    HOSTED_TOOLS,
    ChatFormat,
    Json,
    TemplateInput,
    Traits,
    UnknownShape,
    call_of_block,
    call_of_item,
    for_template,
    function_tool,
    input_items,
    schema_of,
    text_part,
    text_parts,
    texts_of,
    tool_reference,
    tool_result,
    tools_and_choice,
    without_nulls,
)
from router.process.threads import checkpoint

_MEDIA_WORDS = ("image", "audio", "video", "vision")
_MESSAGE_NAMES = frozenset({"message", "msg", "m"})
_FUNCTION_KEYS = ("name", "description", "parameters", "strict", "defer_loading")
_DEVELOPER_LABEL = "Developer instructions:\n"
_UNSHOWN_TOOLS = (*HOSTED_TOOLS, "namespace")  # only a few models' own encoders show a namespace
_SERVER_TOOLS = ("web_search_", "computer_", "bash_", "text_editor_")  # of the messages API


class SglangChat(ChatFormat):
    chat_fields = (
        *("messages", "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"),
        "continue_final_message",
    )

    def from_messages(self, body: Json, traits: Traits) -> Json:
        preamble = list(filter(None, texts_of(body.get("system"))))
        messages: list[Json] = []
        for turn in body["messages"]:
            if turn["role"] != "system" or traits.later_system == "kept":
                messages += _from_turn(turn["role"], turn["content"], traits.shows_reasoning)
            elif text := "\n".join(filter(None, map(str.strip, texts_of(turn["content"])))):
                if messages:
                    _attach(f"<system>{text}</system>", messages)
                else:
                    preamble.append(text)
        if preamble:
            messages.insert(0, {"role": "system", "content": "\n".join(preamble)})
        effort = (body.get("output_config") or {}).get("effort")
        # Unlike a chat's effort, this one sets no switch; `thinking` does.
        variables = without_nulls({"reasoning_effort": "max" if effort == "xhigh" else effort})
        if thinking := body.get("thinking"):
            variables |= _thinking(thinking["type"] != "disabled")
        tools = [
            _from_messages_tool(tool)
            for tool in body.get("tools") or ()
            if not (tool.get("type") or "").startswith(_SERVER_TOOLS)
        ]
        chat = {"messages": messages, "chat_template_kwargs": variables or None}
        return chat | tools_and_choice(tools, body.get("tool_choice"))

    def from_responses(self, body: Json, traits: Traits) -> Json:
        messages: list[Json] = []
        if body.get("instructions"):
            messages.append({"role": "system", "content": body["instructions"]})
        for message in filter(None, map(_from_item, input_items(body))):
            if messages and _same_answer(messages[-1], message):
                _merge(messages[-1], message)
            else:
                messages.append(message)
        if traits.later_system != "kept":
            texts = [t for m in messages if m["role"] == "system" for t in texts_of(m["content"])]
            preamble = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
            messages = preamble + [message for message in messages if message["role"] != "system"]
        shown = (t for t in body.get("tools") or () if not t["type"].startswith(_UNSHOWN_TOOLS))
        return {
            "messages": messages,
            "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
            "chat_template_kwargs": body.get("chat_template_kwargs"),
        } | tools_and_choice(list(map(_from_responses_tool, shown)), body.get("tool_choice"))

    def prefilled(self, chat: Json, reasoning: str, text: str, written: str) -> Json:
        """It appends the last turn's content to the prompt, and shows it to no template."""
        turn = {"role": "assistant", "content": written}
        return {"messages": [*chat["messages"], turn], "continue_final_message": True}

    def template_input(self, chat: Json, traits: Traits) -> TemplateInput:
        takes_parts = not _MESSAGE_NAMES.isdisjoint(traits.content_loops) or any(
            word in traits.source for word in _MEDIA_WORDS
        )
        messages = [_message(message, takes_parts) for message in chat["messages"]]
        last, appended = messages[-1], ""
        if last["role"] == "assistant" and isinstance(last["content"], str):
            if chat.get("continue_final_message"):
                appended = messages.pop()["content"]
            elif "reasoning_content" not in last:
                messages[-1] = {"role": "user", "content": last["content"]}
        variables: Json = {"documents": None}
        if (effort := chat.get("reasoning_effort")) is not None:
            variables |= {"reasoning_effort": effort} | _thinking(effort != "none")
        variables |= chat.get("chat_template_kwargs") or {}
        variables |= {"messages": messages, "tools": _tools(chat), "add_generation_prompt": True}
        return TemplateInput(variables, appended=appended)


def _thinking(enabled: bool) -> Json:
    return {"thinking": enabled, "enable_thinking": enabled}


# The messages API.


def _from_turn(role: str, content: Any, shows_reasoning: bool) -> Iterator[Json]:
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    texts: list[str] = []
    thoughts, calls = [], []
    for block in content:
        match block["type"]:
            case "text":
                texts.append(block["text"])
            case "thinking":
                thoughts.append(block["thinking"])
            case "tool_use":
                calls.append(call_of_block(block))
            case "tool_result" if role == "user":
                if texts:
                    yield {"role": role, "content": _content(texts)}
                texts = []
                for output in _outputs(block.get("content")):
                    yield tool_result(block["tool_use_id"], output)
            case _:
                raise UnknownShape
    if texts or role != "user":
        reasoning = "\n".join(filter(None, thoughts))
        if reasoning and not shows_reasoning:  # in the reasoning parser's marks, mostly these
            texts, reasoning = [f"<think>{reasoning}\n</think>", *texts], ""
        rest = {"reasoning_content": reasoning or None, "tool_calls": calls or None}
        yield {"role": role, "content": _content(texts)} | without_nulls(rest)


def _content(texts: list[str]) -> Any:
    return text_parts(texts) if len(texts) > 1 else "".join(texts)


def _outputs(output: Any) -> list[Any]:
    """Each run of texts, and each run of references, is a message of its own."""
    if not isinstance(output, list):
        return [output or ""]
    blocks = (block for block in output if block.get("text") != "")
    return [
        list(map(tool_reference, run)) if kind == "tool_reference" else _content(texts_of([*run]))
        for kind, run in groupby(blocks, lambda block: block["type"])
    ] or [""]


def _attach(note: str, messages: list[Json]) -> None:
    last = messages[-1]
    if last["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(last["content"], list):
        last["content"].append(text_part(note))
    else:
        checkpoint()  # each one copies all before it
        last["content"] = "\n\n".join(filter(None, (last["content"], note)))


def _from_messages_tool(tool: Json) -> Json:
    function = without_nulls({"name": tool["name"], "description": tool.get("description")})
    function |= {"parameters": schema_of(tool), "strict": tool.get("strict") or False}
    return function_tool(function) | without_nulls({"defer_loading": tool.get("defer_loading")})


# The responses API.


def _from_item(item: Json) -> Json | None:
    match item.get("type", "message"):
        case "function_call" | "custom_tool_call":
            return {"role": "assistant", "tool_calls": [call_of_item(item, item["name"])]}
        case "function_call_output" | "custom_tool_call_output":
            return tool_result(item["call_id"], "".join(texts_of(item["output"])))
        case "reasoning":
            texts = texts_of(item.get("summary") or item.get("content"))
            if not texts and item.get("encrypted_content"):
                raise UnknownShape
            return {"role": "assistant", "reasoning_content": "\n".join(texts)} if texts else None
        case "message" if item["role"] == "developer":
            first, *rest = texts_of(item["content"])
            texts = [_DEVELOPER_LABEL + first, *rest]
            is_text = isinstance(item["content"], str)
            return {"role": "system", "content": texts[0] if is_text else text_parts(texts)}
        case "message":
            message = {"role": item["role"], "content": text_parts(item["content"])}
            return message | without_nulls({"phase": item.get("phase")})
    raise UnknownShape


def _same_answer(last: Json, message: Json) -> bool:
    return last["role"] == message["role"] == "assistant" and (
        last.get("phase") == message.get("phase")
        or last.keys() == {"role", "reasoning_content"}
        or (last.get("phase") == "commentary" and "tool_calls" in message)
    )


def _merge(answer: Json, more: Json) -> None:
    for key, new in more.items():
        old = answer.get(key)
        if not old or key in ("role", "phase"):
            answer[key] = new
        elif key == "tool_calls":
            old += new
        elif isinstance(old, str) and isinstance(new, str):
            checkpoint()  # each one copies all before it
            answer[key] = ("\n\n" if key == "content" else "\n").join(filter(None, (old, new)))
        elif new:
            answer[key] = old = [text_part(old)] if isinstance(old, str) else old
            old += text_parts(texts_of(new))


def _from_responses_tool(tool: Json) -> Json:
    description, parameters = tool.get("description"), tool.get("parameters")
    if tool["type"] == "custom":
        parameters, form = CUSTOM_PARAMETERS, tool.get("format") or {}
        if form.get("type") == "grammar":
            rule = f"The payload must conform to this {form['syntax']} grammar:\n"
            description = "\n\n".join(filter(None, (description, rule + form["definition"])))
    elif tool["type"] != "function":
        raise UnknownShape
    named = {"name": tool["name"], "description": description}
    return function_tool(named | {"parameters": parameters, "strict": tool.get("strict") or False})


# From a chat to the template.


def _message(given: Json, takes_parts: bool) -> Json:
    content = given.get("content")
    if len(given) == 2 and type(content) is str:
        return given
    if not isinstance(content, list):
        return for_template(given, content or "")
    if any(isinstance(part, dict) and part.get("type") == "tool_reference" for part in content):
        if not takes_parts:
            raise UnknownShape
        return for_template(given, content)
    as_parts = takes_parts and given["role"] != "tool"
    return for_template(given, text_parts(content) if as_parts else " ".join(texts_of(content)))


def _tools(chat: Json) -> list[Json] | None:
    tools, choice = chat.get("tools") or [], chat.get("tool_choice")
    if isinstance(choice, dict):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return list(map(_tool, tools)) if tools and choice != "none" else None


def _tool(given: Json) -> Json:
    """The client's order of keys is kept, and what it left out comes last."""
    function = {
        key: value
        for key, value in given["function"].items()
        if key in _FUNCTION_KEYS and (value is not None or key in ("description", "parameters"))
    }
    deferred = without_nulls({"defer_loading": given.get("defer_loading")})
    for key, value in ({"description": None, "parameters": None} | deferred).items():
        function.setdefault(key, value)
    return function_tool(function) | deferred
