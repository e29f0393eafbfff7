"""A worker's load tracker: follows its bookings, probes it, and publishes its condition."""

import math
from collections.abc import Callable
from typing import Any

import structlog
import trio

from actors.load_tracker.state import WorkerState
from actors.mailbox import Mailbox, Published, answer
from actors.probe import Asleep, EngineProbe, ProbeFailed
from messages.address import Address, Reply
from messages.cache import CacheEvents, Cleared
from messages.config import Config, WorkerSpec
from messages.fleet import (
    SUBSCRIBER_STOPPED,
    Discovered,
    Fleet,
    RegistryMessage,
    Worker,
    WorkerFacts,
)
from messages.load import Ledger, Load, Rediscover, SendLedger, TrackerMessage
from messages.routing import Blamed

log = structlog.get_logger()

# For the whole fleet: intervals stretch so that thousands of workers cost little CPU.
_PROBES_A_SECOND = 60
_FIRST_PROBES_A_SECOND = 500
_PROBES_PER_DISCOVERY = 6
_RECHECK_SECS = 0.25  # after a failure; it doubles up to the usual interval
_REDISCOVER_SECS = 1.0
_MOST_ASKING = 64


class LoadTracker:
    def __init__(
        self,
        worker_id: int,
        inbox: Mailbox[TrackerMessage],
        probe_for: Callable[[WorkerSpec], EngineProbe],
        fleet: Published[Fleet],
        config: Published[Config],
        selector: Address[Any],
        registry: Address[RegistryMessage],
    ) -> None:
        self._worker_id = worker_id
        self._inbox = inbox
        self._probe_for = probe_for
        self._fleet = fleet
        self._config = config
        self._selector = selector
        self._registry = registry
        self._restarted = False

    async def run(self) -> None:
        worker = self._fleet.value.workers.get(self._worker_id)
        if worker is None:
            await trio.sleep_forever()  # removed already; the order to stop is on its way
        self._state = WorkerState(worker)
        self._published: Load | None = None
        self._alarm = trio.CancelScope()
        self._probed_at = self._polled_at = self._rediscovered_at = -math.inf
        self._asking: list[Reply[WorkerFacts | None] | None] = []  # for a new discovery
        # After a crash, publish nothing until the selector has said how things stood.
        self._recovering, self._restarted = self._restarted, True
        if self._recovering:
            self._selector.deliver(SendLedger(self._worker_id))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._monitor, nursery)
            await self._follow_bookings()

    async def _follow_bookings(self) -> None:
        state, dropped, restarted = self._state, self._inbox.dropped, self._recovering
        while True:
            for message in await self._inbox.batch():
                if isinstance(message, Rediscover):
                    self._rediscover(message)
                    continue
                if isinstance(message, SendLedger):
                    self._selector.deliver(state.ledger(self._published))
                    continue
                if isinstance(message, Blamed) and not self._has_stand_in():
                    continue  # error responses alone never eject a model's last worker
                if restarted and isinstance(message, Ledger):
                    restarted = self._recovering = False
                    if message.load:
                        state.resume(message.load, self._config.value, trio.current_time())
                state.apply(message, self._config.value)
            if dropped != self._inbox.dropped:
                dropped = self._inbox.dropped
                self._selector.deliver(SendLedger(self._worker_id))
            if state.changed:
                self._publish()
            self._wake_when_due()

    def _wake_when_due(self) -> None:
        if (due := self._next_due()) < self._alarm.deadline:
            self._alarm.deadline = due

    def _rediscover(self, message: Rediscover) -> None:
        if len(self._asking) < _MOST_ASKING:
            self._asking.append(message.reply)
        elif message.reply:
            answer(message.reply, None)

    async def _monitor(self, nursery: trio.Nursery) -> None:
        state = self._state
        await trio.sleep(self._worker_id % self._fleet_size() / _FIRST_PROBES_A_SECOND)
        spec, probe, probes = None, None, 0
        while True:
            state.worker = self._worker()
            if probe is None or spec != state.worker.spec:
                spec, probe, probes = state.worker.spec, self._probe_for(state.worker.spec), 0
                self._restarts = probe.restarts
            now = trio.current_time()
            if now >= state.breaker.reopens_at:
                state.breaker.let_through()
            if now >= self._rediscovery_due():
                asking, self._asking, self._rediscovered_at = self._asking, [], now
                facts = await self._probe(probe, discover=True)
                for reply in filter(None, asking):
                    answer(reply, facts)
            elif now >= self._probe_due():
                routine = state.probes.health == "ready" and state.worker.discovered is not None
                await self._probe(probe, not routine or probes % _PROBES_PER_DISCOVERY == 0)
                if not probes and state.probes.health == "ready":  # spread the later rounds evenly
                    self._probed_at -= self._worker_id % self._fleet_size() / _PROBES_A_SECOND
                probes += 1
                state.expire(now - 2 * self._config.value.request_timeout_secs)
            if now >= self._poll_due():
                self._polled_at = math.inf
                nursery.start_soon(self._poll, probe)  # a hung poll must not delay the probes
            self._publish()
            with trio.CancelScope(deadline=self._next_due()) as self._alarm:
                await trio.sleep_forever()

    async def _probe(self, probe: EngineProbe, discover: bool) -> WorkerFacts | None:
        state, started, facts = self._state, trio.current_time(), None
        was_hopeless = state.probes.hopeless
        try:
            if not discover:
                await probe.check_health(state.stalled(started))
            elif (facts := await probe.discover()) != state.worker.discovered:
                self._registry.deliver(Discovered(self._worker_id, facts))
        except ProbeFailed as failure:
            self._probed(failure, started)
        else:
            self._probed(None, started)
        self._notice_restart(probe)
        if state.probes.hopeless and not was_hopeless:
            self._forget_cache()
            if self._has_stand_in():
                probe.abandon()
        return facts

    def _probed(self, failure: ProbeFailed | None, started: float) -> None:
        self._probed_at = now = trio.current_time()
        self._state.probed(failure, now - started, self._config.value, now)
        self._recovering = False

    def _notice_restart(self, probe: EngineProbe) -> None:
        if probe.restarts != self._restarts:
            self._restarts = probe.restarts
            self._forget_cache()

    def _has_stand_in(self) -> bool:
        """Without one, a request is better off waiting for an engine that may only be slow.

        A retry keeps to its framework, so a worker of another cannot stand in.
        """
        worker, models = self._worker(), self._fleet.value.models
        return all(
            any(
                other.id != worker.id
                and (other.role, other.facts.framework) == (worker.role, worker.facts.framework)
                and not other.draining
                for other in (target.worker for target in models[model].targets)
            )
            for model in worker.facts.models
            if model in models
        )

    def _forget_cache(self) -> None:
        """An engine that was down comes back empty, and without a feed nothing else says so."""
        worker = self._worker()
        for model in () if worker.subscriber else worker.facts.models:
            if (pools := self._fleet.value.models.get(model)) and pools.indexer:
                pools.indexer.events.offer(CacheEvents(worker.id, worker.incarnation, [Cleared()]))

    async def _poll(self, probe: EngineProbe) -> None:
        state, started = self._state, trio.current_time()
        try:
            state.report = await probe.read_load()
        except ProbeFailed as failure:
            state.report = ()
            if isinstance(failure, Asleep):
                state.suspect = True
        state.reported_at = started if state.report else None
        self._polled_at = trio.current_time()
        self._notice_restart(probe)
        self._publish()
        self._wake_when_due()

    def _publish(self) -> None:
        state = self._state
        if self._recovering:
            return
        state.changed = False
        state.worker = self._worker()
        load, last = state.load(trio.current_time()), self._published
        if load != last:
            self._published = load
            self._selector.deliver(load)
            if last is None or _condition(last) != _condition(load):
                _log_condition(state.worker.url, load)

    def _worker(self) -> Worker:
        return self._fleet.value.workers.get(self._worker_id, self._state.worker)

    def _fleet_size(self) -> int:
        return len(self._fleet.value.workers) or 1

    def _probe_due(self) -> float:
        state, least = self._state, self._fleet_size() / _PROBES_A_SECOND
        interval = self._config.value.health_check_interval_secs
        if state.suspect or state.probes.failures or state.probes.health != "ready":
            interval = min(interval, _RECHECK_SECS * 2 ** min(state.probes.failures // 3, 8))
            least /= 10
        return self._probed_at + max(interval, least)

    def _rediscovery_due(self) -> float:
        return self._rediscovered_at + _REDISCOVER_SECS if self._asking else math.inf

    def _poll_due(self) -> float:
        state = self._state
        if state.probes.health != "ready":
            return math.inf
        if not state.bookings and not any(rank.running or rank.waiting for rank in state.report):
            # Only traffic that bypasses this router could have changed its load.
            idle = max(30.0, _PROBES_PER_DISCOVERY * self._fleet_size() / _PROBES_A_SECOND)
            return self._polled_at + idle
        least = 0.0 if self._is_stretched() else self._fleet_size() / _PROBES_A_SECOND
        return self._polled_at + max(self._config.value.load_monitor_interval, least)

    def _is_stretched(self) -> bool:
        """Then polls go with probes, or the start of traffic would bring thousands at once."""
        return self._fleet_size() / _PROBES_A_SECOND > self._config.value.health_check_interval_secs

    def _next_due(self) -> float:
        state = self._state
        poll_due = math.inf if self._is_stretched() else self._poll_due()
        due = min(self._probe_due(), self._rediscovery_due(), poll_due, state.breaker.reopens_at)
        silent_from = state.diagnosis.silent_from
        if silent_from is not None and silent_from > trio.current_time():
            return min(due, silent_from)
        return due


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
