"""The registry's state: who the workers are, how they pool, and which actors that takes."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from actors.edits import worth_keeping
from actors.registry.rules import conflict
from actors.registry.sources import Listed
from actors.runtime.mailbox import Mailbox
from messages.cache import Resynchronise
from messages.config import Role, WorkerSpec
from messages.fleet import (
    EditRefusal,
    FeedShape,
    Fleet,
    Identities,
    Identity,
    IndexerAddress,
    ModelPools,
    Origin,
    StoredWorker,
    Target,
    Worker,
    WorkerFacts,
)
from messages.supervision import Start, StartIndexer, StartSubscriber, StartTracker, StopChild

_DEPARTED_SECS = 900.0  # long enough for a replacement to load its model
_MOST_DEPARTED = 1024
_MOST_AWAITED = 100_000


class Roster:
    """Edits on top of a snapshot. Nothing outside sees them until `commit`."""

    def __init__(
        self, fleet: Fleet, reads_cache: Callable[[str], bool], remote_index_secs: float = 0.0
    ) -> None:
        self._reads_cache = reads_cache  # whether a model's policies do
        self._remote_index_secs = remote_index_secs  # its deadline; 0 without one
        self._workers = dict(fleet.workers)
        self._ids_by_url = {worker.url: worker.id for worker in fleet.workers.values()}
        self._models = dict(fleet.models)
        self._next_id = fleet.next_worker_id
        self.edits = self._published_edits = fleet.edits
        self.awaited = self._published_awaited = fleet.awaited
        self._departed = fleet.departed
        self._leaving_names: set[str] = set()
        self._stale_models: set[str] = set()
        self._fresh_feeds: set[int] = set()  # workers whose subscriber has yet to start
        self._orders: list[Start | StopChild] = []
        self.changed = False

    def find(self, url: str) -> Worker | None:
        return self._workers.get(self._ids_by_url.get(url, 0))

    def resume(self, earlier: Identities) -> None:
        """Go on from the state file, unless a predecessor or the last snapshot knows better."""
        if self._next_id == 1:
            self.awaited = dict(islice(earlier.by_url.items(), _MOST_AWAITED))
        self._next_id = max(self._next_id, earlier.next_id)
        self.changed = True

    def stop_awaiting(self) -> None:
        self.awaited, self.changed = {}, True

    def identities(self) -> Identities:
        return identities_of(self._workers.values(), self.awaited, self._next_id)

    def add(self, spec: WorkerSpec, origin: Origin, drained: bool = False) -> Worker | EditRefusal:
        if spec.url in self._ids_by_url:
            message = f"{spec.url} is already worker {self._ids_by_url[spec.url]}."
            return EditRefusal("worker_exists", message)
        if spec.url in self.awaited:
            if self.awaited is self._published_awaited:
                self.awaited = dict(self.awaited)
            worker_id = self.awaited.pop(spec.url).id
        else:
            worker_id, self._next_id = self._next_id, self._next_id + 1
        self._ids_by_url[spec.url] = worker_id
        worker = Worker(
            id=worker_id,
            incarnation=0,
            spec=spec,
            origin=origin,
            facts=WorkerFacts(),
            drained=drained,
            tracker=Mailbox(4096, 64),  # when full, an observation is lost
        )
        self._orders.append(StartTracker(worker))
        self._workers[worker_id] = worker
        return self.revise(worker)

    def update(
        self,
        worker_id: int,
        settings: dict[str, Any],
        draining: bool | None,
        moving: bool | None = None,
    ) -> Worker | EditRefusal:
        """Change these settings only, on top of any edit that their author has not seen."""
        if (worker := self._workers.get(worker_id)) is None:
            return _not_found(worker_id)
        spec = replace(worker.spec, **settings)
        if problem := conflict(spec):
            return EditRefusal("invalid_worker", ": ".join(problem))
        if spec.url != worker.url:
            return EditRefusal("invalid_worker", "A worker's url cannot change: add a new worker.")
        drained = worker.drained if draining is None else draining
        moving = worker.moving if moving is None else moving
        return self.revise(worker, spec=spec, drained=drained, moving=moving)

    def remove(self, worker_id: int) -> Worker | EditRefusal:
        worker = self._workers.pop(worker_id, None)
        if worker is None:
            return _not_found(worker_id)
        del self._ids_by_url[worker.url]
        self._orders.append(StopChild(f"worker:{worker_id}"))
        self._stale_models.update(worker.facts.models)
        facts = worker.facts
        self._leaving_names.update(facts.models, facts.aliases, _adapters_of(facts))
        self.changed = True
        return worker

    def discovered(self, worker_id: int, facts: WorkerFacts) -> None:
        if worker := self._workers.get(worker_id):
            self.revise(worker, discovered=facts)

    def saw_feed_shape(self, shape: FeedShape) -> None:
        worker, seen = self._workers.get(shape.worker_id), (shape.block_size, shape.checkpoints)
        if not worker or worker.incarnation != shape.incarnation:
            return
        if (worker.feed_block_size, worker.feed_checkpoints) != seen:
            self.revise(worker, feed_block_size=seen[0], feed_checkpoints=seen[1])

    def saw_remote_feed(self, worker_id: int, exists: bool) -> None:
        if (worker := self._workers.get(worker_id)) and worker.remote_feed != exists:
            self.revise(worker, remote_feed=exists)

    def follow(self, listed: Iterable[Listed]) -> list[Worker]:
        """Add or revise these workers, and return the revised ones. `retire` does the rest."""
        revised = []
        for each in listed:
            if worker := self.find(url := each.spec.url):
                revised.append(self.revise(worker, **each._asdict()))
                continue
            known = self.edits.get(url) or self.awaited.get(url)
            added = self.add(each.spec, each.origin, bool(known and known.draining))
            if each.withdrawn and isinstance(added, Worker):
                self.revise(added, **each._asdict())
        return revised

    def follow_policies(self) -> None:
        """A new policy may need feeds and an index, or no longer."""
        for worker in list(self._workers.values()):
            self.revise(worker)
        self._stale_models.update(self._models)
        self.changed = True

    def retire(self, listed: Container[str], origins: Container[Origin], *, patient: bool) -> bool:
        """Remove the workers of these origins that are not listed. False if that must wait."""
        theirs = [worker for worker in self._workers.values() if worker.origin in origins]
        dropped = [worker for worker in theirs if worker.url not in listed]
        if dropped and patient and any(w.url in listed and w.discovered is None for w in theirs):
            return False
        for worker in dropped:
            self.remove(worker.id)
            if worker.origin != "config" and (edit := self.edits.get(worker.url)) and edit.draining:
                # The next machine to get this address is another worker, on every replica.
                undone = replace(edit, draining=False, changed_at=edit.changed_at + 0.001)
                self.own_edits()[worker.url] = undone
        return True

    def stored(self, now: float) -> list[StoredWorker]:
        if len(kept := worth_keeping(self.edits, now)) < len(self.edits):
            self.edits = kept
        return list(self.edits.values())

    def own_edits(self) -> dict[str, StoredWorker]:
        """`edits`, as a copy that may be changed."""
        if self.edits is self._published_edits:
            self.edits = dict(self.edits)
        self.changed = True
        return self.edits

    def commit(self, now: float = 0.0) -> tuple[Fleet, list[Start | StopChild]]:
        """The new snapshot, and the orders to give the supervisor once it is published."""
        members: defaultdict[str, list[Worker]] = defaultdict(list)
        adapters: dict[str, tuple[str, str]] = {}
        aliases: dict[str, str] = {}
        for worker in self._workers.values():
            for alias, model in worker.facts.aliases.items():
                if model in worker.facts.models:
                    aliases[alias] = model
            for model in worker.facts.models:
                members[model].append(worker)
            if worker.facts.adapters:
                adapters |= _adapters_of(worker.facts)
        for model in sorted(self._stale_models):
            self._repool(model, members[model])
        self._note_departures({*self._models, *aliases, *adapters}, now)
        fleet = Fleet(
            workers=dict(self._workers),
            models=dict(self._models),
            adapters=adapters,
            aliases=aliases,
            next_worker_id=self._next_id,
            edits=self.edits,
            awaited=self.awaited,
            departed=self._departed,
        )
        self._published_edits, self._published_awaited = self.edits, self.awaited
        orders, self._orders = self._orders, []
        self._stale_models.clear()
        self._fresh_feeds.clear()
        self.changed = False
        return fleet, orders

    def revise(self, old: Worker, **changes: Any) -> Worker:
        new = replace(old, **changes)
        draining, moving = new.drained or new.withdrawn, new.drained and new.moving
        new = replace(new, facts=_effective_facts(new), draining=draining, moving=moving)
        cached_models = [model for model in new.facts.models if self._reads_cache(model)]
        has_feed = _has_remote_feed if self._remote_index_secs else _has_feed
        wants_feed = bool(cached_models) and has_feed(new)
        had_feed = old.subscriber is not None
        if wants_feed != had_feed or _cache_identity(new) != _cache_identity(old):
            new = replace(new, incarnation=old.incarnation + 1)
            new = replace(new, feed_block_size=None, feed_checkpoints=None)
            new = replace(new, facts=_effective_facts(new), subscriber=None)
            if wants_feed:
                new = replace(new, subscriber=Mailbox(1))  # one request stands for any number
                self._fresh_feeds.add(new.id)
                self._orders.append(StartSubscriber(new))
            elif had_feed:
                self._orders.append(StopChild(f"subscriber:{new.id}"))
        self._workers[new.id] = new
        self._stale_models.update(old.facts.models, new.facts.models)
        self.changed = True
        return new

    def _note_departures(self, served: set[str], now: float) -> None:
        departed = self._departed | dict.fromkeys(self._leaving_names, now + _DEPARTED_SECS)
        kept = [(name, end) for name, end in departed.items() if end > now and name not in served]
        self._departed, self._leaving_names = dict(kept[-_MOST_DEPARTED:]), set()

    def _repool(self, model: str, workers: list[Worker]) -> None:
        old = self._models.pop(model, None)
        indexer = old.indexer if old else None
        if not (workers and self._reads_cache(model)):
            if indexer:
                self._orders.append(StopChild(f"indexer:{model}"))
            indexer = None
        elif indexer is None:
            # When these are full, requests go straight to the selector, and subscribers wait.
            indexer = IndexerAddress(Mailbox(16384), Mailbox(64), self._remote_index_secs)
            self._orders.append(StartIndexer(model, indexer))
            for worker in workers:
                if worker.subscriber and worker.id not in self._fresh_feeds:
                    worker.subscriber.offer(Resynchronise())
        if not workers:
            return
        targets = tuple(Target(w, rank) for w in workers for rank in range(w.facts.ranks))
        pools: dict[str, dict[Role, list[int]]] = {}
        for position, target in enumerate(targets):
            roles = pools.setdefault(target.worker.facts.framework, {})
            roles.setdefault(target.worker.role, []).append(position)
        block_sizes = {w.facts.block_size for w in workers if w.subscriber and w.facts.block_size}
        self._models[model] = ModelPools(
            name=model,
            targets=targets,
            pools={
                framework: {role: tuple(positions) for role, positions in roles.items()}
                for framework, roles in pools.items()
            },
            block_sizes=tuple(sorted(block_sizes)) if indexer else (),
            has_grpc=any(worker.transport == "grpc" for worker in workers),
            has_roles=any(worker.role != "regular" for worker in workers),
            indexer=indexer,
            has_p2p=any(worker.spec.kv_p2p for worker in workers),
            is_hybrid=any(worker.facts.checkpoints for worker in workers),
            releases=frozenset((w.facts.framework, w.facts.version) for w in workers),
        )


def identities_of(
    workers: Iterable[Worker], awaited: dict[str, Identity], next_id: int
) -> Identities:
    return Identities(next_id, {w.url: Identity(w.id, w.drained) for w in workers} | awaited)


def _adapters_of(facts: WorkerFacts) -> dict[str, tuple[str, str]]:
    """By the name in a request."""
    return {
        (f"{base}:{adapter}" if facts.prefixes_adapters else adapter): (base, adapter)
        for adapter, base in facts.adapters.items()
        if base in facts.models
    }


def _effective_facts(worker: Worker) -> WorkerFacts:
    spec, told = worker.spec, worker.discovered or WorkerFacts()
    shown = worker.feed_checkpoints
    return replace(
        told,
        framework=spec.framework or told.framework,
        models=tuple(dict.fromkeys(spec.models or told.models)),
        block_size=spec.block_size or worker.feed_block_size or told.block_size,
        checkpoints=None if shown == "unneeded" else shown or told.checkpoints,
        kv_capacity_tokens=spec.kv_capacity_tokens or told.kv_capacity_tokens,
        ranks=spec.ranks or told.ranks,
        role=told.role if spec.role == "regular" else spec.role,
        bootstrap_port=spec.bootstrap_port or told.bootstrap_port,
    )


def _has_feed(worker: Worker) -> bool:
    if worker.spec.kv_events is None:
        return bool(worker.facts.event_sources)
    return worker.spec.kv_events != "off"


def _has_remote_feed(worker: Worker) -> bool:
    return worker.remote_feed and worker.spec.kv_events != "off"


def _cache_identity(worker: Worker) -> tuple[object, ...]:
    spec, facts = worker.spec, worker.facts
    source = (spec.kv_events, spec.kv_replay, spec.kv_events_token)
    # A gRPC worker's subscriber speaks its framework's service with its key, and renumbers ranks.
    caller = (
        (facts.framework, spec.api_key, facts.first_rank) if worker.transport == "grpc" else None
    )
    return (source if spec.kv_events else facts.event_sources, facts.models, facts.ranks, caller)


def _not_found(worker_id: int) -> EditRefusal:
    return EditRefusal("worker_not_found", f"There is no worker {worker_id}.")
