"""The names that are served: which a request means, their cards, and looking for new ones."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
import trio

from actors.runtime.replies import NoAnswer, ask
from actors.runtime.snapshots import Published
from messages.config import ClientKey, Config
from messages.fleet import Fleet, ModelPools, Worker, WorkerFacts
from messages.load import Rediscover
from router.apis import require_get
from router.gateway.plan.allowance import allowed_by
from router.http.exchange import Exchange
from router.http.wire import JSON, RefusalError

MODELS_PATH = "/v1/models"

_PAUSE_SECS = 1.0  # between rounds of rediscovery
_ROUND_SECS = 0.5
_WORKERS_A_ROUND = 64
_NAMES_A_ROUND = 1024
_LONGEST_NAME = 512  # discovery keeps none longer


def serves(fleet: Fleet, name: str) -> bool:
    return name in fleet.models or name in fleet.adapters or name in fleet.aliases


def find_model(
    parsed: dict[str, Any], fleet: Fleet, config: Config
) -> tuple[ModelPools, str | None]:
    """The pools that serve a request, and the adapter that it names."""
    name, lora_path = parsed.get("model"), parsed.get("lora_path")
    adapter = lora_path if lora_path and isinstance(lora_path, str) else None
    if name is None or name == "":
        if adapter is not None and adapter in fleet.adapters:
            name = adapter
        elif len(fleet.models) > 1:
            raise RefusalError(400, "model_required", "Several models are served: name one.")
        else:
            name = next(iter(fleet.models), "")
    elif not isinstance(name, str):
        raise RefusalError(400, "invalid_model", "The field 'model' must be a string.")
    if name not in fleet.models:
        name, adapter = fleet.adapters.get(name) or (fleet.aliases.get(name, name), adapter)
    if pools := fleet.models.get(name):
        return pools, adapter
    if not fleet.models:
        raise RefusalError(503, "no_available_workers", "No worker has reported a model yet.")
    expected = name in config.models or name in config.aliases.values()
    if expected or fleet.has_just_lost(name, time.time()):
        raise RefusalError(503, "no_available_workers", f"No worker serves {name!r} at present.")
    raise not_served(fleet, name)


def not_served(fleet: Fleet, name: str) -> RefusalError:
    message = f"The model {name[:200]!r} is not served here; /v1/models lists those that are."
    if any(w.discovered is None and not w.facts.models for w in fleet.workers.values()):
        message += " Some workers have not reported their models yet."
    return RefusalError(404, "model_not_found", message)


def model_cards(fleet: Fleet, aliases: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """One card for each name: the first worker's, else a plain one. An alias has its model's."""
    listed = {
        str(card.get("id")): card
        for worker in reversed(fleet.workers.values())
        for card in worker.facts.model_cards
    }
    plain = {"id": "", "object": "model", "created": 0, "owned_by": "warmroute"}
    cards = {
        name: plain
        | (listed.get(name) or listed.get(fleet.aliases.get(name, ""), {}))
        | {"id": name}
        for name in sorted({*fleet.models, *fleet.adapters, *fleet.aliases})
    }
    served = {name: card for name, card in cards.items() if name not in aliases}
    return served | {
        name: cards[model] | {"id": name} for name, model in aliases.items() if model in cards
    }


class Rediscovery:
    """An unknown name may have been loaded a moment ago. Those who ask for one share a round."""

    def __init__(self, fleet: Published[Fleet]) -> None:
        self.fleet = fleet
        self._wanted: set[str] = set()
        self._just_sought: set[str] = set()
        self._due, self._done = trio.Event(), trio.Event()
        self._turn = 0

    async def look_for(self, name: str) -> None:
        """Return once the fleet has the name, or the workers have been asked for it."""
        hopeless = name in self._just_sought or len(name) > _LONGEST_NAME
        if not (hopeless or serves(self.fleet.value, name) or len(self._wanted) >= _NAMES_A_ROUND):
            self._wanted.add(name)
            self._due.set()
            with trio.move_on_after(_PAUSE_SECS + 2 * _ROUND_SECS):
                await self._done.wait()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            names, done = self._wanted, self._done
            self._wanted, self._due, self._done = set(), trio.Event(), trio.Event()
            with trio.move_on_after(_ROUND_SECS):
                async with trio.open_nursery() as asking:
                    for worker in self._next_workers():
                        asking.start_soon(self._ask, worker, names)
            done.set()
            self._just_sought = names
            await trio.sleep(_PAUSE_SECS)
            self._just_sought = set()

    def _next_workers(self) -> list[Worker]:
        """A large fleet takes turns. Workers that have never answered are being probed anyway."""
        known = [worker for worker in self.fleet.value.workers.values() if worker.discovered]
        first = self._turn % max(len(known), 1)
        self._turn = first + _WORKERS_A_ROUND
        return (known[first:] + known[:first])[:_WORKERS_A_ROUND]

    async def _ask(self, worker: Worker, names: set[str]) -> None:
        with suppress(NoAnswer):
            facts: WorkerFacts | None = await ask(worker.tracker, Rediscover)
            found = names & {*facts.models, *facts.adapters, *facts.aliases} if facts else ()
            while not all(serves(self.fleet.value, name) for name in found):
                await trio.sleep(0.005)  # the registry is about to publish them


async def answer_models(
    exchange: Exchange, rediscovery: Rediscovery, config: Config, key: ClientKey | None
) -> None:
    require_get(exchange)
    if name := unquote(exchange.path.removeprefix(MODELS_PATH).removeprefix("/")):
        await rediscovery.look_for(config.aliases.get(name, name))
    cards = model_cards(fleet := rediscovery.fleet.value, config.aliases)
    is_allowed = allowed_by(key, fleet, config)
    cards = {each: card for each, card in cards.items() if is_allowed(each)}
    if name and name not in cards:
        raise not_served(fleet, name)
    content = cards[name] if name else {"object": "list", "data": list(cards.values())}
    await exchange.respond(200, JSON, msgspec.json.encode(content))
