"""Makes a `Prompt` of a body, by the best means that the pool can use and time allows."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import structlog
import trio
from xxhash import xxh3_64_intdigest

from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES, chain, root_key
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.fleet import ModelPools
from messages.routing import Constraints, Prompt
from router.engines import engine_for
from router.engines.chat_format import Json, Traits, UnknownShape
from router.engines.engine import NO_PREFILL
from router.http.client import HttpClient
from router.process.threads import in_thread
from router.prompts.calibration import Calibrator
from router.prompts.flatten import FlatPrompt, TooLarge, flatten
from router.prompts.mooncake import Mooncake, Runs
from router.prompts.remote import RemoteTokenizer
from router.prompts.shape import shape_of
from router.prompts.token_sources import TokenSources, excludes_any, token_sources
from router.prompts.tokenizers import Tokenizers
from router.prompts.turn_cache import Piece, TurnCache, chain_in_pieces

if TYPE_CHECKING:
    from router.prompts.local import LocalTokenizer

T = TypeVar("T")
Chains = dict[int, list[int]]
Exact = tuple[bytes, Chains]  # the engine's tokens, and their block keys

_INLINE_BYTES = 2**18  # well under a millisecond of hashing; more goes to a thread
_INLINE_BLOCKS = 4096
_MAX_TOKENIZED_BYTES = 16 * 2**20  # some four million tokens
_MAX_REMOTE_BYTES = 2 * 2**20  # more would stall the worker, and parsing its answer stall us
_MAX_HASHED_BYTES = 16 * 2**20
_MAX_BLOCKS = 2**20  # in one chain
_PIECE_CACHE_BYTES = 128 * 2**20
_MOST_STATED = 2**20  # tokens
_THREADS = 4
_MAX_WAITING = 256  # for a tokenizer thread; more could not be served in time
_MAX_MODELS = 1024
_WARN_EVERY_SECS = 60.0
_ROOT_FIELDS = frozenset({"cache_salt", "extra_key", "lora_path"})
_CAUSES = ("opaque", "unknown_shape", "extra_key", "too_large", "tokenize_failed")

log = structlog.get_logger()


class _Inexact(Exception):
    """The engine's tokens cannot be had. The argument is one of `_CAUSES`."""


class Prompts:
    def __init__(self, config: Published[Config], client: HttpClient, seed: int = 0) -> None:
        self._config = config
        self._seed = seed
        self._tokenizers = Tokenizers(config)
        self._remote = RemoteTokenizer(client)
        self.shared_cache = Mooncake(client)
        self._pieces = TurnCache(_PIECE_CACHE_BYTES)
        self._sources: dict[str, TokenSources] = {}
        self._calibrator = Calibrator(client)
        # Requests that were placed by rough blocks although a feed could have used their tokens.
        self.approximated = Counter(dict.fromkeys(_CAUSES, 0))
        # Apart, so that a hung tokenizer cannot hold up the fallback.
        self._tokenizing = trio.CapacityLimiter(_THREADS)
        self._hashing = trio.CapacityLimiter(2)
        self._next_warning = -math.inf

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._calibrator.run)
            await self._tokenizers.run()

    @property
    def ready(self) -> bool:
        return "loading" not in self._tokenizers.status().values()

    def status(self) -> dict[str, str]:
        """By model with a configured tokenizer: "loading", "loaded" or "failed: <reason>"."""
        return self._tokenizers.status() | {
            known.model: f"failed: {known.disagreement}"
            for known in self._calibrator.disputed()
            if known.local is self._tokenizers.get(known.model)
        }

    async def read(
        self,
        path: str,
        body: dict[str, Any],
        pools: ModelPools,
        *,
        adapter: str | None = None,
        stated_tokens: int | None = None,
        constraints: Constraints | None = None,
    ) -> Prompt:
        """Never raises: judging a body is for the engine, so an odd one is routed by load."""
        if path.endswith(NO_PREFILL):
            return Prompt(tokens=1)
        root = None if pools.indexer is None else self._root(body, adapter)
        sources = self._token_sources(pools)
        try:
            try:
                found, rough = _survey(path, body, sources.framework, root, _INLINE_BYTES)
            except TooLarge:
                found, rough = await self._in_thread(
                    _survey, path, body, sources.framework, root, math.inf
                )
        except (TypeError, ValueError, OverflowError, RecursionError):
            return Prompt(tokens=min(stated_tokens or 1, _MOST_STATED), stated_tokens=stated_tokens)

        first = len(found.data) // TOKEN_BYTES if found.form == "ids" else None
        chains: Chains = {}
        shared_runs: Runs = ()
        # The store's hashes for a salt or an adapter start otherwise, in a way that is not known.
        settings = self._config.value.models.get(pools.name) if root == self._seed else None
        store = settings and settings.shared_cache
        shape = 0
        if root is not None and (pools.block_sizes or store) and found.data:
            if constraints and excludes_any(constraints):
                sources = token_sources(pools, sources.turn, constraints)
            try:
                if _option(body, "extra_key"):  # it separates caches, but no feed names it
                    raise _Inexact("extra_key")
                packed, chains = await self._exact(found, body, sources, root)
            except _Inexact as inexact:
                self.approximated[inexact.args[0]] += 1
            else:
                first = len(packed) // TOKEN_BYTES
                if found.form != "ids":
                    shape = await self._soon(found, shape_of, found.form, body)
                if store:
                    shared_runs = await self.shared_cache.look_up(store, packed)
        counted = first is not None and (found.form == "ids" or found.size == len(found.data))
        if first is None:
            tokens = math.ceil(found.size / TOKEN_BYTES) or 1
            if stated_tokens:  # within reason, since it sets the request's place in the queue
                tokens = max(min(stated_tokens, _MOST_STATED), tokens // 4)
        else:  # the rest of a batch is taken to be as dense as its first prompt
            tokens = first * found.size // len(found.data)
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
            rough=rough,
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

    async def _exact(
        self, found: FlatPrompt, body: Json, sources: TokenSources, root: int
    ) -> Exact:
        if found.form == "opaque":
            raise _Inexact("opaque")
        if len(found.data) > _MAX_TOKENIZED_BYTES:
            raise _Inexact("too_large")
        if found.form == "ids":
            return await self._chains(found.data, sources.pools, root)
        deadline = trio.current_time() + self._config.value.tokenize_timeout_secs
        model = sources.pools.name
        local = self._tokenizers.get(model)
        known = self._calibrator.get(model, sources.framework, local)
        if local or found.form in ("messages", "responses"):
            # A client that pins an odd worker must not make it speak for the rest.
            usual = self._token_sources(sources.pools)
            samplers = usual if usual.framework == sources.framework else sources
            self._calibrator.refresh(known, samplers.workers)
        try:
            if local and not known.disagreement and (found.form == "text" or local.has_template):
                return await self._locally(local, found, body, sources, root, deadline)
            if len(found.data) > _MAX_REMOTE_BYTES:
                raise _Inexact("too_large")
            request = await self._soon(found, _remote_request, found, body, sources, known.traits)
            if tokens := await self._remote.tokenize(
                sources.workers, sources.turn, request, deadline
            ):
                return await self._chains(tokens, sources.pools, root)
        except _Inexact:
            raise
        except UnknownShape:
            raise _Inexact("unknown_shape") from None
        except Exception as error:  # a template can raise anything
            if trio.current_time() >= self._next_warning:
                self._next_warning = trio.current_time() + _WARN_EVERY_SECS
                # Only the type: the message may quote the prompt.
                log.warning("routed by text", model=model, cause=type(error).__name__)
        raise _Inexact("tokenize_failed")

    async def _locally(
        self,
        local: "LocalTokenizer",
        found: FlatPrompt,
        body: Json,
        sources: TokenSources,
        root: int,
        deadline: float,
    ) -> Exact:
        if self._tokenizing.statistics().tasks_waiting >= _MAX_WAITING:
            raise trio.TooSlowError
        with trio.fail_at(deadline):
            exact, pieces = await in_thread(
                self._tokenize,
                *(local, found, body, sources, root),
                abandon_on_cancel=True,
                limiter=self._tokenizing,
            )
        self._pieces.keep(pieces)
        return exact

    def _tokenize(
        self,
        local: "LocalTokenizer",
        found: FlatPrompt,
        body: Json,
        sources: TokenSources,
        root: int,
    ) -> tuple[Exact, list[Piece]]:
        pieces: list[Piece] = []
        if found.form == "text":
            tokens = local.encode(found.text, body.get("add_special_tokens") is not False)
        else:
            template = local.template_for(body)
            chat = engine_for(sources.framework).chat_format.restate(
                found.form, body, template.traits
            )
            text, appended = template.render(chat, sources.framework)
            if chat.get("add_special_tokens"):
                tokens = local.encode(text, add_special_tokens=True)
            else:
                pieces = local.encode_pieces(text, self._pieces.known, root)
                tokens = b"".join(packed for _, packed in pieces)
            if appended:
                tokens += local.encode(appended, add_special_tokens=False)
        if not tokens:
            raise _Inexact("tokenize_failed")
        keys_of = partial(chain_in_pieces, known=self._pieces.known, pieces=pieces)
        return _chained(tokens, sources.pools, root, keys_of), pieces

    async def _chains(self, tokens: bytes, pools: ModelPools, root: int) -> Exact:
        if len(tokens) <= _INLINE_BLOCKS * TOKEN_BYTES * min(pools.block_sizes, default=math.inf):
            return _chained(tokens, pools, root)
        return await self._in_thread(_chained, tokens, pools, root)

    async def _soon(self, found: FlatPrompt, work: Callable[..., T], *args: object) -> T:
        if len(found.data) <= _INLINE_BYTES:
            return work(*args)
        return await self._in_thread(work, *args)

    async def _in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await in_thread(work, *args, abandon_on_cancel=True, limiter=self._hashing)

    def _token_sources(self, pools: ModelPools) -> TokenSources:
        known = self._sources.get(pools.name)
        if known is None or known.pools is not pools:
            if len(self._sources) >= _MAX_MODELS:
                self._sources.clear()
            turn = known.turn if known else count()
            known = self._sources[pools.name] = token_sources(pools, turn, None)
        return known


def _survey(
    path: str, body: Json, framework: str, root: int | None, budget: float
) -> tuple[FlatPrompt, list[int]]:
    found = flatten(path, body, budget, engine_for(framework).kept_of_billing)
    if root is None:
        return found, []
    return found, chain(found.data[:_MAX_HASHED_BYTES], ROUGH_BLOCK_BYTES, root)


def _chained(
    tokens: bytes,
    pools: ModelPools,
    root: int,
    keys_of: Callable[[bytes, int, int], list[int]] = chain,
) -> Exact:
    chains = {
        size: keys_of(tokens[: _MAX_BLOCKS * size * TOKEN_BYTES], size * TOKEN_BYTES, root)
        for size in pools.block_sizes
    }
    return tokens, chains


def _remote_request(found: FlatPrompt, body: Json, sources: TokenSources, traits: Traits) -> Json:
    if found.form == "text":
        special = body.get("add_special_tokens") is not False
        return {"model": sources.pools.name, "prompt": found.text, "add_special_tokens": special}
    chat_format = engine_for(sources.framework).chat_format
    chat = chat_format.restate(found.form, body, traits)
    return {"model": sources.pools.name, **chat_format.tokenize_request(chat)}


def _option(body: Json, field: str) -> str | None:
    value = body.get(field)
    if isinstance(value, list) and value:  # SGLang takes one for each prompt of a batch
        value = value[0]
    return value[:4096] if isinstance(value, str) else None
