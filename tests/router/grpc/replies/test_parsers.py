"""How a text is cut into chunks never changes what is read in it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from messages.config import ModelSettings
from router.grpc.replies import ModelFormats, describe_format, formats_of
from router.grpc.replies.forced import calls_schema
from router.grpc.replies.formats import REASONING_FORMATS
from router.grpc.replies.json_call import MOST_HELD
from router.grpc.replies.parser import Parser
from router.grpc.replies.states import markers_of
from router.grpc.replies.text import Stops, Text
from router.grpc.replies.vocabulary import Detokenizer, Vocabulary
from router.grpc.requests.carried import NotCarried
from router.grpc.requests.chat_reading import chat_reading
from router.grpc.services.sampling import Constraint
from tests.router.grpc.replies.reading import chunks, read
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
from tests.support.sim.grpc_tokenizer import EOS_TOKEN, tokenizer

texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
sizes = st.lists(st.integers(1, 9), min_size=1, max_size=8)
VOCABULARY = Vocabulary(tokenizer())


@pytest.mark.parametrize("name", READINGS)
@settings(seeded, max_examples=100)
@given(data=st.data(), lengths=sizes)
def test_any_cut_of_any_text_reads_as_the_whole(name, data, lengths):
    markers = st.sampled_from(markers_of(READINGS[name].formats))
    others = st.sampled_from([*FRAGMENTS, " to=functions.f", " " * 300, "f" * 300])
    text = "".join(data.draw(st.lists(markers | markers.map(lambda m: m[:-1]) | others)))
    for ending in ("natural", "cut"):
        whole = read(READINGS[name], text, ending=ending)
        assert read(READINGS[name], text, lengths, ending) == whole


@seeded
@given(texts, sizes)
def test_text_without_a_call_is_passed_on_as_written(text, lengths):
    for tools in ("hermes", "llama3"):
        pieces = read(reading(tools), text, lengths)
        if all(kind == "content" for kind, _ in pieces):
            assert "".join(part for _, part in pieces) == text


values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(st.lists(st.dictionaries(texts, values, max_size=2), max_size=3), st.booleans(), sizes)
def test_calls_come_back_whatever_their_strings_hold(calls, name_last, lengths):
    written = [json.dumps({"name": "f", "arguments": c}, sort_keys=name_last) for c in calls]
    tagged = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
    for name, text in (
        ("hermes", tagged),
        ("required", f"[{', '.join(written)}]"),
        ("llama3", "; ".join(written)),
    ):
        pieces = read(READINGS[name], text, lengths)
        assert pieces[::2] == [("call", "f")] * len(calls)
        assert [json.loads(arguments) for _, arguments in pieces[1::2]] == calls


@pytest.mark.parametrize(
    ("prompt_end", "text", "expected"),
    [
        ("", "<think>a</think>b", [("reasoning", "a"), ("content", "b")]),
        ("<think>\n", "a</think>b", [("reasoning", "a"), ("content", "b")]),
        ("<think>\n", "<think>a</think>b", [("reasoning", "a"), ("content", "b")]),
        ("<think>\n\n</think>\n\n", "b", [("content", "b")]),
        ("", "b <think>a</think>", [("content", "b <think>a</think>")]),
        ("", "<think>cut short </th", [("reasoning", "cut short </th")]),
    ],
)
def test_reasoning_only_opens_an_answer(prompt_end, text, expected):
    assert read(reading(None, "think", prompt_end), text, [1]) == expected


KIMI_CALL = (
    '<|tool_call_begin|>functions.f:7<|tool_call_argument_begin|>{"a": "1"}<|tool_call_end|>'
)
KIMI = f"<|tool_calls_section_begin|>\n{KIMI_CALL}\n{KIMI_CALL}<|tool_calls_section_end|>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("kimi_k2", f"<think>Hm</think>So{KIMI}", [*THOUGHT, ("content", "So"), *CALL, *CALL]),
        ("kimi_k2", f"<think>Hm{KIMI}", [*THOUGHT, *CALL, *CALL]),
        ("kimi_k2", KIMI[:55], []),
        ("deepseek_dsml", dsml(f"<|function_calls>\n{DSML}\n</|function_calls>"), CALL),
        ("deepseek_dsml", dsml(f"<|tool_calls>\n{DSML}\n</|tool_calls>"), CALL),
        ("qwen3_coder", f"<think>Hm{QWEN_VALUE}1\n</parameter></tool_call>", [*THOUGHT, *CALL]),
        ("qwen3_coder", "<function=f><parameter=a>1</parameter></function></tool_call>", CALL),
        ("qwen3_coder", f"{QWEN_VALUE}cut short", [CALL[0], ("arguments", '{"a": "cut short')]),
        ("glm", "Say <tool_call> for a call.", [("content", "Say <tool_call> for a call.")]),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": "1"}', CALL),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": "1"}}',
            CALL,
        ),
        ("llama3", '{"name": "Ada", "age": 36}', [("content", '{"name": "Ada", "age": 36}')]),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>So<|end|>{HEADER}"
            '<|channel|>commentary to=functions.f<|constrain|>json<|message|>{"a": "1"}',
            [*THOUGHT, ("content", "So"), *CALL],
        ),
        ("harmony", "<|channel|>commentary to=python code<|message|>Hm", THOUGHT),
        ("harmony", f"{ANALYSIS}<|channel|>fin", THOUGHT),
    ],
)
def test_what_models_write_and_no_template_at_hand_does(name, text, expected):
    assert read(READINGS[name], text, [1]) == read(READINGS[name], text) == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "\n [1]\n", "\n [1]\n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/a/$defs/id", "$defs": {"id": {"type": "string"}}}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "9" * 30, int("9" * 30)),
        ({"type": "object"}, "9" * 400 + "+1j", "9" * 400 + "+1j"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "[" * 10**4, "[" * 10**4),
        ({"type": [{}], "anyOf": 1}, '"quoted"', '"quoted"'),
    ],
    ids=lambda each: str(each)[:20],
)
def test_an_untyped_argument_takes_its_type_from_the_schema(schema, text, value):
    written = f"{QWEN_VALUE}{text}\n</parameter></function>"
    [_, (_, arguments)] = read(reading("qwen3_coder", schema=schema), written, [3])
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "'),
        ("qwen3_coder", QWEN_VALUE),
        ("glm", "<tool_call>f<arg_key>a</arg_key><arg_value>"),
        ("deepseek_dsml", dsml('<|calls><|invoke name="f"><|parameter name="a" string="true">')),
        ("kimi_k2", KIMI.partition('1"')[0]),
        ("gemma4", '<|tool_call>call:f{a:<|"|>'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "'),
        ("harmony", ' to=functions.f<|channel|>commentary<|message|>{"a": "'),
    ],
)
def test_a_string_argument_is_passed_on_as_it_comes(name, start):
    parser = Parser(READINGS[name])
    assert ("call", "f") in parser.feed(f"{start}some words")
    assert parser.feed(" and more") == [("arguments", " and more")]


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("hermes", "", " "),
        ("hermes", '<tool_call>{"a": "', "x"),
        ("glm", "<tool_call>", "x"),
        ("glm", "<tool_call>f<arg_key>", "x"),
        ("glm", "<tool_call>f<arg_key>b</arg_key><arg_value>", "1"),
        ("gemma4", "<|tool_call>call:f{", "x"),
        ("harmony", "", "x"),
    ],
)
def test_nothing_is_held_without_bound(name, start, filler):
    pieces = Parser(READINGS[name]).feed(start + filler * (MOST_HELD + 10))
    assert "".join(text for _, text in pieces).count(filler) >= MOST_HELD + 10


def test_a_special_token_that_marks_nothing_where_it_stands_stays_hidden():
    parser = Parser(READINGS["kimi_k2"], hidden=("<|tool_call_end|>",))
    assert parser.feed("a<|tool_call_end|>b") == [("content", "a"), ("content", "b")]


def test_kimis_ids_count_the_calls_of_the_whole_chat():
    messages = [{"role": "assistant", "tool_calls": [{}, {}]}, {"role": "tool"}]
    for choice in ("auto", "required", NAMED):
        kimi = reading("kimi_k2", messages=messages, tool_choice=choice)
        assert kimi.call_id("f", kimi.earlier_calls) == "functions.f:2"


@pytest.mark.parametrize(
    ("template", "configured", "of_engine", "expected"),
    [
        ('<think><tool_call>{"name": ', {}, None, ("think", "hermes")),
        ("<|tool_call_argument_begin|>", {}, None, ("none", "kimi_k2")),
        ("<tool_call>NAME(...)", {}, None, ("none", None)),
        ("", {"tool_parser": "hermes", "reasoning_parser": "think"}, None, ("think", "hermes")),
        ("<think>", {"reasoning_parser": "none"}, "qwen3", ("none", None)),
        ("<|channel|><|message|>", {"reasoning_parser": "none"}, None, ("none", None)),
        ("I think, and reason.", {}, None, ("none", None)),
        ("<seed:think>", {}, None, (None, None)),
        ("<|START_THINKING|>", {}, "hf", (None, None)),
        ("", {}, "deepseek-r1", ("think", None)),
        ("", {}, "kimi_k3", (None, None)),
        ("<think>", {}, "granite_thinking_parser", ("think", None)),
        ("<think>", {}, "hunyuan_a13b", (None, None)),
        ("<think>", {"reasoning_parser": "think"}, "newer", ("think", None)),
    ],
)
def test_settings_then_the_template_then_the_engine_tell_the_formats(
    template, configured, of_engine, expected
):
    given = (template, ModelSettings(**configured), of_engine)
    assert formats_of(*given) == expected
    assert describe_format(*given)[0] == (expected[0] is not None)


@pytest.mark.parametrize(
    ("reasoning", "prompt_end", "fields", "expected"),
    [
        ("think", "", {}, True),
        ("think", "<think>\n", {}, True),
        ("think", "</think>\n\n", {}, False),
        ("think", "", {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ("think", "The answer is", {"continue_final_message": True}, False),
        ("gemma4", "", {}, False),
        ("gemma4", "", {"chat_template_kwargs": {"enable_thinking": True}}, True),
        ("mistral", "", {"reasoning_effort": "high"}, True),
        ("mistral", "", {"reasoning_effort": "none"}, False),
        ("harmony", HEADER, {}, False),
        ("none", "<think>", {}, False),
    ],
)
def test_an_engine_waits_only_for_reasoning_that_will_come(reasoning, prompt_end, fields, expected):
    fields = {"messages": [{"role": "assistant", "content": "The answer is"}]} | fields
    chat = chat_reading(fields, ModelFormats(reasoning, None), prompt_end, None)
    assert chat.reasons_first == expected


@pytest.mark.parametrize("name", [name for name in REASONING_FORMATS if name != "harmony"])
def test_an_answer_that_is_constrained_from_its_start_is_not_reasoning(name):
    opening = next(iter(REASONING_FORMATS[name].starts))
    parser = Parser(reading(None, name, opening), may_reason=False)
    assert parser.feed("{}") == [("content", "{}")]


def test_only_json_is_enforced_within_channels():
    with pytest.raises(NotCarried):
        chat_reading({}, ModelFormats("harmony", None), HEADER, Constraint("regex", "a"))


def test_the_definitions_of_required_tools_move_to_the_root():
    def tool(definition):
        return {"name": "f", "parameters": {"$ref": "#/$defs/a", "$defs": {"a": definition}}}

    assert calls_schema([tool({}), tool({})], several=False)["$defs"] == {"a": {}}
    with pytest.raises(ValueError, match="differently"):
        calls_schema([tool({}), tool({"type": "null"})], several=True)


def decoded(tokens, lengths, stops):
    text, parts = Text(Detokenizer(VOCABULARY, [97], frozenset()), stops), []
    for chunk in chunks(tokens, lengths):
        parts.append(text.feed(chunk))
        if text.matched:
            return "".join(parts)
    return "".join(parts) + text.finish(stopped_by_token=True)


@seeded
@given(st.text("abé🌍", max_size=20), st.lists(st.text("abé", min_size=1, max_size=3)), sizes)
def test_text_ends_before_the_first_stop_string_to_be_complete(text, stops, lengths):
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(found)[1]] if found else text
    tokens = [*text.encode(), EOS_TOKEN]
    assert decoded(tokens, lengths, Stops(sorted(stops), {EOS_TOKEN})) == expected


def test_broken_characters_do_not_pile_up():
    detokenizer = Detokenizer(VOCABULARY, [], frozenset())
    shown = "".join(detokenizer.step([0xE4]) for _ in range(1000))
    assert len(shown) > 700 and shown + detokenizer.rest() == "\ufffd" * 1000


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ("spoiled \ufffd".encode(), b" text", " text"),
        ("spoiled \ufffd".encode(), b"\xff", "\ufffd"),
        ("spoiled \ufffd".encode(), b"", ""),
        ("cut 🌍".encode()[:-1], "🌍 here".encode()[3:], "🌍 here"),
        (b"broken \xff", b"\xff" * 300 + b"!", "\ufffd" * 300 + "!"),
    ],
    ids=["text", "broken", "nothing", "cut", "long"],
)
def test_a_prompt_that_ends_in_no_whole_character_stays_out_of_the_answer(prompt, answer, text):
    for parts in ([[token] for token in answer], [list(answer)]):
        decoding = Detokenizer(VOCABULARY, list(prompt), frozenset())
        assert "".join(map(decoding.step, parts)) + decoding.rest() == text


@pytest.mark.parametrize("lengths", [[1], [99]])
def test_a_stop_string_is_found_before_a_final_broken_character(lengths):
    assert decoded([*b"a STOP b", 0xE4], lengths, Stops(["STOP"])) == "a "
    assert decoded([*b"a ST", 0xE4], lengths, Stops(["STOP"])) == "a ST\ufffd"


def test_the_bytes_of_tokens_add_up_to_their_characters():
    letters = {"a": 0} | {f"<0x{byte:02X}>": byte + 1 for byte in range(256)}
    model = {"type": "BPE", "merges": [], "vocab": letters, "byte_fallback": True}
    falling_back = {"version": "1.0", "model": model, "decoder": {"type": "ByteFallback"}}
    for each in (tokenizer(), Tokenizer.from_str(json.dumps(falling_back)).compile()):
        vocabulary, ids = Vocabulary(each), each.encode(text := "a é🌍\ufffd").ids
        parts = [vocabulary.token_bytes(id, vocabulary.token(id)) for id in ids]
        assert b"".join(parts).decode() == text
