"""The supervision tree: every actor, with its parent, its inbox and its restart rule.

    supervisor
    ├── registry, selector, limiter, reservations   (essential)
    ├── gateway, historian, sampler, cluster
    ├── ledger                                      (if state is kept)
    ├── remote_index                                (with indexer_url, in place of the subscribers)
    ├── gateway_process:N                           (if there are several)
    ├── source:N                                    (each [[discovery]] table)
    ├── indexer:MODEL                               (essential)
    └── worker:ID
        ├── load_tracker:ID
        └── subscriber:ID

An essential actor that keeps crashing ends the daemon. The others are restarted for ever.
The daemon, the replay and the benchmarks all run this tree.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar, cast

from actors.attempt import Attempt, Caller
from actors.gateway import Connections, run_gateway_inbox
from actors.historian import run_historian
from actors.indexer import run_indexer
from actors.ledger import LedgerStore, run_ledger
from actors.limiter import run_limiter
from actors.load_tracker import LoadTracker
from actors.probe import EngineProbe
from actors.registry import Registry, WorkerSource, WorkerStore
from actors.reservations import run_reservations
from actors.runtime.mailbox import Mailbox
from actors.runtime.snapshots import Published
from actors.runtime.supervisor import ChildSpec, Supervisor
from actors.selector import CacheReaders, Succession, run_selector
from actors.subscriber import run_subscriber
from actors.subscriber.stream import Subscribe
from messages import inboxes
from messages.address import Address
from messages.cluster import ClusterStatus, Membership
from messages.config import Config, WorkerSpec
from messages.fleet import Changed, Fleet, Worker
from messages.remote_index import RemoteIndexStatus
from messages.supervision import Start, StartIndexer, StartSource, StartTracker, StopChild
from router.storage.shared_key import SharedKey, load_shared_key

T = TypeVar("T")
Run = Callable[[], Awaitable[None]]

# A full mailbox refuses questions. What must not be lost, such as a release, uses its reserve.
_RESERVE = 1_000_000  # above anything that can be outstanding
_FOR_EVER: dict[str, Any] = {"escalates": False, "max_backoff": 5.0, "period": 120.0}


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
        self.key = key

    def attempt(self) -> Attempt:
        return Attempt(self.caller)


class Core(CoreAccess):
    """The actors' inboxes, and the snapshots that they publish."""

    selector: Mailbox[inboxes.SelectorInbox]
    limiter: Mailbox[inboxes.LimiterInbox]

    def __init__(
        self,
        config: Config,
        probe_for: Callable[[WorkerSpec], EngineProbe],
        store: WorkerStore | None = None,
        seed: int | None = None,
        ledger_store: LedgerStore | None = None,
    ) -> None:
        super().__init__(
            Published(config),
            Caller(Published(Fleet()), Mailbox[inboxes.SelectorInbox](65536, _RESERVE)),
            Mailbox[inboxes.LimiterInbox](65536, _RESERVE),
            load_shared_key(config.shared_key_path),
        )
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

        self.sources = [WorkerSource("config", self.config)]  # the first to list a worker owns it
        self._handing_over = False
        self.membership: Membership | None = None  # `join_cluster` sets these two
        self.cluster: Published[ClusterStatus] | None = None
        self.remote_index: Published[RemoteIndexStatus] | None = None  # `use_remote_index` sets it
        self.reads_cache = CacheReaders(self.config)
        self.subscribe: Subscribe | None = None  # to the KV events of gRPC workers
        self._probe_for = probe_for
        self._store = store
        self._ledger_store = ledger_store
        self._seed = seed  # makes the policies' random choices repeatable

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
        for number, (old, new) in enumerate(zip_longest(self.sources[1:], sources), 1):
            if new is None:
                self.supervisor.deliver(StopChild(f"source:{number}"))
            elif new is not old:
                new.latest.watch(self.registry)
                self.supervisor.deliver(StartSource(number))
            if new is not old:
                self.registry.deliver(Changed())
        self.sources[1:] = sources

    async def run(
        self,
        connections: Connections | None = None,
        sampler: Run | None = None,
        cluster: Run | None = None,
        gateway_processes: Sequence[Run] = (),
        remote_index: Run | None = None,
    ) -> None:
        """Run until cancelled, or until an essential actor's crash loop raises `CrashLoop`."""
        fleet, config, callers = self.fleet, self.config, (self.gateway, self.reservations)
        remote_secs = config.value.indexer_timeout_secs if remote_index else 0.0
        workers = (self.reads_cache, self.sources, self._store, lambda: self.handing_over)
        registry = Registry(self.registry, fleet, config, self.supervisor, *workers, remote_secs)
        kept = (Succession(self.key.seed), self._seed)
        selector = partial(
            run_selector, self.selector, fleet, config, callers, *kept, self.membership
        )
        limiter = partial(
            run_limiter, self.limiter, config, self.cluster, self.cluster_inbox, self.key.seed
        )
        reservations = partial(
            run_reservations, self.reservations, config, Caller(fleet, self.selector)
        )
        gateway = partial(
            run_gateway_inbox, self.gateway, self.caller, connections, self.gateway_processes
        )
        historian = partial(run_historian, self.historian, self.selector, self.config)
        permanent = [
            _spec("registry", registry.run, self.registry),
            _spec("selector", selector, self.selector),
            _spec("limiter", limiter, self.limiter),
            _spec("reservations", reservations, self.reservations),
            _spec("gateway", gateway, self.gateway, **_FOR_EVER),
            _spec("historian", historian, self.historian, **_FOR_EVER),
        ]
        for number, run in enumerate(gateway_processes, 1):
            rule = _FOR_EVER | {"max_backoff": 2.0}
            permanent.append(_spec(f"gateway_process:{number}", run, **rule))
        if self.ledger and self._ledger_store:
            peers = (self.selector, self.limiter)
            ledger = partial(run_ledger, self.ledger, self._ledger_store, config, *peers)
            permanent.append(_spec("ledger", ledger, self.ledger, **_FOR_EVER))
        if sampler:
            permanent.append(_spec("sampler", sampler, self.sampler, **_FOR_EVER))
        if cluster:
            rule = _FOR_EVER | {"max_backoff": 2.0}
            permanent.append(_spec("cluster", cluster, self.cluster_inbox, **rule))
        if remote_index:  # requests pass through it, so it is back soon
            rule = _FOR_EVER | {"max_backoff": 0.1}
            permanent.append(_spec("remote_index", remote_index, self.remote_index_inbox, **rule))
        await Supervisor(self.supervisor, self._started_by).run(permanent)

    def _started_by(self, order: Start) -> Iterator[ChildSpec]:
        """The actors that come and go with sources, models and workers."""
        fleet, config = self.fleet, self.config
        if isinstance(order, StartSource):
            if order.number < len(self.sources):  # or a later reload has removed it
                yield _spec(f"source:{order.number}", self.sources[order.number].run, **_FOR_EVER)
            return
        if isinstance(order, StartIndexer):
            queries, events = _inbox(order.address.queries), _inbox(order.address.events)
            onward = self.remote_index_inbox if self.remote_index else self.selector
            run = partial(run_indexer, order.model, queries, events, fleet, config, onward)
            yield _spec(f"indexer:{order.model}", run, queries, events)
            return
        worker = order.worker
        below = _FOR_EVER | {"parent": f"worker:{worker.id}", "worker": worker.url}
        if isinstance(order, StartTracker):
            inbox, peers = _inbox(worker.tracker), (self.selector, self.registry, self.gateway)
            tracker = LoadTracker(worker, inbox, self._probe_for, fleet, config, *peers)
            yield _spec(f"worker:{worker.id}", None, worker=worker.url)
            yield _spec(f"load_tracker:{worker.id}", tracker.run, inbox, **below)
        elif worker.subscriber and not self.remote_index:
            flag = _inbox(worker.subscriber)
            yield _spec(f"subscriber:{worker.id}", self.subscriber(worker, flag), flag, **below)

    def subscriber(self, worker: Worker, inbox: Mailbox[inboxes.SubscriberInbox]) -> Run:
        """The replay has simulated feeds in its place."""
        peers = (self.fleet, self.config, self.registry)
        return partial(run_subscriber, worker, inbox, *peers, self.key.seed, self.subscribe)


def _spec(name: str, run: Run | None, *mailboxes: Mailbox[Any], **rule: Any) -> ChildSpec:
    return ChildSpec(name=name, kind=name.partition(":")[0], run=run, mailboxes=mailboxes, **rule)


def _inbox(address: Address[T]) -> Mailbox[T]:
    """The registry makes the mailboxes of the actors that it asks for."""
    return cast(Mailbox[T], address)
