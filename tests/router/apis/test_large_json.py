import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from router.apis import large_json
from router.apis.large_json import LargeJson
from router.http.wire import RefusalError

TEXT = st.text('a\\"[]{},:é😀\n', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers() | st.just(float("inf")) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)
QUICK = settings(derandomize=True, deadline=None, max_examples=400)


def in_pieces(text, size):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_PIECE_BYTES", "_SCAN_BYTES", "_STRING_PIECE_BYTES"):
            patch.setattr(large_json, name, size)
        return LargeJson(text).value()


def outcome(read, *args):
    try:
        return read(*args)
    except ValueError:
        return ValueError


@QUICK
@given(VALUES, st.sampled_from([None, 1]), st.booleans(), st.integers(1, 20))
def test_pieces_of_any_size_give_the_same_value(value, indent, escaped, size):
    text = json.dumps(value, indent=indent, ensure_ascii=escaped).encode()
    assert in_pieces(text, size) == value
    fields = LargeJson(b'{"a": %b, "b":[1]}' % text).members()
    assert {name: bytes(each) for name, each in fields.items()} == {"a": b" " + text, "b": b"[1]"}


@QUICK
@given(
    VALUES,
    st.integers(0),
    st.integers(0, 2),
    st.text('[]{},:" 1\\', max_size=2),
    st.integers(1, 20),
)
def test_a_damaged_text_is_judged_as_json_judges_it(value, at, removed, inserted, size):
    text = json.dumps([value, {"a": 1, "b": value}]).replace('"b"', '"a"')
    at %= len(text)
    damaged = (text[:at] + inserted + text[at + removed :]).encode()
    expected = outcome(json.loads, damaged)
    assume(not re.search("[\ud800-\udfff]", json.dumps(expected, ensure_ascii=False, default=str)))
    assert outcome(in_pieces, damaged, size) == expected


@pytest.mark.parametrize("size", range(1, 30))
def test_what_only_json_takes_becomes_valid_text(size):
    text = b'\xef\xbb\xbf{"\\ud800":["\\udc00\\udc00\\ud83d\\ude00\\ud83d \xed\xa0\x80",1e999]}'
    assert in_pieces(text, size) == {"\ufffd": ["\ufffd\ufffd😀\ufffd \ufffd", float("inf")]}


def test_only_what_is_outside_strings_is_counted():
    text = json.dumps({"a": [1, 2, '[,,,\\",,,{:']}).encode()
    assert LargeJson(text, 5).value() == json.loads(text)
    with pytest.raises(RefusalError, match="max_json_values"):
        LargeJson(text, 4)
