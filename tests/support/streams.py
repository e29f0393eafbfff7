"""Asks for a stream in any API, and reads it as that API's clients do, checking its grammar."""

from typing import NamedTuple

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
PATHS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)


class Heard(NamedTuple):
    text: str
    reasoning: str = ""
    calls: tuple = ()  # each a name and its arguments
    ran_out: bool = False  # it met its limit
    tokens: tuple | None = None  # of the prompt, and of the output


def body_for(path, limit, prompt="Tell me a story.", model="sim"):
    turn, usage = [{"role": "user", "content": prompt}], {"include_usage": True}
    return {"model": model, "stream": True} | {
        CHAT: {"messages": turn, "max_tokens": limit, "stream_options": usage},
        COMPLETIONS: {"prompt": prompt, "max_tokens": limit, "stream_options": usage},
        MESSAGES: {"messages": turn, "max_tokens": limit},
        RESPONSES: {"input": turn, "max_output_tokens": limit, "store": False},
    }[path]


def heard(path, events):
    assert not any("error" in event for event in events), events[-1]
    return {MESSAGES: _of_messages, RESPONSES: _of_responses}.get(path, _of_chunks)(events)


def _of_chunks(chunks):
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    assert choices[-1]["finish_reason"]
    deltas = [choice.get("delta", {"content": choice.get("text")}) for choice in choices]
    assert sum("role" in delta for delta in deltas) <= 1
    counts = [chunk["usage"] for chunk in chunks if chunk.get("usage")]
    assert len(counts) <= 1
    calls = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
        name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
        calls[call["index"]] = name, arguments + call["function"].get("arguments", "")
    return Heard(
        "".join(delta.get("content") or "" for delta in deltas),
        "".join(delta.get("reasoning") or delta.get("reasoning_content") or "" for delta in deltas),
        tuple(calls.values()),
        choices[-1]["finish_reason"] == "length",
        (counts[0]["prompt_tokens"], counts[0]["completion_tokens"]) if counts else None,
    )


def _of_messages(events):
    start, *middle, stop, last = (event for event in events if event["type"] != "ping")
    assert [each["type"] for each in (start, stop, last)] == [
        *("message_start", "message_delta", "message_stop")
    ]
    blocks, is_open = [], False
    for event in middle:
        assert is_open == (event["type"] != "content_block_start")
        if not is_open:
            blocks.append((event["content_block"], []))
        assert event["index"] == len(blocks) - 1
        is_open = event["type"] != "content_block_stop"
        delta = event.get("delta", {})
        blocks[-1][1].append(
            delta.get("text") or delta.get("thinking") or delta.get("partial_json")
        )
    assert not is_open
    texts = [(block, "".join(filter(None, pieces))) for block, pieces in blocks]
    usage = start["message"]["usage"] | stop["usage"]
    return Heard(
        *(
            "".join(t for block, t in texts if block["type"] == kind)
            for kind in ("text", "thinking")
        ),
        tuple((block["name"], text) for block, text in texts if block["type"] == "tool_use"),
        stop["delta"]["stop_reason"] == "max_tokens",
        (usage["input_tokens"] + usage.get("cache_read_input_tokens", 0), usage["output_tokens"]),
    )


def _of_responses(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response, streamed, done = events[-1]["response"], {}, []
    assert events[0]["response"]["id"] == response["id"]
    for event in events:
        if event["type"] == "response.output_item.added":
            assert event["output_index"] == len(streamed)
            streamed[event["item"]["id"]] = ""
        elif event["type"].endswith(".delta"):
            streamed[event["item_id"]] += event["delta"]
        elif event["type"] == "response.output_item.done":
            done.append(event["item"])
    assert done == response["output"] and [item["id"] for item in done] == list(streamed)
    for item in done:
        whole = item["content"][0]["text"] if "content" in item else item.get("arguments")
        assert streamed[item["id"]] == item.get("input", whole)
    texts = [(item, streamed[item["id"]]) for item in done]
    return Heard(
        *("".join(t for item, t in texts if item["type"] == k) for k in ("message", "reasoning")),
        tuple((item["name"], text) for item, text in texts if "call_id" in item),
        response["status"] == "incomplete",
        (response["usage"]["input_tokens"], response["usage"]["output_tokens"]),
    )
