"""Fleets, prompts and small conveniences for the indexer's tests and its benchmark."""

from actors.blockkeys import chain, pack_keys, pack_tokens
from actors.indexer.index import Index
from actors.runtime.mailbox import Mailbox
from messages.config import WorkerSpec
from messages.fleet import Fleet, IndexerAddress, ModelPools, Target, Worker, WorkerFacts
from messages.routing import CacheChange, Prompt, Routed

_UNUSED = Mailbox(1)


def worker(id, *, incarnation=0, ranks=1, capacity=None, subscriber=None, checkpoints=None):
    return Worker(
        id=id,
        incarnation=incarnation,
        spec=WorkerSpec(url=f"http://127.0.0.1:{10000 + id}"),
        origin="config",
        facts=WorkerFacts(ranks=ranks, kv_capacity_tokens=capacity, checkpoints=checkpoints),
        tracker=_UNUSED,
        subscriber=subscriber,
    )


def targets_of(workers):
    return tuple(Target(each, rank) for each in workers for rank in range(each.facts.ranks))


def fleet_of(workers, models=("m",)):
    indexer = IndexerAddress(_UNUSED, _UNUSED)
    pools = {
        name: ModelPools(name=name, targets=targets_of(workers), pools={}, indexer=indexer)
        for name in models
    }
    return Fleet(workers={each.id: each for each in workers}, models=pools)


def index_of(workers, budget_bytes=2**40):
    index = Index(budget_bytes)
    index.follow(targets_of(workers))
    return index


def keys_of(blocks, root=0):
    """Chained keys, one for each number in `blocks`."""
    return chain(pack_tokens(blocks), 4, root)


def prompt_of(keys):
    """A prompt whose blocks, exact and rough alike, are one token long."""
    return Prompt(tokens=len(keys), chains={1: keys}, rough=keys, tokens_per_rough_block=1.0)


def routed(worker_id, keys):
    return Routed([CacheChange(worker_id, 0, 0, pack_keys(keys))])


def columns(overlaps):
    """Every column as a list, with each None spelled out."""
    found = {"approximate": [0.0] * len(overlaps.targets)}
    before = found["approximate"]
    if overlaps.approximate is not None:
        found["approximate"] = overlaps.approximate.tolist()
    for tier in ("device", "host", "disk"):
        column = getattr(overlaps, tier)
        found[tier] = before = before if column is None else column.tolist()
    return found


def settle(index, now=0.0):
    """Run the upkeep that is due. Returns the number of slices that it took."""
    slices = 0
    while index.tidy_at() <= now:
        index.tidy(now)
        slices += 1
    return slices
