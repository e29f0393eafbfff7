"""Reports the other router's feeds as subscribers would, so each tracker checks them as usual."""

from actors.findings import Cause
from messages.address import Address
from messages.findings import Finding
from messages.fleet import FeedShape, Fleet, RemoteFeed, Worker
from messages.inboxes import RegistryInbox
from messages.load import FeedStatus
from messages.remote_index import IndexedWorker

_UNREACHED = FeedStatus(state="connecting", detail="The remote index gives no overlaps for it.")


class Feeds:
    def __init__(self, registry: Address[RegistryInbox]) -> None:
        self._registry = registry
        self._told: dict[int, FeedStatus] = {}  # by worker

    def follow(self, fleet: Fleet, theirs: dict[str, IndexedWorker] | None) -> list[str]:
        """`theirs` is by URL, and None during an outage. Says which workers it lacks, and how."""
        self._told = {id: status for id, status in self._told.items() if id in fleet.workers}
        indexed = {name for name, pools in fleet.models.items() if pools.indexer}
        lacking = []
        for worker in fleet.workers.values():
            models = indexed.intersection(worker.facts.models)
            if worker.spec.kv_events == "off" or not models:
                continue
            status = _UNREACHED
            if theirs is not None:
                twin = theirs.get(worker.url)
                if difference := _difference(worker, models, twin):
                    lacking.append(f"{worker.url} {difference}")
                if twin:
                    self._tell_registry(worker, twin)
                if twin and twin.feed and not difference:
                    status = twin.feed
            is_news = worker.subscriber and self._told.get(worker.id) != status
            if is_news and worker.tracker.offer(status):
                self._told[worker.id] = status
        return lacking

    def _tell_registry(self, worker: Worker, twin: IndexedWorker) -> None:
        if worker.remote_feed != (twin.feed is not None):
            self._registry.offer(RemoteFeed(worker.id, twin.feed is not None))
        elif twin.feed:
            size = twin.feed.block_size or twin.block_size
            kept = twin.feed.checkpoints
            if size and (size, kept) != (worker.feed_block_size, worker.feed_checkpoints):
                self._registry.offer(FeedShape(worker.id, worker.incarnation, size, kept))


def _difference(worker: Worker, models: set[str], twin: IndexedWorker | None) -> str | None:
    if twin is None:
        return "is unknown there, or has not answered there"
    if missing := models.difference(twin.models):
        return f"does not serve {min(missing)} there"
    if twin.ranks != worker.facts.ranks:
        return f"has ranks = {worker.facts.ranks} here, and {twin.ranks} there"
    if twin.feed is None and (worker.spec.kv_events or worker.facts.event_sources):
        return "has no feed there"
    return None


def lacking_workers(lacking: list[str]) -> Finding:
    more = f" (and {len(lacking) - 1:,} more)" if len(lacking) > 1 else ""
    workers = "1 worker" if len(lacking) == 1 else f"{len(lacking):,} workers"
    return Cause.index_lacks_workers(
        f"{lacking[0]}{more}. Such a worker is routed approximately.",
        title=f"The remote index lacks {workers}",
    )
