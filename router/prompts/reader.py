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
from router.prompts.exact.tokens import ExactTokens
from router.prompts.media.tokens import MediaTokens
from router.prompts.mooncake import Mooncake
from router.prompts.rough.changing_heads import ChangingHeads
from router.prompts.rough.flatten import flatten
from router.prompts.rough.flattener import FlatPrompt
from router.prompts.turn_cache import Memo, TurnCache

_LONG_BYTES = 16384
_QUICK_BYTES = 2**20  # flattened in about the time that decoding them took; more go to a thread
_MOST_STATED = 2**20  # tokens
_MOST_TOKENS = 2**26  # a long query with many documents could claim any number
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
        # Under any policy, the keys of a long prompt show what hits its traffic allows.
        hashed = pools.indexer or len(body.raw) >= _LONG_BYTES or self._config.value.record_trace
        root = self._root(body.parsed, adapter) if hashed else None
        sources = self.exact.sources(pools)
        with self.turn_cache.memo() as memo:
            try:
                flat = await self._flatten(body, sources.framework, root, memo)
            except (TypeError, ValueError, OverflowError, RecursionError):
                size = len(body.raw)
                guess = _estimate(size, stated_tokens)
                return Prompt(tokens=guess, stated_tokens=stated_tokens, characters=size)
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
        first = exact.tokens if exact else b"".join(tokens or ())
        if first and body.endpoint.turns_field and flat.form != "ids":
            flat.aside = 0  # its template has shown what it takes from the other fields
        prompt = self._sized(flat, first, stated_tokens)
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
            return flatten(*arguments, Budget(_QUICK_BYTES))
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
        keyless, known = flat.beyond + flat.aside, len(first) // TOKEN_BYTES
        if first:
            tokens = known + math.ceil(keyless / TOKEN_BYTES)
        else:
            tokens = _estimate(flat.length + keyless, stated_tokens)
        if first and flat.length >= ROUGH_BLOCK_BYTES:
            per_block = known * ROUGH_BLOCK_BYTES / flat.length
        else:
            per_block = tokens * ROUGH_BLOCK_BYTES / max(flat.length + keyless, ROUGH_BLOCK_BYTES)
        longest = max(known, math.ceil((flat.longest + flat.aside) / TOKEN_BYTES))
        only_ids = flat.form == "ids" and not flat.aside
        head = flat.head
        if self._seed and head is not None:
            head = xxh3_64_intdigest(head.to_bytes(8), self._seed)
        return Prompt(
            tokens=min(tokens, _MOST_TOKENS),
            counted=only_ids or bool(first and not keyless),
            stated_tokens=stated_tokens,
            characters=0 if only_ids else flat.characters + flat.aside,
            longest=longest if flat.longest else None,
            rough=flat.rough,
            tokens_per_rough_block=per_block,
            head=head,
        )


def _estimate(size: int, stated_tokens: int | None) -> int:
    """A client's figure sets its place in the queue, so it is believed only within reason."""
    tokens = math.ceil(size / TOKEN_BYTES) or 1
    if stated_tokens and 2 * stated_tokens >= tokens:
        return min(stated_tokens, max(tokens, _MOST_STATED))
    return tokens


def _option(body: Table, field: str) -> str | None:
    value = body.get(field)
    if isinstance(value, list) and value:  # there may be one for each prompt of a batch
        value = value[0]
    return value[:4096] if isinstance(value, str) else None
