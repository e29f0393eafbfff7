"""Which kinds of worker can serve a request, best first, when a model's workers have roles."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from messages.config import Role
from messages.fleet import ModelPools
from messages.routing import Constraints, Request
from router.apis import Endpoint, is_on
from router.apis.sizes import batch_size
from router.engines import engine_for
from router.engines.client import as_name, as_tables
from router.engines.engine import Engine
from router.http.wire import RefusalError
from router.prompts.media.names import CHAT_MEDIA

MAX_BATCH = 65536


class Choice(Struct, frozen=True):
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
    """What is kept of a body for the sake of its legs."""

    choices: tuple[Choice, ...]
    by_role: bool = True  # False where all workers are regular ones
    batch: int = 0  # the number of prompts, if they are given as a list
    merging: tuple[str, ...] = ()  # frameworks whose pairs must merge their replies
    encoders: Choice | None = None  # set if it has media for them


_REGULAR = Choice("regular")

PLAIN = Legs((_REGULAR,), by_role=False)
TO_OWNER = Legs((_REGULAR, Choice("decode")))  # of a stored response


def has_roles(pools: ModelPools) -> bool:
    return any(len(roles) > 1 or "regular" not in roles for roles in pools.pools.values())


def legs_by_role(pools: ModelPools, endpoint: Endpoint, parsed: dict[str, Any]) -> Legs:
    def having(*wanted: Role, able: Callable[[Engine], object] = bool) -> tuple[str, ...]:
        names = (name for name, roles in pools.pools.items() if any(map(roles.get, wanted)))
        return tuple(name for name in names if able(engine_for(name)))

    alone = Choice("decode", having("decode", able=lambda engine: engine.decodes_alone))
    regular, batch, path = Choice("regular", having("regular")), batch_size(parsed), endpoint.name
    if batch > MAX_BATCH:
        message = f"A disaggregated model takes at most {MAX_BATCH} prompts in a request."
        raise RefusalError(400, "batch_too_large", message)
    if not endpoint.generates:
        choices = [
            regular,
            Choice("prefill", having("prefill")),
            Choice("decode", having("decode")),
        ]
    elif endpoint.api.follows(parsed):
        return TO_OWNER  # no prefill worker has the conversation
    elif not endpoint.hands_over or is_on(parsed.get("background")):
        choices = [regular, alone]
    else:
        sampling = parsed.get("sampling_params")
        copies = (sampling if isinstance(sampling, dict) else parsed).get("n") not in (None, 1)
        many = copies or batch > 1
        pairing = having(
            "prefill", "decode", able=lambda e: e.handoff and (e.handoff.takes_several or not many)
        )
        pair, obstacle = _pair_of(pairing, pools, path)
        choices = [*((regular, pair) if copies else (pair, regular)), alone]
        if obstacle and not any(choice.frameworks for choice in choices):
            message = f"No prefill and decode pair can serve {path}: {obstacle}"
            raise RefusalError(400, "handoff_not_supported", message)
    encoders = Choice("encode", having("encode", able=lambda engine: not engine.calls_encoders))
    encodes = encoders.frameworks and path == "/v1/chat/completions" and _has_media(parsed)
    return Legs(
        choices=tuple(choice for choice in choices if choice.frameworks) or PLAIN.choices,
        batch=batch,
        merging=having("prefill", able=lambda e: e.handoff and e.handoff.merges(path, parsed)),
        encoders=encoders if encodes else None,
    )


def _pair_of(pairing: tuple[str, ...], pools: ModelPools, path: str) -> tuple[Choice, str | None]:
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
        return Choice("decode", pairing, paired=True), None
    able = frozenset(target.worker.id for target in pools.targets).difference(unable)
    return Choice("decode", tuple(frameworks), True, able), next(iter(unable.values()))


def _has_media(parsed: dict[str, Any]) -> bool:
    return any(
        as_name(part.get("type")) in CHAT_MEDIA
        for message in as_tables(parsed.get("messages"))
        for part in as_tables(message.get("content"))
    )
