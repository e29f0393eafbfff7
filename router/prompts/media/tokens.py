"""The engine's tokens for a conversation with media, from a worker's render route.

Rendering makes the worker fetch and process every item, so each is rendered once. With a word in
place of each item, the conversation is tokenized like any other; call that its plain tokens. What
is remembered is how their start differs from the real ones. A later turn whose plain tokens start
the same way gets the same change.
"""

import math
from collections import defaultdict
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np
import trio
from xxhash import xxh3_128_digest

from actors.blockkeys import TOKEN_BYTES, chain_with_media
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.media import MediaSpan
from router.engines import engine_for
from router.engines.chat_format import Json
from router.engines.rendering import Rendered, render
from router.http.client import HttpClient
from router.prompts.exact.features import shape_of
from router.prompts.exact.remote import RemoteTokenizer
from router.prompts.exact.token_sources import TokenSources
from router.prompts.exact.tokens import MAX_REMOTE_BYTES, Chains, Exact, ExactTokens, Inexact
from router.prompts.media.blobs import restored
from router.prompts.media.parts import MediaParts
from router.prompts.rough.flatten import FlatPrompt, Form, conversation_form, flatten
from router.prompts.turn_cache import Recall

_ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
_UNRENDERED_FIELDS = ("stream", "stream_options")
_MAX_REQUEST_BYTES = 32 * 2**20
_MAX_BYTES_IN_FLIGHT = 256 * 2**20
_MAX_NEW_MEDIA = 64  # further back than this, nothing known is looked for
_KEPT_SECS = 3600.0  # the engines may restart with other settings
_LINK_KEPT_SECS = 300.0
_FAILURE_KEPT_SECS = 60.0


class _Start(msgspec.Struct, array_like=True):
    """A conversation up to the end of an item."""

    plain_bytes: int
    plain_digest: bytes
    tokens: bytes  # the real ones
    spans: list[MediaSpan]
    until: float

    def begins(self, plain: bytes) -> bool:
        return xxh3_128_digest(memoryview(plain)[: self.plain_bytes]) == self.plain_digest

    def continued(self, tokens: bytes, spans: list[MediaSpan]) -> Rendered:
        """`tokens` has this start in its plain form, and `spans` lie after it."""
        shift = (len(self.tokens) - self.plain_bytes) // TOKEN_BYTES
        moved = [span._replace(offset=span.offset + shift) for span in spans]
        return self.tokens + tokens[self.plain_bytes :], self.spans + moved


class MediaTokens:
    def __init__(self, config: Published[Config], client: HttpClient, exact: ExactTokens) -> None:
        self._config = config
        self._exact = exact
        # A worker may offer one route and lack another.
        self._remotes = defaultdict[Form, RemoteTokenizer](
            lambda: RemoteTokenizer(client, "render")
        )
        self._bytes_in_flight = 0

    async def of(
        self,
        path: str,
        found: FlatPrompt,
        body: Json,
        original: bytes,
        sources: TokenSources,
        root: int,
        recall: Recall,
    ) -> Exact:
        """For an opaque prompt. `body` was decoded from `original`, abridged."""
        form, engine = conversation_form(path, body), engine_for(sources.framework)
        if not (
            form
            and engine.render_fields
            and sources.pools.block_sizes
            and self._config.value.render_timeout_secs
            and self._remotes[form].may_ask(sources.workers)
        ):
            raise Inexact("opaque")
        if found.length > MAX_REMOTE_BYTES:
            raise Inexact("too_large")
        in_thread = self._exact.in_thread
        try:
            parts = await in_thread(MediaParts, form, body, sources.pools.name, root)
            if not parts.keys:
                raise Inexact("opaque")
            tokens, spans = await self._rendered(form, parts, original, sources, root, recall)
            chains = await in_thread(chains_of, tokens, spans, sources.pools.block_sizes, root)
            return tokens, chains, await in_thread(shape_of, form, body, recall)
        except (TypeError, ValueError, OverflowError, RecursionError):  # for the engine to judge
            raise Inexact("render_failed") from None

    async def _rendered(
        self,
        form: Form,
        parts: MediaParts,
        original: bytes,
        sources: TokenSources,
        root: int,
        recall: Recall,
    ) -> Rendered:
        now, failure = trio.current_time(), ("unrendered", parts.keys[-1])
        if float(recall.peek(failure) or "-inf") > now:
            raise Inexact("render_failed")
        plain = await self._plain(form, parts, sources, root, recall)
        known, start = _longest_start(parts, plain, recall, now)
        if start and known == len(parts.keys):
            return start.continued(plain, [])

        deadline = trio.current_time() + self._config.value.render_timeout_secs
        ask = partial(self._ask, form, parts, original, sources, deadline)
        rendered = await ask(known)
        if rendered and start:
            tokens, spans = rendered
            if start.begins(tokens) and spans[0].offset * TOKEN_BYTES >= start.plain_bytes:
                rendered = start.continued(tokens, spans)
            else:  # the new media change how the earlier turns are rendered
                start, rendered = None, await ask(0)
        if not rendered:
            if not self._remotes[form].may_ask(sources.workers):
                raise Inexact("opaque")
            recall.put(failure, b"%f" % (trio.current_time() + _FAILURE_KEPT_SECS))
            raise Inexact("render_failed")
        if plain:
            until = now + (_LINK_KEPT_SECS if any(parts.linked) else _KEPT_SECS)
            learned = _start_of(plain, rendered, min(until, start.until) if start else until)
            recall.put(("media", parts.keys[-1]), msgspec.msgpack.encode(learned))
        return rendered

    async def _plain(
        self, form: Form, parts: MediaParts, sources: TokenSources, root: int, recall: Recall
    ) -> bytes:
        """Empty if they cannot be had, and then nothing is remembered."""
        billing = engine_for(sources.framework).kept_of_billing

        def flattened() -> tuple[FlatPrompt, Json]:
            body = parts.with_text_for(len(parts.keys))
            return flatten(_ROUTES[form], body, math.inf, billing, None, recall), body

        found, body = await self._exact.in_thread(flattened)
        with suppress(Inexact):
            return (await self._exact.of(found, body, sources, root, recall))[0]
        return b""

    async def _ask(
        self,
        form: Form,
        parts: MediaParts,
        original: bytes,
        sources: TokenSources,
        deadline: float,
        known: int,
    ) -> Rendered | None:
        def encoded() -> bytes | None:
            body = parts.with_text_for(known)
            body = {name: value for name, value in body.items() if name not in _UNRENDERED_FIELDS}
            body |= {"model": sources.pools.name, **engine_for(sources.framework).render_fields}
            return restored(msgspec.json.encode(body), original, _MAX_REQUEST_BYTES)

        request = await self._exact.in_thread(encoded)
        if request is None or self._bytes_in_flight + len(request) > _MAX_BYTES_IN_FLIGHT:
            raise Inexact("too_large")
        self._bytes_in_flight += len(request)
        try:
            rendered = await self._remotes[form].ask(
                sources.workers,
                sources.turn,
                lambda client, _: render(client, _ROUTES[form], request),
                deadline,
                blames=not any(parts.linked[known:]),  # a slow or dead link is no worker's fault
            )
        finally:
            self._bytes_in_flight -= len(request)
        return rendered if rendered and rendered[1] else None


def chains_of(
    tokens: bytes, spans: list[MediaSpan], block_sizes: tuple[int, ...], root: int
) -> Chains:
    return {size: chain_with_media(tokens, size * TOKEN_BYTES, root, spans) for size in block_sizes}


def _longest_start(
    parts: MediaParts, plain: bytes, recall: Recall, now: float
) -> tuple[int, _Start | None]:
    """With how many items it covers."""
    for known in range(len(parts.keys), 0, -1)[:_MAX_NEW_MEDIA]:
        if entry := recall.peek(key := ("media", parts.keys[known - 1])):
            start = msgspec.msgpack.decode(entry, type=_Start)
            if start.until > now and start.begins(plain):
                recall.all_of([key])  # it stays while it is used
                return known, start
    return 0, None


def _start_of(plain: bytes, rendered: Rendered, until: float) -> _Start:
    """All but the end that the plain and the real tokens share."""
    tokens, spans = rendered
    after_media = len(tokens) // TOKEN_BYTES - spans[-1].offset - spans[-1].length
    most = min(after_media, len(plain) // TOKEN_BYTES - 1)
    ours, theirs = (np.frombuffer(each, "<u4")[::-1][:most] for each in (plain, tokens))
    shared = int(np.append(ours != theirs, True).argmax()) * TOKEN_BYTES
    head = plain[: len(plain) - shared]
    return _Start(len(head), xxh3_128_digest(head), tokens[: len(tokens) - shared], spans, until)
