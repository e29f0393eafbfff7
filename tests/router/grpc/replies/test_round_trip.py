"""What a model's own template renders of an assistant's turn is read back as that turn."""

import json
import random
import re
from functools import cache

import pytest

from messages.config import ModelSettings
from router.grpc.replies import formats_of
from router.grpc.requests.carried import NotCarried
from router.grpc.requests.chat_reading import chat_reading
from router.prompts.exact.template import ChatTemplate
from tests.router.grpc.replies.reading import TEMPLATES, read, tool

FAMILIES = {  # by the start of a template's name, its reasoning and its calls; None is declined
    "deepseek(v3|_r1)": ("think|none", None),  # these show the model no tools
    "deepseekv4": ("think", "deepseek_dsml"),
    "gemma4|diffusion_gemma": ("gemma4", "gemma4"),
    "glm|laguna": ("think", "glm"),
    "gptoss": ("harmony", "harmony"),
    "inkling|muse": (None, None),
    "lfm2_2_5|minicpm5|olmo3_think": ("think", None),
    "llama3_(1|2)(_training)?$": ("none", "llama3"),
    "mistral_(7b|nemo)": ("none", "mistral"),
    "mistral_(large|medium)": ("mistral", "mistral"),
    "qwen3_coder": ("none", "qwen3_coder"),
    "qwen3_[568]|lfm3|minicpmv|nemotron": ("think", "qwen3_coder"),
    "qwen2_5(?!_vl)|qwen3|smollm3": ("think|none", "hermes"),
    "": ("think|none", None),
}
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
OLDER_DEEPSEEK = [name for name in NAMES if re.match("deepseek(v3|_r1)", name)]
each_template = pytest.mark.parametrize("name", NAMES)

QUESTION = {"role": "user", "content": "What now?"}
CONTENT, REASONING = 'It is 3 < 4, [so] "né" {ok}.\n\nNext', "Let me see: 世界 <b>.\nYes"
AWKWARD = {
    "text": "Grüße 🌍 \"quoted\" 'too' \\n {a: [1]}, <b>&amp;\n  indented\n\nend",
    "digits": "0123",
    "number_text": "12",
    "word": "true",
    "json_text": '{"a": 1}',
    "spaced": " a ",
    "empty": "",
    "count": -12,
    "ratio": 0.5,
    "flag": False,
    "nested": {"list": [1, "2", {"deep": "é\n'\"}"}, [], True, None], "none": {}},
    "items": ["a", "b"],
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
_SCHEMAS = {
    key: {"type": _TYPES.get(type(value), "array"), "description": "An argument."}
    for key, value in AWKWARD.items()
}
TOOLS = [tool("write_file", **_SCHEMAS), tool("get-time")]
CALLS = [("write_file", AWKWARD), ("get-time", {}), ("write_file", {"digits": "7"})]
SWITCHES = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]
_BEGUN_REASONING = re.compile(r"(</?think>|<\|channel>thought|<channel\|>|\s)*\Z")


@cache
def template(name):
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    return ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})


def formats(name, **settings):
    return formats_of(template(name).traits.source, ModelSettings(**settings))


def rendered(name, messages, switches, answers):
    variables = {"tools": TOOLS, "bos_token": "<s>", "eos_token": "</s>", **switches}
    if template(name).traits.content_loops and not any(m.get("tool_calls") for m in messages):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    render = template(name)._template.render
    return render(variables, messages=messages, add_generation_prompt=answers)


def turn(name, content, reasoning, calls, reading):
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)
    as_text = name in OLDER_DEEPSEEK and "tojson" not in template(name).traits.source
    if calls and name.startswith(("deepseek_r1", "deepseekv3_v3")):
        message["content"] = None  # or they render no call
    if name.startswith("smollm3"):  # which takes past calls as content, written as its prompt says
        written = (json.dumps({"name": called, "arguments": given}) for called, given in calls)
        message["content"] += "".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
    for number, (called, arguments) in enumerate(calls):
        function = {"name": called, "arguments": json.dumps(arguments) if as_text else arguments}
        call = {"id": reading.call_id(called, number), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    return message


def prompt_and_answer(name, message):
    """The answer is without the token that ends it."""
    for switches in SWITCHES:
        prompt = rendered(name, [QUESTION], switches, True)
        whole = rendered(name, [QUESTION, message], switches, False)
        if whole.startswith(prompt):
            break
    else:  # a past turn lacks the opening that the template gives a new one
        asked = QUESTION["content"]
        prompt = _BEGUN_REASONING.sub("", prompt.rpartition(asked)[2])
        whole = whole.rpartition(asked)[2]
        assert whole.startswith(prompt)
    plain = rendered(name, [QUESTION, {"role": "assistant", "content": "Done"}], switches, False)
    answer = whole.removeprefix(prompt)
    for ending in (plain.rpartition("Done")[2], "<|call|>", "<|tool_response>", "<|observation|>"):
        answer = answer.removesuffix(ending)
    return prompt, answer


def reading_of(name, prompt="", tool_parser=None, **fields):
    body, model = {"messages": [QUESTION], **fields}, formats(name, tool_parser=tool_parser)
    return chat_reading(body, model, prompt, None).reading


def assert_read_back(name, content, reasoning, calls, tool_parser=None):
    tool_parser = tool_parser or formats(name).tools
    fields = {"tools": TOOLS, "tool_parser": tool_parser} if tool_parser else {}
    message = turn(name, content, reasoning, calls, reading_of(name, **fields))
    prompt, answer = prompt_and_answer(name, message)
    if not (reading := reading_of(name, prompt, **fields)):
        assert answer.strip() == content
        return
    # Some templates leave reasoning or content out of a past turn.
    expected = {"content": content, "reasoning": reasoning}
    expected = {kind: text if text in answer else "" for kind, text in expected.items()}
    assert calls or expected["content"]
    seeded = random.Random(name)
    for lengths in ([10**6], [1], *([seeded.randint(1, 20) for _ in range(9)] for _ in range(3))):
        pieces = read(reading, answer, lengths)
        for wanted, text in expected.items():
            assert "".join(part for kind, part in pieces if kind == wanted).strip() == text
        called = [part for kind, part in pieces if kind == "call"]
        arguments = [json.loads(part) for kind, part in pieces if kind == "arguments"]
        found = list(zip(called, arguments, strict=True))
        assert json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True)


@each_template
def test_a_template_shows_its_formats(name):
    reasoning, tools = next(found for start, found in FAMILIES.items() if re.match(start, name))
    assert formats(name).tools == tools
    assert formats(name).reasoning in (reasoning.split("|") if reasoning else [None])


@each_template
def test_content_and_reasoning_come_back_or_the_chat_is_declined(name):
    if formats(name).reasoning is None:
        with pytest.raises(NotCarried, match="reasoning"):
            reading_of(name)
        return
    assert_read_back(name, CONTENT, "", [])
    assert_read_back(name, CONTENT, REASONING, [])


@each_template
def test_calls_come_back_or_tools_are_declined(name):
    if (tools := formats(name).tools) is None:
        with pytest.raises(NotCarried):
            reading_of(name, tools=TOOLS)
        return
    for call in CALLS[:2]:
        assert_read_back(name, "", REASONING, [call])
    if tools not in ("harmony", "llama3"):  # whose templates take one call, and nothing else
        assert_read_back(name, CONTENT, "", CALLS)


@pytest.mark.parametrize("name", OLDER_DEEPSEEK)
def test_deepseeks_calls_come_back_once_their_parser_is_set(name):
    assert_read_back(name, "", REASONING, CALLS[:1], "deepseek")
    assert_read_back(name, CONTENT, "", CALLS[:2], "deepseek")  # some end the turn after two
