"""Books the worker, or the pair of workers, for each attempt at one request."""

from time import perf_counter

from msgspec.structs import replace

from actors.attempt import Attempt
from messages.config import Config, Transport
from messages.routing import UNSENT, Booking, Constraints, Leg, Outcome, Refusal, Request
from router.engines import engine_for
from router.gateway.plan.legs import PLAIN, Choice
from router.gateway.plan.planner import Plan
from router.process.metrics import Metrics

ONLY_TRIED = Refusal("retry_budget_exhausted", "Only workers that failed this request are left.")

# Refusals after which another choice may serve; the earlier, the more worth reporting.
_ONLY_THIS_CHOICE = ("retry_budget_exhausted", "workers_filtered_out", "no_available_workers")
_TRANSPORTS: tuple[Transport, ...] = ("http", "grpc")
_FIRST_LEGS = {each: Leg(transport=each) for each in (None, *_TRANSPORTS)}


class Booker:
    """The worker that answers is booked first and holds the request's slot to the end.

    So a request that holds a prefill worker waits for nothing, and no two can block each other.
    """

    def __init__(
        self, plan: Plan, main: Attempt, prefill: Attempt, config: Config, metrics: Metrics
    ) -> None:
        self._request = plan.request
        self._legs = plan.legs
        self._spans = plan.spans
        self._main = main
        self._prefill = prefill  # left without a booking unless the attempt is a pair
        self._config = config
        self._metrics = metrics
        self._tried: frozenset[int] = frozenset()
        self._is_portable = plan.is_portable
        self._framework: str | None = None  # to which retries are confined
        self._transport = plan.transport
        self._repeats = False

    def failed(self, failed: Booking, outcome: Outcome) -> None:
        # A request counts against a worker once, however often it fails there.
        self._main.finish("declined" if failed.worker.id in self._tried else outcome)
        self._tried |= {failed.worker.id}
        if not self._is_portable:
            self._framework = failed.worker.facts.framework

    async def book_avoiding(self, workers: set[int]) -> Booking | Refusal:
        """As if these had failed the request too."""
        tried, self._tried = self._tried, self._tried | workers
        try:
            return await self.book()
        finally:
            self._tried = tried

    async def book(self, repeats: bool = False) -> Booking | Refusal:
        """Without `repeats`, the answer is `ONLY_TRIED` rather than a worker that has failed."""
        self._repeats = repeats
        if self._legs is PLAIN and not self._tried:
            return await self._select(self._main, self._request, _FIRST_LEGS[self._transport])
        refusals = []
        for choice in self._legs.choices:
            frameworks = choice.frameworks
            if self._framework:
                if frameworks and self._framework not in frameworks:
                    continue
                frameworks = (self._framework,)
            leg = Leg(role=choice.role, frameworks=frameworks, transport=self._transport)
            found = await self._book(choice, leg)
            if isinstance(found, Booking) or found.code not in _ONLY_THIS_CHOICE:
                return found
            refusals.append(found)
        if ONLY_TRIED in refusals:
            return ONLY_TRIED
        return min(refusals, key=lambda refusal: _ONLY_THIS_CHOICE.index(refusal.code))

    async def _book(self, choice: Choice, leg: Leg) -> Booking | Refusal:
        if not choice.paired:
            found = await self._select(self._main, self._request, leg)
            name: str = choice.role
        elif self._config.conditional_disaggregation and (warm := await self._book_warm(leg)):
            found, name = warm, "prefill_skipped"
        else:
            request = choice.confine(self._request)
            found, name = await self._book_pair(request, leg), "pair"
            # The decode worker that was chosen may be the one without a partner on its transport.
            for transport in () if leg.transport else _TRANSPORTS:
                if isinstance(found, Refusal) and found.code in _ONLY_THIS_CHOICE:
                    other = await self._book_pair(request, replace(leg, transport=transport))
                    found = other if isinstance(other, Booking) else found
        if isinstance(found, Booking) and self._legs.by_role:
            self._metrics.attempts_by_role.labels(name).inc()
        return found

    async def _book_pair(self, asked: Request, leg: Leg) -> Booking | Refusal:
        # The prefill worker's reply is reported as its first token, streamed or not.
        request = replace(unpinned(asked), streamed=True)
        frameworks = leg.frameworks or ()
        while True:
            receiving = replace(leg, frameworks=frameworks, prefills=False)
            decode = await self._select(self._main, asked, receiving)
            if isinstance(decode, Refusal):
                return decode
            framework, transport = decode.worker.facts.framework, decode.worker.transport
            sending = Leg(
                role="prefill", frameworks=(framework,), transport=transport, admitted=True
            )
            prefill = await self._select(self._prefill, request, sending)
            if isinstance(prefill, Booking):
                return decode
            self._main.reply = UNSENT
            self._main.finish("cancelled")
            frameworks = tuple(other for other in frameworks if other != framework)
            if not frameworks or prefill.code not in _ONLY_THIS_CHOICE:
                return prefill

    async def _book_warm(self, leg: Leg) -> Booking | None:
        """A decode worker that holds so much of the prompt that it should compute the rest."""
        request, config = self._request, self._config
        able = tuple(name for name in leg.frameworks or () if engine_for(name).decodes_alone)
        leg = replace(leg, frameworks=able)
        if not leg.frameworks:
            return None
        best = await self._select(self._main, request, replace(leg, books=False))
        if isinstance(best, Refusal):
            return None
        tokens = request.prompt.tokens
        limit = min(config.local_prefill_max_tokens, config.local_prefill_max_share * tokens)
        if tokens - best.cached_tokens >= limit:
            return None
        pin = replace(
            request.constraints or Constraints(),
            pinned_worker=best.worker.id,
            pinned_rank=best.rank,
        )
        # If that worker is full, a pair is better than a wait.
        found = await self._select(
            self._main, replace(request, constraints=pin, max_wait_secs=0), leg
        )
        return found if isinstance(found, Booking) else None

    async def _select(self, attempt: Attempt, request: Request, leg: Leg) -> Booking | Refusal:
        began = perf_counter()
        if self._tried:
            leg = replace(leg, tried=self._tried)
        booking = await attempt.select(request, leg)
        if self._spans:
            self._spans.selected(leg, booking, perf_counter() - began, attempt.waited)
        if isinstance(booking, Booking):
            seconds = perf_counter() - began - booking.queued_secs
            self._metrics.select_seconds.observe(max(seconds, 0))
            if booking.worker.id in self._tried and not self._repeats:
                attempt.reply = UNSENT
                attempt.finish("cancelled")  # a booking held through a pause would count as work
                return ONLY_TRIED
            if booking.hint and leg.books:
                self._metrics.transfer_hints.inc()
                self._metrics.hinted_tokens.inc(booking.hint.tokens)
        return booking


def unpinned(request: Request) -> Request:
    """A pin names the worker that answers, and not those that prepare for it."""
    if request.constraints is None:
        return request
    free = replace(request.constraints, pinned_worker=None, pinned_rank=None)
    return replace(request, constraints=free)
