"""What a model's gRPC workers are like, worked out once for each change of the fleet."""

from collections import Counter
from typing import NamedTuple

from messages.fleet import ModelPools
from router.grpc.services import service_for


class GrpcPool(NamedTuple):
    pools: ModelPools
    has_http: bool
    framework: str | None  # the commonest, whose way with a chat is followed; None: all pending
    lacking: dict[str, set[int]]  # by sampling field, the workers that cannot take it
    workers: frozenset[int]  # on either transport, but for those that are pending
    vocabulary: int  # its size
    reasoning_parser: str | None  # as some engine names it


def grpc_pool(pools: ModelPools, tokenizer: str | None = None) -> GrpcPool:
    """Given a tokenizer's checksum, it leaves out the gRPC workers that have another."""
    everyone = [target.worker for target in pools.targets if not target.rank]
    http = [each.id for each in everyone if each.transport == "http"]
    known = [(each.id, each.facts.framework, each.facts.tokens) for each in everyone]
    told = [(id, framework, tokens) for id, framework, tokens in known if tokens]
    told = [each for each in told if tokenizer in (None, each[2].tokenizer)]
    frameworks = Counter(framework for _, framework, _ in told)
    lacking: dict[str, set[int]] = {}
    for id, framework, _ in told:
        for name in service_for(framework).lacks:
            lacking.setdefault(name, set()).add(id)
    return GrpcPool(
        pools=pools,
        has_http=bool(http),
        framework=max(frameworks, key=frameworks.__getitem__, default=None),
        lacking=lacking,
        workers=frozenset([*http, *(id for id, _, _ in told)]),
        vocabulary=min((tokens.vocabulary or 2**31 for _, _, tokens in told), default=2**31),
        reasoning_parser=next(filter(None, (each.reasoning_parser for _, _, each in told)), None),
    )
