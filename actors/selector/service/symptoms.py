"""Notices what one model's clients suffer, whatever its cause."""

import math
from collections.abc import Iterator, Mapping, Sequence

from actors.selector.loads.bookings import ActiveAttempt
from actors.selector.loads.reference_time import prefill_secs
from actors.selector.loads.targets import TargetState
from actors.selector.service.demand import Demand
from actors.selector.service.evidence import Evidence
from messages.routing import BookedWork, Finished
from messages.service import Symptoms, Unanswered, Waits

_OVERHEAD_SECS = 0.02  # of a first token on the reference engine
_LATE_SECS, _LATE_TIMES = 2.0, 5.0  # a late first token takes more than both
_OVERDUE_SECS, _OVERDUE_TIMES = 15.0, 5.0
_OVERDUE_UNTIMED_SECS = 60.0  # while nothing is known of the engines' speed
_OVERDUE_KEPT_SECS = 60.0
_LATE_BECOMES_USUAL_SECS = 3600.0  # since the engines or the prompts may have changed for good
_MEMORY = 50  # observations
_WORKERS_NAMED = 3


class Usual:
    """A mean that no outlier moves far."""

    def __init__(self) -> None:
        self.value, self._count = 0.0, 0

    def note(self, value: float) -> None:
        self._count = min(self._count + 1, _MEMORY)
        most = 2 * self.value if self._count > 1 else math.inf
        self.value += (min(value, most) - self.value) / self._count


class SymptomWatch:
    def __init__(self, model: str) -> None:
        self._model = model
        self._late, self._abandoned = Evidence(0.25, 0.1), Evidence(0.1, 0.04)
        self._lost_hits = Evidence(0.3, 0.15)
        # Of requests that had none before them: the time to the first token, and their work.
        self._first_token, self._work, self._whole_answer = Usual(), Usual(), Usual()
        self._unanswered: tuple[Unanswered, float] | None = None  # and when it was last seen
        self._on_time_at = math.inf  # when first tokens were last not late

    def first_token(self, booking: ActiveAttempt, asked_at: float, at: float) -> None:
        booked, secs = booking.booked, at - asked_at
        is_late = self._first_token.value and secs > self._patience(booked.work)
        self._late.note(at, bool(is_late), secs)
        self._abandoned.note(at, 0)
        is_usual = not is_late or at > self._on_time_at + _LATE_BECOMES_USUAL_SECS
        if is_usual and booking.went_first and not booked.guessed:
            self._first_token.note(max(0.0, at - booked.at))
            self._work.note(_OVERHEAD_SECS + booked.work)

    def ended(self, booking: ActiveAttempt, end: Finished, is_predicted: bool) -> None:
        """`is_predicted`: the router knows what was cached, even if the engine does not say."""
        booked, long, usage = booking.booked, booking.long_prompt, end.usage
        if end.outcome != "ok":
            return
        if not booked.streamed:
            self._abandoned.note(end.at, 0)
            self._whole_answer.note(max(0.0, end.at - booked.at))
        if not (long and booked.sequences == 1 and booking.target.worker.facts.caches_prompts):
            return
        if usage and usage.prompt_tokens and usage.cached_tokens is not None:
            cached = usage.cached_tokens / usage.prompt_tokens
        elif is_predicted:
            cached = 1 - booked.uncached_tokens / booked.prompt_tokens
        else:
            return
        lost = max(0.0, long.shared_tokens - max(0.0, cached) * long.tokens)
        self._lost_hits.note(end.at, lost, whole=long.tokens)

    def given_up(self, is_streamed: bool, work: float, secs: float, at: float) -> None:
        """Before any output. A client that waits less than is usual shows nothing."""
        patience = max(_LATE_SECS, 2 * self._whole_answer.value)
        if secs > (self._patience(work) if is_streamed else patience):
            self._abandoned.note(at, 1, secs)
            if is_streamed:
                self._late.note(at, 1, secs)

    def stalled(self, end: Finished, worker_url: str) -> None:
        """Amid a stream. Silence alone shows nothing: an engine may hold back a tool call."""
        if end.outcome == "cancelled":
            self._abandoned.note(end.at, 1, end.silent_secs)
        elif end.outcome == "failed":
            self._unanswered = Unanswered(1, end.silent_secs, [worker_url]), end.at

    def judge(
        self,
        targets: Sequence[TargetState],
        bookings: Mapping[int, ActiveAttempt],
        demands: Sequence[Demand],
        now: float,
    ) -> Symptoms:
        late, abandoned = (
            Waits(each.bad, each.requests, each.size / each.bad) if each else None
            for each in (self._late.judge(now), self._abandoned.judge(now))
        )
        if not late:
            self._on_time_at = now
        lost = self._lost_hits.judge(now)
        return Symptoms(
            late=late,
            usual_secs=self._first_token.value,
            abandoned=abandoned,
            unanswered=self._find_unanswered(targets, bookings, now),
            lost_hits=lost.part / lost.whole if lost else None,
            queueing_secs=max((each.queueing_secs or 0 for each in demands), default=0) or None,
            is_uneven=any(each.is_uneven for each in demands),
        )

    def _expected(self, work: float) -> float:
        return self._first_token.value * max(1.0, (_OVERHEAD_SECS + work) / (self._work.value or 1))

    def _patience(self, work: float) -> float:
        return max(_LATE_SECS, _LATE_TIMES * self._expected(work))

    def _find_unanswered(
        self, targets: Sequence[TargetState], bookings: Mapping[int, ActiveAttempt], now: float
    ) -> Unanswered | None:
        overdue = [
            (now - booked.at, target.worker.url)
            for target in targets
            if target.booked_at and not target.is_queueing
            for booked in self._overdue(target, bookings, now)
        ]
        if overdue:
            workers = list(dict.fromkeys(url for _, url in overdue))[:_WORKERS_NAMED]
            self._unanswered = Unanswered(len(overdue), max(overdue)[0], workers), now
        elif self._unanswered and now > self._unanswered[1] + _OVERDUE_KEPT_SECS:
            self._unanswered = None
        return self._unanswered[0] if self._unanswered else None

    def _overdue(
        self, target: TargetState, bookings: Mapping[int, ActiveAttempt], now: float
    ) -> Iterator[BookedWork]:
        work = 0.0  # of one and those before it, if none should find its prompt cached
        for attempt, at in target.booked_at.items():
            if now - at < _OVERDUE_SECS:
                return
            booked = (booking := bookings[attempt]).booked
            if attempt in target.prefilling:
                work += max(booked.work, prefill_secs(booked.prompt_tokens, 0.0))
            if booking.asked_at is None or booked.model != self._model:
                continue
            if not booked.streamed:  # it may be long, so only its engine can tell that it is lost
                if target.reports_idle(since=at + _OVERDUE_SECS):
                    yield booked
            elif attempt in target.prefilling:
                limit = _OVERDUE_TIMES * self._expected(work) or _OVERDUE_UNTIMED_SECS
                next_since = at if at < target.served_up_to else max(at, target.served_at)
                if now - next_since > max(limit, _OVERDUE_SECS):
                    yield booked
