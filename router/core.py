"""Wires the actors together. The daemon, the replay and the benchmarks all run this."""

from collections.abc import Callable
from functools import partial
from typing import Any

from actors.attempt import Attempt
from actors.historian import run_historian
from actors.indexer import run_indexer
from actors.load_tracker import LoadTracker
from actors.mailbox import Mailbox, Published
from actors.probe import EngineProbe
from actors.registry import WorkerStore, run_registry
from actors.selector import SelectorMessage, reads_cache, run_selector
from actors.subscriber import run_subscriber
from actors.supervisor import Supervisor
from messages.address import Address
from messages.cache import CacheEvents, Resynchronise
from messages.cluster import ClusterStatus, Membership
from messages.config import Config, WorkerSpec
from messages.fleet import Changed, Fleet, IndexerAddress, RegistryMessage, Worker
from messages.history import HistoryQuestion
from messages.load import TrackerMessage
from messages.routing import Decision
from messages.supervision import ChildSpec, StartChild, SupervisorMessage
from router.shared_key import load_shared_key

# Above anything that can be outstanding: a few messages for each open request or worker.
_RESERVE = 1_000_000


class Core:
    def __init__(
        self,
        config: Config,
        probe_for: Callable[[WorkerSpec], EngineProbe],
        store: WorkerStore | None = None,
        seed: int | None = None,
    ) -> None:
        self.config = Published(config)  # publish a new one to reload
        self.fleet = Published(Fleet())
        # Full mailboxes refuse questions; releases, loads and orders use the reserve.
        self.supervisor = Mailbox[SupervisorMessage](1024, _RESERVE)
        self.registry = Mailbox[RegistryMessage](8192, _RESERVE)
        self.selector = Mailbox[SelectorMessage](65536, _RESERVE)
        self.historian = Mailbox[HistoryQuestion](1024)
        self.key = load_shared_key(config.shared_key_path)
        self.membership: Membership | None = None  # `join_cluster` sets these two
        self.cluster: Published[ClusterStatus] | None = None
        self._probe_for = probe_for
        self._store = store
        self._seed = seed  # makes the policies' random choices repeatable
        self._cache_readers: tuple[Config, dict[str, bool]] = (config, {})
        self.config.watch(partial(self.registry.deliver, Changed()))
        self.config.watch(partial(self.selector.offer, Changed()))
        self.fleet.watch(partial(self.selector.offer, Changed()))

    def attempt(self) -> Attempt:
        return Attempt(self.fleet, self.selector)

    def supervise(self, spec: ChildSpec) -> None:
        """Add an actor to the tree."""
        self.supervisor.deliver(StartChild(spec))

    async def run(self) -> None:
        """Run until cancelled, or until an essential actor's crash loop raises `CrashLoop`."""
        past = Mailbox[Decision](8192)  # when full, a decision goes unrecorded
        selector = partial(
            run_selector,
            *(self.selector, self.fleet, self.config, past),
            *(self._seed, self.key.seed, self.membership),
        )
        registry = partial(
            run_registry, self.registry, self.fleet, self.config, self.supervisor, self, self._store
        )
        for kind, run, inbox in (
            ("selector", selector, self.selector),
            ("registry", registry, self.registry),
        ):
            self.supervise(ChildSpec(name=kind, kind=kind, run=run, mailboxes=(inbox,)))
        self.supervise(
            ChildSpec(
                name="historian",
                kind="historian",
                run=partial(run_historian, past, self.historian),
                mailboxes=(past, self.historian),
                escalates=False,
            )
        )
        await Supervisor(self.supervisor).run()

    # The rest is what the registry needs to start actors that it may not import.

    def reads_cache(self, model: str) -> bool:
        config, known = self._cache_readers
        if config is not self.config.value or len(known) > 4096:
            config, known = self._cache_readers = (self.config.value, {})
        if model not in known:
            try:
                known[model] = reads_cache(config, model)
            except ValueError:  # its plugin fails to build, which the selector reports
                return True
        return known[model]

    def indexer(self, model: str) -> tuple[ChildSpec, IndexerAddress]:
        queries = Mailbox[Any](16384)  # when full, requests go straight to the selector
        events = Mailbox[CacheEvents](64)  # when full, subscribers wait
        run = partial(run_indexer, model, queries, events, self.fleet, self.config, self.selector)
        spec = ChildSpec(
            name=f"indexer:{model}",
            kind="indexer",
            run=run,
            mailboxes=(queries, events),
            parent="registry",
        )
        return spec, IndexerAddress(queries, events)

    def load_tracker(self, worker_id: int, worker: WorkerSpec) -> tuple[ChildSpec, Address[Any]]:
        inbox = Mailbox[TrackerMessage](4096, 64)  # after a drop, it asks for the ledger again
        tracker = LoadTracker(
            worker_id, inbox, self._probe_for, self.fleet, self.config, self.selector, self.registry
        )
        return _per_worker("load_tracker", worker_id, worker.url, tracker.run, inbox), inbox

    def subscriber(self, worker: Worker) -> tuple[ChildSpec, Address[Any]]:
        inbox = Mailbox[Resynchronise](1)  # a flag: one request stands for any number
        run = partial(
            run_subscriber, worker, inbox, self.fleet, self.config, self.registry, self.key.seed
        )
        return _per_worker("subscriber", worker.id, worker.url, run, inbox), inbox


def _per_worker(
    kind: str, worker_id: int, url: str, run: Callable[[], Any], inbox: Mailbox[Any]
) -> ChildSpec:
    return ChildSpec(
        name=f"{kind}:{worker_id}",
        kind=kind,
        run=run,
        mailboxes=(inbox,),
        parent="registry",
        worker=url,
        escalates=False,
        period=120.0,
        max_backoff=5.0,
    )
