"""Engine events, a ZeroMQ publisher, and a subscriber with its neighbours stood in for."""

import base64
import json
import time
from collections import defaultdict
from contextlib import asynccontextmanager

import msgspec
import trio
import zmq

from actors.blockkeys import chain, pack_tokens, root_key
from actors.runtime.failure import ActorFailure
from actors.runtime.mailbox import Mailbox
from actors.runtime.snapshots import Published
from actors.subscriber import Subscriber
from messages.cache import MAX_KEYS_PER_EVENT, Cleared, Stored
from messages.config import Config, WorkerSpec
from messages.fleet import Fleet, IndexerAddress, ModelPools, Worker, WorkerFacts
from tests.support.paths import FIXTURES

CAPTURES = FIXTURES / "vllm-events"


def captured(run, name):
    rows = [json.loads(line) for line in (CAPTURES / run / name).read_text().splitlines()]
    for row in rows:
        row["frames"] = [base64.b64decode(frame) for frame in row.get("frames", ())]
    return rows


def keys(tokens, size=2, adapter=None, salt=None, seed=0):
    return chain(pack_tokens(tokens), size * 4, root_key(adapter, salt, seed))


def stored(hashes, tokens, parent=None, size=2, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": size,
        **fields,
    }


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), **fields}


def batch(*events, at=1.0):
    return msgspec.msgpack.encode([at, events, 0])


class Held:
    """What a receiver believes. It accepts only changes between absent and present."""

    def __init__(self):
        self.sets, self.checkpoints = defaultdict(set), defaultdict(set)

    def apply(self, events):
        for event in events:
            if isinstance(event, Cleared):
                for rank, tier in list(self.sets):
                    if event.rank in (None, rank):
                        del self.sets[rank, tier]
                        self.checkpoints.pop((rank, tier), None)
                continue
            assert 0 < event.size <= MAX_KEYS_PER_EVENT
            for table, keys in (self.sets, event.keys), (self.checkpoints, event.checkpoints):
                held, named = table[event.rank, event.tier], set(keys)
                assert len(named) == len(keys)
                assert named.isdisjoint(held) if isinstance(event, Stored) else named <= held
                held ^= named

    def on(self, tier="device", rank=0):
        return self.sets[rank, tier]


async def until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.005)


class Publisher:
    """An engine's two sockets. XPUB, so that a test can wait for its subscriber."""

    def __init__(self, port=0, replay_topic=True):
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.XPUB)
        self.socket.set(zmq.XPUB_VERBOSE, 1)
        self.router = self.context.socket(zmq.ROUTER)
        try:
            self.socket.bind(f"tcp://127.0.0.1:{port}")
            self.router.bind("tcp://127.0.0.1:0")
        except zmq.ZMQError:
            self.close()
            raise
        self.endpoint = self.socket.last_endpoint.decode()
        self.replay = self.router.last_endpoint.decode()
        self.port = int(self.endpoint.rpartition(":")[2])
        self.topic = [b"kv"] if replay_topic else []
        self.buffer = {}
        self.seq = 0
        self.replays = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.context.destroy(linger=0)

    async def subscribed(self):
        await until(lambda: self.socket.poll(0) and self.socket.recv()[0] == 1)

    def publish(self, *events, lost=False):
        self.buffer[self.seq] = batch(*events, at=time.time())
        if not lost:
            self.send(self.seq)
        self.seq += 1

    def send(self, seq):
        self.socket.send_multipart([b"kv", seq.to_bytes(8, "big"), self.buffer[seq]])

    async def serve_replay(self):
        while not self.router.closed:
            if self.router.poll(0):
                peer, _, start = self.router.recv_multipart()
                self.replays.append(int.from_bytes(start, "big"))
                for frames in self.replay_frames(self.replays[-1]):
                    self.router.send_multipart([peer, *frames])
            await trio.sleep(0.005)

    def replay_frames(self, start):
        for seq, payload in self.buffer.items():
            if seq >= start:
                yield [b"", *self.topic, seq.to_bytes(8, "big"), payload]
        yield [b"", *[b"" for _ in self.topic], b"\xff" * 8, b""]


def adjacent_publishers():
    for _ in range(50):
        first = Publisher()
        try:
            return first, Publisher(first.port + 1)
        except zmq.ZMQError:
            first.close()
    raise AssertionError("no two adjacent ports are free")


def pools(name, events):
    indexer = events and IndexerAddress(Mailbox(1), events)
    return ModelPools(name=name, targets=(), pools={}, indexer=indexer)


class Rig:
    def __init__(self, facts=None, config=None, **spec):
        self.inbox, self.events = Mailbox(1), Mailbox(4)
        self.registry, self.tracker = Mailbox(1000), Mailbox(1000)
        self.worker = Worker(
            id=7,
            incarnation=3,
            spec=WorkerSpec(url="http://127.0.0.1:1", **spec),
            origin="config",
            facts=WorkerFacts(**{"models": ("m",), **(facts or {})}),
            tracker=self.tracker,
        )
        self.fleet = Published(Fleet(models={"m": pools("m", self.events)}))
        self.config = Published(config or Config(connect_timeout_secs=30))
        self.held = Held()
        self.received = []
        self.failure = None
        self._statuses = []

    @property
    def statuses(self):
        self._statuses += self.tracker.pending()
        return self._statuses

    @property
    def status(self):
        return self.statuses[-1]

    async def reaches(self, state):
        await until(lambda: self.statuses and self.status.state == state)

    async def holds(self, expected, **where):
        await until(lambda: self.held.on(**where) == set(expected))

    async def fails(self):
        await until(lambda: self.failure and not self.events.depth)
        assert self.status.state == "down"
        assert self.status.detail == str(self.failure)
        return self.failure.reason

    async def subscribe(self):
        try:
            await Subscriber(self.worker, self.inbox, self.fleet, self.config, self.registry).run()
        except ActorFailure as failure:
            self.failure = failure

    async def index(self):
        while True:
            message = await self.events.receive()
            assert (message.worker_id, message.incarnation) == (7, 3)
            self.received += message.events
            self.held.apply(message.events)


@asynccontextmanager
async def subscribing(*tasks, **settings):
    rig = Rig(**settings)
    async with trio.open_nursery() as nursery:
        for task in (rig.subscribe, rig.index, *tasks):
            nursery.start_soon(task)
        yield rig
        nursery.cancel_scope.cancel()
