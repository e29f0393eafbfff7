"""A second worker's chunks after each event of a first one's stream, in every API."""

import json

import pytest

from router.apis.api import named_event
from router.apis.splices import SPLICES
from router.apis.splices.splice import CannotMove, data_in
from router.gateway.move.proof import Resumption
from router.gateway.move.seam import Seam
from tests.support.streams import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Heard, body_for, heard

REASONING, TEXT = ["Hm", "m…", " so"], ["Grü", "ße ", "世界"]
CALL = [{"name": "f", "arguments": ""}, {"arguments": '{"input":'}, {"arguments": '"x"}'}]
PROMPT = 7
OPENINGS = {
    CHAT: b"",
    MESSAGES: named_event("message_start", message={"usage": {"input_tokens": PROMPT}}),
    RESPONSES: named_event("response.created", response={"id": "r"}, sequence_number=0),
}


def chunks(deltas, reason="stop", name="second", **first):
    def chunk(**fields):
        return b"data: %b\n\n" % json.dumps({"id": name, "created": 1, **fields}).encode()

    def choice(delta, finish=None):
        return [{"index": 0, "delta": delta, "finish_reason": finish}]

    return b"".join(
        [
            chunk(choices=choice({"role": "assistant"}), **first),
            *(chunk(choices=choice(delta)) for delta in deltas),
            chunk(choices=choice({}, reason)),
            chunk(choices=[], usage={"prompt_tokens": PROMPT, "completion_tokens": len(deltas)}),
            b"data: [DONE]\n\n",
        ]
    )


def deltas(reasoning=REASONING, text=TEXT, call=()):
    return [
        *({"reasoning": each} for each in reasoning),
        *({"content": each} for each in text),
        *({"tool_calls": [{"index": 0, "function": each}]} for each in call),
    ]


def seam_after(path, sent, ids=None, stop=None, **fields):
    splice = SPLICES[path](body_for(path, 50) | fields, sent)
    said = sum(each in splice.reasoning + splice.text for each in REASONING + TEXT)
    return Seam(splice, Resumption({}, PROMPT, said, ids), stop), said


def stream(path, all_deltas, reason="stop", **fields):
    """As events, of which the first opens the stream."""
    seam, _ = seam_after(path, OPENINGS[path], **fields)
    whole = OPENINGS[path] + seam.feed(chunks(all_deltas, reason, "first"))
    return [event + b"\n\n" for event in whole.split(b"\n\n")[:-1]]


@pytest.mark.parametrize("call", [(), CALL], ids=["plain", "call"])
@pytest.mark.parametrize("path", OPENINGS)
def test_after_any_event_the_client_hears_the_same(path, call):
    reason, declined = "tool_calls" if call else "stop", 0
    events = stream(path, whole := deltas(call=call), reason)
    calls = (("f", '{"input":"x"}'),) if call else ()
    expected = Heard("".join(TEXT), "".join(REASONING), calls, False, (PROMPT, len(whole)))
    assert heard(path, list(data_in(b"".join(events)))) == expected
    for count in range(1, len(events) - 1 - (path != RESPONSES)):
        sent = b"".join(events[:count])
        try:
            seam, said = seam_after(path, sent)
        except CannotMove as error:
            assert error.obstacle == "tool_call" and b'"f"' in sent
            declined += 1
            continue
        if not seam._splice.is_finished:
            rest = chunks(whole[said:], reason)
            sent += b"".join(seam.feed(rest[at : at + 37]) for at in range(0, len(rest), 37))
            assert heard(path, list(data_in(sent))) == expected and seam.is_over
    assert bool(declined) == bool(call)


def test_a_custom_tool_gets_its_input_and_not_json():
    events = stream(RESPONSES, deltas(call=CALL), tools=[{"type": "custom", "name": "f"}])
    assert heard(RESPONSES, list(data_in(b"".join(events)))).calls == (("f", "x"),)


@pytest.mark.parametrize("path", OPENINGS)
@pytest.mark.parametrize(("stop", "text"), [("ße 世界", "Grüße "), (["ße 世!", "x"], "Grüße 世界")])
def test_a_stop_string_across_the_seam_ends_the_answer(path, stop, text):
    events = stream(path, deltas(()))
    sent = b"".join(events[: 1 + next(n for n, each in enumerate(events) if "ße".encode() in each)])
    seam, _ = seam_after(path, sent, stop=stop)
    sent += seam.feed(chunks(deltas((), "世界")))
    assert heard(path, list(data_in(sent))).text == text


@pytest.mark.parametrize("path", OPENINGS)
@pytest.mark.parametrize(("said", "overlap"), [(2, "m…"), (5, "üße ")])
def test_what_is_written_again_is_not_heard_again(path, said, overlap):
    whole, seam = deltas(), seam_after(path, OPENINGS[path])[0]
    sent = OPENINGS[path] + seam.feed(b"\n\n".join(chunks(whole).split(b"\n\n")[: said + 1]))
    sent += seam.feed(b"\n\n")
    [(name, following)] = whole[said].items()
    for again in overlap, overlap[0] + "?":
        seam = Seam(SPLICES[path](body_for(path, 50), sent), Resumption({}, 7, 0), None, overlap)
        rest = seam.feed(
            chunks([{name: again[0]}, {name: again[1:] + following}, *whole[said + 1 :]])
        )
        if again == overlap:
            found = heard(path, list(data_in(sent + rest)))
            assert (found.reasoning, found.text) == ("".join(REASONING), "".join(TEXT))
        else:
            assert rest == b"" and seam.fault and not seam.has_begun


def test_blocks_that_llamacpp_leaves_open_are_all_stopped():
    sent = b"".join(
        e for e in stream(MESSAGES, deltas())[:9] if b"stop" not in e and b"sig" not in e
    )
    seam, said = seam_after(MESSAGES, sent)
    rest = list(data_in(seam.feed(chunks(deltas()[said:]))))
    assert [event["index"] for event in rest if event["type"] == "content_block_stop"] == [0, 1]
    assert [event["index"] for event in rest if "signature" in event.get("delta", ())] == [0]


def test_a_completion_that_is_counted_with_its_finish_reason_is_counted_once():
    last = {"choices": [{"text": "!", "finish_reason": "stop"}], "usage": {"completion_tokens": 1}}
    events = b"data: %b\n\ndata: [DONE]\n\n" % json.dumps(last).encode()
    [only] = data_in(seam_after(COMPLETIONS, b"")[0].feed(events))
    assert only["usage"]["total_tokens"] == PROMPT + 1


def test_a_summary_goes_on_only_if_it_is_all_of_the_reasoning():
    body = body_for(RESPONSES, 50) | {"reasoning": {"summary": "auto"}}

    def after(sent, rest, mirrors=True):
        seam = Seam(SPLICES[RESPONSES](body, sent, mirrors), Resumption({}, PROMPT, 0), None)
        return sent + seam.feed(chunks(rest))

    events = after(OPENINGS[RESPONSES], deltas()).split(b"\n\n")
    sent = b"\n\n".join([*events[:4], b""])
    found = list(data_in(after(sent, deltas()[1:])))
    assert heard(RESPONSES, found).reasoning == (reasoning := "".join(REASONING))
    assert [each["delta"] for each in found if "summary_text.delta" in each["type"]] == REASONING
    summary = found[-1]["response"]["output"][0]["summary"]
    assert summary == [{"type": "summary_text", "text": reasoning}]
    with pytest.raises(CannotMove, match="hidden_reasoning"):
        after(sent, deltas()[1:], mirrors=False)


def test_a_worker_that_misreads_the_prompt_gives_nothing():
    sent = b"".join(stream(CHAT, deltas())[:5])
    for ids, rest in [
        ([1, 2], chunks(deltas((), TEXT), prompt_token_ids=[1])),
        ([1, 2], chunks(deltas((), TEXT))),
        (None, chunks(deltas())),
        (None, b'data: {"choices": 1}\n\n'),
        (None, b'data: {"error": {"code": 500}}\n\n'),
    ]:
        seam, _ = seam_after(CHAT, sent, ids)
        assert seam.feed(rest) == b"" and seam.fault and not seam.has_begun
    seam, _ = seam_after(CHAT, sent, [1, 2])
    assert b"token_ids" not in seam.feed(chunks(deltas((), TEXT), prompt_token_ids=[1, 2]))
    assert seam.is_over
