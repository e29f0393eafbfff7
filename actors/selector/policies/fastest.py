"""The default: the target where the request costs the least time, its own and that of others."""

import numpy as np

from actors.selector.policy import (
    Candidates,
    Cheapest,
    Column,
    Input,
    Policy,
    PolicyType,
    Request,
    Scorer,
    Settings,
    prefill_secs,
)

_OWN_WEIGHT = 4.0  # prefill also takes GPU time from the requests that follow
_WEIGHT_PER_RUNNING = 0.05  # and stalls those that are decoding
_SECS_PER_ACTIVE_TOKEN = 0.0005 / 512
_SECS_PER_RUNNING = 0.0005
_SECS_PER_EXCESS_TOKEN = 1e-4
_FULL = 0.95  # of capacity; outputs grow into the rest
_HOST_CREDIT, _DISK_CREDIT = 0.75, 0.25
_NEAR_TIE = 0.02


class TimeCost(Scorer):
    inputs = Input.CACHE | Input.LOAD

    def score(self, request: Request, candidates: Candidates) -> dict[str, Column]:
        tokens = request.prompt.tokens
        running, active, slowness = (
            candidates.running,
            candidates.active_tokens,
            candidates.slowness,
        )
        terms = {
            "decoding": (active * _SECS_PER_ACTIVE_TOKEN + running * _SECS_PER_RUNNING) * slowness
        }
        cached = _usable(candidates)
        if candidates.leg.prefills:
            weight = (running * _WEIGHT_PER_RUNNING + _OWN_WEIGHT) * slowness
            terms["prefill"] = prefill_secs(tokens, cached) * weight
            # A first token that is late is likely to be later still.
            terms["backlog"] = candidates.backlog_secs + 0.5 * candidates.overdue_secs
        excess = active + tokens - candidates.kv_capacity * _FULL
        if excess[excess.argmax()] > 0:
            # Running requests may share the cached part, so only the rest surely needs room.
            terms["kv_full"] = np.clip(excess, 0, tokens - cached) * _SECS_PER_EXCESS_TOKEN
        return terms


def _usable(candidates: Candidates) -> Column:
    device = candidates.cached
    if not candidates.tiered:
        return device
    host, disk = candidates.cached_with_host, candidates.cached_with_disk
    return device + _HOST_CREDIT * (host - device) + _DISK_CREDIT * (disk - host)


POLICY = PolicyType(
    Settings,
    lambda settings: Policy(scorers=(TimeCost(),), picker=Cheapest(_NEAR_TIE), binds_late=True),
)
