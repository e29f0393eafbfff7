"""The selection API's questions: loads, overlaps, the index, readiness and lineage."""

import math
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from quart import after_this_request
from quart.typing import ResponseTypes

from actors.runtime.replies import ask
from messages.cache import DumpIndex, HeldBlocks
from messages.fleet import Target
from messages.load import Branch, InspectLineage, InspectSelector, SelectorStatus
from messages.routing import DECODE_BLOCKS, Booking, Constraints, Decision, Leg, Prompt, Request
from messages.selection import (
    DEFAULT,
    BranchHolder,
    IndexDump,
    InspectOutput,
    Lineage,
    OverlapScores,
    PartitionLoads,
    PotentialLoad,
    PromptBody,
    Readiness,
    SharedOverlap,
    WorkerOverlap,
)
from router.admin.api import Admin, AdminApi
from router.admin.selection_bodies import (
    block_size_of,
    choose,
    group_of,
    model_named,
    request_of,
)
from router.http.wire import RefusalError

api = AdminApi("selection")

_Blocks = Annotated[int, Meta(ge=1, le=5_000_000)]

_DUMP_SECS = 60.0
_FACTS = (
    *("cached_tokens", "cached_with_host", "cached_with_disk", "shared_beyond_device"),
    *("prefill_tokens", "active_tokens", "running"),
)


class TargetRow(NamedTuple):
    """One target's facts, in tokens."""

    target: Target
    device: int
    host: int
    disk: int
    shared: int
    owed: int
    active: int
    running: int


def rows_of(decision: Decision | None, worker_id: int | None = None) -> list[TargetRow]:
    if decision is None or decision.candidates is None:
        return []
    facts = np.array([decision.facts[name] for name in _FACTS]).T.round().astype(int)
    targets = (decision.targets[position] for position in decision.candidates.tolist())
    return [
        TargetRow(target, *facts[index].tolist())
        for index, target in enumerate(targets)
        if worker_id in (None, target.worker.id)
    ]


async def survey(admin: Admin, request: Request, leg: Leg) -> Decision | None:
    """The facts of every available target, if there is one. It leaves no trace in any policy."""
    try:
        with admin.core.attempt() as attempt:
            asked: Booking = await choose(attempt, request, replace(leg, books=False, surveys=True))
    except RefusalError as error:
        if error.code not in ("no_available_workers", "workers_filtered_out"):
            raise
        return None
    return asked.decision


@api.operation("GET", "/loads")
async def get_loads(
    admin: Admin, model_name: str = "", routing_group: str = ""
) -> list[PartitionLoads]:
    """What each available rank owes. The query may give `model_name` and `routing_group`."""
    fleet = admin.core.fleet.value
    models = [model_named(admin, model_name)[0]] if model_name else fleet.models.values()
    status: SelectorStatus = await ask(admin.core.selector, InspectSelector)
    partitions = []
    for pools in models:
        roles = {role for by_role in pools.pools.values() for role in by_role}
        groups = sorted(DEFAULT if role == "regular" else role for role in roles)
        pending, pending_tokens = status.queued_tokens.get(pools.name, (0, 0))
        for group in [routing_group] if routing_group else groups:
            role, constraints = group_of(group)
            nothing = Request(
                id="", model=pools.name, prompt=Prompt(tokens=0), constraints=constraints
            )
            partitions.append(
                PartitionLoads(
                    model_name=pools.name,
                    routing_group=group,
                    loads=await _loads_with(admin, nothing, Leg(role=role)),
                    pending_count=pending,
                    pending_isl_tokens=pending_tokens,
                )
            )
    return partitions


@api.operation("POST", "/potential_loads", only_reads=True)
async def potential_loads(admin: Admin, body: PromptBody) -> list[PotentialLoad]:
    """What each available rank would owe if it were given this prompt."""
    return await _loads_with(admin, *await request_of(admin, body))


@api.operation("POST", "/overlap_scores", only_reads=True)
async def overlap_scores(admin: Admin, body: PromptBody) -> OverlapScores:
    """The prompt's leading blocks that each available rank holds. The tiers are cumulative."""
    request, leg = await request_of(admin, body)
    size = block_size_of(model_named(admin, request.model)[0])
    workers = [
        WorkerOverlap(
            row.target.worker.id,
            row.target.rank,
            *(tokens // size for tokens in (row.device, row.host, row.disk, row.shared)),
        )
        for row in rows_of(await survey(admin, request, leg))
    ]
    settings = admin.core.config.value.models.get(request.model)
    ranges = [(start // size, end // size) for start, end in request.prompt.shared_runs]
    hits = sum(end - start for start, end in ranges)
    return OverlapScores(
        block_size=size,
        num_blocks=request.prompt.tokens // size,
        shared_cache=SharedOverlap(bool(settings and settings.shared_cache), hits, ranges),
        workers=workers,
    )


@api.operation("GET", "/dump")
async def dump_index(admin: Admin, max_blocks: _Blocks = 1_000_000) -> dict[str, IndexDump]:
    """The keys that each rank holds, by model and tier, up to the query's `max_blocks` in all."""
    room, dumps = max_blocks, {}
    for name, pools in admin.core.fleet.value.models.items():
        if pools.indexer is None:
            continue
        question = partial(DumpIndex, max_blocks=room + 1)  # one more tells if it was cut short
        events, truncated = [], False
        held: HeldBlocks
        for held in await ask(pools.indexer.queries, question, _DUMP_SECS):
            truncated |= len(held.keys) > room
            if keys := held.keys[:room]:
                events.append(replace(held, keys=keys))
                room -= len(keys)
        dumps[f"{name}:{DEFAULT}"] = IndexDump(
            block_size=block_size_of(pools), truncated=truncated, events=events
        )
    return dumps


@api.operation("GET", "/ready")
async def get_ready(admin: Admin) -> Readiness:
    """The status is 503 while no worker can be selected."""
    status: SelectorStatus = await ask(admin.core.selector, partial(InspectSelector, workers=True))
    workers = [
        {"worker_id": worker.id, "endpoint": worker.url, "schedulable": load.available}
        for worker in admin.core.fleet.value.workers.values()
        if (load := status.workers.get(worker.id))
    ]
    if not status.serving:
        after_this_request(_unavailable)
    return Readiness(status.serving, status.available_workers, workers)


@api.operation("GET", "/sessions/<path:id>/lineage")
async def get_lineage(admin: Admin, id: str) -> Lineage:
    """A session's prefixes, each from the root and as far as its worker still holds it."""
    if not admin.core.config.value.session_lineage:
        raise RefusalError(404, "lineage_off", "lineages are kept only with session_lineage = true")
    branches: list[Branch] = await ask(admin.core.selector, partial(InspectLineage, session=id))
    if not branches:
        raise RefusalError(404, "session_not_found", "no lineage is known for that session")
    lineage = Lineage(id, [], [])
    for branch in branches:
        if (row := await _holder_of(admin, branch)) and (keys := _held_keys(branch.prompt, row)):
            worker = row.target.worker
            lineage.branches.append(keys)
            lineage.holders.append(BranchHolder(worker.id, branch.rank, worker.url, row.disk))
    return lineage


async def _holder_of(admin: Admin, branch: Branch) -> TargetRow | None:
    worker = admin.core.fleet.value.workers.get(branch.worker_id)
    if worker is None or branch.model not in worker.facts.models:
        return None
    pin = Constraints(pinned_worker=worker.id, pinned_rank=branch.rank)
    request = Request(id="", model=branch.model, prompt=branch.prompt, constraints=pin)
    return next(iter(rows_of(await survey(admin, request, Leg(role=worker.role)))), None)


def _held_keys(prompt: Prompt, row: TargetRow) -> list[int]:
    """An engine caches whole blocks, so the end of a prompt that is held whole may be missing."""
    if row.disk and row.disk + (row.target.worker.facts.block_size or 1) > prompt.tokens:
        return prompt.rough
    return prompt.rough[: round(row.disk / (prompt.tokens_per_rough_block or 1))]


async def _unavailable(response: ResponseTypes) -> ResponseTypes:
    response.status_code = 503
    return response


async def _loads_with(admin: Admin, request: Request, leg: Leg) -> list[PotentialLoad]:
    size, tokens = block_size_of(model_named(admin, request.model)[0]), request.prompt.tokens
    output: dict[tuple[int, int], float] = await ask(admin.core.reservations, InspectOutput)
    decision = await survey(admin, request, leg)
    counted = decision.terms.get(DECODE_BLOCKS) if decision else None
    loads = []
    for index, row in enumerate(rows_of(decision)):
        worker_id, rank = row.target.worker.id, row.target.rank
        plain = (row.active + tokens) / size + output.get((worker_id, rank), 0)
        blocks = plain if counted is None else counted[index]
        loads.append(
            PotentialLoad(
                worker_id=worker_id,
                dp_rank=rank,
                potential_prefill_tokens=row.owed + max(0, tokens - row.disk) * leg.prefills,
                potential_decode_blocks=math.ceil(round(blocks, 3)),
                active_requests=row.running,
            )
        )
    return loads
