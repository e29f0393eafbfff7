"""The steps of a request, in order: accept, plan, dispatch, relay and report."""

from router.gateway.accept.acceptor import Acceptor
from router.gateway.accept.limits import Limits
from router.gateway.deadline import Deadline
from router.gateway.dispatch.dispatcher import Dispatcher
from router.gateway.dispatch.send import Answer
from router.gateway.move.kept import Kept, KeptRoom
from router.gateway.move.mover import Mover
from router.gateway.move.relocation import Movers
from router.gateway.own_routes import answer_own_route, is_own_route
from router.gateway.plan.planner import Planner
from router.gateway.plan.rediscovery import Rediscovery
from router.gateway.relay.errors import ErrorsToClient
from router.gateway.relay.meter import Meter
from router.gateway.relay.relay import Relay
from router.gateway.relay.stream import StreamRelay
from router.gateway.report.reporter import Reporter
from router.gateway.request import OpenRequest
from router.http.bodies import HeldBodies
from router.http.client import HttpClient
from router.process.metrics import Metrics
from router.prompts import Prompts
from router.tree import CoreAccess


class Gateway:
    def __init__(
        self,
        core: CoreAccess,
        client: HttpClient,
        prompts: Prompts,
        metrics: Metrics,
        bodies: HeldBodies,
    ) -> None:
        self._core, self._metrics, self._bodies = core, metrics, bodies
        self._limits = Limits(core)
        self.rediscovery = Rediscovery(core.fleet)
        self.acceptor = Acceptor(core.config, self._limits, bodies, prompts, metrics)
        self._planner = Planner(core, prompts, self.rediscovery, metrics)
        self.dispatcher = Dispatcher(core, client, self._limits, metrics)
        self.reporter = Reporter(core, metrics)
        self._movers = Movers(core, client, self._planner, self.dispatcher)
        self.kept_room = KeptRoom()

    async def serve(self, request: OpenRequest) -> None:
        config = self._core.config.value
        self.reporter.begin(request)
        kept = None
        try:
            async with ErrorsToClient(request):
                if is_own_route(request.exchange):
                    await answer_own_route(request, self.acceptor, self.rediscovery, config)
                    return
                with Deadline(request, config), request.attempt:
                    answer, kept = await self._find_answer(request)
                    if kept:
                        mover = Mover(self._movers, request, kept)
                        await StreamRelay(request, answer, config, self._metrics, mover).run()
                    else:
                        await Relay(request, answer, config, self._metrics).run()
        finally:
            if kept:
                kept.give_up()
            finished = self.reporter.report(request)
            self._limits.leave(request, finished)

    async def _find_answer(self, request: OpenRequest) -> tuple[Answer, Kept | None]:
        """The steps that need the body. After them, only a stream that may be moved keeps it."""
        accepted = await self.acceptor.accept(request)
        plan = await self._planner.plan(accepted, self.reporter.wants_counts(request))
        del accepted  # a decoded body is many times the size of its bytes
        request.model, request.streamed = plan.routing.model, plan.routing.streamed
        request.stores = plan.fields.stores
        request.meter = Meter(plan) if plan.billing else None
        self.reporter.note_plan(request, plan)
        answer = await self.dispatcher.dispatch(request, plan)
        self._metrics.released_bytes += len(plan.body)
        self._bodies.release(request.exchange)
        if not answer.streamed:
            return answer, None
        return answer, Kept(plan, self.kept_room, request.exchange.tenant, self._core.config.value)
