"""Replays in real time, against anything that serves OpenAI's completions and chats."""

import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal

import msgspec
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.apis.usage import TAIL_BYTES, token_counts, usage_from
from router.http.client import HttpClient, HttpError, Upstream
from router.sim.replay.agents import ClosedLoop, Patience
from router.sim.replay.results import Record, Result
from router.sim.replay.trace import TraceRow, arrivals

PromptForm = Literal["tokens", "text", "chat"]

_CONFIG = Config()
_ENDLESS = Patience()
_SHOWN_ERROR_BYTES = 200


class _Card(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Card]


class LiveReplay:
    def __init__(
        self,
        url: str,
        form: PromptForm,
        streamed: bool = True,
        api_key: str | None = None,
        session_header: str | None = None,
    ) -> None:
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._form = form
        self._url = self._base + ("/chat/completions" if form == "chat" else "/completions")
        self._session_header = session_header
        self._streamed = streamed
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._client = HttpClient(Published(_CONFIG))

    async def run(
        self, rows: list[TraceRow], record: Record, speedup: float, model: str | None
    ) -> None:
        """Raises `HttpError` if no model is given and the router lists none."""

        async def send(row: TraceRow, at: float, name: str) -> None:
            body = self._body(row, name)
            await trio.sleep_until(start + at)
            record(await self._send(body, self._headers, Result(at, row.input_length), start + at))

        async with self._connected(model) as name, trio.open_nursery() as requests:
            start = trio.current_time() + (lead := 0.3)  # bodies are built ahead of their time
            for row, at in zip(rows, arrivals(rows, speedup), strict=True):
                await trio.sleep_until(start + at - lead)
                requests.start_soon(send, row, at, name)

    async def run_agents(self, loop: ClosedLoop, record: Record, model: str | None) -> None:
        """Raises as `run` does."""

        async def send(row: TraceRow, at: float, until: Patience, session: str) -> Result:
            headers, due = self._headers, trio.current_time()
            if self._session_header:
                headers = headers | {self._session_header: session}
            blank = Result(at, row.input_length)
            return await self._send(self._body(row, name), headers, blank, due, until)

        async with self._connected(model) as name:
            await loop.run(send, record)

    @asynccontextmanager
    async def _connected(self, model: str | None) -> AsyncIterator[str]:
        """Gives the name of the model to ask for."""
        async with trio.open_nursery() as services:
            services.start_soon(self._client.run)
            yield model or await self._first_model()
            services.cancel_scope.cancel()

    async def _first_model(self) -> str:
        url = f"{self._base}/models"
        reply = await self._client.fetch("GET", url, headers=self._headers, timeout=10)
        try:
            return msgspec.json.decode(reply.body, type=_Models).data[0].id
        except (msgspec.MsgspecError, IndexError):
            raise HttpError(f"/v1/models answered {reply.status} and listed no model") from None

    def _body(self, row: TraceRow, model: str) -> bytes:
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": row.max_tokens,
            "ignore_eos": True,
            "stream": self._streamed,
        }
        if self._form == "chat":
            body["messages"] = row.chat()
        else:
            body["prompt"] = row.text() if self._form == "text" else row.token_ids().tolist()
        if self._streamed:
            body["stream_options"] = {"include_usage": True}
        return msgspec.json.encode(body)

    async def _send(
        self,
        body: bytes,
        headers: dict[str, str],
        blank: Result,
        due: float,
        until: Patience = _ENDLESS,
    ) -> Result:
        deadline = due + _CONFIG.request_timeout_secs
        first_token_at, tail, worker, error = math.inf, b"", "", None
        try:
            with trio.move_on_at(min(until)) as run:
                upstream = await self._client.open("POST", self._url, headers, body, deadline)
                try:
                    worker = upstream.headers.get("x-warmroute-worker", "")
                    await _check_status(upstream)
                    while True:
                        await upstream.fill(1)
                        tail = tail[-TAIL_BYTES:] + upstream.take()
                        # The head and comments may come long before, to keep the connection alive.
                        if self._streamed and b'"choices"' in tail:
                            first_token_at = min(first_token_at, trio.current_time())
                            run.deadline = until.whole
                        if upstream.complete:
                            break
                finally:
                    self._client.release(upstream)
                if b'"error":' in tail or (self._streamed and b"[DONE]" not in tail):
                    raise HttpError("the response ended early or with an error")
        except HttpError as failure:
            error = str(failure)
        total, usage = trio.current_time() - due, usage_from(token_counts(tail))
        return Result(
            at=blank.at,
            prompt_tokens=(usage and usage.prompt_tokens) or blank.prompt_tokens,
            first_token_secs=min(first_token_at - due, total),
            total_secs=total,
            cached_tokens=usage.cached_tokens if usage and not error else None,
            worker=worker,
            error=error,
            unfinished=run.cancelled_caught,
        )


async def _check_status(upstream: Upstream) -> None:
    if upstream.status != 200:
        await upstream.fill(_SHOWN_ERROR_BYTES)
        said = upstream.take()[:_SHOWN_ERROR_BYTES].decode(errors="replace")
        # Without its numbers, so that like errors count together.
        raise HttpError(f"status {upstream.status}: {re.sub('[0-9]+', 'N', said)!a}")
