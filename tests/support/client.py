"""A small HTTP client that understands event streams."""

import json
from contextlib import asynccontextmanager

import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.http.client import HttpClient


class Reply:
    def __init__(self, upstream):
        self.status = upstream.status
        self.headers = upstream.headers
        self.body = b""  # as much as has been read
        self._upstream = upstream

    def __repr__(self):
        return f"<Reply {self.status} {self.headers} {self.body[:300]!r}>"

    async def read(self, events=None):
        """Read to the end, or until this many events are in. A cut raises HttpError."""
        self.body += self._upstream.take()
        while not self.is_complete and (events is None or len(self.events) < events):
            await self.read_more()
        return self

    async def read_more(self):
        await self._upstream.fill(1)
        self.body += self._upstream.take()

    @property
    def is_complete(self):
        return self._upstream.complete

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        """The whole events so far, without `[DONE]`."""
        lines = self.body.split(b"\n")[:-1]
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    @property
    def streamed(self):
        return self.headers.get("content-type", "").startswith("text/event-stream")

    @property
    def text(self):
        """Of a chat."""
        if self.streamed:
            choices = [choice for event in self.events for choice in event.get("choices", [])]
            return "".join(choice["delta"].get("content") or "" for choice in choices)
        return self.json["choices"][0]["message"]["content"]

    @property
    def usage(self):
        return (self.events[-1] if self.streamed else self.json)["usage"]

    @property
    def cached_tokens(self):
        """As the engine reported."""
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    @property
    def predicted_tokens(self):
        return int(self.headers["x-warmroute-cached-tokens"])

    @property
    def worker(self):
        return self.headers["x-warmroute-worker"]


class Client:
    def __init__(self, nursery, url, model="sim", timeout=30, headers=None):
        self.url = url
        self.model = model
        self.timeout = timeout
        self.headers = headers or {}
        self._http = HttpClient(Published(Config()))
        nursery.start_soon(self._http.run)

    @asynccontextmanager
    async def open(self, method, path, body=b"", headers=None):
        """Yield the reply once its head is in. Leaving the block early hangs up."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json", **self.headers, **(headers or {})}
        deadline = trio.current_time() + self.timeout
        upstream = await self._http.open(method, self.url + path, headers, data, deadline)
        try:
            yield Reply(upstream)
        finally:
            self._http.release(upstream)

    async def request(self, method, path, body=b"", headers=None):
        async with self.open(method, path, body, headers) as reply:
            return await reply.read()

    async def get(self, path, headers=None):
        return await self.request("GET", path, headers=headers)

    async def post(self, path, body=b"", headers=None):
        return await self.request("POST", path, body, headers)

    def chat_body(self, messages, stream=True, **fields):
        """`messages` may be the text of one."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        return {"model": self.model, "messages": messages, "max_tokens": 4, **streaming, **fields}

    async def chat(self, messages, headers=None, **fields):
        """A whole chat request, streamed unless `stream=False`, that must succeed."""
        reply = await self.post("/v1/chat/completions", self.chat_body(messages, **fields), headers)
        assert reply.status == 200, reply
        return reply


def document(name, tokens=4000):
    """Text of about this many simulated tokens, sharing no block with that of another name."""
    return " ".join(f"{name} line {number}." for number in range(tokens))[: tokens * 4]
