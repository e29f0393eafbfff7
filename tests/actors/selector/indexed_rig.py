"""A selector, and the approximate index that follows it."""

from msgspec.structs import replace

from actors.indexer.index import Index
from messages.fleet import WorkerFacts
from messages.routing import Constraints, Finished, Prompt, Usage
from tests.actors.indexer.builders import columns, keys_of, prompt_of
from tests.actors.selector.rig import Rig

A, B, C = (keys_of(range(6), root) for root in (1, 2, 3))


class Indexed(Rig):
    """A worker for each capacity, and the model's index. A block is one token long."""

    def __init__(self, *capacities, checkpoints=None, **config):
        super().__init__(0, **config)
        for capacity in capacities:
            self.add(WorkerFacts(kv_capacity_tokens=capacity, checkpoints=checkpoints))
        self.index = Index(2**30)
        self.index.follow(self.fleet.models["m"].targets)

    def start(self, keys, worker=1):
        given = keys if isinstance(keys, Prompt) else replace(prompt_of(keys), chains={})
        return self.ask(given, constraints=Constraints(pinned_worker=worker))

    def end(self, call, output_tokens=0):
        self.tell(Finished(call.attempt, "ok", self.now, Usage(output_tokens=output_tokens)))

    def serve(self, *prompts, worker=1):
        for keys in prompts:
            self.end(self.start(keys, worker))

    def held(self, *prompts, worker=1):
        for routed in self.fleet.models["m"].indexer.queries.pending():
            self.index.record(routed)
        found = (columns(self.index.match(prompt_of(keys)))["approximate"] for keys in prompts)
        return [column[worker - 1] for column in found]
