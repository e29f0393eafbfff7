"""Checks one worker: its engine, load reports, prefix cache, feed and tokens."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from actors.blockkeys import TOKEN_BYTES, chain, root_key
from actors.findings import Cause, block_size_mismatch, missed_events
from actors.probe import EngineProbe, ProbeFailed
from actors.runtime.snapshots import Published
from actors.selector import reads_cache
from actors.selector.catalogue import build_policy
from actors.subscriber.feed import EngineFeed
from actors.subscriber.stream import StreamFeed
from actors.subscriber.zeromq import event_sources
from messages.config import Config, ModelSettings, WorkerSpec
from messages.findings import Finding
from messages.fleet import WorkerFacts
from router.commands.checks.apis import check_apis
from router.commands.checks.chat import check_chat
from router.commands.checks.feed import SYNC_SECS, Listener
from router.commands.checks.report import CheckReport
from router.commands.checks.tokens import Tokenizers, check_tokens
from router.commands.checks.trial import ANSWER_SECS, Trial, run_trial
from router.commands.terminal import counted
from router.engines import engine_for, engine_tokens
from router.engines.client import EngineClient
from router.engines.engine import Engine
from router.http.client import HttpClient
from router.probes import probe_for, subscribe

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_MAX_TRIED_RANKS = 16
_MAX_MODELS = 8
_BRIDGE_CAUSES = {name: Cause[f"feed_{name}"] for name in ("unauthorised", "incompatible", "tls")}


@dataclass(eq=False)
class WorkerCheck:
    _client: HttpClient
    _config: Config
    _spec: WorkerSpec
    _tokenizers: Tokenizers
    _seed: int
    _passive: bool

    def __post_init__(self) -> None:
        self.found = CheckReport(self._spec.url)
        self.facts = WorkerFacts()
        self._api = EngineClient(self._client, self._spec, self._config.health_check_timeout_secs)

    async def run(self) -> None:
        found, spec = self.found, self._spec
        probe = probe_for(self._client, Published(self._config), spec)
        try:
            told = await probe.discover()
        except ProbeFailed as failure:
            found.error("engine", Cause.unreachable(str(failure)))
            return
        self.facts = facts = replace(
            told,
            ranks=spec.ranks or told.ranks,
            kv_capacity_tokens=spec.kv_capacity_tokens or told.kv_capacity_tokens,
        )
        found.ok("engine", _describe(facts))
        await self._check_load(probe)
        local = await self._check_grpc_tokenizers() if self._is_grpc else None
        await self._check_cache()
        # Last, or its blocks would be stored before anything listens to the feed.
        chats = local and facts.tokens.generates is not False if facts.tokens else True
        if chats and self._may_infer:
            await check_chat(self._client, self._config, spec, facts, local, found)

    async def _check_cache(self) -> None:
        found, spec, facts = self.found, self._spec, self.facts
        models = [model for model in facts.models if reads_cache(self._config, model)]
        if not models:
            found.ok("feed", "Not needed: the policy does not read the cache.")
            return
        self._check_capacity(models)
        caches = self._check_caching()
        if self._config.indexer_url and spec.kv_events != "off":
            found.ok("feed", "Not read here: run this check on the router at indexer_url too.")
            if caches and self._engine.usage_flag:
                await self._try_ranks(1)
        elif spec.kv_events == "off" or not (spec.kv_events or facts.event_sources):
            self._report_no_feed()
            if caches and self._engine.usage_flag and not facts.unpinnable_ranks:
                await self._try_ranks(1)
            return
        else:
            await self._check_feed(caches)
        for model in () if self._is_grpc else models[:_MAX_MODELS]:
            local = self._tokenizers.get(model)
            agrees = await check_tokens(self._api, facts.framework, model, local, found)
            if agrees and self._may_infer:
                patient = EngineClient(self._client, spec, ANSWER_SECS)
                await check_apis(patient, facts.framework, model, local, found)

    async def _check_grpc_tokenizers(self) -> "LocalTokenizer | None":
        """Gives the one for its first model's chats."""
        from router.commands.checks.grpc import check_tokenizer

        worker, found = (self._client, self._spec, self.facts.framework), []
        parser = self.facts.tokens.reasoning_parser if self.facts.tokens else None
        for model in self.facts.models[:_MAX_MODELS]:
            settings = self._config.models.get(model, ModelSettings())
            configured = self._tokenizers.get(model)
            found.append(
                await check_tokenizer(*worker, model, settings, configured, self.found, parser)
            )
        return found[0]

    async def _check_load(self, probe: EngineProbe) -> None:
        try:
            ranks = await probe.read_load()
        except ProbeFailed as failure:
            self.found.warning("load", str(failure))
            return
        if ranks:
            running, waiting = sum(r.running for r in ranks), sum(r.waiting for r in ranks)
            self.found.ok("load", f"{running} running, {waiting} waiting.")
        elif flag := self._engine.load_flag:
            self.found.warning("load", "The engine reports no load.", flag)
        else:
            self.found.ok("load", "Not reported: only the router's own requests count.")

    def _check_capacity(self, models: list[str]) -> None:
        config = self._config
        if self.facts.kv_capacity_tokens or config.cache_wait_secs == 0 or self._role != "regular":
            return
        if any(build_policy(config, model, "regular").spares_caches for model in models):
            # No warning: it routes as well as ever, so `--strict` has no reason to fail.
            detail = "Its KV capacity is unknown. Until it is learned, no cold prompt is held."
            self.found.ok("capacity", Cause.capacity_unknown(detail))

    def _check_caching(self) -> bool:
        """False if the engine says that its prefix cache is off, and its role needs one."""
        engine = self._engine
        if self.facts.caches_prompts or (self._role == "decode" and not engine.decodes_alone):
            return True
        off = Finding("cache_off", "The prefix cache is off.", engine.cache_remedy)
        self.found.error("cache", off, engine.cache_flag)
        return False

    @property
    def _engine(self) -> Engine:
        return engine_for(self.facts.framework)

    @property
    def _is_grpc(self) -> bool:
        return self._spec.transport == "grpc"

    @property
    def _may_infer(self) -> bool:
        """A leg of a disaggregated request cannot be sent alone."""
        return not self._passive and self._role == "regular"

    @property
    def _role(self) -> str:
        return (self.facts.role or "regular") if self._spec.role == "regular" else self._spec.role

    def _report_no_feed(self) -> None:
        flag = self._engine.events_flag
        if ranks := self.facts.unpinnable_ranks:
            detail = f"The engine deals requests out to its {ranks} ranks, whatever they hold."
            self.found.warning("feed", Cause.ranks_unpinnable(detail), "--servicer-impl rust")
        elif flag and self._spec.kv_events != "off":
            detail = (
                "The engine names no publisher that can be reached, so its cache is only guessed."
            )
            self.found.warning("feed", Cause.no_publisher(detail), flag)
        else:
            self.found.ok("feed", "None: the approximate index stands in.")

    async def _try_ranks(self, ranks: int) -> list[Trial]:
        if not self._may_infer:
            return []
        run = run_trial
        if self._is_grpc:
            from router.commands.checks.grpc import run_trial as run
        try:
            trials = [
                await run(self._client, self._spec, self.facts, rank)
                for rank in range(min(ranks, _MAX_TRIED_RANKS))
            ]
        except ProbeFailed as failure:
            self.found.warning("cache", f"Not tried: {failure}")
            return []
        cached, flag = trials[0].cached_tokens, self._engine.usage_flag
        if cached is None:
            detail = "Replies carry no cached_tokens, so predictions cannot be checked."
            self.found.warning("cache", detail, flag)
        elif cached:
            self.found.ok("cache", f"A repeated prompt found {cached} tokens cached.")
        else:
            self.found.warning(
                "cache", Cause.cache_unused("A repeated prompt found nothing cached.")
            )
        return trials

    async def _check_feed(self, caches: bool) -> None:
        spec, facts, listener = self._spec, self.facts, Listener(self._seed)
        async with trio.open_nursery() as nursery:
            if (where := spec.kv_events or "").startswith(("ws://", "wss://")):
                nursery.start_soon(listener.follow_bridge, spec, self._config)
            elif self._is_grpc and not where:
                where, events = spec.url, partial(subscribe, self._client)
                stream = StreamFeed(
                    events, spec, facts, seed=self._seed, block_size=facts.block_size
                )
                nursery.start_soon(listener.follow_engine, stream, self._config)
            else:
                sources = list(facts.event_sources)
                try:
                    if where:
                        sources = event_sources(where, spec.kv_replay, facts.ranks)
                except ValueError as error:
                    self.found.error("feed", Cause.feed_misconfigured(str(error)))
                    return
                where = sources[0].endpoint
                feed = EngineFeed(sources, seed=self._seed, block_size=facts.block_size)
                nursery.start_soon(listener.follow_engine, feed, self._config)
                if not sources[0].replay_endpoint:
                    self._report_no_replay()
            await listener.catch_up(self._config.connect_timeout_secs)
            trials = await self._try_ranks(facts.ranks) if caches else []
            await self._judge_feed(listener, where, trials)
            nursery.cancel_scope.cancel()

    def _report_no_replay(self) -> None:
        detail = "There is no replay socket, so a restarted router does not learn the cache."
        if self._spec.kv_events:
            self.found.warning("feed", Cause.no_replay(detail))
        else:
            self.found.warning("feed", detail, self._engine.events_flag)

    async def _judge_feed(self, listener: Listener, where: str, trials: list[Trial]) -> None:
        found, before = self.found, len(self.found.all)
        # An engine that names a publisher has the flag already.
        flag = None if self.facts.event_sources else self._engine.events_flag
        live = listener.status.state == "live"
        missed = await self._unannounced(listener, trials) if live else None
        status = listener.status
        if failure := listener.failure:
            cause = _BRIDGE_CAUSES.get(failure.reason, Cause.feed_down)
            found.error("feed", cause(f"{where}: {failure}"))
        elif status.state == "syncing":
            found.warning("feed", f"{where} is still catching up after {SYNC_SECS:g} s.")
        elif status.state != "live" or status.detail:
            found.error(
                "feed", Cause.feed_unmatched(f"{where}: {status.detail or status.state}"), flag
            )
        elif missed is not None:
            heard = "other blocks, but not" if listener.stored[missed] else "nothing for"
            detail = f"{where} announced {heard} a new prompt on rank {missed}."
            found.error("feed", Cause.feed_unmatched(detail), flag)
        real = status.block_size or self.facts.block_size
        if mismatch := block_size_mismatch(self._spec.block_size, real):
            found.error("feed", mismatch)
        if status.malformed_events:
            found.warning("feed", f"{counted(status.malformed_events, 'event')} did not parse.")
        if status.incomplete_ranks:
            found.warning("feed", missed_events(status.incomplete_ranks[0], self._spec))
        if len(found.all) == before:
            proof = ", and announced a new prompt's blocks" if trials else ""
            found.ok("feed", f"{where} is live{proof}.")
        if live and (status.checkpoints or self.facts.checkpoints) == "presumed":
            detail = "The model is a hybrid, and this feed does not show where it can resume."
            found.ok("feed", Cause.checkpoints_presumed(detail))

    async def _unannounced(self, listener: Listener, trials: list[Trial]) -> int | None:
        """The first rank whose trial the feed does not show."""
        root = root_key(None, None, self._seed)
        for trial in trials:
            tokens, request = trial.tokens, {"model": self.facts.models[0], "prompt": trial.prompt}
            with suppress(ProbeFailed):  # then any block will do
                tokens = tokens or await engine_tokens(self._api, self.facts.framework, request)

            def announced(rank: int = trial.rank, tokens: bytes = tokens) -> bool:
                size, stored = listener.status.block_size, listener.stored[rank]
                keys = chain(tokens, size * TOKEN_BYTES, root) if size else []
                return not stored.isdisjoint(keys) if keys else bool(stored)

            if not await listener.until(announced, self._config.health_check_timeout_secs):
                return trial.rank
        return None


def _describe(facts: WorkerFacts) -> str:
    parts = [f"{facts.framework} serves {', '.join(facts.models[:_MAX_MODELS])}"]
    parts += [counted(len(facts.adapters), "adapter")] if facts.adapters else []
    parts += [f"role {facts.role}"] if facts.role else []
    parts.append(counted(facts.ranks, "rank"))
    parts += ["a hybrid model"] if facts.checkpoints else []
    parts += [f"block size {facts.block_size}"] if facts.block_size else []
    parts += [f"{facts.kv_capacity_tokens} KV tokens"] if facts.kv_capacity_tokens else []
    return "; ".join(parts) + "."
