"""The supervision tree: every actor, with its parent, its inbox and its restart rule.

    supervisor
    ├── registry, selector, limiter, reservations   (essential)
    ├── gateway, historian, sampler, cluster
    ├── ledger                                      (if state is kept)
    ├── remote_index                                (with indexer_url, in place of the subscribers)
    ├── gateway_process:N                           (if there are several)
    ├── upkeep:NAME                                 (the loops that are not actors)
    ├── source:N                                    (each [[discovery]] table)
    ├── indexer:MODEL                               (essential)
    └── worker:ID
        ├── load_tracker:ID
        └── subscriber:ID

An essential actor that keeps crashing ends the daemon. The others are restarted for ever.
The daemon, the replay and the benchmarks all run this tree.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar, cast

from actors.attempt import Attempt, Caller
from actors.cluster import Cluster, ClusterLink
from actors.gateway import WorkerConnections, run_gateway_inbox
from actors.historian import run_historian
from actors.indexer import run_indexer
from actors.ledger import LedgerStore, run_ledger
from actors.limiter import run_limiter
from actors.load_tracker import LoadTracker
from actors.probe import EngineProbe
from actors.registry import Registry, WorkerSource, WorkerStore
from actors.remote_index import IndexLink, RemoteIndex
from actors.reservations import run_reservations
from actors.runtime.mailbox import Mailbox
from actors.runtime.snapshots import Published
from actors.runtime.supervisor import ChildSpec, Run, Supervisor, essential, for_ever, upkeep_child
from actors.selector import CacheReaders, Succession, run_selector
from actors.subscriber import Subscriber
from actors.subscriber.feed import key_fingerprint
from actors.subscriber.stream import Subscribe
from messages import inboxes
from messages.address import Address
from messages.cluster import Membership
from messages.config import Config, WorkerSpec
from messages.fleet import Changed, Fleet, Worker
from messages.supervision import (
    Start,
    StartIndexer,
    StartSource,
    StartSubscriber,
    StartTracker,
    StartUpkeep,
    StopChild,
)
from router.storage.memories import SealedMemories
from router.storage.shared_key import SharedKey

__all__ = ["Core", "CoreAccess", "Run"]

T = TypeVar("T")

# A full mailbox refuses questions. What must not be lost, such as a release, uses its reserve.
_RESERVE = 1_000_000  # above anything that can be outstanding


class CoreAccess:
    """All that the gateway needs of the actors. In a gateway process, the addresses are remote."""

    def __init__(
        self,
        config: Published[Config],
        caller: Caller,
        limiter: Address[inboxes.LimiterInbox],
        key: SharedKey,
    ) -> None:
        self.config = config  # publish a new one to reload
        self.caller = caller
        self.fleet = caller.fleet
        self.selector = caller.selector
        self.limiter = limiter
        self.shared_key = key

    def attempt(self) -> Attempt:
        return Attempt(self.caller)


class Core(CoreAccess):
    """The actors' inboxes, and the snapshots that they publish."""

    selector: Mailbox[inboxes.SelectorInbox]
    limiter: Mailbox[inboxes.LimiterInbox]

    def __init__(
        self,
        config: Published[Config],
        probe_for: Callable[[WorkerSpec], EngineProbe],
        *,
        key: SharedKey | None = None,
        first_fleet: Fleet | None = None,  # a predecessor's ids
        subscribe: Subscribe | None = None,  # to the KV events of gRPC workers
        store: WorkerStore | None = None,
        ledger_store: LedgerStore | None = None,
        cluster_link: ClusterLink | None = None,
        index_link: IndexLink | None = None,
        seed: int | None = None,  # makes the policies' random choices repeatable
    ) -> None:
        selector = Mailbox[inboxes.SelectorInbox](65536, _RESERVE)
        caller = Caller(Published(first_fleet or Fleet()), selector)
        limiter = Mailbox[inboxes.LimiterInbox](65536, _RESERVE)
        super().__init__(config, caller, limiter, key or SharedKey())
        self.supervisor = Mailbox[inboxes.SupervisorInbox](1024, _RESERVE)
        self.registry = Mailbox[inboxes.RegistryInbox](8192, _RESERVE)
        self.reservations = Mailbox[inboxes.ReservationsInbox](8192, _RESERVE)
        self.gateway = Mailbox[inboxes.GatewayInbox](8192, _RESERVE)
        self.historian = Mailbox[inboxes.HistorianInbox](1024)
        self.ledger = Mailbox[inboxes.LedgerInbox](1024, _RESERVE) if ledger_store else None
        self.sampler = Mailbox[inboxes.SamplerInbox](256)
        self.cluster_inbox = Mailbox[inboxes.ClusterInbox](256)  # summaries make up for a loss
        self.remote_index_inbox = Mailbox[inboxes.RemoteIndexInbox](16384)
        self.gateway_processes: dict[int, Address[inboxes.GatewayProcessInbox]] = {}  # running
        self.config.watch(self.selector)
        self.fleet.watch(self.selector)
        self.config.watch(self.registry)

        self.memories = SealedMemories(selector, self.shared_key.seed)
        self.sources: list[WorkerSource] = []
        self.reads_cache = CacheReaders(self.config)
        self.cluster = cluster_link.status if cluster_link else None
        self.remote_index = index_link.status if index_link else None
        self._handing_over = False
        self._upkeep: dict[str, Run] = {}
        self._probe_for, self._subscribe, self._seed = probe_for, subscribe, seed
        self._store, self._ledger_store = store, ledger_store
        self._cluster_link, self._index_link = cluster_link, index_link

    @property
    def handing_over(self) -> bool:
        """To a successor, which would not hear of an edit or of a new worker's id."""
        return self._handing_over

    @handing_over.setter
    def handing_over(self, value: bool) -> None:
        self._handing_over = value
        self.registry.deliver(Changed())

    def use_sources(self, sources: Sequence[WorkerSource]) -> None:
        """These follow the configuration file. Only those that are new in their place start."""
        for number, (old, new) in enumerate(zip_longest(self.sources, sources), 1):
            if new is None:
                self.supervisor.deliver(StopChild(f"source:{number}"))
            elif new is not old:
                new.latest.watch(self.registry)
                self.supervisor.deliver(StartSource(number))
            if new is not old:
                self.registry.deliver(Changed())
        self.sources[:] = sources

    def keep_up(self, loops: Mapping[str, Run]) -> None:
        """Run each of these for ever, as the child `upkeep:NAME`."""
        self._upkeep |= loops
        for name in loops:
            self.supervisor.deliver(StartUpkeep(name))

    async def run(
        self,
        connections: WorkerConnections | None = None,
        sampler: Run | None = None,
        gateway_processes: Sequence[Run] = (),
    ) -> None:
        """Run until cancelled, or until an essential actor's crash loop raises `CrashLoop`."""
        gateway = partial(
            run_gateway_inbox, self.gateway, self.caller, connections, self.gateway_processes
        )
        historian = partial(run_historian, self.historian, self.selector, self.config)
        permanent = [
            *self._essential_actors(),
            for_ever("gateway", gateway, self.gateway),
            for_ever("historian", historian, self.historian),
            *self._optional_actors(),
        ]
        for number, run in enumerate(gateway_processes, 1):
            permanent.append(for_ever(f"gateway_process:{number}", run, max_backoff=2.0))
        if sampler:
            permanent.append(for_ever("sampler", sampler, self.sampler))
        await Supervisor(self.supervisor, self._started_by).run(permanent)

    def _essential_actors(self) -> Iterator[ChildSpec]:
        fleet, config, key_seed = self.fleet, self.config, self.shared_key.seed
        remote_secs = config.value.indexer_timeout_secs if self.remote_index else 0.0
        workers = (self.reads_cache, self.sources, self._store, lambda: self.handing_over)
        registry = Registry(self.registry, fleet, config, self.supervisor, *workers, remote_secs)
        yield essential("registry", registry.run, self.registry)

        link, callers = self._cluster_link, (self.gateway, self.reservations)
        membership = Membership(link.roll.own_id, self.cluster_inbox) if link else None
        kept = (Succession(key_seed), self._seed, membership)
        run = partial(run_selector, self.selector, fleet, config, callers, *kept)
        yield essential("selector", run, self.selector)

        run = partial(run_limiter, self.limiter, config, self.cluster, self.cluster_inbox, key_seed)
        yield essential("limiter", run, self.limiter)

        run = partial(run_reservations, self.reservations, config, Caller(fleet, self.selector))
        yield essential("reservations", run, self.reservations)

    def _optional_actors(self) -> Iterator[ChildSpec]:
        peers = (self.fleet, self.selector, self.registry)
        if self.ledger and (store := self._ledger_store):
            run = partial(run_ledger, self.ledger, store, self.config, self.selector, self.limiter)
            yield for_ever("ledger", run, self.ledger)
        if self._cluster_link:
            cluster = Cluster(
                self._cluster_link, self.cluster_inbox, *peers, self.limiter, self.gateway
            )
            yield for_ever("cluster", cluster.run, self.cluster_inbox, max_backoff=2.0)
        if self._index_link:  # requests pass through it, so it is back soon
            inbox, secs = self.remote_index_inbox, self.config.value.indexer_timeout_secs
            fingerprint = key_fingerprint(self.shared_key.seed)
            index = RemoteIndex(self._index_link, fingerprint, secs, inbox, *peers)
            yield for_ever("remote_index", index.run, inbox, max_backoff=0.1)

    def _started_by(self, order: Start) -> Iterator[ChildSpec]:
        """The children that start later, and those that come and go."""
        fleet, config = self.fleet, self.config
        match order:
            case StartUpkeep(name):
                yield upkeep_child(name, self._upkeep[name])
            case StartSource(number) if number <= len(self.sources):  # else a reload removed it
                yield for_ever(f"source:{number}", self.sources[number - 1].run)
            case StartIndexer(model, address):
                queries, events = _inbox(address.queries), _inbox(address.events)
                onward = self.remote_index_inbox if self.remote_index else self.selector
                run = partial(run_indexer, model, queries, events, fleet, config, onward)
                yield essential(f"indexer:{model}", run, queries, events)
            case StartTracker(worker):
                inbox, peers = _inbox(worker.tracker), (self.selector, self.registry, self.gateway)
                tracker = LoadTracker(worker, inbox, self._probe_for, fleet, config, *peers)
                yield ChildSpec(name=f"worker:{worker.id}", worker=worker.url)
                yield _below(worker, "load_tracker", tracker.run, inbox)
            case StartSubscriber(worker) if worker.subscriber and not self.remote_index:
                flag = _inbox(worker.subscriber)
                yield _below(worker, "subscriber", self.subscriber(worker, flag), flag)

    def subscriber(self, worker: Worker, inbox: Mailbox[inboxes.SubscriberInbox]) -> Run:
        """The replay has simulated feeds in its place."""
        peers = (self.fleet, self.config, self.registry)
        return Subscriber(worker, inbox, *peers, self.shared_key.seed, self._subscribe).run


def _below(worker: Worker, kind: str, run: Run, inbox: Mailbox[T]) -> ChildSpec:
    branch = f"worker:{worker.id}"
    return for_ever(f"{kind}:{worker.id}", run, inbox, parent=branch, worker=worker.url)


def _inbox(address: Address[T]) -> Mailbox[Any]:
    """The registry makes the mailboxes of the actors that it asks for."""
    return cast(Mailbox[Any], address)
