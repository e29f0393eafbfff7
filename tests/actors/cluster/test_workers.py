"""Rosters that agree through a store, which here is a dict."""

import pytest

from actors.cluster.workers import SharedWorkers
from actors.registry.api_edits import apply, merge
from actors.registry.roster import Roster
from actors.runtime.snapshots import Published
from actors.selector import CacheReaders
from messages.config import Config, WorkerSpec
from messages.fleet import AddWorker, Fleet, RemoveWorker, UpdateWorker
from router.storage.cluster.records import WorkerRecords
from tests.actors.rosters import configure

KEY = b"k" * 32
A, B = WorkerSpec(url="http://a"), WorkerSpec(url="http://b", api_key="hunter2")
DAY = 86400


class Replica:
    def __init__(self, *configured, key=KEY, state=(), started_at=0.0):
        self.roster = Roster(Fleet(), CacheReaders(Published(Config())))
        configure(self.roster, *configured)
        self.shared, self.started_at = SharedWorkers(WorkerRecords(key)), started_at
        for edit in state:
            merge(self.roster, edit, started_at)

    @property
    def workers(self):
        return {worker.url: worker for worker in self.roster.commit()[0].workers.values()}

    def add(self, spec, at):
        apply(self.roster, AddWorker(spec, None), at)

    def update(self, url, at, draining=None, **settings):
        apply(self.roster, UpdateWorker(self.workers[url].id, None, settings, draining), at)

    def remove(self, url, at):
        apply(self.roster, RemoveWorker(self.workers[url].id, None), at)

    def sync(self, store, now=100.0):
        found = self.shared.compare(self.roster.commit()[0].edits, store, now)
        store.update(found.to_write)
        for field in found.to_delete:
            del store[field]
        for edit in found.to_merge:
            merge(self.roster, edit, self.started_at)
        self.state = self.roster.stored(now)
        return any(found)


def settle(store, *replicas, now=100.0):
    for each in (*replicas, *replicas):
        each.sync(store, now)
    assert not any(each.sync(store, now) for each in replicas)


def test_additions_changes_and_removals_spread():
    store, one, two = {}, Replica(), Replica()
    one.add(A, 1)
    two.add(B, 2)
    settle(store, one, two)
    assert one.workers[B.url].spec == B and b"hunter2" not in b"".join(store.values())
    two.update(A.url, 3, labels={"x": "y"}, draining=True)
    one.remove(B.url, 4)
    settle(store, one, two)
    for each in (one, two):
        (worker,) = each.workers.values()
        assert (worker.spec.labels, worker.draining) == ({"x": "y"}, True)


def test_a_removal_reaches_a_replica_that_was_away_though_all_else_restarted():
    store, one, away = {}, Replica(), Replica()
    one.add(A, 1)
    one.add(B, 1)
    settle(store, one, away)
    one.remove(A.url, 2)
    settle(store, one)
    one, away = Replica(state=one.state), Replica(state=away.state)
    settle({}, away, one)
    assert list(one.workers) == list(away.workers) == [B.url]


def test_an_edit_wins_over_the_one_that_it_follows_despite_a_slow_clock():
    store, fast, slow = {}, Replica(), Replica()
    fast.add(A, 90)
    settle(store, fast, slow)
    slow.remove(A.url, 10)
    settle(store, fast, slow)
    assert not fast.workers
    slow.add(A, 11)
    settle(store, fast, slow)
    assert list(fast.workers) == [A.url]


def test_a_configured_worker_shares_its_drain_and_removal_but_not_its_settings():
    store, one, two, without = {}, Replica(B, key=None), Replica(B, key=None), Replica(key=None)
    one.update(B.url, 1, draining=True)
    later = Replica(B, key=None, started_at=2)
    settle(store, one, two, without, later)
    assert two.workers[B.url].draining and later.workers[B.url].draining and not without.workers
    assert two.workers[B.url].spec == B and b"hunter2" not in b"".join(store.values())
    one.remove(B.url, 3)
    restarted = Replica(B, key=None, started_at=4)
    settle(store, one, two, restarted)
    assert not two.workers and list(restarted.workers) == [B.url]


def test_a_worker_that_the_file_takes_over_goes_with_the_file():
    one = Replica()
    one.add(A, 1)
    configure(one.roster, A)
    configure(one.roster)
    assert not Replica(state=one.roster.stored(2)).workers


def test_without_a_key_secrets_stay_out_of_the_store():
    store, one = {}, Replica(key=None)
    one.add(B, 1)
    settle(store, one)
    assert (store, one.shared.unshared) == ({}, 1)


@pytest.mark.parametrize("key", [KEY, None])
def test_foreign_records_are_counted_and_skipped(key):
    store, stranger, one = {}, Replica(key=b"x" * 32), Replica(key=key)
    stranger.add(A, 1)
    stranger.sync(store)
    store |= {b"\xff": b"\xff", b"ftp://c": b'{"spec": {"url": "ftp://c"}}', b"d": b"[" * 10**5}
    store[b"http://e"] = b'{"spec": {"url": "http://not-e"}}'
    settle(store, one)
    assert (one.workers, one.shared.unreadable, len(store)) == ({}, 5, 5)


def test_removals_are_forgotten_in_time_and_additions_never():
    store, one = {}, Replica()
    one.add(A, 1)
    one.add(B, 1)
    one.remove(B.url, 2)
    settle(store, one, now=29 * DAY)
    assert len(store) == 2
    settle(store, one, now=31 * DAY)
    assert list(store) == [A.url.encode()] and len(one.state) == 1
