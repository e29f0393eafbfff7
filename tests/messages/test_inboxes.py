"""Every message is data: addresses apart, it survives msgpack."""

import ast
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

import msgspec
import numpy as np
import pytest
from msgspec import inspect

from messages import inboxes
from messages.address import Address, Reply, ToIndexer, ToTracker

INBOXES = {name: kind for name, kind in vars(inboxes).items() if name.endswith("Inbox")}
MESSAGES = {message for kind in INBOXES.values() for message in get_args(kind) or [kind]}
ANSWERS = {
    answer
    for message in MESSAGES
    for hint in get_type_hints(message).values()
    for reply in (hint, *get_args(hint))
    if get_origin(reply) is Reply
    for answer in get_args(reply)
}
# They hold only what TOML or JSON can.
FREE_FORM = {"sampling_defaults", "model_cards", "settings", "policy_settings"}


class Elsewhere:
    """Stands for an address, which a link between processes would replace."""

    offer = deliver = send = send_nowait = close = staticmethod(print)


def pack(value):
    return "address" if isinstance(value, Elsewhere) else value.tolist()


def unpack(kind, value):
    return Elsewhere() if value == "address" else np.array(value)


def examples(info, field=""):
    """Values of this type that between them fill every field, in each of its forms."""
    match info:
        case inspect.Metadata():
            return examples(info.type, field)
        case inspect.StructType():
            values = {each.name: examples(each.type, each.name) for each in info.fields}
            forms = range(max(map(len, values.values()), default=1))
            return [info.cls(**{name: v[n % len(v)] for name, v in values.items()}) for n in forms]
        case inspect.UnionType():
            return [value for each in info.types for value in examples(each, field)]
        case inspect.DictType():
            return [{examples(info.key_type)[0]: v} for v in examples(info.value_type, field)]
        case inspect.TupleType():
            return [tuple(examples(each, field)[0] for each in info.item_types)]
        case inspect.CollectionType():
            kind = {inspect.ListType: list, inspect.FrozenSetType: frozenset}.get(type(info), tuple)
            return [kind([value]) for value in examples(info.item_type, field)]
        case inspect.LiteralType():
            return [info.values[0]]
        case inspect.CustomType(cls=kind) if (get_origin(kind) or kind) in (Address, Reply):
            return [Elsewhere()]
        case inspect.CustomType(cls=kind) if (get_origin(kind) or kind) is np.ndarray:
            return [np.arange(2)]
        case inspect.AnyType() if field in FREE_FORM:
            return [["free", 1]]
    plain = {"Int": 1, "Float": 1.0, "Str": "text", "Bool": True, "None": None, "Bytes": b"b"}
    return [plain[type(info).__name__.removesuffix("Type")]]  # anything else is not data


@pytest.mark.parametrize("kind", sorted(MESSAGES, key=str), ids=lambda kind: kind.__name__)
def test_a_message_survives_msgpack(kind):
    for message in examples(inspect.type_info(kind)):
        assert_survives(message, kind)


def test_an_answer_survives_msgpack():
    assert len(ANSWERS) > 10
    for union in ANSWERS:
        is_union = "Union" in type(union).__name__
        for kind in get_args(union) if is_union else [union]:
            for value in examples(inspect.type_info(kind)):
                assert_survives(value, kind)


def assert_survives(value, kind):
    packed = msgspec.msgpack.encode(value, enc_hook=pack)
    again = msgspec.msgpack.decode(packed, type=kind, dec_hook=unpack)
    assert type(again) is type(value)
    assert msgspec.msgpack.encode(again, enc_hook=pack) == packed


def test_no_address_is_untyped():
    root = Path(inboxes.__file__).parent.parent
    untyped = [
        f"{path.relative_to(root)}:{node.lineno}"
        for package in ("router", "actors", "messages")
        for path in (root / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Subscript) and ast.unparse(node) in ("Address[Any]", "Reply[Any]")
    ]
    assert untyped == []


@pytest.mark.parametrize(
    ("base", "inbox"), [(ToTracker, inboxes.TrackerInbox), (ToIndexer, inboxes.IndexerInbox)]
)
def test_an_address_in_the_fleet_takes_just_what_its_inbox_does(base, inbox):
    assert set(base.__subclasses__()) == set(get_args(inbox))
