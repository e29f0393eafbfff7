"""Makes a `Prompt` of a body, by the best means that the pool can use and time allows."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES, chain_with_media, pack_tokens, root_key
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.fleet import Fleet, ModelPools
from messages.media import MediaSpan
from messages.routing import Constraints, Prompt
from router.engines import engine_for
from router.engines.chat_format import Json
from router.engines.engine import NO_PREFILL
from router.grpc.requests.tokenizing import RequiredTokens
from router.http.client import HttpClient
from router.prompts.exact.token_sources import excludes_any, token_sources
from router.prompts.exact.tokens import CAUSES, INLINE_BYTES, Chains, ExactTokens, Inexact
from router.prompts.media.tokens import MediaTokens, chains_of
from router.prompts.mooncake import Mooncake, Runs
from router.prompts.rough.changing_heads import ChangingHeads
from router.prompts.rough.flatten import TooLarge, flatten
from router.prompts.turn_cache import Recall, TurnCache

_MOST_STATED = 2**20  # tokens
_ROOT_FIELDS = frozenset({"cache_salt", "extra_key", "lora_path"})


class Prompts:
    def __init__(self, config: Published[Config], client: HttpClient, seed: int = 0) -> None:
        self._config = config
        self._seed = seed
        self.turn_cache = TurnCache()
        self._exact = ExactTokens(config, client)
        self._media = MediaTokens(config, client, self._exact)
        self.required = RequiredTokens(self._exact, self.turn_cache, seed)
        self.changing_heads = ChangingHeads()
        self.shared_cache = Mooncake(client)
        # Requests that were placed by rough blocks although a feed could have used their tokens.
        self.approximated = Counter(dict.fromkeys(CAUSES, 0))

    def upkeep(self, fleet: Published[Fleet]) -> dict[str, Callable[[], Awaitable[None]]]:
        """Loops that must run for as long as prompts are read, by name."""
        return self._exact.upkeep(fleet)

    @property
    def ready(self) -> bool:
        return "loading" not in self.status().values()

    def status(self) -> dict[str, str]:
        return self._exact.status()

    async def read(
        self,
        path: str,
        body: dict[str, Any],
        pools: ModelPools,
        *,
        tenant: str = "",
        adapter: str | None = None,
        stated_tokens: int | None = None,
        constraints: Constraints | None = None,
        original: bytes = b"",
        known: bytes = b"",  # the first prompt's packed tokens, if they have been made already
    ) -> Prompt:
        """Never raises: judging a body is for the engine, so an odd one is routed by load.

        `original` is the body as it was sent, if `body` was abridged.
        """
        if path.endswith(NO_PREFILL):
            return Prompt(tokens=1)
        with self.turn_cache.recalling(tenant) as recall:
            return await self._read(
                path, body, pools, adapter, stated_tokens, constraints, original, known, recall
            )

    async def read_rendered(
        self, body: Json, spans: list[MediaSpan], pools: ModelPools, adapter: str | None
    ) -> Prompt:
        """`body` is a completion of token ids, among which the media lie."""
        prompt = await self.read("/v1/completions", body, pools, adapter=adapter)
        if pools.indexer is None or not spans:
            return prompt

        def with_media() -> Prompt:
            tokens, root = pack_tokens(body["prompt"]), self._root(body, adapter)
            return replace(
                prompt,
                chains=chains_of(tokens, spans, pools.block_sizes, root),
                rough=chain_with_media(tokens, ROUGH_BLOCK_BYTES, root, spans),
                shared_runs=(),
            )

        return await self._exact.in_thread(with_media)

    async def _read(
        self,
        path: str,
        body: dict[str, Any],
        pools: ModelPools,
        adapter: str | None,
        stated_tokens: int | None,
        constraints: Constraints | None,
        original: bytes,
        known: bytes,
        recall: Recall,
    ) -> Prompt:
        hashed = pools.indexer is not None or self._config.value.record_trace
        root = self._root(body, adapter) if hashed else None
        sources = self._exact.sources(pools)
        billing = engine_for(sources.framework).kept_of_billing
        try:
            try:
                found = flatten(path, body, INLINE_BYTES, billing, root, recall)
            except TooLarge:
                found = await self._exact.in_thread(
                    flatten, path, body, math.inf, billing, root, recall
                )
        except (TypeError, ValueError, OverflowError, RecursionError):
            return Prompt(tokens=min(stated_tokens or 1, _MOST_STATED), stated_tokens=stated_tokens)

        if found.opening:
            self.changing_heads.observe(found.opening, pools.name, sources.framework)
        first = found.length // TOKEN_BYTES if found.form == "ids" else None
        first = len(known) // TOKEN_BYTES or first
        chains: Chains = {}
        shared_runs: Runs = ()
        # The store's hashes for a salt or an adapter start otherwise, in a way that is not known.
        settings = self._config.value.models.get(pools.name) if root == self._seed else None
        store = settings and settings.shared_cache
        shape = 0
        if root is not None and (pools.block_sizes or store) and found.length:
            if constraints and excludes_any(constraints):
                sources = token_sources(pools, sources.turn, constraints)
            try:
                if _option(body, "extra_key"):  # it separates caches, but no feed names it
                    raise Inexact("extra_key")
                if known:
                    exact = self._exact.keyed(known, found, body, pools, root, recall)
                elif found.form == "opaque":
                    store = None  # it hashes media in a way that is not known
                    exact = self._media.of(path, found, body, original, sources, root, recall)
                else:
                    exact = self._exact.of(found, body, sources, root, recall)
                packed, chains, shape = await exact
            except Inexact as inexact:
                self.approximated[inexact.args[0]] += 1
            else:
                first = len(packed) // TOKEN_BYTES
                if store:
                    shared_runs = await self.shared_cache.look_up(store, packed)
        counted = first is not None and (found.form == "ids" or found.size == found.length)
        if first is None:
            tokens = math.ceil(found.size / TOKEN_BYTES) or 1
            if stated_tokens:  # within reason, since it sets the request's place in the queue
                tokens = max(min(stated_tokens, _MOST_STATED), tokens // 4)
        elif found.length:  # the rest of a batch is taken to be as dense as its first prompt
            tokens = first * found.size // found.length
        else:  # an empty prompt still has its special tokens
            tokens = first + math.ceil(found.size / TOKEN_BYTES)
        per_block = tokens * ROUGH_BLOCK_BYTES / max(found.size, ROUGH_BLOCK_BYTES)
        head = found.head
        if self._seed and head is not None:
            head = xxh3_64_intdigest(head.to_bytes(8), self._seed)
        return Prompt(
            tokens=tokens,
            counted=counted,
            stated_tokens=stated_tokens,
            characters=found.characters,
            chains=chains,
            rough=found.rough,
            tokens_per_rough_block=per_block,
            head=head,
            shared_runs=shared_runs,
            shape=shape,
        )

    def _root(self, body: Json, adapter: str | None) -> int:
        if not adapter and _ROOT_FIELDS.isdisjoint(body):
            return self._seed
        salt, extra_key = _option(body, "cache_salt"), _option(body, "extra_key")
        if extra_key:
            salt = f"{salt or ''}\0{extra_key}"
        return root_key(adapter or _option(body, "lora_path"), salt, self._seed)


def _option(body: Json, field: str) -> str | None:
    value = body.get(field)
    if isinstance(value, list) and value:  # there may be one for each prompt of a batch
        value = value[0]
    return value[:4096] if isinstance(value, str) else None
