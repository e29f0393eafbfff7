"""Reads every generation of vLLM's and SGLang's KV events, and computes their blocks' keys."""

from typing import Any

import msgspec

from actors.blockkeys import TOKEN_BYTES, chain, chain_with_extras, pack_tokens, root_key
from messages.feed import EngineEvent, EngineStored

# What undecodable bytes, or fields of the wrong shape, raise here.
MALFORMED = (
    msgspec.MsgspecError,
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    RecursionError,
)

_LOW_BITS = 2**64 - 1
_EMPTY_TUPLE_HASH = 5740354900026072187  # SGLang 0.4's name for the root

# Older engines send arrays, to which each release appended.
_STORED_FIELDS = (
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
)
_REMOVED_FIELDS = ("type", "block_hashes", "medium", "group_idx")


def read_batch(payload: bytes) -> tuple[float, list[Any]]:
    """A batch's Unix time and its unread events."""
    match msgspec.msgpack.decode(payload):
        case [float() | int() as sent_at, list() as events, *_]:
            return sent_at, events
    raise ValueError("not a batch of events")


def read_event(event: Any) -> EngineEvent | None:
    """A store, a removal (a plain `EngineEvent`), or None when all blocks are cleared."""
    if isinstance(event, list):
        names = _STORED_FIELDS if event[0] == "BlockStored" else _REMOVED_FIELDS
        event = dict(zip(names, event, strict=False))
        if isinstance(event.get("lora_name"), dict):  # SGLang 0.5.19 puts its salt there
            event["cache_salt"] = event.pop("lora_name").get("cache_salt")
    match event["type"]:
        case "BlockStored":
            return msgspec.convert(event, EngineStored, builtin_types=(bytes,))
        case "BlockRemoved":
            return msgspec.convert(event, EngineEvent, builtin_types=(bytes,))
        case "AllBlocksCleared":
            return None
    raise ValueError("unknown type of event")


def block_ids(hashes: list[int | bytes]) -> list[int]:
    """One form for signed, unsigned and raw hashes. vLLM's integer is its digest's low bits."""
    return [
        value & _LOW_BITS if isinstance(value, int) else int.from_bytes(value[-8:], "big")
        for value in hashes
    ]


def parent_id(event: EngineStored) -> int | None:
    parent = event.parent_block_hash
    return None if parent is None or parent == _EMPTY_TUPLE_HASH else block_ids([parent])[0]


def block_keys(event: EngineStored, parent: int | None, seed: int) -> list[int]:
    """The keys of a store with tokens for each hash. `parent` is None at a prompt's start."""
    assert event.token_ids and event.block_size
    tokens = event.token_ids
    data = _pack([pair[0] for pair in tokens] if isinstance(tokens[0], list) else tokens)
    size = event.block_size * TOKEN_BYTES
    extras = [_own_extras(entry, event) for entry in event.extra_keys or ()]
    if extras and len(extras) != len(event.block_hashes):
        raise ValueError("extra_keys does not match block_hashes")
    if parent is None:
        salt = event.cache_salt or (_take_salt(extras[0]) if extras and extras[0] else None)
        # An id means nothing outside its worker: such blocks only must not pass for the base's.
        adapter = event.lora_name or (f"\0{event.lora_id}" if event.lora_id else None)
        parent = root_key(adapter, salt, seed)
    if not any(extras):
        return chain(data, size, parent)
    return chain_with_extras(data, size, parent, extras)


def _pack(tokens: list[int]) -> bytes:
    try:
        return pack_tokens(tokens)
    except OverflowError:
        # SGLang fills an image's place with 62-bit digests. Folded to above any vocabulary, they
        # keep that block and its descendants from matching, and leave the text before it usable.
        return pack_tokens([each if each < 2**32 else 2**31 + each % 2**31 for each in tokens])


def _own_extras(entry: list[Any] | None, event: EngineStored) -> list[Any] | None:
    """Without the adapter, or media that start in the tokens that a drafter looks ahead to."""
    if not entry:
        return None
    size, own = event.block_size, entry[1:] if entry[0] == event.lora_name else entry
    return [each for each in own if not (isinstance(each, list) and each[-1] >= size)]


def _take_salt(entry: list[Any]) -> str | None:
    """The salt is the last string: media come before it, and an embedding's digest is bytes."""
    for position in reversed(range(len(entry))):
        if isinstance(entry[position], str):
            return str(entry.pop(position))
    return None
