"""Reads a greedy stream of each API through its official SDK."""

from typing import NamedTuple

from tests.real.engines.servers import MODEL


class Outcome(NamedTuple):
    reasoning: str
    text: str
    ending: object
    tokens: tuple  # of the prompt, and of the output


def listen(clients, api, body, request_id, on_event):
    """`on_event` is called after each, with their count so far."""
    body = {"temperature": 0} | body
    options = {"model": MODEL, "extra_body": body, "extra_headers": {"x-request-id": request_id}}

    def watched(events):
        for count, event in enumerate(events, 1):
            yield event
            on_event(count)

    return _READERS[api](clients, body, options, watched)


def _chunks(clients, body, options, watched):
    is_chat = "messages" in body
    route = clients.openai.chat.completions if is_chat else clients.openai.completions
    options |= {"messages": []} if is_chat else {"prompt": ""}
    with route.create(**options, stream=True, stream_options={"include_usage": True}) as stream:
        chunks = [chunk.to_dict() for chunk in watched(stream)]
    assert len({chunk["id"] for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    [ending] = filter(None, (choice.get("finish_reason") for choice in choices))
    [usage] = filter(None, (chunk.get("usage") for chunk in chunks))
    deltas = [choice.get("delta", {"content": choice.get("text")}) for choice in choices]
    return Outcome(
        "".join(delta.get("reasoning") or delta.get("reasoning_content") or "" for delta in deltas),
        "".join(delta.get("content") or "" for delta in deltas),
        ending,
        (usage["prompt_tokens"], usage["completion_tokens"]),
    )


def _messages(clients, body, options, watched):
    with clients.anthropic.messages.stream(**options, messages=[], max_tokens=1) as stream:
        kinds = [event.type for event in watched(stream)]
        reply = stream.get_final_message()
    assert kinds.count("message_start") == kinds.count("message_stop") == 1
    assert kinds.count("content_block_stop") == len(reply.content)
    usage = reply.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return Outcome(
        "|".join(block.thinking for block in reply.content if block.type == "thinking"),
        "|".join(block.text for block in reply.content if block.type == "text"),
        reply.stop_sequence or reply.stop_reason,
        (usage.input_tokens + cached, usage.output_tokens),
    )


def _responses(clients, body, options, watched):
    with clients.openai.responses.create(**options, stream=True, store=False) as stream:
        first, *events, last = watched(stream)
    reply = last.response
    assert first.response.id == reply.id and not reply.error, reply
    texts = []
    for kind, name in ("reasoning", "reasoning"), ("message", "output"):
        items = [item for item in reply.output if item.type == kind]
        texts.append("|".join(part.text for item in items for part in item.content))
        names = (f"response.{name}_text.delta", f"response.{name}_summary_text.delta")  # SGLang's
        deltas = (event.delta for event in events if event.type in names)
        assert "".join(deltas) == texts[-1], reply
    return Outcome(*texts, reply.status, (reply.usage.input_tokens, reply.usage.output_tokens))


_READERS = {"chat": _chunks, "completion": _chunks, "messages": _messages, "responses": _responses}
