"""A selector on a made-up fleet, driven by hand with no I/O and no clock."""

from itertools import count

import numpy as np
from msgspec.structs import replace

from actors.blockkeys import chain, pack_tokens
from actors.load_tracker.state import WorkerState
from actors.registry.roster import Roster
from actors.runtime.snapshots import Published
from actors.selector import CacheReaders
from actors.selector.loads.targets import Col
from actors.selector.state import Selector
from messages.config import Config, WorkerSpec
from messages.fleet import Fleet, WorkerFacts
from messages.load import Load, Speed
from messages.routing import (
    Booking,
    Finished,
    FirstToken,
    Leg,
    Overlaps,
    Prompt,
    Queued,
    Refusal,
    Request,
    Route,
)

QUEUES = Speed(slowness=1.0, evidence=10.0, queues=True)
_unique = count(10**6)


def prompt(tokens, shared=0, topic=1):
    """Its first `shared` tokens are those of every prompt on the same topic."""
    blocks = [topic] * (shared // 64) + [next(_unique)] * (tokens // 64 - shared // 64)
    return Prompt(tokens=tokens, counted=True, rough=chain(pack_tokens(blocks), 4, 0))


class Call:
    """A caller's end of one attempt."""

    def __init__(self, attempt):
        self.attempt = attempt
        self.heard = []

    def send_nowait(self, value):
        self.heard.append(value)

    def close(self):
        self.heard.append(None)

    @property
    def waiting(self):
        return isinstance(self.heard[-1], Queued)

    @property
    def worker(self):
        return self.heard[-1].worker.id if isinstance(self.heard[-1], Booking) else None

    @property
    def refusal(self):
        return self.heard[-1].code if isinstance(self.heard[-1], Refusal) else None


class Rig:
    def __init__(self, workers=2, speed=None, **config):
        self.config = Config(**config)
        self.now = 100.0
        self.trackers = {}
        self.roster = Roster(Fleet(), CacheReaders(Published(self.config)))
        self.selector = Selector(self.config, seed=1)
        self._speed = speed or Speed()
        self._attempts = count(1)
        self.publish()
        for _ in range(workers):
            self.add()

    def add(self, facts=None, **spec):
        number = self.fleet.next_worker_id
        worker = self.roster.add(WorkerSpec(url=f"http://w{number}", **spec), "api")
        self.roster.discovered(worker.id, replace(facts or WorkerFacts(), models=("m",)))
        self.publish()
        self.load(worker.id)
        return worker.id

    def publish(self):
        self.fleet, _ = self.roster.commit()
        self.tell()

    def load(self, worker_id, **fields):
        self.tell(Load(worker_id=worker_id, **{"health": "ready", "speed": self._speed, **fields}))

    def tell(self, *messages):
        self.selector.follow(self.fleet, self.config, self.now)
        for message in messages:
            self.selector.handle(message, self.now)
        self.selector.settle(self.now)

    def wait(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.now = min(until, max(self.selector.due_at, self.now + 1e-4))
            self.tell()

    def ask(self, size=640, cached=None, leg=None, overlaps=None, **fields):
        """`size` is a prompt or its length; `cached` gives each target's approximate overlap."""
        call = Call(next(self._attempts))
        given = size if isinstance(size, Prompt) else prompt(size)
        fields = {"model": "m", "streamed": True, **fields}
        request = Request(id=f"r{call.attempt}", prompt=given, **fields)
        if cached:
            overlaps = Overlaps(self.fleet.models["m"].targets, np.array(cached, dtype=float))
        self.tell(Route(call.attempt, request, leg or Leg(), call, overlaps))
        return call

    def first_token(self, call):
        self.tell(FirstToken(call.attempt, self.now))

    def finish(self, call, outcome="ok"):
        self.tell(Finished(call.attempt, outcome, self.now))
        self.wait(0.02)

    def learn(self):
        """Let each worker's tracker hear of its activity, and publish the speed that it finds."""
        for worker in self.fleet.workers.values():
            state = self.trackers.setdefault(worker.id, WorkerState(worker))
            for activity in worker.tracker.pending(10**6):
                state.observed(activity, self.config)
            self.load(worker.id, speed=state.load(self.now).speed)

    def column(self, name):
        return self.selector.table.readonly[getattr(Col, name.upper())].tolist()
