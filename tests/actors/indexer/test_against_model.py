"""Random histories, played to the index and to a naive model of it."""

from collections import defaultdict
from itertools import takewhile
from random import Random

import pytest

from actors.blockkeys import pack_keys, unpack_keys
from actors.runtime.mailbox import Mailbox
from messages.cache import TIERS, Cleared, Removed, Stored
from messages.routing import CacheChange, Prompt, Routed
from tests.actors.indexer.builders import columns, index_of, keys_of, settle, targets_of, worker

BLOCK_SIZES = (16, 64)


def holder_of(target):
    return target.worker.id, target.worker.incarnation, target.rank


def leading(keys, held):
    return len(list(takewhile(held.__contains__, keys)))


class Naive:
    def __init__(self):
        self.exact = defaultdict(lambda: {tier: set() for tier in TIERS})
        self.used = defaultdict(set)

    def follow(self, targets):
        self.targets = {holder_of(target): target for target in targets}
        for table in (self.exact, self.used):
            for holder in table.keys() - self.targets.keys():
                del table[holder]

    def apply(self, worker_id, incarnation, event):
        for rank in range(3) if event.rank is None else [event.rank]:
            if (holder := (worker_id, incarnation, rank)) not in self.targets:
                continue
            if isinstance(event, Stored):
                self.exact[holder][event.tier].update(event.keys)
            elif isinstance(event, Removed):
                self.exact[holder][event.tier].difference_update(event.keys)
            else:
                self.exact.pop(holder, None)
                if self.targets[holder].worker.subscriber is None:
                    self.used.pop(holder, None)

    def record(self, routed):
        for change in routed.changes:
            if (holder := (change.worker_id, change.incarnation, change.rank)) in self.targets:
                self.used[holder].update(unpack_keys(change.stored))

    def match(self, prompt):
        found = defaultdict(list)
        for holder in self.targets:
            blocks = leading(prompt.rough, self.used.get(holder, ()))
            found["approximate"].append(blocks * prompt.tokens_per_rough_block)
            held = set()
            for tier in TIERS:
                held |= self.exact[holder][tier]
                tokens = [size * leading(keys, held) for size, keys in prompt.chains.items()]
                found[tier].append(max(tokens))
        return found

    def holdings(self):
        held = [(h, tier, keys) for h, tiers in self.exact.items() for tier, keys in tiers.items()]
        held += [(holder, "approximate", keys) for holder, keys in self.used.items()]
        return {(h[0], h[2], kind): set(keys) for h, kind, keys in held if keys}


class World:
    def __init__(self, seed, size):
        self.random = Random(seed)
        self.workers = [self.new_worker(id) for id in range(1, size + 1)]
        self.next_id = size + 1
        self.now = 0
        self.index = index_of([])
        self.naive = Naive()
        self.publish()

    def new_worker(self, id, incarnation=0):
        ranks = self.random.choice([1, 1, 2])
        feed = Mailbox(1) if id % 3 else None
        return worker(id, incarnation=incarnation, ranks=ranks, subscriber=feed)

    def publish(self):
        targets = targets_of(self.workers)
        self.index.follow(targets)
        self.naive.follow(targets)

    def prompt(self):
        blocks = self.random.choices([0, 1, 2], [8, 1, 1], k=self.random.randrange(13))
        return Prompt(
            tokens=0,
            chains={size: keys_of(blocks, size) for size in BLOCK_SIZES},
            rough=keys_of(blocks),
            tokens_per_rough_block=self.random.choice([64.0, 50.5]),
        )

    def act(self, who):
        random, prompt = self.random, self.prompt()
        incarnation = who.incarnation - (random.random() < 0.05)
        rank = random.choice([0, 0, 0, 1, 2])
        tier = random.choices(TIERS, [3, 1, 1])[0]
        keys = prompt.chains[BLOCK_SIZES[who.id % 2]]
        some = random.choices(keys, k=len(keys) // 2)  # with holes and repeats
        message = random.choices(
            [
                Stored(rank, tier, keys),
                Stored(rank, tier, some),
                Removed(rank, tier, some),
                Cleared(random.choice([rank, None])),
                Routed([CacheChange(who.id, incarnation, rank, pack_keys(prompt.rough))]),
            ],
            [8, 2, 4, 1, 10],
        )[0]
        for side in (self.index, self.naive):
            if isinstance(message, Routed):
                side.record(message)
            else:
                side.apply(who.id, incarnation, message)

    def churn(self):
        old = self.workers.pop(self.random.randrange(len(self.workers)))
        if self.random.random() < 0.5:
            new = self.new_worker(old.id, old.incarnation + 1)
        else:
            new = self.new_worker(self.next_id)
            self.next_id += 1
        self.workers.insert(self.random.randrange(len(self.workers) + 1), new)
        self.publish()
        self.act(old)

    def pass_time(self):
        self.now += self.random.randrange(1, 20)
        settle(self.index, self.now)

    def check(self):
        prompt = self.prompt()
        assert columns(self.index.match(prompt)) == self.naive.match(prompt)

    def check_everything(self):
        dumped = []
        list(self.index.dump(dumped, 10**9))
        holdings = {(held.worker_id, held.rank, held.tier): set(held.keys) for held in dumped}
        assert holdings == self.naive.holdings()
        self.workers = []
        self.publish()
        settle(self.index, self.now)
        assert self.index.estimated_bytes == 0


@pytest.mark.parametrize("seed", range(12))
def test_a_small_fleet_matches_the_model(seed):
    world = World(seed, size=1 + seed)
    for _ in range(400):
        world.act(world.random.choice(world.workers))
        if world.random.random() < 0.03:
            world.churn()
        if world.random.random() < 0.05:
            world.pass_time()
        world.check()
    world.check_everything()


def test_thousands_of_workers_match_the_model():
    world = World(0, size=2500)
    for _ in range(3):
        for who in world.workers * 2:
            world.act(who)
        for _ in range(3):
            world.churn()
            world.check()
        world.pass_time()
    world.check_everything()
