"""Selectors that exchange their news, as replicas do."""

import msgspec

from actors.selector.state import Selector
from messages.cluster import Batch, Heard, Membership
from messages.config import ClusterSettings
from tests.actors.selector.rig import Rig


class Replica(Rig):
    def __init__(self, number, workers=2, **config):
        super().__init__(0, cluster=ClusterSettings(url="redis://store"), **config)
        self.number, self.sent = number, []
        self.restart()
        for _ in range(workers):
            self.add()

    def restart(self):
        self.selector = Selector(self.config, seed=1, membership=Membership(self.number, self))
        self.tell()

    def offer(self, batch):
        self.sent.append(msgspec.msgpack.encode(batch))

    def tracker_heard(self, worker_id):
        return list(self.fleet.workers[worker_id].tracker.pending(10**6))


def exchange(*replicas, secs=0.02, lost=lambda: False):
    for _ in range(round(secs / 0.01)):
        for sender in replicas:
            sender.wait(0.01)
        for sender in replicas:
            sent, sender.sent = sender.sent, []
            for batch in (msgspec.msgpack.decode(each, type=Batch) for each in sent):
                for other in replicas:
                    if other is not sender and not lost():
                        other.tell(Heard(sender.number, other.now - sender.now, batch))
