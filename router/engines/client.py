"""Questions to one worker over HTTP, and checks for what comes back, which is never trusted."""

from collections.abc import Container, Mapping
from typing import Any

import msgspec

from actors.probe import NotAsked, NotReady, ProbeFailed
from messages.config import WorkerSpec
from router.engines.restarts import RestartSigns
from router.http.client import HttpClient, HttpError, HttpRefused, OutOfResources

MAX_RANKS = 1024
MAX_BLOCK_SIZE = 2**20
MAX_PORT = 65535

_MAX_METADATA_BYTES = 4 * 2**20
_MAX_BULK_BYTES = 16 * 2**20  # metrics of many ranks; the tokens of a long prompt
# The route is absent, switched off (llama.cpp says 501) or closed to us.
_NOT_OFFERED = frozenset({401, 403, 404, 405, 501})


class NotOffered(ProbeFailed):
    """Asking again is useless until the engine restarts."""


class Declined(ProbeFailed):
    """The engine is well, and objects to what it was sent."""


_FAILURES = {400: Declined, 413: Declined, 422: Declined, 503: NotReady}


class EngineClient:
    """Sends the worker's own key, and does not ask twice for a route that is not offered."""

    def __init__(
        self, client: HttpClient, spec: WorkerSpec, timeout: float, headers: Mapping[str, str] = {}
    ) -> None:
        self.spec = spec
        self.timeout = timeout
        self.not_offered: dict[str, str] = {}  # our own few paths, each with the reason
        self.history = RestartSigns()
        self._client = client
        self._headers = dict(headers)
        if spec.api_key:
            self._headers["authorization"] = f"Bearer {spec.api_key}"

    async def get(self, path: str, max_bytes: int = _MAX_BULK_BYTES) -> bytes:
        return await self._ask("GET", path, b"", self._headers, max_bytes)

    async def get_json(self, path: str) -> Any:
        return self._parse(path, await self.get(path, _MAX_METADATA_BYTES))

    async def post(self, path: str, body: bytes, objections: Container[int] = ()) -> bytes:
        """`objections` are further statuses that mean `Declined` on this route."""
        headers = {**self._headers, "content-type": "application/json"}
        return await self._ask("POST", path, body, headers, _MAX_BULK_BYTES, objections)

    async def post_json(self, path: str, body: dict[str, Any]) -> Any:
        return self._parse(path, await self.post(path, msgspec.json.encode(body)))

    async def first_json(self, *paths: str) -> Any:
        """The answer of the first of `paths` that is offered, else None."""
        for path in paths:
            try:
                return await self.get_json(path)
            except NotOffered:
                continue
        return None

    async def metrics(self) -> bytes:
        try:
            return await self.get("/metrics")
        except NotOffered:
            return b""

    async def _ask(
        self,
        method: str,
        path: str,
        body: bytes,
        headers: dict[str, str],
        max_bytes: int,
        objections: Container[int] = (),
    ) -> bytes:
        if path in self.not_offered:
            raise NotOffered(self.not_offered[path])
        url = self.spec.url.rstrip("/") + path
        try:
            reply = await self._client.fetch(
                method, url, body=body, headers=headers, timeout=self.timeout, max_bytes=max_bytes
            )
        except HttpError as error:
            if isinstance(error, HttpRefused):
                self.history.refused()
            kind = NotAsked if isinstance(error, OutOfResources) else ProbeFailed
            raise kind(f"{method} {path}: {error}") from None
        self.history.answered = True
        if 200 <= reply.status < 300:
            return reply.body
        reason = f"{method} {path} answered {reply.status}"
        if reply.status in objections:
            raise Declined(reason)
        if reply.status in (401, 403):
            reason += "; check the worker's api_key"
        if reply.status in _NOT_OFFERED:
            raise self._give_up(path, reason)
        raise _FAILURES.get(reply.status, ProbeFailed)(reason)

    def _parse(self, path: str, body: bytes) -> Any:
        try:
            return msgspec.json.decode(body)
        except (ValueError, RecursionError):
            raise self._give_up(path, f"{path} did not answer with JSON") from None

    def _give_up(self, path: str, reason: str) -> NotOffered:
        self.not_offered[path] = reason
        return NotOffered(reason)


def as_table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_tables(value: object, limit: int | None = None) -> list[dict[str, Any]]:
    rows = value[:limit] if isinstance(value, list) else []
    return [row for row in rows if isinstance(row, dict)]


def as_name(value: object) -> str | None:
    fits = isinstance(value, str) and 0 < len(value) <= 512 and value.isprintable()
    return str(value) if fits else None


def as_count(value: object, limit: int = 2**40) -> int | None:
    """A whole number from 1 to `limit`, also when written as a metric's label."""
    if isinstance(value, str) and len(value) < 20 and value.isdecimal():
        value = int(value)
    return value if type(value) is int and 0 < value <= limit else None


def as_amount(value: object, limit: float = 1e12) -> float:
    """A measurement held between 0 and `limit`. NaN and anything else read as 0."""
    return float(min(value, limit)) if isinstance(value, int | float) and value > 0 else 0.0
