import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from messages.routing import Usage
from router.apis import api_for
from router.apis.native import Native
from router.apis.usage import token_counts, usage_from
from router.gateway.relay.events import EventStream
from router.http.wire import RefusalError

# Generated text that imitates everything the relay searches for.
TEXT = 'data: [DONE]\n\ndata: {"error":{}} "type":"message_stop" "usage":{"prompt_tokens":1}'


def data(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


RESPONSES_USAGE = {
    "input_tokens": 131,
    "input_tokens_details": {"cached_tokens": 128},
    "output_tokens": 4,
}
MESSAGES_USAGE = {"input_tokens": 3, "cache_read_input_tokens": 128, "output_tokens": 0}
CHAT_USAGE = {
    "prompt_tokens": 131,
    "completion_tokens": 4,
    "prompt_tokens_details": {"cached_tokens": 128},
}

# The preamble, a generated chunk, and the end.
STREAMS = {
    "/v1/completions": (
        b": keep-alive\n\n",
        data(choices=[{"text": TEXT, "finish_reason": None}], usage=None),
        data(choices=[], usage=CHAT_USAGE) + b"data: [DONE]\n\n",
    ),
    "/v1/responses": (
        data(type="response.created", response={"error": None, "usage": None}),
        data(type="response.output_text.delta", delta=TEXT),
        data(type="response.completed", response={"text": TEXT * 99, "usage": RESPONSES_USAGE}),
    ),
    "/v1/messages": (
        data(type="message_start", message={"usage": MESSAGES_USAGE}),
        data(type="content_block_delta", delta={"text": TEXT}),
        data(type="message_delta", usage={"output_tokens": 4}) + data(type="message_stop"),
    ),
}


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(STREAMS)), st.sampled_from([b"\n", b"\r\n"]), st.data())
def test_any_split_of_a_stream_is_read_alike(path, newline, draws):
    stream = EventStream(api_for(path))
    for phase, part in enumerate(STREAMS[path]):
        part = part.replace(b"\n", newline)
        cuts = sorted(draws.draw(st.sets(st.integers(1, len(part) - 1), max_size=8)))
        pieces = [stream.feed(part[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert b"".join(pieces) == part
        assert all(piece.endswith(newline * 2) for piece in pieces if piece)
        assert (stream.generating, stream.ended) == (phase >= 1, phase == 2)
        assert stream.error() is None
    assert stream.usage() == Usage(131, 128, 4)


@pytest.mark.parametrize(
    ("last", "ended"),
    [
        (b"data: [DONE]", True),
        (data(choices=[{"finish_reason": "stop"}]), True),
        (data(content="", stop=True), True),
        (data(content="", stop=True, prompt="a" * 50_000), True),
        (data(choices=[{"finish_reason": None}]), False),
    ],
)
def test_a_complete_body_needs_some_sign_of_an_end(last, ended):
    stream = EventStream(Native())
    assert stream.feed(last) + stream.finish() == last
    assert stream.ended == ended


def test_an_endless_event_is_not_held_and_does_not_swallow_the_error():
    stream = EventStream(Native())
    assert len(stream.feed(bytes(2**21))) == 2**21
    assert stream.error_events(RefusalError(502, "a", "b")).startswith(b"\n\ndata: ")


@pytest.mark.parametrize(
    "reply",
    [
        {"usage": CHAT_USAGE, "timings": {"cache_n": 128, "prompt_n": 3}},
        {"usage": RESPONSES_USAGE},
        {"usage": {**MESSAGES_USAGE, "output_tokens": 4}},
        {"meta_info": {"prompt_tokens": 131, "completion_tokens": 4, "cached_tokens": 128}},
        {"timings": {"cache_n": 128, "prompt_n": 3, "prompt_ms": 1.5, "predicted_n": 4}},
    ],
)
def test_every_engines_usage_is_read(reply):
    assert usage_from(token_counts(json.dumps({"text": TEXT, **reply}).encode())) == Usage(
        131, 128, 4
    )


def test_a_reply_without_usage_gives_none():
    assert usage_from(token_counts(json.dumps({"text": TEXT}).encode())) is None
