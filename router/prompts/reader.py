"""Makes a `Prompt` of a body, by the best means that the pool can use and time allows."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES, chain_with_media, pack_tokens, root_key
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.fleet import Fleet, ModelPools
from messages.media import MediaSpan
from messages.routing import Constraints, Prompt
from router.apis.body import DecodedBody, Table
from router.http.client import HttpClient
from router.prompts.budget import Budget, OverBudget
from router.prompts.chains import chains_of
from router.prompts.exact.reading import CAUSES, Exact, Inexact, Reading
from router.prompts.exact.token_sources import excludes_any, token_sources
from router.prompts.exact.tokens import INLINE_BYTES, ExactTokens
from router.prompts.media.tokens import MediaTokens
from router.prompts.mooncake import Mooncake
from router.prompts.rough.changing_heads import ChangingHeads
from router.prompts.rough.flatten import FlatPrompt, flatten
from router.prompts.turn_cache import Memo, TurnCache

_MOST_STATED = 2**20  # tokens
_ROOT_FIELDS = frozenset({"cache_salt", "extra_key", "lora_path"})


class Prompts:
    def __init__(self, config: Published[Config], client: HttpClient, seed: int = 0) -> None:
        self._config = config
        self._seed = seed
        self.turn_cache = TurnCache()
        self.exact = ExactTokens(config, client)
        self._media = MediaTokens(config, client, self.exact)
        self.changing_heads = ChangingHeads()
        self.shared_cache = Mooncake(client)
        # Requests that were placed by rough blocks although a feed could have used their tokens.
        self.approximated = Counter(dict.fromkeys(CAUSES, 0))

    def upkeep(self, fleet: Published[Fleet]) -> dict[str, Callable[[], Awaitable[None]]]:
        """Loops that must run for as long as prompts are read, by name. Each may be restarted."""
        return {
            "tokenizers": partial(self.exact.tokenizers.run, fleet),
            "calibration": self.exact.calibrator.run,
        }

    @property
    def ready(self) -> bool:
        return "loading" not in self.status().values()

    def status(self) -> dict[str, str]:
        """By model with a tokenizer here: "loading", "loaded" or "failed: <reason>"."""
        return self.exact.tokenizers.status() | {
            known.model: f"failed: {known.disagreement}"
            for known in self.exact.calibrator.disputed()
            if known.local is self.exact.tokenizers.get(known.model)
        }

    async def read(
        self,
        body: DecodedBody,
        pools: ModelPools,
        *,
        adapter: str | None = None,
        stated_tokens: int | None = None,
        constraints: Constraints | None = None,
        tokens: list[bytes] | None = None,  # the first prompt's, in pieces, if they are known
    ) -> Prompt:
        """Never raises: judging a body is for the engine, so an odd one is routed by load."""
        hashed = pools.indexer is not None or self._config.value.record_trace
        root = self._root(body.parsed, adapter) if hashed else None
        sources = self.exact.sources(pools)
        with self.turn_cache.memo() as memo:
            try:
                flat = await self._flatten(body, sources.framework, root, memo)
            except (TypeError, ValueError, OverflowError, RecursionError):
                guess = min(stated_tokens or 1, _MOST_STATED)
                return Prompt(tokens=guess, stated_tokens=stated_tokens)
            if flat.after_tools:
                self.changing_heads.observe(flat.after_tools, pools.name, sources.framework)
            # The store's hashes for a salt, an adapter or media differ in a way that is not known.
            is_plain = root == self._seed and flat.form != "opaque"
            settings = self._config.value.models.get(pools.name) if is_plain else None
            store, exact = settings and settings.shared_cache, None
            if root is not None and (pools.block_sizes or store) and flat.length:
                if constraints and excludes_any(constraints):
                    sources = token_sources(pools, sources.turn, constraints)
                exact = await self._exact(Reading(body, flat, sources, root, memo), tokens)
        prompt = self._sized(flat, exact.tokens if exact else b"".join(tokens or ()), stated_tokens)
        if not exact:
            return prompt
        shared_runs = await self.shared_cache.look_up(store, exact.tokens) if store else ()
        return replace(
            prompt, chains=exact.chains, feature_set=exact.feature_set, shared_runs=shared_runs
        )

    async def read_rendered(
        self, body: DecodedBody, spans: list[MediaSpan], pools: ModelPools, adapter: str | None
    ) -> Prompt:
        """`body` is a completion of token ids, among which the media lie."""
        prompt = await self.read(body, pools, adapter=adapter)
        if pools.indexer is None or not spans:
            return prompt

        def with_media() -> Prompt:
            tokens, root = pack_tokens(body.parsed["prompt"]), self._root(body.parsed, adapter)
            return replace(
                prompt,
                chains=chains_of(tokens, pools.block_sizes, root, spans),
                rough=chain_with_media(tokens, ROUGH_BLOCK_BYTES, root, spans),
                shared_runs=(),
            )

        return await self.exact.in_thread(with_media)

    def _root(self, body: Table, adapter: str | None) -> int:
        if not adapter and _ROOT_FIELDS.isdisjoint(body):
            return self._seed
        salt, extra_key = _option(body, "cache_salt"), _option(body, "extra_key")
        if extra_key:
            salt = f"{salt or ''}\0{extra_key}"
        return root_key(adapter or _option(body, "lora_path"), salt, self._seed)

    async def _flatten(
        self, body: DecodedBody, framework: str, root: int | None, memo: Memo
    ) -> FlatPrompt:
        arguments = body, framework, root, memo
        try:
            return flatten(*arguments, Budget(INLINE_BYTES))
        except OverBudget:
            return await self.exact.in_thread(flatten, *arguments, Budget(math.inf))

    async def _exact(self, reading: Reading, tokens: list[bytes] | None) -> Exact | None:
        try:
            if _option(reading.body.parsed, "extra_key"):  # no feed names it
                raise Inexact("extra_key")
            if tokens:
                return await self.exact.with_keys(reading, tokens)
            if reading.flat.form == "opaque":
                return await self._media.of(reading)
            return await self.exact.of(reading)
        except Inexact as inexact:
            self.approximated[inexact.args[0]] += 1
            return None

    def _sized(self, flat: FlatPrompt, first: bytes, stated_tokens: int | None) -> Prompt:
        """`first` holds the tokens of the first prompt, if they are known."""
        first = first or (flat.data if flat.form == "ids" else b"")
        if not first:
            tokens = math.ceil(flat.size / TOKEN_BYTES) or 1
            if stated_tokens:  # within reason, since it sets the request's place in the queue
                tokens = max(min(stated_tokens, _MOST_STATED), tokens // 4)
        elif flat.length:  # the rest of a batch is taken to be as dense as its first prompt
            tokens = len(first) // TOKEN_BYTES * flat.size // flat.length
        else:  # an empty prompt still has its special tokens
            tokens = math.ceil((len(first) + flat.size) / TOKEN_BYTES)
        head = flat.head
        if self._seed and head is not None:
            head = xxh3_64_intdigest(head.to_bytes(8), self._seed)
        return Prompt(
            tokens=tokens,
            counted=bool(first) and (flat.form == "ids" or flat.size == flat.length),
            stated_tokens=stated_tokens,
            characters=flat.characters,
            rough=flat.rough,
            tokens_per_rough_block=tokens * ROUGH_BLOCK_BYTES / max(flat.size, ROUGH_BLOCK_BYTES),
            head=head,
        )


def _option(body: Table, field: str) -> str | None:
    value = body.get(field)
    if isinstance(value, list) and value:  # there may be one for each prompt of a batch
        value = value[0]
    return value[:4096] if isinstance(value, str) else None
