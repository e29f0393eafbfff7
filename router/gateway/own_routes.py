"""What the gateway answers without a worker: browsers' preflights, and the list of models."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import msgspec

from messages.config import Config
from messages.fleet import Fleet
from router.apis import Api, Endpoint, require_get
from router.gateway.accept.acceptor import Acceptor
from router.gateway.accept.cors import answer_preflight, is_preflight
from router.gateway.plan.allowance import allowed_by
from router.gateway.plan.models import not_served
from router.gateway.plan.rediscovery import Rediscovery
from router.gateway.request import OpenRequest
from router.http.exchange import Exchange
from router.http.wire import JSON

_MODELS = Endpoint("/v1/models", Api())


def is_own_route(exchange: Exchange) -> bool:
    return f"{exchange.path}/".startswith("/v1/models/") or is_preflight(exchange)


async def answer_own_route(
    request: OpenRequest, acceptor: Acceptor, rediscovery: Rediscovery, config: Config
) -> None:
    exchange, request.counted = request.exchange, False
    if is_preflight(exchange):
        await answer_preflight(exchange)
        return
    request.endpoint = _MODELS
    acceptor.identify(request)
    require_get(exchange)
    if name := unquote(exchange.path.removeprefix(_MODELS.name).removeprefix("/")):
        await rediscovery.look_for(config.aliases.get(name, name))
    cards = _model_cards(fleet := rediscovery.fleet.value, config.aliases)
    is_allowed = allowed_by(request.key, fleet, config)
    cards = {each: card for each, card in cards.items() if is_allowed(each)}
    if name and name not in cards:
        raise not_served(fleet, name)
    content = cards[name] if name else {"object": "list", "data": list(cards.values())}
    await exchange.respond(200, JSON, msgspec.json.encode(content))


def _model_cards(fleet: Fleet, aliases: Mapping[str, str]) -> dict[str, dict[str, Any]]:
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
