"""Renders a chat template as the engines' libraries do."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from router.engines import engine_for
from router.engines.chat_format import Json, text_part
from router.prompts.exact.render_limits import with_limits
from router.prompts.exact.traits import EFFORT_TRIALS, SYSTEM_TRIALS, traits_from

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0", "length"})
_MARK = "THE_MODEL_GOES_ON_HERE"
_usual_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = _environment(_GenerationTag)
        environment.filters["tojson"] = _tojson
        environment.globals |= {"raise_exception": _raise, "strftime_now": _strftime_now}
        self._template = environment.from_string(
            with_limits(environment.parse(source), environment)
        )
        self._special_tokens = special_tokens
        self._reads_thinking = bool(re.search(r"""[.'"]thinking\b""", source))
        self.traits = replace(
            traits_from(self._trials(source)),
            source=source,
            content_loops=frozenset(_content_loops(environment.parse(source))),
        )

    def render(self, chat: Json, framework: str) -> tuple[str, str]:
        """The prompt, and any text after it that the engine tokenizes apart."""
        given = engine_for(framework).chat_format.template_input(chat, self.traits)
        variables: Json = self._special_tokens | given.variables
        if self._reads_thinking:
            variables["messages"] = list(map(self._with_thinking, given.variables["messages"]))
        if not given.continued:
            return self._template.render(variables), given.appended
        *earlier, final = variables["messages"]
        text = self._template.render(variables | {"messages": [*earlier, _marked(final)]})
        return _up_to_mark(text), given.appended

    def _with_thinking(self, message: Json) -> Json:
        """Engines that read "reasoning" also offer it under this name, through transformers."""
        if (reasoning := message.get("reasoning")) is None:
            return message
        if message.get("tool_calls") and message["content"] and "<|channel|>" in self.traits.source:
            return message  # gpt-oss's template refuses a call that has both
        return {"thinking": reasoning} | message

    def _trials(self, source: str) -> dict[str, str | None]:
        def bare(chat: Json) -> str:  # engines try system messages with nothing else defined
            return _environment().from_string(source).render(chat, add_generation_prompt=False)

        def thinking(chat: Json) -> str:
            switch = {"enable_thinking": chat["reasoning_effort"] != "none"}
            variables = self._special_tokens | chat | switch
            return self._template.render(variables, add_generation_prompt=True)

        return _tried(bare, SYSTEM_TRIALS) | _tried(thinking, EFFORT_TRIALS)


def _environment(*extensions: type[Extension]) -> "_Sandbox":
    return _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, *extensions])


def _tried(render: Callable[[Json], str], trials: dict[str, Json]) -> dict[str, str | None]:
    results: dict[str, str | None] = dict.fromkeys(trials)
    for name, chat in trials.items():
        with suppress(Exception):  # a template can raise anything
            results[name] = render(chat)
    return results


def _marked(final: Json) -> Json:
    """The message to be continued. Its own text could also be found in the end of its turn."""
    if isinstance(content := final["content"], str):
        return final | {"content": f"{content}{_MARK} "}
    *parts, last = content or [text_part("")]
    return final | {"content": [*parts, last | {"text": f"{last['text']}{_MARK} "}]}


def _up_to_mark(rendered: str) -> str:
    before, found, after = rendered.rpartition(_MARK)
    if not found:
        raise ValueError("the chat template leaves out the message that is to be continued")
    return before if after.startswith(" ") else before.rstrip()  # as the template trims


def _content_loops(tree: nodes.Template) -> Iterator[str]:
    """Whose content the template loops over; "" where that is in a variable or a macro."""
    for loop in tree.find_all(nodes.For):
        if (owner := _owner_of_content(loop.iter)) is not None:
            yield owner
    for macro in tree.find_all(nodes.Macro):
        looped = {getattr(loop.iter, "name", None) for loop in macro.find_all(nodes.For)}
        for call in tree.find_all(nodes.Call):
            if getattr(call.node, "name", None) == macro.name:
                given = dict(zip((each.name for each in macro.args), call.args, strict=False))
                given |= {keyword.key: keyword.value for keyword in call.kwargs}
                if any(name in looped and _owner_of_content(arg) for name, arg in given.items()):
                    yield ""


def _owner_of_content(node: nodes.Node | None) -> str | None:
    match node:
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _owner_of_content(inner)
        case (
            nodes.Getattr(node=nodes.Name(name=owner), attr="content")
            | nodes.Getitem(node=nodes.Name(name=owner), arg=nodes.Const(value="content"))
        ):
            return owner
        case nodes.Name(name="content"):
            return ""
    return None


class _Sandbox(ImmutableSandboxedEnvironment):
    """Skips the checks on `message.role` and `loop.first`, which are most of a render's time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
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
    if not (ensure_ascii or options):
        return _usual_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)
