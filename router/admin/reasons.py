"""Puts a decision into words, from its figures alone, when someone asks. No I/O."""

from msgspec.structs import replace

from actors.selector.policies.fastest import NEAR_TIE
from messages.history import Candidate, ExplainedDecision

_UNITS = {"fastest": "seconds", "least_load": "seconds", "kv_cost": "blocks"}
_PREFERENCE = {"preference": "A credit for the labels that the request prefers."}
_MEANINGS = {
    "fastest": {
        "decoding": "How much the requests that run there slow each token.",
        "prefill": "Computing the uncached part of the prompt, and the delay to others from that.",
        "transfer": "Copying part of the prompt from a peer.",
        "checkpoint": "A credit for leaving a checkpoint, from which later prompts can resume.",
        "evictions": "Computing again the returning contexts that this prompt would evict.",
        "backlog": "Waiting for the prefills that are ahead of it there.",
        "hot_prefix": "A credit for copying a popular prefix away from crowded workers.",
        "kv_full": "Waiting for room in a KV cache that running requests fill.",
    },
    "least_load": {
        "running": "Sequences that run there; no engine reported its load.",
        "wait": "The tokens that wait there, at the engine's reported rate.",
        "kv_pressure": "A charge that grows as the KV cache fills.",
    },
    "kv_cost": {
        "prefill_blocks": "Blocks left to compute there, this prompt's uncached ones included.",
        "decode_blocks": "Blocks that running requests would hold there, with this one.",
        "requests": "A charge for each running sequence.",
        "sequences": "Blocks for the answers of requests that run several sequences there.",
    },
}
_LEAST_LOADED = "the worker with the fewest running sequences"
_RULES = {
    "best_holder": "It held the longest prefix of the prompt, and was not too busy.",
    "drawn_holder": "It was drawn at random among the holders of a prefix, the longer the likelier "
    "(selection_temperature).",
    "spill": "The best holder of the prefix was too busy (balance_abs_threshold and "
    "balance_rel_threshold), so the request went to " + _LEAST_LOADED + ".",
    "miss": "No worker held enough of the prompt (cache_threshold), so the request went to {}.",
    "kv_pressure": "KV usage was too high or too uneven (overload_token_usage_threshold or "
    "balance_token_usage_threshold), so caches were ignored and the request went to {}.",
}
_WITHOUT_COSTS = {
    "plugin_failed": f"A plugin failed, so the request went to {_LEAST_LOADED}.",
    "round_robin": "It was next in turn.",
    "random": "It was drawn at random.",
    "power_of_two": "Of two workers drawn at random, it had the shorter expected wait.",
    "consistent_hashing": "It owns the request's routing key or session. A request with neither "
    "goes to a worker at random.",
    "prefix_hash": "It owns the request's routing key or first tokens, or else it had the fewest "
    "running sequences while the owner was too busy.",
}


def with_reasons(decision: ExplainedDecision) -> ExplainedDecision:
    terms = decision.candidates[0].terms if decision.candidates else {}
    meanings = _MEANINGS.get(decision.basis, {}) | _PREFERENCE
    unit = _UNITS.get(decision.basis) if terms else None
    if unit and "running" in terms:
        unit = "requests"
    known = {term: meanings[term] for term in terms if term in meanings}
    return replace(decision, why=_why(decision, unit), cost_unit=unit, term_meanings=known)


def numbered(decisions: list[ExplainedDecision]) -> list[ExplainedDecision]:
    """Tells a further leg of an attempt from a retry, a move, and a request with the same id."""
    found: list[ExplainedDecision] = []
    legs: list[ExplainedDecision] = []
    number = 1
    for decision in decisions:
        if legs and legs[-1].timeline != decision.timeline:
            number, legs = 1, []
        # When no pair can be booked, the same attempt goes on to its next choice of workers.
        falls_back = bool(legs) and legs[-1].chosen is None and legs[-1].role != "regular"
        roles = {leg.role for leg in legs}
        repeats = decision.role != "encode" and decision.role in roles
        if falls_back:
            legs = []
        elif repeats or (legs and (decision.role == "regular" or "regular" in roles)):
            results = (leg.outcome.result if leg.outcome else "refused" for leg in legs)
            went_wrong = any(result in ("failed", "declined", "refused") for result in results)
            went_wrong &= not legs[0].moved  # nothing is retried after a move
            number, legs = number if decision.moved else number + 1 if went_wrong else 1, []
        found.append(replace(decision, attempt=number, further_leg=falls_back or bool(legs)))
        legs.append(decision)
    return found


def _why(decision: ExplainedDecision, unit: str | None) -> str:
    if decision.basis == "client_left":
        return "Its client left while it waited in the router."
    if not decision.candidates:
        return f"No worker was chosen: {decision.basis.replace('_', ' ')}."
    winner, *others = decision.candidates
    if not others:
        if any(each.reason == "session_elsewhere" for each in decision.excluded):
            return "The request's session is bound to it."
        return "It was the only candidate" + (" left." if decision.excluded else ".")
    if decision.rule in _RULES:
        by_length = decision.basis == "cache_aware_length"
        pool = " in the pool for its length" if by_length else ""
        return _RULES[decision.rule].format(_LEAST_LOADED + pool)
    if winner.cost is None:
        return _WITHOUT_COSTS.get(decision.basis, f"The policy {decision.basis} picked it.")
    return _by_cost(decision.basis, winner, others[0], unit)


def _by_cost(policy: str, winner: Candidate, rival: Candidate, unit: str | None) -> str:
    """`rival` is the cheapest of the others."""
    own, other = winner.cost or 0.0, rival.cost or 0.0
    name = rival.url.removeprefix("http://") + (f" rank {rival.rank}" if rival.rank else "")
    digits = next((n for n in range(3, 7) if f"{own:.{n}g}" != f"{other:.{n}g}"), 3)
    figures = f"{_amount(own, unit, digits)} against {_amount(other, unit, digits)} on {name}"
    longest_idle = "it had gone longest without a request"
    if own == other:
        rule = {"fastest": longest_idle}.get(policy, "it was drawn at random")
        rule = rule if policy in _UNITS else f"the policy {policy} picked it"
        return f"It tied for the lowest cost, {_amount(own, unit, digits)}, and {rule}."
    if own < other:
        term = max(winner.terms, key=lambda term: rival.terms[term] - winner.terms[term])
        return f"It had the lowest cost, {figures}. Its main advantage: {term.replace('_', ' ')}."
    if policy == "fastest":
        return (
            f"It cost slightly more than the cheapest, {figures}. Costs within {NEAR_TIE:.0%} "
            f"count as a tie, and {longest_idle}."
        )
    if policy == "kv_cost":
        return f"It cost more, {figures}, but router_temperature makes the choice partly random."
    return f"It cost more, {figures}, but the policy {policy} picked it."


def _amount(cost: float, unit: str | None, digits: int) -> str:
    if unit == "seconds":
        cost, unit = (cost * 1000, "ms") if abs(cost) < 1 else (cost, "s")
    return f"{float(f'{cost:.{digits}g}'):,g} {unit or ''}".strip()
