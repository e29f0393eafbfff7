"""How each family of models writes reasoning and tool calls. The first that fits is taken."""

import secrets
from string import ascii_letters, digits

from router.grpc.replies.states import Format, Role, TextState


def _reasoning_between(openings: tuple[str, ...], closing: str) -> dict[str, TextState]:
    opened = dict.fromkeys(openings, "reasoning")
    return {
        "opening": TextState("space", opened, "answer"),
        "opened": TextState("space", opened, "reasoning"),  # by the prompt, and perhaps once more
        "closed": TextState("space", opened, "answer"),  # by the prompt, which a model may ignore
        "reasoning": TextState("reasoning", {closing: "answer"}),
    }


def _calls(exits: dict[str, str], *framing: str) -> TextState:
    """Between calls. Other text there is content again."""
    return TextState("skip", exits | dict.fromkeys(framing, "calls"), "content")


def _beginning(exits: dict[str, str]) -> dict[str, TextState]:
    """A call also ends reasoning that was left unclosed."""
    roles: tuple[Role, ...] = ("content", "reasoning")
    return {role: TextState(role, exits) for role in roles}


def _json_arguments(*closings: str) -> dict[str, TextState]:
    return {
        "named": TextState("skip", {"{": "arguments"} | dict.fromkeys(closings, "calls")),
        "arguments": TextState("json arguments", otherwise="closing"),
        "closing": TextState("skip", dict.fromkeys(closings, "calls")),
    }


def _values(exits: dict[str, str]) -> dict[str, TextState]:
    """Besides its closing tag, which models leave out, a value ends at what may follow that."""
    return {"value": TextState("value", exits, "string"), "string": TextState("string", exits)}


def _mistral_id(name: str, number: int) -> str:
    return "".join(secrets.choice(ascii_letters + digits) for _ in range(9))


# <|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...
_IN_HEADER = dict.fromkeys(("<|start|>", "<|channel|>", "<|constrain|>", "<|end|>"), "header")
_NEXT_MESSAGE = dict.fromkeys(("<|start|>", "<|channel|>", "<|end|>"), "header")
HARMONY = Format(
    signs=(r"<\|channel\|>", r"<\|message\|>"),
    starts={"<|start|>assistant": "header", "": "answer"},
    states={
        "header": TextState("header", _IN_HEADER | {"<|message|>": "answer"}),
        "reasoning": TextState("reasoning", _NEXT_MESSAGE),
        "content": TextState("content", _NEXT_MESSAGE),
    },
)
_HARMONY_CALLS = Format(  # a header with to=functions.NAME, and JSON for a body
    signs=HARMONY.signs,
    states={
        "named": TextState("skip", {"{": "arguments"} | _NEXT_MESSAGE),
        "arguments": TextState("json arguments", otherwise="header"),
    },
)

REASONING_FORMATS = {
    "harmony": HARMONY,
    "gemma4": Format(
        signs=(r"<channel\|>",),
        starts={"<|channel>thought": "opened", "<channel|>": "closed", "": "opening"},
        states=_reasoning_between(("<|channel>thought\n", "<|channel>"), "<channel|>"),
        only_if_asked=True,
    ),
    "mistral": Format(
        signs=(r"\[/?THINK\]",),
        starts={"[THINK]": "opened", "[/THINK]": "closed", "": "opening"},
        states=_reasoning_between(("[THINK]",), "[/THINK]"),
        only_if_asked=True,
    ),
    "think": Format(
        signs=("</?think>",),
        starts={"<think>": "opened", "</think>": "closed", "": "opening"},
        states=_reasoning_between(("<think>",), "</think>"),
    ),
}

_HERMES = Format(  # <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
    signs=("<tool_call>", r"""["']name\\?["']\s*:|function\s*\|\s*tojson"""),
    states={
        "content": TextState("content", {"<tool_call>": "tagged"}),
        "tagged": TextState("space", {"{": "call"}, "content"),
        "call": TextState("json call", otherwise="calls"),
        "calls": _calls({}, "</tool_call>"),
    },
)
_QWEN_AFTER_VALUE = {"</parameter>": "named", "<parameter=": "key", "</function>": "calls"}
_QWEN = Format(  # <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
    signs=("<tool_call>", "<function=", "<parameter="),
    states={
        "reasoning": TextState("reasoning", {"<tool_call>\n<function=": "name"}),  # left unclosed
        "content": TextState("content", {"<tool_call>": "tagged", "<function=": "untagged"}),
        "untagged": TextState("name", {">": "named"}, declared_only=True),  # or it is prose
        "tagged": TextState("space", {"<function=": "name"}, "content"),
        "name": TextState("name", {">": "named"}),
        "named": TextState(
            "skip", {"<parameter=": "key", "</function>": "calls", "</tool_call>": "calls"}
        ),
        "key": TextState("key", {">\n": "value", ">": "value"}),
        **_values(_QWEN_AFTER_VALUE | {f"\n{tag}": to for tag, to in _QWEN_AFTER_VALUE.items()}),
        "calls": _calls({}, "</tool_call>"),
    },
)
_GLM = Format(  # <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
    signs=("<tool_call>", "<arg_key>"),
    states={
        **_beginning({"<tool_call>": "name"}),
        "name": TextState("name", {"<arg_key>": "key", "</tool_call>": "calls"}),
        "named": TextState(
            "skip", {"<arg_key>": "key", "<arg_value>": "value", "</tool_call>": "calls"}
        ),
        "key": TextState("key", {"</arg_key>": "named"}),
        **_values({"</arg_value>": "named", "<arg_key>": "key", "</tool_call>": "calls"}),
        "calls": _calls({}),
    },
)


def _deepseek(word: str) -> str:
    return f"<\uff5ctool\u2581{word.replace(' ', chr(0x2581))}\uff5c>"


_DEEPSEEK = Format(  # V3.1 writes NAME, "sep" and JSON; V3 "function", "sep", NAME and fenced JSON
    signs=(_deepseek("call begin"), r"\btools\b"),  # the stock templates show the model no tools
    states={
        **_beginning({_deepseek("calls begin"): "calls"}),
        "calls": _calls(
            dict.fromkeys(
                (_deepseek("call begin"), f"{_deepseek('call begin')}function{_deepseek('sep')}"),
                "name",
            ),
            _deepseek("calls end"),
        ),
        "name": TextState("name", {_deepseek("sep"): "named", "\n": "named"}),
        **_json_arguments(_deepseek("call end")),
    },
)


def _dsml(form: str, words: str, state: str) -> dict[str, str]:
    """V4.1 puts a space before a tag's name, where V3.2 and V4 have none."""
    marks = ("\uff5cDSML\uff5c", "\uff5cDSML\uff5c ")
    return {form.format(mark + word): state for mark in marks for word in words.split()}


_DSML_BLOCKS = "calls tool_calls function_calls"
_DSML_NEXT = _dsml('<{} name="', "parameter", "key") | _dsml("</{}>", "invoke", "calls")
_DSML = Format(  # <invoke name="NAME"><parameter name="KEY" string="true">VALUE</parameter>...
    signs=("\uff5cDSML\uff5c",),
    states={
        **_beginning(_dsml("<{}>", _DSML_BLOCKS, "calls")),
        "calls": _calls(
            _dsml('<{} name="', "invoke", "name") | _dsml("</{}>", _DSML_BLOCKS, "calls")
        ),
        "name": TextState("name", {'">': "named"}),
        "named": TextState("skip", _DSML_NEXT),
        "key": TextState("key", {'" string="true">': "string", '" string="false">': "value"}),
        **_values(
            _dsml("</{}>", "parameter", "named")
            | _DSML_NEXT
            | {f"\n{tag}": to for tag, to in _DSML_NEXT.items()}
        ),
    },
)
_KIMI = Format(  # functions.NAME:NUMBER, which is the call's id, and then JSON
    signs=(r"<\|tool_call_argument_begin\|>",),
    call_id="functions.{}:{}".format,
    states={
        **_beginning({"<|tool_calls_section_begin|>": "calls"}),
        "calls": _calls({"<|tool_call_begin|>": "id"}, "<|tool_calls_section_end|>"),
        "id": TextState("space", {"functions.": "name"}, "name"),
        "name": TextState("name", {":": "named", "<|tool_call_argument_begin|>": "named"}),
        **_json_arguments("<|tool_call_end|>"),
    },
)
_LLAMA = Format(  # the whole answer is {"name": NAME, "parameters": {...}}
    signs=(r"<\|start_header_id\|>", "ipython", r'"parameters\\?":'),
    states={
        "answer": TextState("space", {"{": "call", "<|python_tag|>": "answer"}, "content"),
        "content": TextState("content", {"<|python_tag|>": "answer"}),
        "call": TextState("json call", otherwise="calls"),
        "calls": _calls({"{": "call"}, ";"),
    },
)
_MISTRAL = Format(  # [TOOL_CALLS]NAME[ARGS]{...}, or in older models [TOOL_CALLS] and a JSON list
    signs=(r"\[TOOL_CALLS\]",),
    call_id=_mistral_id,  # older templates refuse any other kind
    states={
        **_beginning({"[TOOL_CALLS]": "tagged"}),
        "tagged": TextState("space", {"[": "tagged", "{": "call"}, "name"),
        "call": TextState("json call", otherwise="calls"),
        "name": TextState("name", dict.fromkeys(("[ARGS]", "[CALL_ID]", "{"), "named")),
        "named": TextState("skip", {"{": "arguments", "[TOOL_CALLS]": "tagged"}),
        "arguments": TextState("json arguments", otherwise="calls"),
        "calls": _calls({"{": "call"}, ",", "]"),
    },
)
_GEMMA = Format(  # <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:1}<tool_call|>
    signs=(r"<\|tool_call>",),
    states={
        **_beginning({"<|tool_call>call:": "name"}),
        "name": TextState("name", {"{": "bare", "<tool_call|>": "calls"}),
        "bare": TextState("bare", {'<|"|>': "string", "<tool_call|>": "calls"}),
        "string": TextState("string", {'<|"|>': "bare"}),
        "calls": _calls({}),
    },
)

TOOL_FORMATS = {
    "harmony": _HARMONY_CALLS,
    "qwen3_coder": _QWEN,
    "glm": _GLM,
    "hermes": _HERMES,
    "deepseek_dsml": _DSML,
    "deepseek": _DEEPSEEK,
    "kimi_k2": _KIMI,
    "llama3": _LLAMA,
    "mistral": _MISTRAL,
    "gemma4": _GEMMA,
}

# Whatever the model's own format, these are what an engine writes to the schemas of `forced.py`.
NAMED_CALL = Format(
    {"answer": TextState("skip", {}, "arguments"), "arguments": TextState("arguments")}
)
REQUIRED_CALLS = Format(
    {"answer": TextState("skip", {"{": "call"}), "call": TextState("json call", otherwise="answer")}
)
