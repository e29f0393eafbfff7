"""Books the worker, or the pair of workers, for each attempt at one request."""

from time import perf_counter
from typing import TYPE_CHECKING, Self, get_args

from msgspec.structs import replace

from actors.attempt import Attempt
from messages.config import TransportName
from messages.routing import UNSENT, Booking, Constraints, Leg, Outcome, Refusal, Request
from router.engines import engine_for
from router.gateway.plan.legs import Staffing
from router.gateway.plan.plan import Plan
from router.process.metrics import Metrics
from router.tree import CoreAccess

if TYPE_CHECKING:
    from router.gateway.report.spans import Spans

ONLY_TRIED = Refusal("retry_budget_exhausted", "Only workers that failed this request are left.")

# Refusals after which another choice may serve; the earlier, the more worth reporting.
_ONLY_THIS_CHOICE = ("retry_budget_exhausted", "workers_filtered_out", "no_available_workers")
_TRANSPORTS: tuple[TransportName, ...] = get_args(TransportName)


class Booker:
    """The worker that answers is booked first and holds the request's slot to the end.

    So a request that holds a prefill worker waits for nothing, and no two can block each other.
    """

    def __init__(
        self,
        core: CoreAccess,
        plan: Plan,
        main: Attempt,
        metrics: Metrics | None = None,
        spans: "Spans | None" = None,
    ) -> None:
        self.plan, self.main, self.spans = plan, main, spans
        self.prefill = core.attempt()  # left without a booking unless the attempt is a pair
        self.prefill.on_wait = main.on_wait
        self._config, self._metrics = core.config.value, metrics
        self._tried: frozenset[int] = frozenset()
        self._framework: str | None = None  # to which retries are confined
        self._repeats = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.prefill.finish("cancelled")

    def failed(self, failed: Booking, outcome: Outcome) -> None:
        # A request counts against a worker once, however often it fails there.
        self.main.finish("declined" if failed.worker.id in self._tried else outcome)
        self._tried |= {failed.worker.id}
        if not self.plan.is_portable:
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
        refusals = []
        for choice in self.plan.legs.choices:
            frameworks = choice.frameworks
            if self._framework:
                if frameworks and self._framework not in frameworks:
                    continue
                frameworks = (self._framework,)
            leg = Leg(role=choice.role, frameworks=frameworks, transport=self.plan.transport)
            found = await self._book(choice, leg)
            if isinstance(found, Booking) or found.code not in _ONLY_THIS_CHOICE:
                return found
            refusals.append(found)
        if ONLY_TRIED in refusals:
            return ONLY_TRIED
        return min(refusals, key=lambda refusal: _ONLY_THIS_CHOICE.index(refusal.code))

    async def _book(self, choice: Staffing, leg: Leg) -> Booking | Refusal:
        if not choice.paired:
            found = await self._select(self.main, self.plan.routing, leg)
            name: str = choice.role
        elif self._config.conditional_disaggregation and (warm := await self._book_warm(leg)):
            found, name = warm, "prefill_skipped"
        else:
            request = choice.confine(self.plan.routing)
            found, name = await self._book_pair(request, leg), "pair"
            # The decode worker that was chosen may be the one without a partner on its transport.
            for transport in () if leg.transport else _TRANSPORTS:
                if isinstance(found, Refusal) and found.code in _ONLY_THIS_CHOICE:
                    other = await self._book_pair(request, replace(leg, transport=transport))
                    found = other if isinstance(other, Booking) else found
        if self._metrics and isinstance(found, Booking) and self.plan.legs.by_role:
            self._metrics.attempts_by_role[name] += 1
        return found

    async def _book_pair(self, asked: Request, leg: Leg) -> Booking | Refusal:
        # The prefill worker's reply is reported as its first token, streamed or not.
        request = replace(preparing(self.plan, asked), streamed=True)
        frameworks = leg.frameworks or ()
        while True:
            receiving = replace(leg, frameworks=frameworks, prefills=False)
            decode = await self._select(self.main, asked, receiving)
            if isinstance(decode, Refusal):
                return decode
            framework, transport = decode.worker.facts.framework, decode.worker.transport
            sending = Leg(
                role="prefill", frameworks=(framework,), transport=transport, admitted=True
            )
            prefill = await self._select(self.prefill, request, sending)
            if isinstance(prefill, Booking):
                return decode
            self.main.reply = UNSENT
            self.main.finish("cancelled")
            frameworks = tuple(other for other in frameworks if other != framework)
            if not frameworks or prefill.code not in _ONLY_THIS_CHOICE:
                return prefill

    async def _book_warm(self, leg: Leg) -> Booking | None:
        """A decode worker that holds so much of the prompt that it should compute the rest."""
        request, config = self.plan.routing, self._config
        able = tuple(name for name in leg.frameworks or () if engine_for(name).decodes_alone)
        leg = replace(leg, frameworks=able)
        if not leg.frameworks:
            return None
        best = await self._select(self.main, request, replace(leg, books=False))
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
            self.main, replace(request, constraints=pin, max_wait_secs=0), leg
        )
        return found if isinstance(found, Booking) else None

    async def _select(self, attempt: Attempt, request: Request, leg: Leg) -> Booking | Refusal:
        began = perf_counter()
        if self._tried:
            leg = replace(leg, tried=self._tried)
        booking = await attempt.select(request, leg)
        if self.spans:
            self.spans.selected(leg, booking, perf_counter() - began, attempt.waited)
        if isinstance(booking, Refusal):
            return booking
        if booking.worker.id in self._tried and not self._repeats:
            attempt.reply = UNSENT
            attempt.finish("cancelled")  # a booking held through a pause would count as work
            return ONLY_TRIED
        if metrics := self._metrics:
            metrics.select_seconds.observe(max(perf_counter() - began - booking.queued_secs, 0))
            if booking.hint and leg.books:
                metrics.transfer_hints += 1
                metrics.hinted_tokens += booking.hint.tokens
        return booking


class DryRunBooker(Booker):
    """Asks the selector the same questions, books nothing, and keeps the answers."""

    def __init__(self, core: CoreAccess, plan: Plan, main: Attempt) -> None:
        super().__init__(core, plan, main)
        self.answers: list[Booking | Refusal] = []

    async def _select(self, attempt: Attempt, request: Request, leg: Leg) -> Booking | Refusal:
        self.answers.append(await attempt.select(request, replace(leg, books=False)))
        return self.answers[-1]


def preparing(plan: Plan, request: Request) -> Request:
    """As a prefill worker or an encoder takes it: each prompt once, and without its pin.

    A pin names the worker that answers.
    """
    free = request.constraints and replace(
        request.constraints, pinned_worker=None, pinned_rank=None
    )
    prompts = min(plan.fields.batch or 1, request.sequences)
    return replace(request, constraints=free, sequences=prompts, copies=1)
