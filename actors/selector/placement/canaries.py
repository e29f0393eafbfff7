"""Splits a model's conversations between sides of its workers.

A side is the workers with one of the labels in the model's `shares`, or else the rest.
"""

from collections.abc import Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from actors.selector.loads.model_rows import ModelRows
from messages.routing import Mask, Request
from messages.tallies import REST

Shares = Mapping[str, float]  # by label


def side_of(request: Request, shares: Shares) -> str:
    """Drawn from the conversation alone, so all replicas agree, and nothing is remembered."""
    prompt, agent = request.prompt, request.agent
    named = request.session or (agent.session if agent else request.routing_key)
    whole_prompt = prompt.head and (prompt.head, prompt.rough[-1:])
    conversation = named or request.conversation or whole_prompt or request.id
    draw = xxh3_64_intdigest(repr((request.model, request.tenant, conversation)).encode()) / 2**64
    for label, share in shares.items():
        if (draw := draw - share) < 0:
            return label
    return REST


def members(model: ModelRows, shares: Shares, side: str) -> Mask:
    return model.labelled(side) if side != REST else ~_with_any(model, list(shares))


def closed(model: ModelRows, shares: Shares, request: Request) -> Mask | None:
    """The targets with a share of 0, unless the request has named one, or its label."""
    labels, asked = [label for label, share in shares.items() if not share], request.constraints
    is_named = asked and (asked.pinned_worker is not None or {*labels} & {*asked.required_labels})
    return _with_any(model, labels) if labels and not is_named else None


def _with_any(model: ModelRows, labels: list[str]) -> Mask:
    found = np.zeros(len(model.targets), dtype=np.bool_)
    for label in labels:
        found |= model.labelled(label)
    return found
