"""The load tracker's view of one worker: which engine it is, and what that engine tells."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import trio
from msgspec.structs import replace

from actors.blockkeys import pack_tokens
from actors.probe import Asleep, NotAsked, ProbeFailed, Pulse
from actors.runtime.pacing import take_turn
from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from messages.fleet import ANONYMOUS, WorkerFacts
from messages.load import RankLoad
from router.engines.catalogue import ENGINES, engine_for, with_engine_facts
from router.engines.client import EngineClient
from router.engines.engine import Engine
from router.engines.model_cards import context_tokens, read_cards
from router.engines.pulse import TRIAL_SECS, ask_its_core, pulse_of, pulse_of_check, signs_of_work
from router.http.client import HttpClient

# Details change only with a restart, and this catches one that no probe noticed.
_DETAILS_TTL_SECS = 600.0


async def engine_tokens(client: EngineClient, framework: str, request: dict[str, Any]) -> bytes:
    """Packed, from the worker's /tokenize."""
    tokens = await engine_for(framework).tokenize(client, request)
    try:
        return pack_tokens(tokens)
    except (TypeError, OverflowError):
        raise ProbeFailed("/tokenize answered with something other than token ids") from None


class HttpProbe:
    """Implements `actors.probe.EngineProbe`."""

    def __init__(self, client: HttpClient, config: Published[Config], spec: WorkerSpec) -> None:
        self._client = client
        self._config = config
        self._spec = spec
        self._asking = EngineClient(client, spec, config.value.health_check_timeout_secs)
        self._framework = spec.framework or ANONYMOUS
        self._cards: list[dict[str, Any]] = []
        self._details: WorkerFacts | None = None
        self._details_expire = -math.inf
        self._described_after = 0  # so many restarts

    @property
    def restarts(self) -> int:
        return self._asking.history.restarts

    async def discover(self) -> WorkerFacts:
        self._begin()
        if trio.current_time() >= self._details_expire:
            self._asking.not_offered.clear()
        with self._forgetting_on_failure():
            await self._list_models()
            await take_turn()  # at the start, a whole fleet is discovered together
            await self.check_health()
            await take_turn()
            with suppress(ProbeFailed):
                await self._begin().identify(self._asking)
            if self._described_after != self.restarts:
                self._described_after = self.restarts
                self._forget()
            await take_turn()
            details = await self._describe()
        cards = self._cards
        adapters = {card["id"]: card["parent"] for card in cards if "parent" in card}
        models = tuple(card["id"] for card in cards if "parent" not in card)
        return replace(
            with_engine_facts(details, self._framework),
            models=self._spec.models or models,
            adapters=adapters,
            aliases={
                alias: card["id"]
                for card in cards
                for alias in card.get("aliases", ())
                if alias != card["id"]
            },
            context_tokens=context_tokens(cards) or details.context_tokens,
            model_cards=tuple(cards),
            process=self._asking.history.process,
        )

    async def check_health(self, stalled: bool = False) -> None:
        with self._forgetting_on_failure():
            await self._begin().check_health(self._asking, stalled)

    async def read_load(self) -> tuple[RankLoad, ...]:
        return await self._begin().read_load(self._asking)

    async def take_pulse(self, model: str) -> Pulse:
        if engine_for(self._framework).health_generates:
            return await pulse_of_check(partial(self.check_health, True))
        patient = EngineClient(self._client, self._spec, 2 * TRIAL_SECS)
        trial = partial(ask_its_core, patient, self._framework, model)
        return await pulse_of(trial, partial(signs_of_work, self._asking))

    def _begin(self) -> Engine:
        self._asking.timeout = self._config.value.health_check_timeout_secs
        return engine_for(self._framework)

    @contextmanager
    def _forgetting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except ProbeFailed as failure:
            if not isinstance(failure, Asleep | NotAsked):
                self._forget()
            raise

    def _forget(self) -> None:
        """Whatever answers next may be another engine, or the same with other flags."""
        self._asking.not_offered.clear()
        self._details_expire = -math.inf

    async def _list_models(self) -> None:
        try:
            cards = read_cards(await self._asking.get_json("/v1/models"))
        except ProbeFailed as failure:
            if self._spec.models and not isinstance(failure, NotAsked):
                return
            raise
        if not self._spec.models and all("parent" in card for card in cards):
            raise ProbeFailed("/v1/models lists no model; set the worker's `models`")
        self._cards = cards
        owners = (card["owned_by"] for card in cards if card["owned_by"] in ENGINES)
        framework = self._spec.framework or next(owners, ANONYMOUS)
        if framework != self._framework:
            self._framework, self._details = framework, None
            self._forget()

    async def _describe(self) -> WorkerFacts:
        if self._details is None or trio.current_time() >= self._details_expire:
            engine = self._begin()
            try:
                self._details = await engine.describe(self._asking)
                self._details_expire = trio.current_time() + _DETAILS_TTL_SECS
            except ProbeFailed as failure:
                # Broken metrics do not stop a worker from serving. The next call asks again.
                if engine.details_required or isinstance(failure, NotAsked):
                    raise
        return self._details or WorkerFacts()
