"""Answers that leave something open, and answers that begin in the prompt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.grpc.replies.states import markers_of
from router.grpc.requests.carried import NotCarried
from router.grpc.requests.continued import after_written
from tests.router.grpc.replies.reading import read
from tests.router.grpc.replies.readings import (
    ANALYSIS,
    CALL,
    DSML,
    FRAGMENTS,
    HEADER,
    NAMED,
    QWEN_VALUE,
    READINGS,
    THOUGHT,
    dsml,
    reading,
    seeded,
)

GLM_VALUE = "<tool_call>f<arg_key>a</arg_key><arg_value>"
DSML_VALUE = dsml('<|calls><|invoke name="f"><|parameter name="a" string="true">')
TWO = [CALL[0], ("arguments", '{"a": "1", "b": 2}')]
HI = [("content", "Hi")]


def assert_read(how, text, expected):
    assert read(how, text, [1], "natural") == read(how, text, ending="natural") == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm", f"<think>Hm{GLM_VALUE}1</arg_value></tool_call>"),
        ("deepseek_dsml", dsml(f"<think>Hm<|tool_calls>{DSML}</|tool_calls>")),
        ("gemma4", '<|channel>thought\nHm<|tool_call>call:f{a:<|"|>1<|"|>}<tool_call|>'),
        ("mistral", '[THINK]Hm[TOOL_CALLS]f[ARGS]{"a":"1"}'),
    ],
)
def test_a_call_ends_unclosed_reasoning(name, text):
    *before, (_, arguments) = read(READINGS[name], text, [1])
    assert (before, arguments.replace(" ", "")) == ([*THOUGHT, CALL[0]], '{"a":"1"}')


def test_reasoning_that_mentions_a_tag_goes_on():
    thought = "No <tool_call> here."
    assert_read(READINGS["glm"], f"<think>{thought}</think>Hi", [("reasoning", thought), *HI])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3_coder", f"{QWEN_VALUE}1\n<parameter=b>\n2\n</function>\n</tool_call>", TWO),
        ("qwen3_coder", f"{QWEN_VALUE}1\n</parameter>\n", CALL),
        ("qwen3_coder", f"{QWEN_VALUE}1", CALL),
        ("glm", f"{GLM_VALUE}1<arg_key>b</arg_key><arg_value>2</tool_call>", TWO),
        (
            "deepseek_dsml",
            DSML_VALUE + dsml('1\n<|parameter name="b" string="false">2</|invoke>'),
            TWO,
        ),
        ("gemma4", "<|tool_call>call:f{b:2}", [CALL[0], ("arguments", '{"b":2}')]),
        ("harmony", f"{ANALYSIS}<|channel|>final Hi", [*THOUGHT, *HI]),
        ("harmony", "<|channel|>analysis Hm", THOUGHT),
        ("harmony", ANALYSIS, THOUGHT),
    ],
)
def test_what_a_model_leaves_unclosed_is_closed(name, text, expected):
    assert_read(READINGS[name], text, expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("harmony", "Hello there"),
        ("glm", "The tag <tool_call> opens"),
        ("glm", "<tool_call>f"),
        ("qwen3_coder", "Use `<function=name>` to call it. And so on."),
    ],
)
def test_text_that_makes_no_call_is_content(name, text):
    assert_read(READINGS[name], text, [("content", text)])


def continuing(before, written, tools, reasoning="think", **fields):
    messages = [{"role": "assistant", "content": written}]
    fields |= {"messages": messages, "continue_final_message": True}
    return reading(tools, reasoning, before + written, **fields)


@pytest.mark.parametrize(
    ("before", "written", "tools", "text", "expected"),
    [
        ("", "<think>\nLet me", "hermes", "Hm</think>Hi", [*THOUGHT, *HI]),
        ("<think>\n", "Let me " * 10**5, None, "Hm</think>Hi", [*THOUGHT, *HI]),
        ("</think>\n\n", "<think>So</th", None, "ink>Hi", HI),
        ("", "The tag is <think>", None, "Hi", HI),
        ("", "1 <", "hermes", "Hi", HI),
        ("", '{"a": ', "llama3", "1}", [("content", "1}")]),
        ("", QWEN_VALUE, "qwen3_coder", "1</function>", CALL),
        ("", f"{QWEN_VALUE}1</function>", "qwen3_coder", "</tool_call>Hi", HI),
        (
            HEADER,
            "<|channel|>analysis<|message|>So",
            "harmony",
            "Hm<|channel|>final<|message|>Hi",
            [*THOUGHT, *HI],
        ),
    ],
    ids=lambda each: str(each)[:20],
)
def test_an_answer_goes_on_where_the_prompt_leaves_it(before, written, tools, text, expected):
    reasoning = "harmony" if tools == "harmony" else "think"
    assert_read(continuing(before, written, tools, reasoning), text, expected)


@pytest.mark.parametrize(
    ("written", "rest", "thought"), [("<think>So", "Hm</think>", THOUGHT), ("So", "", [])]
)
def test_a_forced_call_has_nothing_of_the_continued_text(written, rest, thought):
    how = continuing("", written, None, tool_choice=NAMED)
    assert_read(how, rest + CALL[1][1], [*thought, *CALL])


def test_each_choice_reads_only_so_much_of_the_prompt():
    with pytest.raises(NotCarried):
        continuing("", QWEN_VALUE + "x" * 1000, "qwen3_coder", n=128)


@pytest.mark.parametrize("name", [name for name in READINGS if name not in ("named", "required")])
@seeded
@given(data=st.data())
def test_any_beginning_in_the_prompt_leaves_the_end_of_the_same_answer(name, data):
    how = READINGS[name]
    parts = st.sampled_from(markers_of(how.formats)) | st.sampled_from(FRAGMENTS)
    written, text = ("".join(data.draw(st.lists(parts, max_size=6))) for _ in range(2))
    whole = read(how, written + text, ending="natural")
    rest = read(after_written(how, written), text, ending="natural")
    assert not rest or rest[0][0] != "arguments"
    for kind in ("content", "reasoning", "arguments"):
        all_of, end = ("".join(t for k, t in each if k == kind) for each in (whole, rest))
        assert all_of.endswith(end)
