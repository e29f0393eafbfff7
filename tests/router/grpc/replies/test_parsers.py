"""How a text is cut into chunks never changes what is read in it."""

import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.grpc.replies import REASONING_PARSERS, TOOL_PARSERS, parser_for
from router.grpc.replies.forced import NamedCall, RequiredCalls, calls_schema
from router.grpc.replies.hermes import Hermes
from router.grpc.replies.parser import through
from router.grpc.replies.text import Stops, Text
from router.grpc.replies.think import Think
from router.grpc.replies.vocabulary import Detokenizer, Vocabulary
from tests.support.sim.grpc_tokenizer import EOS_TOKEN, tokenizer

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<", "</", "<tool", "<th"),
    *('{"name": "f", "arguments": ', '{"arguments": {}, "name": "g"}', '{"a": 1}', '"name"'),
    *'{}[]":,\\ \naé',
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
sizes = st.lists(st.integers(1, 9), min_size=1, max_size=8)
VOCABULARY = Vocabulary(tokenizer())


def chunks(whole, lengths):
    at = 0
    while at < len(whole):
        for length in lengths:
            yield whole[at : at + length]
            at += length


def read(makers, text, lengths=(10**6,)):
    """The pieces, with neighbours of one kind joined."""
    parsers, joined = [make() for make in makers], []
    pieces = [piece for chunk in chunks(text, lengths) for piece in through(parsers, chunk)]
    for kind, part in pieces + through(parsers, "", last=True):
        if joined and joined[-1][0] == kind != "call":
            part = joined.pop()[1] + part
        joined.append((kind, part))
    return joined


@pytest.mark.parametrize(
    "makers",
    [
        [Think, Hermes],
        [partial(Think, "<think>\n"), Hermes],
        [RequiredCalls],
        [Think, partial(NamedCall, "f")],
    ],
)
@seeded
@given(text=texts, lengths=sizes)
def test_any_cut_of_any_text_reads_as_the_whole(makers, text, lengths):
    assert read(makers, text, lengths) == read(makers, text)


@seeded
@given(texts, sizes)
def test_text_without_a_call_is_passed_on_as_written(text, lengths):
    pieces = read([Hermes], text, lengths)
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
    for parser, text in ((Hermes, tagged), (RequiredCalls, f"[{', '.join(written)}]")):
        pieces = read([parser], text, lengths)
        assert pieces[::2] == [("call", "f")] * len(calls)
        assert [json.loads(arguments) for _, arguments in pieces[1::2]] == calls


@pytest.mark.parametrize(
    ("prompt_end", "text", "expected"),
    [
        ("", "<think>a</think>b", [("reasoning", "a"), ("content", "b")]),
        ("<think>\n", "a</think>b", [("reasoning", "a"), ("content", "b")]),
        ("<think>\n\n</think>\n\n", "b", [("content", "b")]),
        ("", "b <think>a</think>", [("content", "b <think>a</think>")]),
        ("", "<think>cut short </th", [("reasoning", "cut short </th")]),
    ],
)
def test_reasoning_only_opens_an_answer(prompt_end, text, expected):
    assert read([partial(Think, prompt_end)], text, [1]) == expected


def test_a_template_shows_its_parsers_unless_one_is_configured():
    assert parser_for(TOOL_PARSERS, None, "<tool_call>{...}</tool_call>") is Hermes
    assert parser_for(TOOL_PARSERS, None, "<tool_call><function=f>") is None
    assert parser_for(TOOL_PARSERS, "hermes", "") is Hermes
    assert parser_for(REASONING_PARSERS, "none", "<think>") is None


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
