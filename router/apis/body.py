"""A request's body once it is decoded, and the fields of it that routing needs."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from messages.routing import MOST_SEQUENCES
from router.apis.api import Endpoint, is_on
from router.apis.turns import Stretch
from router.http.wire import RefusalError

OUTPUT_LIMITS = (
    *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
    *("n_predict", "num_predict"),
)
MOST_OUTPUT_TOKENS = 2**31

_COPIES = ("n", "best_of", "n_cmpl")
# The fields that may hold a list of prompts, with what a prompt is there.
_PROMPT: tuple[type, ...] = (str, list, dict)
_BATCHES = dict.fromkeys(("prompt", "text", "input_ids"), _PROMPT) | {"messages": (list,)}
_ONE_PASS_BATCHES = _BATCHES | dict.fromkeys(
    ("input", "inputs", "texts", "content", "documents", "items", "text_2", "data_2"), _PROMPT
)
_NESTED_SETTINGS = ("sampling_params", "options")

Table = dict[str, Any]


class RoutingFields(Struct, frozen=True, kw_only=True):
    """Read as leniently as engines read them, and wherever some engine looks."""

    names: frozenset[str]  # of all the fields at the top of the body
    model: str  # empty if it names none
    lora_path: object
    streamed: bool
    background: bool
    stores: bool  # its worker will keep the response
    follows: str | None  # the id of the stored response that it continues
    batch: int  # the number of prompts if they are given as a list, else 0
    copies: int  # of the answer to each prompt
    searches_beams: bool
    output_limit: int | None  # of one sequence, if it holds on every engine
    highest_limit: int  # that it states, though an engine may ignore it; 0 without one

    @property
    def sequences(self) -> int:
        return (self.batch or 1) * self.copies


class DecodedBody(Struct, frozen=True):
    endpoint: Endpoint
    raw: bytes  # what a worker gets; empty if it is only routed, and then nothing is abridged
    parsed: Table  # for routing only: long base64 strings are abridged, and `turns` left out
    turns: Sequence[Stretch]  # the list in the endpoint's `turns_field`
    fields: RoutingFields

    def sequence_counts(self) -> dict[str, Any]:
        """Its `sequences` and `copies`, as fields of a `Request`."""
        fields = self.fields
        if (fields.copies == 1 and not fields.batch) or not self.endpoint.prefills:
            return {}
        sequences, copies = (min(n, MOST_SEQUENCES) for n in (fields.sequences, fields.copies))
        return {"sequences": sequences, "copies": copies}

    def whole(self) -> Table:
        """`parsed`, with all its messages decoded."""
        if not self.turns:
            return self.parsed
        messages = [message for stretch in self.turns for message in stretch.messages]
        return self.parsed | {str(self.endpoint.turns_field): messages}


def decoded_body(
    endpoint: Endpoint, raw: bytes, parsed: Table, turns: Sequence[Stretch] = ()
) -> DecodedBody:
    """Messages that are still in `parsed` become one stretch."""
    fields, name = _routing_fields(endpoint, parsed), endpoint.turns_field
    if name and (messages := parsed.get(name)) and isinstance(messages, list):
        parsed, turns = parsed | {name: []}, [Stretch(lambda _: messages)]
    return DecodedBody(endpoint, raw, parsed, turns, fields)


def _routing_fields(endpoint: Endpoint, body: Table) -> RoutingFields:
    if not isinstance(model := body.get("model"), str) and model is not None:
        raise RefusalError(400, "invalid_model", "The field 'model' must be a string.")
    names = frozenset(body)
    tables = [body] if names.isdisjoint(_NESTED_SETTINGS) else [body, *_nested_tables(body)]
    limits = _counts(tables, OUTPUT_LIMITS)
    return RoutingFields(
        names=names,
        model=model or "",
        lora_path=body.get("lora_path"),
        streamed=endpoint.generates and is_on(body.get("stream")),
        background="background" in body and is_on(body["background"]),
        stores=endpoint.stores and body.get("store") is not False,
        follows=endpoint.api.follows(body),
        batch=_batch_size(endpoint, body),
        copies=max([1, *_counts(tables, _COPIES)]),
        searches_beams=bool(body.get("use_beam_search")),
        output_limit=_output_limit(endpoint, body, limits),
        highest_limit=max(limits, default=0),
    )


def _batch_size(endpoint: Endpoint, body: Table) -> int:
    size, is_one_pass = 0, not endpoint.generates and endpoint.prefills
    for name, kinds in (_ONE_PASS_BATCHES if is_one_pass else _BATCHES).items():
        if (value := body.get(name)) and isinstance(value, list) and isinstance(value[0], kinds):
            size = max(size, len(value))
    return size


def _output_limit(endpoint: Endpoint, body: Table, limits: list[int]) -> int | None:
    """Engines differ in which of several limits they obey, and take -1 for none."""
    table = body.get(endpoint.settings_field) if endpoint.settings_field else body
    if not (limits and all(limits) and isinstance(table, dict)):
        return None
    for name in endpoint.output_limits:
        if table.get(name) is not None:
            return min(max(limits), MOST_OUTPUT_TOKENS)
    return None


def _nested_tables(body: Table) -> Iterator[Table]:
    for nested in map(body.get, _NESTED_SETTINGS):
        if isinstance(nested, list) and nested:  # one for each prompt, and all must agree on `n`
            nested = nested[0]
        if isinstance(nested, dict):
            yield nested


def _counts(tables: list[Table], names: tuple[str, ...]) -> list[int]:
    counts = []
    for table in tables:
        for name in names:
            if name in table and table[name] is not None:
                counts.append(_count(table[name]))
    return counts


def _count(value: Any) -> int:
    """Engines also take 5.0 and "5" for 5. An odd value gives 0."""
    try:
        return max(int(float(value[:64]) if isinstance(value, str) else value), 0)
    except (TypeError, ValueError, OverflowError):
        return 0
