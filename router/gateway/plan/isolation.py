"""Keeps a key's cached prompts from the keys outside its group."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from messages.fleet import ModelPools, Worker
from messages.routing import Prompt
from router.apis import Endpoint
from router.config.isolation import SHARING_REMEDY
from router.engines import engine_for
from router.gateway.plan.contents import FoundMedia
from router.http.wire import RefusalError


def refuse_media_ids(media: FoundMedia, pools: ModelPools) -> None:
    """For every key while any is isolated, since an id can also be the hash of another's item."""
    if media.named and any(engine_for(name).trusts_media_ids for name in pools.pools):
        message = (
            "The engine caches media under a client's 'uuid' or 'mm_hashes' for all keys alike."
            f" Send the media without them, or {SHARING_REMEDY}."
        )
        raise RefusalError(400, "isolation_not_supported", message)


class Isolation(Struct, frozen=True):
    """Of one request. While any key is isolated, the other keys' requests have one too."""

    salt: str | None
    endpoint: Endpoint
    given: frozenset[str]  # the names at the top of the body

    def fields_for(self, worker: Worker) -> dict[str, Any]:
        if (fields := self._fields_for(worker)) is None:  # it has changed since the plan was made
            raise self._refusal("the worker")
        return fields

    def able_workers(self, pools: ModelPools) -> frozenset[int] | None:
        """None if all can take it. A salted request is not tokenized, so gRPC workers never do."""
        if not pools.has_grpc and all(self._fields(*each) is not None for each in pools.releases):
            return None
        workers = (target.worker for target in pools.targets)
        if able := frozenset(each.id for each in workers if self._fields_for(each) is not None):
            return able
        raise self._refusal(f"the workers of {pools.name!r}")

    def as_cached(self, prompt: Prompt, pools: ModelPools) -> Prompt:
        """Without its blocks if no worker will reuse them, so that none is credited or sought."""
        if any(engine_for(name).reuses_in_isolation for name in pools.pools):
            return prompt
        return replace(prompt, rough=[], chains={}, shared_runs=())

    def _fields_for(self, worker: Worker) -> dict[str, Any] | None:
        facts = worker.facts
        if worker.transport == "grpc":
            return None if self.salt else {}
        fields = self._fields(facts.framework, facts.version)
        if fields is None and not engine_for(facts.framework).caches_prompts(facts):
            return {}
        return fields

    def _fields(self, framework: str, version: str | None) -> dict[str, Any] | None:
        engine, path = engine_for(framework), self.endpoint.name
        fields = engine.isolating_fields(path, self.given, version, self.salt)
        return None if fields and self.endpoint.body != "json" else fields

    def _refusal(self, who: str) -> RefusalError:
        message = (
            f"On {self.endpoint.name}, {who} cannot keep one key's cached prompts from another."
            f" To let keys share them, {SHARING_REMEDY}."
        )
        return RefusalError(400, "isolation_not_supported", message)
