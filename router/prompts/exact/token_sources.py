"""Which of a model's workers decide its tokens, and may be shown a prompt for that."""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from messages.fleet import ANONYMOUS, ModelPools, Worker
from messages.routing import Constraints


class TokenSources(NamedTuple):
    pools: ModelPools
    framework: str  # the commonest among those with a feed, whose tokens must be matched
    workers: tuple[Worker, ...]  # of that framework, and not draining
    turn: "count[int]"


def token_sources(
    pools: ModelPools, turn: "count[int]", constraints: Constraints | None
) -> TokenSources:
    everyone: Iterable[Worker] = {each.worker.id: each.worker for each in pools.targets}.values()
    if constraints:
        everyone = list(filter(constraints.allow, everyone))
    everyone = [worker for worker in everyone if worker.transport == "http"] or everyone
    fed = [worker for worker in everyone if worker.subscriber is not None] or everyone
    frameworks = Counter(w.facts.framework for w in [w for w in fed if not w.draining] or fed)
    commonest = max(frameworks, key=frameworks.__getitem__, default=ANONYMOUS)
    workers = tuple(w for w in fed if w.facts.framework == commonest and not w.draining)
    asked = tuple(w for w in workers if w.transport == "http")  # gRPC has no /tokenize
    return TokenSources(pools, commonest, asked, turn)


def excludes_any(constraints: Constraints) -> bool:
    named = constraints.pinned_worker is not None or constraints.allowed_workers is not None
    return named or bool(constraints.required_labels)
