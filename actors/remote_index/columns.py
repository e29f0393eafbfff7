"""Turns routes into a query, and the other router's columns into ours. No I/O."""

from collections.abc import Container

import numpy as np
from msgspec.structs import replace

from messages.fleet import Target
from messages.remote_index import (
    EXACT_COLUMNS,
    INDEX_VERSION,
    KEY_TYPE,
    MAX_KEYS,
    TOKENS_TYPE,
    IndexAnswer,
    IndexQuery,
    Layout,
    PromptKeys,
)
from messages.routing import Route, Rows, reusable_keys


def keys_asked(route: Route) -> int:
    return min(MAX_KEYS, sum(map(len, route.request.prompt.chains.values())))


class Columns:
    """For one query at a time, so that an answer fits the layouts that its query named."""

    def __init__(self, key_fingerprint: str) -> None:
        self._fingerprint = key_fingerprint
        self._layouts: dict[str, Layout] = {}
        self._sources: dict[str, tuple[tuple[Target, ...], Rows]] = {}  # their position of each

    def query(self, routes: list[Route], hybrid_models: Container[str] = ()) -> IndexQuery:
        models = {route.request.model for route in routes}
        return IndexQuery(
            version=INDEX_VERSION,
            key_fingerprint=self._fingerprint,
            prompts=[_keys_of(route, route.request.model in hybrid_models) for route in routes],
            layouts={model: self._layouts[model].id for model in models & self._layouts.keys()},
        )

    def completed(self, routes: list[Route], answer: IndexAnswer) -> list[Route]:
        """Raises ValueError if the answer does not fit."""
        for model in answer.layouts.keys() & {route.request.model for route in routes}:
            self._layouts[model] = answer.layouts[model]
            self._sources.pop(model, None)
        return [self._completed(*each) for each in zip(routes, answer.overlaps, strict=True)]

    def keep_only(self, models: set[str]) -> None:
        for model in self._layouts.keys() - models:
            del self._layouts[model]
            self._sources.pop(model, None)

    def _completed(self, route: Route, packed: dict[str, bytes] | None) -> Route:
        model, overlaps = route.request.model, route.overlaps
        if packed is None or overlaps is None or (layout := self._layouts.get(model)) is None:
            return replace(route, index_fallback=True)
        known = self._sources.get(model)
        if known is None or known[0] is not overlaps.targets:
            theirs = {target: position for position, target in enumerate(layout.targets)}
            found = [theirs.get((each.worker.url, each.rank), -1) for each in overlaps.targets]
            known = self._sources[model] = overlaps.targets, np.array(found, np.intp)
        columns = {}
        for name in packed.keys() & EXACT_COLUMNS:
            tokens = np.frombuffer(packed[name], TOKENS_TYPE)
            if len(tokens) != len(layout.targets):
                raise ValueError("a column does not fit its layout")
            columns[name] = np.append(tokens, 0.0)[known[1]]  # a target that they lack gets the 0
        return replace(route, overlaps=replace(overlaps, **columns), index_fallback=False)


def _keys_of(route: Route, is_hybrid: bool) -> PromptKeys:
    prompt = route.request.prompt
    chains = prompt.chains
    if is_hybrid:  # the other router is not told the prompt's length
        chains = {size: reusable_keys(prompt, size) for size in chains}
    most = MAX_KEYS // len(chains)
    packed = {size: np.array(keys[:most], KEY_TYPE).tobytes() for size, keys in chains.items()}
    return PromptKeys(model=route.request.model, chains=packed)
