"""What a classifier is, and what it may see of the fleet. Plugins import these from `policy`."""

from collections.abc import Callable

from msgspec import Struct

from messages.config import Role
from messages.fleet import Target
from messages.routing import Refusal, Request

Classifier = Callable[[Request], Request | Refusal]


class RankView(Struct, frozen=True, kw_only=True):
    worker_id: int
    rank: int
    role: Role
    labels: dict[str, str]
    block_size: int | None
    kv_capacity_tokens: int | None


class FleetView(Struct, frozen=True):
    """The ranks that serve a request's model and are not draining, whether healthy or not."""

    ranks: tuple[RankView, ...]
    block_size: int | None  # the largest, if they differ
    kv_capacity_tokens: int | None  # the sum of those that are known


class FleetClassifier(Struct, frozen=True):
    """Decorates a classifier that takes a `FleetView` after the request."""

    classify: Callable[[Request, FleetView], Request | Refusal]

    def __call__(self, request: Request, fleet: FleetView) -> Request | Refusal:
        return self.classify(request, fleet)


def fleet_view(targets: tuple[Target, ...]) -> FleetView:
    ranks = tuple(
        RankView(
            worker_id=worker.id,
            rank=target.rank,
            role=worker.role,
            labels=dict(worker.spec.labels),
            block_size=worker.facts.block_size,
            kv_capacity_tokens=worker.facts.kv_capacity_tokens,
        )
        for target in targets
        if not (worker := target.worker).draining
    )
    block_size = max((rank.block_size or 0 for rank in ranks), default=0)
    capacity = sum(rank.kv_capacity_tokens or 0 for rank in ranks)
    return FleetView(ranks, block_size or None, capacity or None)
