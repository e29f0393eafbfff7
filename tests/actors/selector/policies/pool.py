"""The selector's rig, with loads and caches stated outright."""

import numpy as np

from messages.fleet import WorkerFacts
from messages.load import RankLoad
from messages.routing import Constraints, Leg, Overlaps
from tests.actors.selector.rig import Rig

ASKING = Leg(books=False)


class Pool(Rig):
    """One worker for each of `loads`, running that many requests. Ids start at 1."""

    def __init__(self, policy, loads, labels=(), fed=False, role="regular", **settings):
        super().__init__(0, policy=policy, policy_settings=settings, session_affinity="off")
        feed = {"kv_events": "ws://bridge"} if fed else {}
        for index, load in enumerate(loads):
            own = labels[index] if labels else {}
            worker = self.add(WorkerFacts(block_size=16), labels=own, role=role, **feed)
            self.load(worker, feed_trusted=fed)
            for _ in range(load):
                self.run(worker)

    def run(self, worker, size=64, **fields):
        call = self.ask(size, constraints=Constraints(pinned_worker=worker), **fields)
        assert call.worker == worker
        return call

    def report(self, worker, **fields):
        self.wait(0.01)
        trusted = self.fleet.workers[worker].subscriber is not None
        self.load(worker, report=(RankLoad(**fields),), reported_at=self.now, feed_trusted=trusted)

    def announced(self, *tiers):
        columns = (np.array(tier, dtype=float) for tier in tiers)
        return Overlaps(self.fleet.models["m"].targets, None, None, *columns)

    def choice(self, *arguments, leg=ASKING, **fields):
        """Where a request would go. A policy that failed would hide behind the fallback."""
        call = self.ask(*arguments, leg=leg, **fields)
        assert not self.selector.placement.plugin_failures
        return call.worker or call.refusal

    def terms(self, *arguments, leg=ASKING, **fields):
        decision = self.ask(*arguments, leg=leg, **fields).heard[-1].decision
        assert not self.selector.placement.plugin_failures
        return {name: term.tolist() for name, term in decision.terms.items()}

    def costs(self, *arguments, **fields):
        return np.sum(list(self.terms(*arguments, **fields).values()), axis=0).tolist()

    def share(self, worker, *arguments, **fields):
        return sum(self.choice(*arguments, **fields) == worker for _ in range(1000)) / 1000
