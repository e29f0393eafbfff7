"""The tracker's loops: they read its inbox, probe and poll the engine, and watch a stall."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import structlog
import trio

from actors.load_tracker.schedule import PROBES_PER_DISCOVERY, Schedule
from actors.load_tracker.state import WorkerState, is_news
from actors.probe import Asleep, EngineProbe, ProbeFailed, WarmingUp
from actors.runtime.mailbox import Mailbox
from actors.runtime.pacing import take_turn
from actors.runtime.replies import NoAnswer, answer, ask
from actors.runtime.snapshots import Published
from messages.address import Address, Reply
from messages.cache import CacheEvents, Cleared, PingBridge
from messages.config import Config, WorkerSpec
from messages.fleet import SUBSCRIBER_STOPPED, Discovered, Fleet, Worker, WorkerFacts
from messages.inboxes import GatewayInbox, RegistryInbox, SelectorInbox, TrackerInbox
from messages.load import (
    Activity,
    FeedStatus,
    InspectActivity,
    Load,
    Rediscover,
    Republish,
    ResumeSpeed,
)
from messages.routing import Abandon, Blamed, InspectSilence

log = structlog.get_logger()

_ANSWER_SECS = 0.25  # for another actor
_REDISCOVER_SECS = 1.0
_REST_SECS = 0.02  # between two looks at what requests that went well have changed
_MOST_ASKING = 64


@dataclass(eq=False)
class LoadTracker:
    _first_seen: Worker
    _inbox: Mailbox[TrackerInbox]
    _probe_for: Callable[[WorkerSpec], EngineProbe]
    _fleet: Published[Fleet]
    _config: Published[Config]
    _selector: Address[SelectorInbox]
    _registry: Address[RegistryInbox]
    _gateway: Address[GatewayInbox]

    def __post_init__(self) -> None:
        self._state = WorkerState(self._first_seen)
        self._published: Load | None = None

    async def run(self) -> None:
        self._state = WorkerState(self._worker())
        if self._published:  # after a crash, carry on from there
            self._state.resume(self._published, self._config.value, trio.current_time())
        self._schedule = Schedule(self._state)
        self._alarm = trio.CancelScope()
        self._rediscovered_at = self._rests_until = -math.inf
        self._breaker_told = self._state.breaker.state
        self._watches_stall = False
        self._engine: EngineProbe | None = None
        self._asking: list[Reply[WorkerFacts | None] | None] = []  # for a new discovery
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._monitor, nursery)
            while True:
                routine = True
                for message in await self._inbox.batch():
                    self._handle(message)
                    routine &= isinstance(message, Activity)
                routine &= (
                    not self._state.suspect and self._state.breaker.state == self._breaker_told
                )
                if not (routine and trio.current_time() < self._rests_until):
                    self._publish(only_news=True)
                    self._watch_if_stalled(nursery)  # the monitor may be held up in a probe

    def _handle(self, message: TrackerInbox) -> None:
        match message:
            case Activity():
                worker, checks = self._state.worker, self._state.feed_checks
                if worker.spec.kv_p2p:
                    checks.introductions = worker.facts.ranks * self._peers()
                self._state.observed(message, self._config.value)
                if worker.subscriber and checks.needs_ping(worker):
                    checks.pinged_at = trio.current_time()
                    worker.subscriber.offer(PingBridge())
            case FeedStatus():
                self._state.feed_checks.feed_reported(message)
            case Blamed():
                if self._has_stand_in():  # error responses never eject a model's only worker
                    self._state.blamed(message, self._config.value)
            case Rediscover():
                if len(self._asking) < _MOST_ASKING:
                    self._asking.append(message.reply)
                elif message.reply:
                    answer(message.reply, None)
            case Republish():
                self._selector.deliver(self._published or Load(worker_id=self._state.worker.id))
            case ResumeSpeed():
                self._state.resume_speed(message.speed)
            case _:
                assert_never(message)

    async def _monitor(self, nursery: trio.Nursery) -> None:
        state, schedule = self._state, self._schedule
        await trio.sleep(schedule.first_pause(self._fleet_size()))
        spec, probe, probes = None, None, 0
        while True:
            await take_turn()
            if probe is None or spec != self._worker().spec:
                spec, probes = self._worker().spec, 0
                probe = self._engine = self._probe_for(spec)
                self._restarts = probe.restarts
            await self._catch_up()
            now, config = trio.current_time(), self._config.value
            if now >= state.breaker.reopens_at:
                state.breaker.let_through()
            self._watch_if_stalled(nursery)
            if now >= self._rediscovery_due():
                asking, self._asking, self._rediscovered_at = self._asking, [], now
                facts = await self._probe(probe, discover=True)
                for reply in filter(None, asking):
                    answer(reply, facts)
            elif now >= schedule.probe_due(config, self._fleet_size()):
                routine = state.probes.health == "ready" and self._worker().discovered is not None
                await self._probe(probe, not routine or probes % PROBES_PER_DISCOVERY == 0)
                if not probes and state.probes.health == "ready":
                    schedule.spread(self._fleet_size())
                probes += 1
            if now >= schedule.poll_due(config, self._fleet_size()):
                schedule.polled_at = math.inf
                nursery.start_soon(self._poll, probe)  # a hung poll must not delay the probes
            self._alarm = trio.CancelScope()
            self._publish()
            with self._alarm:
                await trio.sleep_forever()

    async def _catch_up(self) -> None:
        """Learn of the first tokens since a request last ended there, and whether any is open."""
        if self._state.probes.health != "pending":
            with suppress(NoAnswer):
                question = partial(InspectActivity, self._state.worker.id)
                self._handle(await ask(self._selector, question, _ANSWER_SECS))

    async def _probe(self, probe: EngineProbe, discover: bool) -> WorkerFacts | None:
        state, started, facts = self._state, trio.current_time(), None
        try:
            if not discover:
                await probe.check_health(state.progress.stalled(started))
            else:
                self._announce(facts := await probe.discover())
        except ProbeFailed as failure:
            if isinstance(failure, WarmingUp):
                self._announce(failure.facts)
            await self._failed(failure, trio.current_time() - started)
        else:
            state.probe_passed(self._config.value)
        self._schedule.probed_at = trio.current_time()
        self._notice_restart(probe)
        return facts

    def _announce(self, facts: WorkerFacts) -> None:
        if facts != self._worker().discovered:
            self._registry.deliver(Discovered(self._state.worker.id, facts))

    async def _failed(self, failure: ProbeFailed, took: float) -> None:
        state, config, url = self._state, self._config.value, self._state.worker.url
        silent_secs: float | None = math.inf
        if took >= 0.9 * config.health_check_timeout_secs:
            # A busy engine may be slow to answer a probe while its tokens still flow.
            await self._catch_up()
            with suppress(NoAnswer):
                silent_secs = await ask(self._gateway, partial(InspectSilence, url), _ANSWER_SECS)
            since_answer = trio.current_time() - state.answered_at
            silent_secs = since_answer if silent_secs is None else min(silent_secs, since_answer)
        had_abandoned = state.probes.abandons_requests
        state.probe_failed(failure, config, silent_secs or 0.0)
        if state.probes.abandons_requests and not had_abandoned:
            self._forget_cache()
            self._gateway.deliver(Abandon(url, "it stopped answering health checks"))

    async def _poll(self, probe: EngineProbe) -> None:
        state, started = self._state, trio.current_time()
        try:
            state.report = await probe.read_load()
        except ProbeFailed as failure:
            state.report = ()
            state.suspect |= isinstance(failure, Asleep)
        state.reported_at = started if state.report else None
        state.progress.reported(state.report, started)
        self._schedule.polled_at = trio.current_time()
        self._notice_restart(probe)
        self._publish()

    def _is_stalled(self) -> bool:
        state = self._state
        return state.probes.health == "ready" and state.progress.stalled(trio.current_time())

    def _watch_if_stalled(self, nursery: trio.Nursery) -> None:
        if self._engine and not self._watches_stall and self._is_stalled():
            self._watches_stall = True
            nursery.start_soon(self._watch_stall, self._engine)

    async def _watch_stall(self, probe: EngineProbe) -> None:
        """A frozen engine keeps its requests for long, in case it is only in one slow step."""
        progress, worker = self._state.progress, self._worker()
        # A server of several models may load one to answer, so none is chosen at random.
        only_model = worker.facts.models[0] if len(worker.facts.models) == 1 else None
        await self._hear_streams()
        while self._is_stalled() and probe is self._engine:
            if not (model := progress.model or only_model):
                break
            pulse = await probe.take_pulse(model)
            await self._catch_up()
            await self._hear_streams()
            progress.felt(pulse, now := trio.current_time())
            self._publish(only_news=True)
            is_overdue = progress.still_secs(now) > self._config.value.first_byte_timeout_secs
            if pulse == "stopped" and is_overdue:
                self._gateway.deliver(Abandon(worker.url, "it is frozen"))
        self._watches_stall = False

    async def _hear_streams(self) -> None:
        with suppress(NoAnswer):
            asked_at, question = trio.current_time(), partial(InspectSilence, self._worker().url)
            if (silent_secs := await ask(self._gateway, question, _ANSWER_SECS)) is not None:
                self._state.progress.moved(asked_at - silent_secs)

    def _notice_restart(self, probe: EngineProbe) -> None:
        if probe.restarts != self._restarts:
            self._restarts, self._state.feed_checks.lost_hints = probe.restarts, 0
            self._forget_cache()

    def _peers(self) -> int:
        """The other targets that each of its ranks could copy from."""
        pools = filter(None, map(self._fleet.value.models.get, self._state.worker.facts.models))
        return sum(len(each.targets) - 1 for each in pools)

    def _has_stand_in(self) -> bool:
        worker, models = self._worker(), self._fleet.value.models
        return all(
            any(target.worker.can_stand_in_for(worker) for target in models[model].targets)
            for model in worker.facts.models
            if model in models
        )

    def _forget_cache(self) -> None:
        """An engine that was down comes back empty, and without a feed nothing else says so."""
        worker = self._worker()
        for model in () if worker.subscriber else worker.facts.models:
            if (pools := self._fleet.value.models.get(model)) and pools.indexer:
                pools.indexer.events.offer(CacheEvents(worker.id, worker.incarnation, [Cleared()]))

    def _publish(self, only_news: bool = False) -> None:
        """Counts, and small changes of speed, wait for the next probe or poll."""
        state, now = self._state, trio.current_time()
        state.worker = self._worker()
        load, last = state.load(now), self._published
        self._rests_until, self._breaker_told = now + _REST_SECS, load.breaker
        if load != last and (not only_news or (last and is_news(last, load))):
            self._published = load
            self._selector.deliver(load)
            if last is None or _condition(last) != _condition(load):
                _log_condition(state.worker.url, load)
        due = self._schedule.next_due(self._config.value, self._fleet_size(), now)
        self._alarm.deadline = min(self._alarm.deadline, due, self._rediscovery_due())

    def _rediscovery_due(self) -> float:
        return self._rediscovered_at + _REDISCOVER_SECS if self._asking else math.inf

    def _worker(self) -> Worker:
        return self._fleet.value.workers.get(self._state.worker.id, self._state.worker)

    def _fleet_size(self) -> int:
        return len(self._fleet.value.workers) or 1


def _condition(load: Load) -> tuple[str, str, str | None]:
    """What is worth a line in the log. A drill, or an operator's restart of a feed, has its own."""
    degraded = load.degraded
    cause = degraded.cause if degraded and SUBSCRIBER_STOPPED not in degraded.detail else None
    return load.health, load.breaker, cause


def _log_condition(url: str, load: Load) -> None:
    if load.health != "ready" or load.breaker == "open":
        fields = {"health": load.health, "breaker": load.breaker, "error": load.last_error}
        log.warning("worker unavailable", worker=url, **fields)
    elif degraded := load.degraded:
        fields = {"cause": degraded.cause, "detail": degraded.detail, "remedy": degraded.remedy}
        log.warning("worker degraded", worker=url, **fields)
    else:
        log.info("worker ready", worker=url)
