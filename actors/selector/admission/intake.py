"""What is settled once for a request, before it is placed: its stored response and its class."""

import math

import msgspec
from msgspec.structs import replace

from actors.selector.catalogue import build_classifier
from actors.selector.classifier import FleetClassifier, fleet_view
from actors.selector.pending import DEFAULT_CLASS, PendingRequest
from actors.selector.placement.placement import Placement
from messages.config import Config
from messages.routing import Constraints, Refusal, Request

_UNKNOWN_RESPONSE = Refusal("model_not_found", "No worker is known to hold that response.")
_AWAITED_WORKER = Refusal("no_available_workers", "The worker of that response has yet to answer.")


class Intake:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._classifier = build_classifier(placement.config)

    def prepare(self, entry: PendingRequest, now: float) -> Refusal | None:
        """Follow a stored response to its worker, and let the classifier have its say."""
        config, request = self._placement.config, entry.route.request
        if request.tenant:
            entry.tenant = self._placement.sessions.key(request.tenant)
        if request.follows_response:
            if isinstance(followed := self._follow(request, request.follows_response), Refusal):
                return followed
            request = followed
        if self._classifier and not entry.route.leg.surveys:
            try:
                if isinstance(self._classifier, FleetClassifier):
                    model = self._placement.table.models.get(request.model)
                    classified = self._classifier(request, model.view if model else fleet_view(()))
                else:
                    classified = self._classifier(request)
                if isinstance(classified, Refusal):
                    return Refusal("request_rejected", str(classified.message))
                stated, request = request.max_wait_secs, _checked(classified, request, config)
                if request.max_wait_secs is not None and request.max_wait_secs != stated:
                    entry.urgent = True
                    entry.gives_up_at = min(entry.gives_up_at, now + request.max_wait_secs)
                    entry.deadline = min(entry.deadline, entry.gives_up_at)
            except Exception as error:
                self._placement.plugin_failures.record(config.classifier or "", error)
                entry.unclassified = True
        if request is not entry.route.request:
            entry.route = replace(entry.route, request=request)
        if not _is_known_class(request.queue_class, config):
            return Refusal("request_rejected", f"There is no queue class {request.queue_class!r}.")
        leg, contexts = entry.route.leg, self._placement.table.contexts.get(request.model)
        if leg.books and leg.prefills and contexts:
            entry.long_prompt = contexts.arrived(request.prompt, request.agent, now)
            if entry.long_prompt:
                if entry.is_new:  # else any earlier wait has bought it a turn already
                    entry.waiting_since = contexts.newcomers.waiting_since(entry.long_prompt, now)
                self._limit_hold(entry)
        return None

    def _limit_hold(self, entry: PendingRequest) -> None:
        secs = self._placement.table.shares.key(entry.tenant).cache_wait_secs
        secs = self._placement.config.cache_wait_secs if secs is None else secs
        if secs is None:
            entry.gives_up_at = min(entry.gives_up_at, entry.last_chance_at)
        else:
            entry.cache_deadline = entry.waiting_since + secs

    def _follow(self, request: Request, response_id: str) -> Request | Refusal:
        responses, fleet = self._placement.responses, self._placement.table.fleet
        owner = responses.get(response_id, -math.inf)
        owners_key = owner.tenant if owner else 0
        # A lone key may have what no key is known to own, since it can be no one else's.
        is_guarded = owners_key or self._placement.config.has_several_keys
        if request.tenant and is_guarded and owners_key != responses.key(request.tenant):
            return _UNKNOWN_RESPONSE
        if not owner:
            return request if request.model else _UNKNOWN_RESPONSE
        if (worker := fleet.workers.get(owner.worker_id)) and worker.facts.models:
            pin = Constraints(pinned_worker=owner.worker_id, pinned_rank=owner.rank)
            return replace(request, model=request.model or worker.facts.models[0], constraints=pin)
        if worker or any(each.id == owner.worker_id for each in fleet.awaited.values()):
            return _AWAITED_WORKER
        return request if request.model else _UNKNOWN_RESPONSE


def _is_known_class(name: str | None, config: Config) -> bool:
    return name is None or name == DEFAULT_CLASS or name in config.queue_classes


def _checked(classified: Request, original: Request, config: Config) -> Request:
    """Take from a classifier's result only what it may set, and only if that makes sense."""
    numbers = [classified.priority_jump, classified.strict_priority, classified.max_wait_secs or 0]
    if not all(map(math.isfinite, numbers)) or not _is_known_class(classified.queue_class, config):
        raise ValueError("the classifier gave a bad priority, deadline or class")
    constraints = classified.constraints
    if constraints is not None:
        constraints = msgspec.convert(msgspec.to_builtins(constraints), Constraints)
    able = original.constraints.allowed_workers if original.moved and original.constraints else None
    if able is not None:  # no other worker can go on with its answer
        own = constraints or Constraints()
        asked = able if own.allowed_workers is None else own.allowed_workers
        constraints = replace(own, allowed_workers=able & asked)
    return replace(
        original,
        priority_jump=classified.priority_jump,
        strict_priority=classified.strict_priority,
        max_wait_secs=classified.max_wait_secs,
        queue_class=classified.queue_class,
        constraints=constraints,
    )
