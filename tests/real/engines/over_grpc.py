"""What the tests of each engine's gRPC ask, and how they read the answers."""

import json
from contextlib import contextmanager

from tests.real.engines.clients import Clients
from tests.real.engines.servers import MODEL, TEMPLATE, Router, wait_until

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
COUNTING = "1, 2, 3, 4,"


def asking(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 24} | fields


BODIES = {
    "length": asking("Tell me a long story."),
    "end of turn": asking("Say only: hello", max_tokens=80),
    "stop string": asking("Count from 1 to 20.", stop=[", 4", "4.", "the"]),
    "stop token": {"prompt": COUNTING, "stop_token_ids": [28]},  # a comma
    "stop string kept": {"prompt": COUNTING, "stop": "6, 7", "include_stop_str_in_output": True},
    "characters": {"prompt": "🌍世界🌍世界🌍世界🌍世界", "max_tokens": 12},
    "chat logprobs": asking("Name a colour.", max_tokens=5, logprobs=True, top_logprobs=2),
    "completion logprobs": {"prompt": "The river is", "max_tokens": 4, "logprobs": 2},
    "batch": {"prompt": ["One day", "The sea"]},
    "penalties": asking("Hi", repetition_penalty=1.5, logit_bias={"504": -100}, min_tokens=12),
    "seeded copies": asking("Name a fruit.", n=2, seed=7, temperature=1, max_tokens=6),
    "schema": asking(
        "Where is it warm?",
        response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}},
    ),
    "choice": asking("Is ice cold?", structured_outputs={"choice": ["yes", "no"]}),
    "tools": asking("Weather in Rome?", tools=TOOLS),
}


def outcome(clients, body, stream):
    """Each choice's text, calls, tokens and finish reason; the usage; and the logprobs."""
    api = clients.openai.chat.completions if "messages" in body else clients.openai.completions
    required = {name: body[name] for name in ("messages", "prompt") if name in body}
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = api.create(model=MODEL, **required, **options, extra_body={"temperature": 0} | body)
    choices, logprobs = {}, []
    for part in (each.model_dump() for each in (reply if stream else [reply])):
        for choice in part["choices"]:
            found = choices.setdefault(choice["index"], {"text": "", "calls": "", "tokens": []})
            message = choice.get("delta") or choice.get("message") or {"content": choice["text"]}
            found["text"] += message["content"] or ""
            for call in message.get("tool_calls") or ():
                found["calls"] += "".join(call["function"][f] or "" for f in ("name", "arguments"))
            found["finish_reason"] = choice["finish_reason"]
            given = choice["logprobs"] or {}
            found["tokens"] += given.get("tokens") or ()
            logprobs += given.get("token_logprobs") or ()
            for entry in given.get("content") or ():
                found["tokens"] += [each["token"] for each in (entry, *entry["top_logprobs"])]
                logprobs += [each["logprob"] for each in (entry, *entry["top_logprobs"])]
        usage = part["usage"]
    return (
        choices,
        [usage[f"{kind}_tokens"] for kind in ("prompt", "completion", "total")],
        logprobs,
    )


@contextmanager
def routing(folder, engine):
    """The router fetches the engine's tokenizer."""
    url = engine.url.replace("http", "grpc")
    config = (
        f'models.{MODEL}.chat_template = {json.dumps(str(TEMPLATE))}\n[[workers]]\nurl = "{url}"'
    )
    with engine, Router(folder, config) as router, Clients(router.url) as clients:
        wait_until(lambda: engine.is_running() and router.workers()[0]["available"], timeout=600)
        yield router, clients
