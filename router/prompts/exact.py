"""The tokens that an engine will make of a prompt, from a local tokenizer or from a worker."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, TypeVar

import structlog
import trio

from actors.blockkeys import TOKEN_BYTES, chain
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.fleet import ModelPools
from router.engines import engine_for
from router.engines.chat_format import Json, Traits, UnknownShape
from router.http.client import HttpClient
from router.process.threads import in_thread
from router.prompts.calibration import Calibrator
from router.prompts.cooldowns import Cooldowns
from router.prompts.flatten import FlatPrompt
from router.prompts.remote import RemoteTokenizer
from router.prompts.token_sources import TokenSources, token_sources
from router.prompts.tokenizers import Tokenizers
from router.prompts.turn_cache import Piece, TurnCache, chain_in_pieces

if TYPE_CHECKING:
    from router.prompts.local import LocalTokenizer

T = TypeVar("T")
Chains = dict[int, list[int]]
Exact = tuple[bytes, Chains]  # the engine's tokens, and their block keys

INLINE_BYTES = 2**18  # well under a millisecond of hashing; more goes to a thread
_INLINE_BLOCKS = 4096
_MAX_TOKENIZED_BYTES = 16 * 2**20  # some four million tokens
_MAX_REMOTE_BYTES = 2 * 2**20  # more would stall the worker, and parsing its answer stall us
_MAX_BLOCKS = 2**20  # in one chain
_PIECE_CACHE_BYTES = 128 * 2**20
_THREADS = 4
_MAX_WAITING = 256  # for a tokenizer thread; more could not be served in time
_MAX_MODELS = 1024
_WARN_EVERY_SECS = 60.0
CAUSES = ("opaque", "unknown_shape", "extra_key", "too_large", "tokenize_failed")

log = structlog.get_logger()


class Inexact(Exception):
    """The engine's tokens cannot be had. The argument is one of `CAUSES`."""


class ExactTokens:
    def __init__(self, config: Published[Config], client: HttpClient) -> None:
        self._config = config
        self._tokenizers = Tokenizers(config)
        self._remote = RemoteTokenizer(client)
        self._pieces = TurnCache(_PIECE_CACHE_BYTES)
        self._sources: dict[str, TokenSources] = {}
        self._calibrator = Calibrator(client)
        # Apart, so that a hung tokenizer cannot hold up the fallback.
        self._tokenizing = trio.CapacityLimiter(_THREADS)
        self._hashing = trio.CapacityLimiter(2)
        self._warned = Cooldowns(_WARN_EVERY_SECS)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._calibrator.run)
            await self._tokenizers.run()

    def status(self) -> dict[str, str]:
        """By model with a configured tokenizer: "loading", "loaded" or "failed: <reason>"."""
        return self._tokenizers.status() | {
            known.model: f"failed: {known.disagreement}"
            for known in self._calibrator.disputed()
            if known.local is self._tokenizers.get(known.model)
        }

    async def of(self, found: FlatPrompt, body: Json, sources: TokenSources, root: int) -> Exact:
        if found.form == "opaque":
            raise Inexact("opaque")
        if len(found.data) > _MAX_TOKENIZED_BYTES:
            raise Inexact("too_large")
        if found.form == "ids":
            return await self._chains(found.data, sources.pools, root)
        deadline = trio.current_time() + self._config.value.tokenize_timeout_secs
        model = sources.pools.name
        local = self._tokenizers.get(model)
        known = self._calibrator.get(model, sources.framework, local)
        if local or found.form in ("messages", "responses"):
            # A client that pins an odd worker must not make it speak for the rest.
            usual = self.sources(sources.pools)
            samplers = usual if usual.framework == sources.framework else sources
            self._calibrator.refresh(known, samplers.workers)
        try:
            if local and not known.disagreement and (found.form == "text" or local.has_template):
                return await self._locally(local, found, body, sources, root, deadline)
            if len(found.data) > _MAX_REMOTE_BYTES:
                raise Inexact("too_large")
            request = await self.soon(found, _remote_request, found, body, sources, known.traits)
            if tokens := await self._remote.tokenize(
                sources.workers, sources.turn, request, deadline
            ):
                return await self._chains(tokens, sources.pools, root)
        except Inexact:
            raise
        except UnknownShape:
            raise Inexact("unknown_shape") from None
        except Exception as error:  # a template can raise anything
            if self._warned.once(model):
                # Only the type: the message may quote the prompt.
                log.warning("routed by text", model=model, cause=type(error).__name__)
        raise Inexact("tokenize_failed")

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
            raise Inexact("tokenize_failed")
        keys_of = partial(chain_in_pieces, known=self._pieces.known, pieces=pieces)
        return _chained(tokens, sources.pools, root, keys_of), pieces

    async def _chains(self, tokens: bytes, pools: ModelPools, root: int) -> Exact:
        if len(tokens) <= _INLINE_BLOCKS * TOKEN_BYTES * min(pools.block_sizes, default=math.inf):
            return _chained(tokens, pools, root)
        return await self.in_thread(_chained, tokens, pools, root)

    async def soon(self, found: FlatPrompt, work: Callable[..., T], *args: object) -> T:
        if len(found.data) <= INLINE_BYTES:
            return work(*args)
        return await self.in_thread(work, *args)

    async def in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await in_thread(work, *args, abandon_on_cancel=True, limiter=self._hashing)

    def sources(self, pools: ModelPools) -> TokenSources:
        known = self._sources.get(pools.name)
        if known is None or known.pools is not pools:
            if len(self._sources) >= _MAX_MODELS:
                self._sources.clear()
            turn = known.turn if known else count()
            known = self._sources[pools.name] = token_sources(pools, turn, None)
        return known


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
