"""The three APIs through the official SDKs, with their answers in one form."""

from typing import NamedTuple

import anthropic
import openai

from tests.real.engines.servers import MODEL

_OUTPUT_TOKENS = 8


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int


class ResponseFailed(Exception):
    """A stream ended in `response.failed`, for which the SDK raises nothing."""


class Clients:
    def __init__(self, url):
        self.headers = {}  # of the latest response
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **self._options(openai))
        self.anthropic = anthropic.Anthropic(base_url=url, **self._options(anthropic))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.openai.close()
        self.anthropic.close()

    def _options(self, sdk):
        def note(response):
            self.headers = response.headers

        direct = sdk.DefaultHttpxClient(trust_env=False, event_hooks={"response": [note]})
        return {"api_key": "unused", "max_retries": 0, "timeout": 300, "http_client": direct}

    @property
    def worker(self):
        return self.headers["x-warmroute-worker"]

    @property
    def predicted_tokens(self):
        return int(self.headers["x-warmroute-cached-tokens"])

    def chat(self, body, stream=False):
        body = {"model": MODEL, "max_tokens": _OUTPUT_TOKENS, "temperature": 0} | body
        if stream:
            usage = {"include_usage": True}
            with self.openai.chat.completions.create(
                **body, stream=True, stream_options=usage
            ) as events:
                chunks = list(events)
            text = "".join(each.delta.content or "" for chunk in chunks for each in chunk.choices)
            usage = chunks[-1].usage
        else:
            reply = self.openai.chat.completions.create(**body)
            text, usage = reply.choices[0].message.content, reply.usage
        details = usage.prompt_tokens_details
        return Answer(text, usage.prompt_tokens, details.cached_tokens if details else 0)

    def responses(self, body, stream=False):
        body = {"model": MODEL, "max_output_tokens": _OUTPUT_TOKENS, "temperature": 0} | body
        reply = self.openai.responses.create(**body, stream=stream)
        if stream:
            first, *_, last = reply
            assert first.type == "response.created"
            if (reply := last.response).error:
                raise ResponseFailed(reply.error.message)
        usage = reply.usage
        return Answer(
            reply.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens
        )

    def messages(self, body, stream=False):
        body = {"model": MODEL, "max_tokens": _OUTPUT_TOKENS} | body
        body["extra_body"] = {"temperature": 0}
        if stream:
            with self.anthropic.beta.messages.stream(**body) as events:
                reply = events.get_final_message()
        else:
            reply = self.anthropic.beta.messages.create(**body)
        usage, cached = reply.usage, reply.usage.cache_read_input_tokens or 0
        prompt = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
        return Answer("".join(b.text for b in reply.content if b.type == "text"), prompt, cached)
