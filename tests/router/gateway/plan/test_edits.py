import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import UNSET

from router.gateway.plan.edits import edited
from router.prompts.media.blobs import abridged, hidden_bytes

NAMES = st.sampled_from(["a", "b", 'q"}', "é"])
VALUES = st.recursive(
    st.none() | st.floats(allow_nan=False) | NAMES | st.sampled_from(["\ud800", float("inf")]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
)


@settings(derandomize=True, deadline=None)
@given(
    st.dictionaries(NAMES, VALUES),
    st.dictionaries(st.sampled_from("abc"), st.sampled_from([UNSET, 1, None])),
)
def test_an_edit_changes_only_the_named_fields_and_repeats_none(original, changes):
    result = edited(json.dumps(original, indent=1).encode() + b"\n", frozenset(original), changes)
    expected = {name: value for name, value in (original | changes).items() if value is not UNSET}
    assert json.loads(result) == expected
    assert len(json.loads(result, object_pairs_hook=list)) == len(expected)


@pytest.mark.parametrize("changes", [{"b": 2}, {"c": 2}])
def test_a_large_body_is_edited_without_a_copy(changes):
    original = {"a": "x" * 2**21, "b": 1}
    parts = edited(json.dumps(original).encode(), frozenset(original), changes)
    assert isinstance(max(parts, key=len), memoryview)
    assert json.loads(b"".join(parts)) == original | changes


def test_only_media_is_abridged_and_it_keeps_its_identity():
    def chat(blob):
        url = f"data:image/png;base64,{blob}"
        return {"url": url, "source": {"data": blob}, "text": f'see "{url}', "plain": blob}

    first, same, other = (
        json.loads(abridged(json.dumps(chat("A" * 70_000 + end)).encode())) for end in "BBC"
    )
    assert first == same
    for result in (first, other):
        assert len(result["url"]) + len(result["source"]["data"]) < 200
        assert min(len(result["text"]), len(result["plain"])) > 70_000
    assert first["url"] != other["url"] and first["source"] != other["source"]


def test_an_abridged_text_tells_how_long_it_was():
    blobs = [{"url": "data:image/png;base64," + "A" * 70_000}, {"data": "B" * 90_000}]
    first, second = json.loads(abridged(json.dumps(blobs).encode()))
    url, data = first["url"].encode(), second["data"].encode()
    assert (hidden_bytes(url), hidden_bytes(data), hidden_bytes(data * 2)) == (
        70_000,
        90_000,
        180_000,
    )
