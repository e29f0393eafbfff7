"""The engine's tokens for a conversation with media, from a worker's render route.

Rendering makes the worker fetch and process every item, so only a turn that adds one is rendered.
With a word in place of each item, a conversation is tokenized like any other; call that its plain
tokens. What is remembered is how their start differs from the real ones. A later turn whose plain
tokens start the same way gets the same change.
"""

import math
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np
import trio
from xxhash import xxh3_128_digest

from actors.blockkeys import TOKEN_BYTES
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.media import MediaSpan
from router.apis.large_json import members_of
from router.engines import engine_for
from router.engines.rendering import Rendered, render
from router.http.client import HttpClient
from router.prompts.budget import Budget
from router.prompts.exact.reading import Exact, Inexact, Reading
from router.prompts.exact.remote import RemoteTokenizer
from router.prompts.exact.tokens import MAX_REMOTE_BYTES, ExactTokens, exact_of
from router.prompts.media.stand_ins import WithoutMedia
from router.prompts.rough.flatten import conversation_form, flatten

_UNRENDERED_FIELDS = ("stream", "stream_options")
_MAX_REQUEST_BYTES = 32 * 2**20
_MAX_BYTES_IN_FLIGHT = 256 * 2**20
_KEPT_SECS = 3600.0  # the engines may restart with other settings
_LINK_KEPT_SECS = 300.0
_FAILURE_KEPT_SECS = 60.0


class _RenderedStart(NamedTuple):
    """A conversation up to the end of its last item. Without tokens, it failed to render."""

    until: float
    tokens: bytes = b""  # the real ones
    spans: tuple[MediaSpan, ...] = ()
    plain_bytes: int = 0
    plain_digest: bytes = b""

    def begins(self, plain: bytes) -> bool:
        return xxh3_128_digest(memoryview(plain)[: self.plain_bytes]) == self.plain_digest


class MediaTokens:
    def __init__(self, config: Published[Config], client: HttpClient, exact: ExactTokens) -> None:
        self._config = config
        self._exact = exact
        # By route, since a worker may offer one and lack another.
        self._remotes = defaultdict[str, RemoteTokenizer](lambda: RemoteTokenizer(client, "render"))
        self._bytes_in_flight = 0

    async def of(self, reading: Reading) -> Exact:
        """For an opaque prompt. Raises `Inexact`."""
        body, sources, in_thread = reading.body, reading.sources, self._exact.in_thread
        if not (
            (form := conversation_form(body))
            and engine_for(sources.framework).render_fields
            and self._config.value.render_timeout_secs
            and self._remotes[body.endpoint.name].may_ask(sources.workers)
        ):
            raise Inexact("opaque")
        if reading.flat.length > MAX_REMOTE_BYTES:
            raise Inexact("too_large")
        try:
            without = await in_thread(WithoutMedia, body, sources.pools.name, reading.root)
            if not without.key:
                raise Inexact("opaque")
            tokens, spans = await self._rendered(reading, without)
            named = reading._replace(flat=msgspec.structs.replace(reading.flat, form=form))
            return await in_thread(exact_of, named, [tokens], spans)
        except (TypeError, ValueError, OverflowError, RecursionError):  # for the engine to judge
            raise Inexact("render_failed") from None

    async def _rendered(self, reading: Reading, without: WithoutMedia) -> Rendered:
        now, memo = trio.current_time(), reading.memo
        known: _RenderedStart | None = memo.peek(without.key)
        known = known if known and known.until > now else None
        if known and not known.tokens:
            raise Inexact("render_failed")
        plain = await self._plain_tokens(reading, without)
        if known and known.begins(plain):
            memo.put(without.key, known)  # it stays while it is used
            return known.tokens + plain[known.plain_bytes :], list(known.spans)
        # A slow or dead link is no worker's fault.
        rendered = await self._ask(reading, blames=not without.has_links)
        if not (rendered and rendered[1]):
            if not self._remotes[reading.body.endpoint.name].may_ask(reading.sources.workers):
                raise Inexact("opaque")
            memo.put(without.key, _RenderedStart(trio.current_time() + _FAILURE_KEPT_SECS))
            raise Inexact("render_failed")
        if plain:
            until = now + (_LINK_KEPT_SECS if without.has_links else _KEPT_SECS)
            memo.put(without.key, _start_of(plain, rendered, until))
        return rendered

    async def _plain_tokens(self, reading: Reading, without: WithoutMedia) -> bytes:
        """Empty if they cannot be had, and then nothing is remembered."""
        arguments = without.body, reading.sources.framework, None, reading.memo, Budget(math.inf)
        flat = await self._exact.in_thread(flatten, *arguments)
        with suppress(Inexact):
            return (await self._exact.of(reading._replace(body=without.body, flat=flat))).tokens
        return b""

    async def _ask(self, reading: Reading, blames: bool) -> Rendered | None:
        if len(reading.body.raw) > _MAX_REQUEST_BYTES:  # before it is copied
            raise Inexact("too_large")
        deadline = trio.current_time() + self._config.value.render_timeout_secs
        request = await self._exact.in_thread(_render_request, reading)
        route, size = reading.body.endpoint.name, len(request)
        if size > _MAX_REQUEST_BYTES or self._bytes_in_flight + size > _MAX_BYTES_IN_FLIGHT:
            raise Inexact("too_large")
        self._bytes_in_flight += size
        try:
            return await self._remotes[route].ask(
                reading.sources, deadline, lambda client: render(client, route, request), blames
            )
        finally:
            self._bytes_in_flight -= size


def _render_request(reading: Reading) -> bytes:
    body = reading.body
    given = members_of(body.raw) if body.raw else body.whole()
    kept = {name: value for name, value in given.items() if name not in _UNRENDERED_FIELDS}
    if salt := body.parsed.get("cache_salt"):  # it may be the router's own
        kept["cache_salt"] = salt
    added = engine_for(reading.sources.framework).render_fields
    return msgspec.json.encode({**kept, "model": reading.sources.pools.name, **added})


def _start_of(plain: bytes, rendered: Rendered, until: float) -> _RenderedStart:
    """All but the end that the plain and the real tokens share."""
    tokens, spans = rendered
    after_media = len(tokens) // TOKEN_BYTES - spans[-1].offset - spans[-1].length
    most = min(after_media, len(plain) // TOKEN_BYTES - 1)
    ours, theirs = (np.frombuffer(each, "<u4")[::-1][:most] for each in (plain, tokens))
    shared = int(np.append(ours != theirs, True).argmax()) * TOKEN_BYTES
    real, head = tokens[: len(tokens) - shared], plain[: len(plain) - shared]
    return _RenderedStart(until, real, tuple(spans), len(head), xxh3_128_digest(head))
