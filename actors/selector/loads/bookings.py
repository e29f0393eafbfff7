"""The open bookings, and every count that follows from them."""

import heapq
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from typing import Protocol

from actors.selector.affinity import Binding
from actors.selector.loads.cache_follower import CacheFollower
from actors.selector.loads.in_flight import PrefixesInFlight
from actors.selector.loads.reference_time import prefill_parts, share_of_step
from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col, TargetState
from actors.selector.pressure.long_prompts import LongPrompt
from messages.config import Config
from messages.load import Activity, Ended, Prefill
from messages.routing import BookedWork, Finished, Progress, Prompt

_NOTICEABLE_SECS = 0.05
# A busy worker's tracker hears of routine ends in batches, once it has had enough to learn from.
_BATCH_SECS, _BATCH_ENDS, _UNBATCHED_BOOKINGS = 0.1, 32, 64


class AttemptListener(Protocol):
    """The policy that chose an attempt's target."""

    def progressed(self, progress: Progress) -> None: ...

    def released(self, attempt: int) -> None: ...


class ActiveAttempt:
    """An attempt, from its booking to its end."""

    __slots__ = (
        *("asked_at", "booked", "chooser", "long_prompt", "session", "target", "timed"),
        *("tokens_ahead", "waited_from", "went_first"),
    )

    def __init__(
        self,
        booked: BookedWork,
        target: TargetState,
        long_prompt: LongPrompt | None = None,
        chooser: AttemptListener | None = None,
    ) -> None:
        self.booked = booked
        self.target = target
        self.long_prompt = long_prompt
        self.chooser = chooser
        self.session: Binding | None = None
        self.timed = True  # False for another replica's that was heard of late
        self.asked_at: float | None = None  # by a client of this replica who awaits its prefill
        self.waited_from = booked.at  # its client's time counts against its target from then
        self.tokens_ahead = 0  # to prefill there, when it was booked
        self.went_first = booked.streamed and not (target.prefilling or target.is_queueing)

    @property
    def awaits_token(self) -> bool:
        return self.booked.streamed and self.booked.attempt in self.target.prefilling


class Bookings:
    def __init__(self, table: Table, config: Config) -> None:
        self.by_attempt: dict[int, ActiveAttempt] = {}
        self.in_flight = PrefixesInFlight()
        self.caches = CacheFollower(table, config)
        self.slots_taken = 0  # towards max_concurrent_requests
        self.running: Counter[str] = Counter()  # by model
        self.repeating: Counter[str] = Counter()
        self._table = table
        self._sequence = 0
        self.changes = 0  # to what the targets have to prefill
        self._unseen: list[tuple[float, int]] = []  # heap: when unstreamed prefills should end

    def open(
        self,
        booking: ActiveAttempt,
        prompt: Prompt,
        cached_tokens: float,
        prefilling: bool,
        now: float,
    ) -> None:
        """`cached_tokens` of the prompt are on the target's device already."""
        booked = booking.booked
        self._sequence += 1
        self.changes += 1
        self.by_attempt[booked.attempt] = booking
        booking.tokens_ahead = int(self._table.cells[Col.PREFILL_TOKENS][booking.target.row])
        self._table.book(booking.target, booked, prefilling, self._sequence)
        self._count(booked, 1)
        if self._table.shares.is_on:
            self._table.shares.opened(booked, booked.work * self._table.slowness(booking.target))
        presumed = self.caches.started(booked, booking.target, prompt, booking.long_prompt, now)
        if prefilling and prompt.rough and (per_block := prompt.tokens_per_rough_block):
            sent = booking.target, prompt.rough, presumed
            self.in_flight.add(booked.attempt, sent, cached_tokens / per_block)
        if prefilling and not booked.streamed:
            done_at = now + self._table.backlog(booking.target, now)
            booking.target.unseen_until = done_at if booked.work else booking.target.unseen_until
            heapq.heappush(self._unseen, (done_at, booked.attempt))
            if len(self._unseen) > 2 * len(self.by_attempt) + 1024:
                self._unseen = sorted(due for due in self._unseen if due[1] in self.by_attempt)

    def prefilled(self, attempt: int, now: float, timed: bool = True) -> None:
        booking = self.by_attempt.get(attempt)
        if not booking or attempt not in booking.target.prefilling:
            return
        self.changes += 1
        target, booked = booking.target, booking.booked
        if booked.streamed:
            target.served_at, target.served_up_to = now, max(target.served_up_to, booked.at)
        if timed and booking.timed and booked.streamed:
            oldest = next(each for each in target.prefilling.values() if each.streamed)
            others = self._table.cells[Col.ACTIVE_TOKENS][target.row] - booked.prompt_tokens
            parts, overtook = prefill_parts(booked, others), oldest.at < booked.at
            hidden = target.unseen_until > booked.at + _NOTICEABLE_SECS
            target.unreported.append(Prefill(booked, now, *parts, overtook, hidden))
        self._table.prefilled(target, booked, now)
        self.in_flight.prefilled(attempt, now)

    def close(self, finished: Finished) -> ActiveAttempt | None:
        attempt = finished.attempt
        booking = self.by_attempt.pop(attempt, None)
        if booking is None:
            return None
        unprefilled = attempt in booking.target.prefilling
        self.changes += unprefilled
        if finished.outcome == "ok":
            booking.target.served += 1
            booking.target.served_work += booking.booked.work
            booking.target.served_at = finished.at
            if unprefilled:
                self.in_flight.prefilled(attempt, finished.at)
        elif unprefilled or finished.outcome != "cancelled":
            self.in_flight.drop(attempt)
        if self._table.shares.is_on:
            self._table.shares.closed(booking.booked, self._decoding_secs(booking, finished))
        self._table.release(booking.target, booking.booked, finished.at)
        self._tell_tracker(booking, finished)
        booked, had_token = booking.booked, booking.booked.streamed and not unprefilled
        self.caches.ended(booked, booking.target, booking.long_prompt, finished, had_token)
        if self._table.trials:
            self._table.end_trial(booking.target, finished)
        self._count(booking.booked, -1)
        if booking.session:
            booking.session.active -= 1
            booking.session.used_at = finished.at
        if booking.chooser:
            booking.chooser.released(attempt)
        return booking

    def advance(self, now: float) -> None:
        """Presume the first tokens that nobody will report."""
        while self._unseen and self._unseen[0][0] <= now:
            done_at, attempt = heapq.heappop(self._unseen)
            self.prefilled(attempt, done_at)
        self.in_flight.expire(now)

    def since(self, at: float) -> Iterator[ActiveAttempt]:
        """Newest first."""
        for booking in reversed(self.by_attempt.values()):
            if booking.booked.at >= at:
                yield booking
            elif not booking.booked.remote:  # another replica's is heard of late, so out of order
                return

    def activity(self, worker_id: int) -> Activity:
        """What the worker's tracker has yet to hear of. Each first token and end is told once."""
        prefills: list[Prefill] = []
        ends: list[Ended] = []
        oldest: list[float] = []
        for target in self._table.targets.get(worker_id, ()):
            prefills += target.unreported
            ends += target.unreported_ends
            target.unreported.clear()
            target.unreported_ends.clear()
            oldest += islice(target.booked_at.values(), 1)
        ends.sort(key=attrgetter("at"))  # a breaker counts failures in a row, over all ranks
        return Activity(min(oldest, default=None), prefills, ends)

    def _decoding_secs(self, booking: ActiveAttempt, finished: Finished) -> float:
        """Its part of the time that its target spent decoding."""
        booked, cells, row = booking.booked, self._table.cells, booking.target.row
        if row < 0 or not booked.sequences:
            return 0.0
        slowness = self._table.slowness(booking.target)
        step, share = share_of_step(booked, cells[Col.RUNNING][row], cells[Col.ACTIVE_TOKENS][row])
        secs = max(0.0, finished.at - booked.at - booked.work * slowness)
        if finished.usage and (tokens := finished.usage.output_tokens):  # the rest was waiting
            secs = min(secs, max(0, tokens) / booked.sequences * step * slowness)
        return secs * share

    def _tell_tracker(self, booking: ActiveAttempt, finished: Finished) -> None:
        """What is kept back goes with a later end, or when the tracker next probes or polls."""
        booked, usage, target = booking.booked, finished.usage, booking.target
        is_whole = usage and booking.timed and finished.outcome == "ok"
        output_tokens = usage.output_tokens if usage and is_whole else None
        reference_secs = target.reference.released(booked, finished.at, output_tokens)
        if target.row < 0:  # it has left the fleet
            return
        ends = target.unreported_ends
        reply = None if finished.bad_request else finished.reply
        outcome, ahead = finished.outcome, booking.tokens_ahead
        ends.append(Ended(booked, outcome, finished.at, usage, reference_secs, reply, ahead))
        if (
            finished.at >= target.told_at + _BATCH_SECS
            or finished.outcome in ("failed", "declined")
            or target.load.breaker != "closed"
            or len(ends) >= _BATCH_ENDS
            or self._table.cells[Col.ROUTED][target.row] <= _UNBATCHED_BOOKINGS
        ):
            target.told_at = finished.at
            target.worker.tracker.offer(self.activity(target.worker.id))

    def _count(self, booked: BookedWork, change: int) -> None:
        self.slots_taken += change * booked.holds_slot
        running = self.running[booked.model] = self.running.get(booked.model, 0) + change
        if booked.repeats:
            self.repeating[booked.model] += change
        if not running:
            del self.running[booked.model], self.repeating[booked.model]
