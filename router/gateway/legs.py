"""Which kinds of worker can serve a request, best first, when a model's workers have roles."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from messages.config import Role
from messages.fleet import ANONYMOUS, ModelPools
from messages.routing import Constraints, Request
from router.apis import Endpoint
from router.engines import engine_for
from router.gateway.body import MEDIA_TYPES
from router.http.wire import RefusalError

MAX_BATCH = 65536

_SEQUENTIAL = ("vllm", ANONYMOUS)  # these hand over through kv_transfer_params


class Choice(Struct, frozen=True):
    role: Role  # of the worker that answers
    frameworks: tuple[str, ...] | None = None
    paired: bool = False  # a prefill worker computes the prompt for it
    workers: frozenset[int] | None = None  # set if some of the frameworks' workers cannot do this

    def confine(self, request: Request) -> Request:
        if self.workers is None:
            return request
        constraints = request.constraints or Constraints()
        asked = constraints.allowed_workers
        allowed = self.workers if asked is None else self.workers & asked
        return replace(request, constraints=replace(constraints, allowed_workers=allowed))


class Legs(Struct, frozen=True):
    """What is kept of a body for the sake of its legs."""

    choices: tuple[Choice, ...]
    by_role: bool = True  # False where all workers are regular ones
    batch: int = 0  # the number of prompts, if they are given as a list
    input_logprobs: bool = False
    encoders: Choice | None = None  # set if it has media for them


_REGULAR = Choice("regular")

PLAIN = Legs((_REGULAR,), by_role=False)
TO_OWNER = Legs((_REGULAR, Choice("decode")))  # of a stored response


def has_roles(pools: ModelPools) -> bool:
    return any(len(roles) > 1 or "regular" not in roles for roles in pools.pools.values())


def legs_by_role(pools: ModelPools, endpoint: Endpoint, parsed: dict[str, Any]) -> Legs:
    def having(*wanted: Role) -> tuple[str, ...]:
        return tuple(name for name, roles in pools.pools.items() if any(map(roles.get, wanted)))

    def but_sglang(role: Role) -> Choice:
        # Its decode workers refuse to prefill, and they call their encoders themselves.
        return Choice(role, tuple(name for name in having(role) if name != "sglang"))

    regular, batch = Choice("regular", having("regular")), _batch_size(parsed)
    if not endpoint.generates:
        choices = [
            regular,
            Choice("prefill", having("prefill")),
            Choice("decode", having("decode")),
        ]
    elif endpoint.api.follows(parsed):
        return TO_OWNER  # no prefill worker has the conversation
    elif not endpoint.hands_over or parsed.get("background") is True:
        choices = [regular, but_sglang("decode")]
    else:
        sampling = parsed.get("sampling_params")
        copies = (sampling if isinstance(sampling, dict) else parsed).get("n") not in (None, 1)
        # vLLM hands its KV to one sequence only. SGLang refuses copies, and says so itself.
        able = ("sglang",) if copies or batch > 1 else ("sglang", *_SEQUENTIAL)
        pair = Choice("decode", tuple(f for f in having("prefill", "decode") if f in able), True)
        pair, obstacle = _without_unable(pair, pools, endpoint)
        choices = [*((regular, pair) if copies else (pair, regular)), but_sglang("decode")]
        if obstacle and not any(choice.frameworks for choice in choices):
            message = f"No prefill and decode pair can serve {endpoint.name}: {obstacle}"
            raise RefusalError(400, "handoff_not_supported", message)
    encoders = but_sglang("encode")
    encodes = encoders.frameworks and endpoint.name == "/v1/chat/completions" and _has_media(parsed)
    return Legs(
        choices=tuple(choice for choice in choices if choice.frameworks) or PLAIN.choices,
        batch=batch,
        input_logprobs=endpoint.name == "/generate" and bool(parsed.get("return_logprob")),
        encoders=encoders if encodes else None,
    )


def _without_unable(
    pair: Choice, pools: ModelPools, endpoint: Endpoint
) -> tuple[Choice, str | None]:
    """Leave out the workers that cannot hand over on this route, and say why one cannot."""
    unable: dict[int, str] = {}
    frameworks = []
    for framework in pair.frameworks or ():
        engine, staffed = engine_for(framework), True
        for role in ("prefill", "decode"):
            workers = [pools.targets[at].worker for at in pools.pools[framework].get(role, ())]
            for worker in workers:
                if reason := engine.cannot_hand_over(endpoint.name, worker.facts):
                    unable[worker.id] = reason
            staffed &= not workers or any(worker.id not in unable for worker in workers)
        if staffed:
            frameworks.append(framework)
    if not unable:
        return pair, None
    able = frozenset(target.worker.id for target in pools.targets).difference(unable)
    return replace(pair, frameworks=tuple(frameworks), workers=able), next(iter(unable.values()))


def _batch_size(parsed: dict[str, Any]) -> int:
    prompts = parsed.get("prompt") or parsed.get("text") or parsed.get("input_ids")
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        return 0
    if len(prompts) > MAX_BATCH:
        message = f"A disaggregated model takes at most {MAX_BATCH} prompts in a request."
        raise RefusalError(400, "batch_too_large", message)
    return len(prompts)


def _has_media(parsed: dict[str, Any]) -> bool:
    return any(
        part.get("type") in MEDIA_TYPES
        for message in _objects(parsed.get("messages"))
        for part in _objects(message.get("content"))
    )


def _objects(items: object) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
