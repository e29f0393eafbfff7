"""The load tracker's view of a gRPC worker."""

import math
import secrets
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from actors.blockkeys import pack_tokens
from actors.probe import NotReady, ProbeFailed, Pulse, WarmingUp
from actors.runtime.pacing import take_turn
from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from messages.fleet import EventSource, WorkerFacts
from messages.load import RankLoad
from router.engines.catalogue import with_engine_facts
from router.engines.client import NotOffered
from router.engines.pulse import TRIAL_SECS, pulse_of, pulse_of_check
from router.grpc.services import NOT_SERVING, SERVICES, STANDARD_HEALTH, service_for
from router.grpc.services.sampling import Generation
from router.grpc.services.tokenizer_files import checksum, fetch_archive
from router.http.client import HttpClient

if TYPE_CHECKING:
    from router.grpc.services.questions import GrpcClient

_FACTS_TTL_SECS = 600.0
_GENERATING_CHECK_SECS = 25.0
_NOT_SERVING = "it is not serving: it is warming up or shutting down"


class GrpcProbe:
    """Implements `actors.probe.EngineProbe`."""

    def __init__(self, client: HttpClient, config: Published[Config], spec: WorkerSpec) -> None:
        self._client = client
        self._config = config
        self._spec = spec
        self._framework = spec.framework or list(SERVICES)[-1]
        self._asking: GrpcClient | None = None
        self._not_offered: set[str] = set()
        self._identity: tuple[str, bytes, int] | None = None  # of what `_facts` describe
        self._facts = WorkerFacts()
        self._facts_expire = -math.inf
        self._tokenizer = ""  # its checksum, which only a new process changes
        self._shows_work = False  # with its statistics off, vLLM reports only zeros

    @property
    def restarts(self) -> int:
        return self._asking.history.restarts if self._asking else 0

    async def discover(self) -> WorkerFacts:
        model_info = await self._identify()
        await take_turn()
        serves = await self._serves(stalled=False)
        if self._facts_expire == -math.inf or not self._tokenizer:
            self._tokenizer = await self._tokenizer_checksum()
        if trio.current_time() >= self._facts_expire:
            self._not_offered.clear()
            self._facts = await self._describe(model_info)
            self._facts_expire = trio.current_time() + _FACTS_TTL_SECS
        assert self._facts.tokens
        facts = replace(self._facts, tokens=replace(self._facts.tokens, tokenizer=self._tokenizer))
        if not serves:
            raise WarmingUp(_NOT_SERVING, facts)
        return facts

    async def check_health(self, stalled: bool = False) -> None:
        if not await self._serves(stalled):
            raise NotReady(_NOT_SERVING)

    async def _serves(self, stalled: bool) -> bool:
        try:
            return await self._ask_health(stalled)
        except ProbeFailed:
            self._facts_expire = -math.inf  # whatever answers next may have other flags
            raise

    async def read_load(self) -> tuple[RankLoad, ...]:
        service, facts = service_for(self._framework), self._facts
        with self._begin().failing_as("GetLoads"):
            reply = await self._if_offered(service.method("GetLoads"))
            report = service.loads(reply, facts.first_rank)
        self._shows_work |= any(rank.kv_usage for rank in report)
        return (_as_one(report),) if report and facts.unpinnable_ranks else report

    async def take_pulse(self, model: str) -> Pulse:
        if service_for(self._framework).health_generates:
            return await pulse_of_check(partial(self.check_health, True))
        return await pulse_of(self._ask_its_core, self._signs_of_work)

    async def _signs_of_work(self) -> list[float]:
        report = await self.read_load()
        return [rank.kv_usage for rank in report if self._shows_work]

    async def _ask_its_core(self) -> None:
        from router.grpc.services.questions import GrpcClient

        service, id = service_for(self._framework), secrets.token_hex(8)
        if self._facts.tokens and self._facts.tokens.generates is False:
            method, rest = "Embed", service.embed(id, None)
        else:
            one_token = Generation({"max_tokens": 1}, 1, None, None, False, None)
            method, rest = "Generate", service.generate(id, one_token, {}, 0)
        with closing(GrpcClient(self._client, self._spec, 2 * TRIAL_SECS)) as patient:
            await patient.ask(service.method(method), service.prompt(pack_tokens([1])) + rest)

    def _begin(self) -> "GrpcClient":
        timeout = self._config.value.health_check_timeout_secs
        if self._asking is None:
            service_for(self._framework)  # says so if the extra is missing
            from router.grpc.services.questions import GrpcClient

            self._asking = GrpcClient(self._client, self._spec, timeout)
        self._asking.timeout = timeout
        return self._asking

    async def _identify(self) -> bytes:
        """Find the service that it offers, and return its GetModelInfo."""
        asking, reply, framework = self._begin(), b"", self._framework
        for framework in [self._spec.framework] if self._spec.framework else SERVICES:
            with suppress(NotOffered):
                reply = await asking.ask(service_for(framework).method("GetModelInfo"))
                break
        if (framework, reply, self.restarts) != self._identity:
            self._identity = (framework, reply, self.restarts)
            self._framework, self._facts_expire = framework, -math.inf
            self._not_offered.clear()
        return reply

    async def _ask_health(self, stalled: bool) -> bool:
        asking, service = self._begin(), service_for(self._framework)
        standard = await self._if_offered(STANDARD_HEALTH)
        if service.health_generates and standard and not (stalled or asking.history.stuck):
            complaint = None
        else:
            if service.health_generates:
                asking.history.stuck = True  # until it has passed
                asking.timeout = max(asking.timeout, _GENERATING_CHECK_SECS)
            with asking.failing_as("HealthCheck"):
                complaint = service.complaint(await asking.ask(service.method("HealthCheck")))
        if complaint:
            raise ProbeFailed(f"HealthCheck: {complaint}")
        asking.history.stuck = False
        return standard != NOT_SERVING

    async def _tokenizer_checksum(self) -> str:
        try:
            return checksum(await fetch_archive(self._client, self._spec, self._framework))
        except ProbeFailed:  # it can still serve with a configured tokenizer
            return ""

    async def _describe(self, model_info: bytes) -> WorkerFacts:
        from router.grpc.services.events import offers_events

        asking, spec, service = self._begin(), self._spec, service_for(self._framework)
        server_info = await self._if_offered(service.method("GetServerInfo"))
        loads = b""
        with suppress(ProbeFailed):  # broken load reports do not stop it from serving
            loads = await self._if_offered(service.method("GetLoads"))
        with asking.failing_as("GetModelInfo, GetServerInfo or GetLoads"):
            facts = service.facts(model_info, server_info, loads)
        facts = await service.with_own_ranks(facts, loads, asking.ask)
        if not (models := spec.models or facts.models):
            raise ProbeFailed("GetModelInfo names no model; set the worker's `models`")
        card = {"object": "model", "owned_by": self._framework}
        context = {"max_model_len": facts.context_tokens} if facts.context_tokens else {}
        # No feed can tell what a request will find on a rank that the engine has yet to choose.
        wants_events = not (spec.kv_events or facts.unpinnable_ranks)
        has_events = wants_events and await offers_events(asking, service)
        return replace(
            with_engine_facts(facts, self._framework),
            models=models,
            model_cards=tuple({"id": model, **card, **context} for model in models),
            event_sources=(EventSource(0, spec.url),) if has_events else (),
        )

    async def _if_offered(self, method: str) -> bytes:
        if method not in self._not_offered:
            try:
                return await self._begin().ask(method)
            except NotOffered:
                self._not_offered.add(method)
        return b""


def _as_one(ranks: tuple[RankLoad, ...]) -> RankLoad:
    return RankLoad(
        running=sum(rank.running for rank in ranks),
        waiting=sum(rank.waiting for rank in ranks),
        waiting_tokens=sum(rank.waiting_tokens for rank in ranks),
        kv_usage=sum(rank.kv_usage for rank in ranks) / len(ranks),
        tokens_per_second=sum(rank.tokens_per_second for rank in ranks),
    )
