"""Streamed chats through the official `openai` client."""

from typing import NamedTuple

import openai
import trio


def official_client(url):
    direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy in the environment
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=120, http_client=direct
    )


class Turn(NamedTuple):
    worker: str
    prompt_tokens: int
    predicted_tokens: int
    cached_tokens: int
    text: str


class Conversation:
    def __init__(self, client, model, system):
        self.client = client
        self.turns = []
        self._model = model
        self._messages = [{"role": "system", "content": system}]

    async def say(self, text, max_tokens):
        self._messages.append({"role": "user", "content": text})
        self.turns.append(turn := await trio.to_thread.run_sync(self._ask, max_tokens))
        self._messages.append({"role": "assistant", "content": turn.text})
        return turn

    def _ask(self, max_tokens):
        with self.client.chat.completions.create(
            model=self._model,
            messages=self._messages,
            max_tokens=max_tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        ) as stream:
            headers, chunks = stream.response.headers, list(stream)
        usage = chunks[-1].usage
        return Turn(
            headers["x-warmroute-worker"],
            usage.prompt_tokens,
            int(headers["x-warmroute-cached-tokens"]),
            usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0,
            "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices),
        )
