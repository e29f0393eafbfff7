"""Makes a router take its overlaps from the admin port of another."""

from typing import TypeVar

import msgspec

from actors.findings import Cause
from actors.remote_index import IndexFailure
from actors.runtime.snapshots import Published
from messages.admin import ErrorResponse
from messages.config import Config
from messages.remote_index import (
    FEEDS_PATH,
    INDEX_VERSION,
    OVERLAPS_PATH,
    IndexAnswer,
    IndexFeeds,
    IndexQuery,
    RemoteIndexStatus,
)
from router.http.client import HttpClient, HttpError

T = TypeVar("T")

_LONGEST_SECS = 60.0  # the actor's own deadlines come first
_CAUSES = {  # by error code
    "invalid_admin_token": Cause.index_unauthorised,
    "foreign_host": Cause.index_unauthorised,
    "index_is_remote": Cause.index_chained,
    "index_key_mismatch": Cause.index_key_mismatch,
}


class HttpIndexLink:
    """The `remote_index` actor's `IndexLink`."""

    def __init__(self, client: HttpClient, config: Published[Config], url: str) -> None:
        self.status = Published(RemoteIndexStatus(url=url, state="connecting"))
        self._client, self._config, self._url = client, config, url

    async def feeds(self) -> IndexFeeds:
        feeds = await self._fetch("GET", FEEDS_PATH, b"", IndexFeeds)
        if feeds.version != INDEX_VERSION:
            detail = f"It speaks version {feeds.version}, and this router {INDEX_VERSION}."
            raise IndexFailure(Cause.index_incompatible, detail)
        return feeds

    async def overlaps(self, query: IndexQuery) -> IndexAnswer:
        return await self._fetch("POST", OVERLAPS_PATH, msgspec.json.encode(query), IndexAnswer)

    async def _fetch(self, method: str, path: str, body: bytes, kind: type[T]) -> T:
        headers = {"content-type": "application/json"}
        if token := self._config.value.indexer_token:
            headers["authorization"] = f"Bearer {token}"
        try:
            status, _, content = await self._client.fetch(
                method, self._url + path, body=body, headers=headers, timeout=_LONGEST_SECS
            )
        except HttpError as error:
            raise IndexFailure(Cause.index_down, f"{self._url}: {error}") from None
        code, message = "", "but not as a router's admin port does"
        try:
            if status == 200:
                return msgspec.json.decode(content, type=kind)
            refusal = msgspec.json.decode(content, type=ErrorResponse).error
            code, message = refusal.code, refusal.message[:200]
        except (ValueError, RecursionError):
            pass
        cause = _CAUSES.get(code, Cause.index_down if status >= 500 else Cause.index_incompatible)
        raise IndexFailure(cause, f"{self._url}{path} answered {status}, {message}.")
