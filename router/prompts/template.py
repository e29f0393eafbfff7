"""Renders a chat as vLLM or SGLang would: their changes to the request, then the template."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.prompts.dialects import Json, template_variables
from router.prompts.outline import BILLING_LINE

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0", "length"})


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _tojson
        environment.globals |= {"raise_exception": _raise, "strftime_now": _strftime_now}
        self._template = environment.from_string(source)
        self._special_tokens = special_tokens
        self._takes_parts = _loops_over_content(environment.parse(source))
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(self, chat: Json, framework: str) -> str:
        sglang = framework == "sglang"
        messages = [self._message(message, sglang) for message in chat["messages"]]
        if not self._knows_developer and any(m["role"] == "developer" for m in messages):
            messages = _without_developer(messages, gather=not sglang)
        continues = bool(chat.get("continue_final_message"))
        last = messages[-1]
        final_answer = last["role"] == "assistant" and isinstance(last["content"], str)
        prefill = ""
        if sglang and final_answer and continues:
            prefill, continues = messages.pop()["content"], False
        elif sglang and final_answer and not last.get("reasoning_content"):
            messages[-1] = {"role": "user", "content": last["content"]}
        text = self._template.render(
            self._special_tokens
            | template_variables(chat, framework)
            | {
                "messages": messages,
                "tools": (_sglang_tools(chat) if sglang else _vllm_tools(chat)) or None,
                "documents": chat.get("documents"),
                "add_generation_prompt": not continues and chat.get("add_generation_prompt", True),
            }
        )
        return _up_to(text, _text(last["content"])) if continues else text + prefill

    def _message(self, given: Json, sglang: bool) -> Json:
        content = given.get("content")
        if len(given) == 2 and type(content) is str and not self._takes_parts:
            return given
        message = {key: value for key, value in given.items() if value is not None}
        if isinstance(content, list):
            texts = [p if isinstance(p, str) else p.get("text", p.get("refusal")) for p in content]
            if given["role"] == "system":
                texts = [text for text in texts if not text.startswith(BILLING_LINE)]
        else:
            texts = [] if content is None else [content]
        if sglang and not (self._takes_parts and isinstance(content, list)):
            message["content"] = " ".join(texts)
        elif sglang or (self._takes_parts and given["role"] != "tool"):
            message["content"] = [{"type": "text", "text": text} for text in texts]
        else:
            message["content"] = "\n".join(texts)
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        return message


def _without_developer(messages: list[Json], gather: bool) -> list[Json]:
    """Developer messages become system ones, which vLLM then gathers at the front."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if not gather or all(message["role"] != "system" for message in messages[1:]):
        return messages
    texts = (_text(message["content"]) for message in messages if message["role"] == "system")
    system = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [system, *(message for message in messages if message["role"] != "system")]


def _text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _up_to(rendered: str, final: str) -> str:
    """Takes the end of turn off the message that is to be continued."""
    start = rendered.rindex(final.strip())
    keeps_spaces = rendered.startswith(final.lstrip(), start)
    return rendered[:start] + (final.lstrip() if keeps_spaces else final.strip())


def _with_parsed_arguments(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = {}
    parsed = arguments if isinstance(arguments, dict) else {}
    return call | {"function": call["function"] | {"arguments": parsed}}


def _vllm_tools(chat: Json) -> list[Json]:
    tools = []
    for given in (tool["function"] for tool in chat.get("tools") or ()):
        function = {key: given.get(key) for key in ("name", "description", "parameters")}
        if given.get("strict") is not None:
            function["strict"] = given["strict"]
        tools.append({"type": "function", "function": function})
    return tools


def _sglang_tools(chat: Json) -> list[Json]:
    tools, choice = chat.get("tools") or [], chat.get("tool_choice")
    if isinstance(choice, dict):
        return [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return [] if choice == "none" else tools


def _loops_over_content(tree: nodes.Template) -> bool:
    """Such a template is given lists of parts; any other, strings."""
    return any(_is_content(loop.iter) for loop in tree.find_all(nodes.For))


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _is_content(inner)
        case (
            nodes.Getattr(node=nodes.Name(), attr="content")
            | nodes.Getitem(node=nodes.Name(), arg=nodes.Const(value="content"))
            | nodes.Name(name="content")
        ):
            return True
    return False


class _Sandbox(ImmutableSandboxedEnvironment):
    """Skips the checks on `message.role` and `loop.first`, which are most of a render's time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)
