"""Replays in real time, against anything that serves OpenAI's /v1/completions."""

import re
from typing import Any, Literal

import msgspec
import trio

from actors.mailbox import Published
from messages.config import Config
from router.gateway.usage import TAIL_BYTES, token_counts, usage_from
from router.http.client import HttpClient, HttpError, Upstream
from router.sim.replay.results import Record, Result
from router.sim.replay.trace import Row, arrivals

PromptForm = Literal["tokens", "text"]

_CONFIG = Config()
_SHOWN_ERROR_BYTES = 200


class _Card(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Card]


class LiveReplay:
    def __init__(
        self, url: str, form: PromptForm, streamed: bool = True, api_key: str | None = None
    ) -> None:
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._form = form
        self._streamed = streamed
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._client = HttpClient(Published(_CONFIG))

    async def run(self, rows: list[Row], record: Record, speedup: float, model: str | None) -> None:
        """Raises `HttpError` if no model is given and the router lists none."""

        async def send(row: Row, at: float, name: str) -> None:
            body = self._body(row, name)
            await trio.sleep_until(start + at)
            record(await self._send(body, Result(at, row.input_length), start + at))

        async with trio.open_nursery() as services:
            services.start_soon(self._client.run)
            model = model or await self._first_model()
            start = trio.current_time() + (lead := 0.3)  # bodies are built ahead of their time
            async with trio.open_nursery() as requests:
                for row, at in zip(rows, arrivals(rows, speedup), strict=True):
                    await trio.sleep_until(start + at - lead)
                    requests.start_soon(send, row, at, model)
            services.cancel_scope.cancel()

    async def _first_model(self) -> str:
        url = f"{self._base}/models"
        reply = await self._client.fetch("GET", url, headers=self._headers, timeout=10)
        try:
            return msgspec.json.decode(reply.body, type=_Models).data[0].id
        except (msgspec.MsgspecError, IndexError):
            raise HttpError(f"/v1/models answered {reply.status} and listed no model") from None

    def _body(self, row: Row, model: str) -> bytes:
        body: dict[str, Any] = {
            "model": model,
            "prompt": row.text() if self._form == "text" else row.token_ids().tolist(),
            "max_tokens": row.max_tokens,
            "ignore_eos": True,
            "stream": self._streamed,
        }
        if self._streamed:
            body["stream_options"] = {"include_usage": True}
        return msgspec.json.encode(body)

    async def _send(self, body: bytes, blank: Result, due: float) -> Result:
        deadline = due + _CONFIG.request_timeout_secs
        try:
            url = f"{self._base}/completions"
            upstream = await self._client.open("POST", url, self._headers, body, deadline)
            try:
                first_token_at, tail = await self._read(upstream)
            finally:
                self._client.release(upstream)
        except HttpError as error:
            return msgspec.structs.replace(blank, error=str(error))
        now, usage = trio.current_time(), usage_from(token_counts(tail))
        return Result(
            at=blank.at,
            prompt_tokens=(usage and usage.prompt_tokens) or blank.prompt_tokens,
            first_token_secs=(first_token_at or now) - due,
            total_secs=now - due,
            cached_tokens=usage.cached_tokens if usage else None,
            worker=upstream.headers.get("x-warmroute-worker", ""),
        )

    async def _read(self, upstream: Upstream) -> tuple[float | None, bytes]:
        """When the first token came, and how the body ended."""
        if upstream.status != 200:
            await upstream.fill(_SHOWN_ERROR_BYTES)
            said = upstream.take()[:_SHOWN_ERROR_BYTES].decode(errors="replace")
            # Without its numbers, so that like errors count together.
            raise HttpError(f"status {upstream.status}: {re.sub('[0-9]+', 'N', said)!a}")
        first_token_at, tail = None, b""
        while True:
            await upstream.fill(1)
            tail = tail[-TAIL_BYTES:] + upstream.take()
            if self._streamed and first_token_at is None and b'"choices"' in tail:
                first_token_at = trio.current_time()
            if upstream.complete:
                break
        if b'"error":' in tail or (self._streamed and b"[DONE]" not in tail):
            raise HttpError("the response ended early or with an error")
        return first_token_at, tail
