"""The steps that narrow a request's candidates, before its policy sees them."""

from collections.abc import Collection

import numpy as np

from actors.selector.loads.targets import Col
from actors.selector.placement.candidates import Candidates
from messages.config import Config
from messages.routing import Constraints, Mask, Refusal, Request


def keep_able(candidates: Candidates, request: Request, closed: Mask | None) -> Refusal | None:
    """Keep those that may serve the request. `closed` marks the targets with a share of 0."""
    leg = candidates.leg
    if not len(candidates):
        reasons = ", ".join(f"{len(e.positions)} {e.reason}" for e in candidates._excluded)
        message = f"No {leg.role} worker for {request.model!r} is available"
        return Refusal(
            "no_available_workers", f"{message} ({reasons})." if reasons else f"{message}."
        )
    if request.constraints and (refusal := _constrain(candidates, request.constraints)):
        return refusal
    if leg.surveys:
        return None
    if closed is not None and not candidates._keep(~closed[candidates._positions], "share_is_zero"):
        message = f"The available workers for {request.model!r} all have a share of 0."
        return Refusal("no_available_workers", message)
    if (windows := candidates._model.context_tokens) is not None:
        # What fits nowhere goes to the longest window, whose engine gives the error.
        windows = windows[candidates._positions]
        needed = min(sequence_tokens(request), windows.max())
        candidates._prefer(windows >= needed, "context_too_short")
    avoid(candidates, leg.tried, "failed_this_request")
    return None


def avoid(candidates: Candidates, worker_ids: Collection[int], reason: str) -> None:
    if worker_ids:
        candidates._prefer(~np.isin(candidates.worker_ids, list(worker_ids)), reason)


def prefer_target(candidates: Candidates, worker_id: int, rank: int | None, reason: str) -> bool:
    keep = candidates.worker_ids == worker_id
    if rank is not None:
        keep &= candidates._column(Col.RANK) == rank
    return candidates._prefer(keep, reason)


def shed_overloaded(candidates: Candidates, limits: list[tuple[int, float]]) -> bool:
    """False if all are overloaded."""
    overloaded = np.zeros(len(candidates), np.bool_)
    for column, limit in limits:
        overloaded |= candidates._column(column) >= limit
    return candidates._keep(~overloaded, "overloaded")


def overload_limits(config: Config) -> list[tuple[int, float]]:
    """Those that are set, each with its column of the table."""
    limits = (
        (Col.REQUESTS, config.worker_max_concurrent_requests),
        (Col.KV_USAGE, config.worker_overload_token_usage),
        (Col.WAITING, config.worker_overload_waiting_requests),
    )
    return [(column, limit) for column, limit in limits if limit is not None]


def sequence_tokens(request: Request) -> int:
    prompt = request.prompt
    return (prompt.longest or prompt.tokens) + (request.expected_output_tokens or 1)


def _constrain(candidates: Candidates, constraints: Constraints) -> Refusal | None:
    allowed, pinned = constraints.allowed_workers, constraints.pinned_worker
    if pinned is not None:
        if allowed is not None and pinned not in allowed:
            message = f"The pinned worker {pinned} is not among the allowed ones."
            return Refusal("pinned_worker_not_allowed", message)
        if not prefer_target(candidates, pinned, constraints.pinned_rank, "not_pinned"):
            message = f"The pinned worker {pinned}, or its rank, is not available for this model."
            return Refusal("no_available_workers", message)
    if allowed is not None and not candidates._keep(
        np.isin(candidates.worker_ids, list(allowed)), "not_allowed"
    ):
        return Refusal("workers_filtered_out", "No available worker is among the allowed ones.")
    for label in constraints.required_labels:
        if not candidates._keep(candidates.labelled(label), "label_missing"):
            return Refusal("workers_filtered_out", f"No available worker has the label {label!r}.")
    return None
