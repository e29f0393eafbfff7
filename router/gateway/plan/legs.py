"""Which kinds of worker can serve a request, best first, when a model's workers have roles."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from messages.config import Role
from messages.fleet import ModelPools
from messages.routing import Constraints, Request
from router.apis.body import DecodedBody
from router.engines import engine_for
from router.engines.client import as_name, as_tables
from router.engines.engine import Engine
from router.http.wire import RefusalError
from router.prompts.media.names import CHAT_MEDIA

MAX_BATCH = 65536


class Staffing(Struct, frozen=True):
    """One kind of worker, or of pair, that could serve a request."""

    role: Role  # of the worker that answers
    frameworks: tuple[str, ...] | None = None
    paired: bool = False  # a prefill worker computes the prompt for it
    workers: frozenset[int] | None = None  # set if some of the frameworks' workers cannot do this

    def confine(self, request: Request) -> Request:
        if self.workers is None:
            return request
        return replace(request, constraints=narrowed(request.constraints, self.workers))


def narrowed(constraints: Constraints | None, workers: frozenset[int]) -> Constraints:
    constraints = constraints or Constraints()
    asked = constraints.allowed_workers
    return replace(constraints, allowed_workers=workers if asked is None else workers & asked)


class Legs(Struct, frozen=True):
    """The ways to staff a request, best first. The booker makes a `Leg` of each worker in one."""

    choices: tuple[Staffing, ...]
    by_role: bool = True  # False where all workers are regular ones
    merging: tuple[str, ...] = ()  # frameworks whose pairs must merge their replies
    encoders: Staffing | None = None  # set if it has media for them


_REGULAR = Staffing("regular")

PLAIN = Legs((_REGULAR,), by_role=False)
TO_OWNER = Legs((_REGULAR, Staffing("decode")))  # of a stored response


def legs_by_role(pools: ModelPools, body: DecodedBody) -> Legs:
    endpoint, fields, parsed = body.endpoint, body.fields, body.whole()
    if fields.batch > MAX_BATCH:
        message = f"A disaggregated model takes at most {MAX_BATCH} prompts in a request."
        raise RefusalError(400, "batch_too_large", message)
    if endpoint.generates and fields.follows:
        return TO_OWNER  # no prefill worker has the conversation
    path = endpoint.name
    encoding = _having(pools, "encode", able=lambda engine: not engine.calls_encoders)
    encodes = encoding and path == "/v1/chat/completions" and _has_media(parsed)
    return Legs(
        choices=tuple(each for each in _choices(pools, body) if each.frameworks) or PLAIN.choices,
        merging=_having(
            pools, "prefill", able=lambda e: e.handoff and e.handoff.merges(path, parsed)
        ),
        encoders=Staffing("encode", encoding) if encodes else None,
    )


def _choices(pools: ModelPools, body: DecodedBody) -> list[Staffing]:
    endpoint, fields = body.endpoint, body.fields
    if not endpoint.generates:
        roles: tuple[Role, ...] = ("regular", "prefill", "decode")
        return [Staffing(role, _having(pools, role)) for role in roles]
    regular = Staffing("regular", _having(pools, "regular"))
    alone = Staffing("decode", _having(pools, "decode", able=lambda engine: engine.decodes_alone))
    if not endpoint.hands_over or fields.background:
        return [regular, alone]

    def hands_over(engine: Engine) -> object:
        return engine.handoff and (engine.handoff.takes_several or fields.sequences == 1)

    pairing = _having(pools, "prefill", "decode", able=hands_over)
    pair, obstacle = _pair_of(pairing, pools, endpoint.name)
    choices = [regular, pair, alone] if fields.copies > 1 else [pair, regular, alone]
    if obstacle and not any(choice.frameworks for choice in choices):
        message = f"No prefill and decode pair can serve {endpoint.name}: {obstacle}"
        raise RefusalError(400, "handoff_not_supported", message)
    return choices


def _having(
    pools: ModelPools, *wanted: Role, able: Callable[[Engine], object] = bool
) -> tuple[str, ...]:
    """The frameworks that have a worker in one of these roles, and whose engine is able."""
    names = (name for name, roles in pools.pools.items() if any(map(roles.get, wanted)))
    return tuple(name for name in names if able(engine_for(name)))


def _pair_of(pairing: tuple[str, ...], pools: ModelPools, path: str) -> tuple[Staffing, str | None]:
    """Leave out the workers that cannot hand over on this route, and say why one cannot."""
    unable: dict[int, str] = {}
    frameworks = []
    for framework in pairing:
        engine, staffed = engine_for(framework), True
        for role in ("prefill", "decode"):
            workers = [pools.targets[at].worker for at in pools.pools[framework].get(role, ())]
            for worker in workers:
                if reason := engine.cannot_hand_over(path, worker.facts):
                    unable[worker.id] = reason
            staffed &= not workers or any(worker.id not in unable for worker in workers)
        if staffed:
            frameworks.append(framework)
    if not unable:
        return Staffing("decode", pairing, paired=True), None
    able = frozenset(target.worker.id for target in pools.targets).difference(unable)
    return Staffing("decode", tuple(frameworks), True, able), next(iter(unable.values()))


def _has_media(parsed: dict[str, Any]) -> bool:
    return any(
        as_name(part.get("type")) in CHAT_MEDIA
        for message in as_tables(parsed.get("messages"))
        for part in as_tables(message.get("content"))
    )
