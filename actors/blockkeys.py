"""Block keys: XXH3 of a block's bytes, seeded with its parent's key.

The gateway and the normaliser must agree on these, so the scheme is part of the feed protocol.
"""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from messages.media import MediaSpan

TOKEN_BYTES = 4
ROUGH_BLOCK_BYTES = 256  # 64 token ids, or about as many tokens of text
KEY_BYTES = 8

# Depths, in blocks, each a fifth beyond the last. A prompt that is filed under its key at one of
# them is found again with a few dozen look-ups, however long it is.
_LANDMARKS = sorted({round(1.2**power) for power in range(72)})


def pack_tokens(token_ids: Iterable[int]) -> bytes:
    """Little-endian uint32. Raises OverflowError or TypeError for anything else."""
    packed = array("I")
    # No other way is as quick as `fromlist`.
    packed.fromlist(token_ids if isinstance(token_ids, list) else list(token_ids))
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def root_key(adapter: str | None = None, salt: str | None = None, seed: int = 0) -> int:
    """The parent of a prompt's first block."""
    key = seed
    for tag, part in ((b"adapter:", adapter), (b"salt:", salt)):
        if part:
            key = xxh3_64_intdigest(tag + part.encode(), key)
    return key


def chain(data: bytes, block_bytes: int, parent: int) -> list[int]:
    """The keys of the whole blocks in `data`."""
    blocks = np.frombuffer(data, f"V{block_bytes}", len(data) // block_bytes).tolist()
    keys = [parent]
    keys.extend(map(xxh3_64_intdigest, blocks, keys))  # each new key is read back as the next seed
    del keys[0]
    return keys


def chain_with_extras(
    data: bytes, block_bytes: int, parent: int, extras: Sequence[list[Any] | None]
) -> list[int]:
    """`extras` says, for each block, what it holds that its tokens do not tell."""
    keys = []
    for start, extra in zip(range(0, len(data), block_bytes), extras, strict=False):
        if extra:
            parent = xxh3_64_intdigest(b"media:" + msgspec.msgpack.encode(extra), parent)
        keys.append(parent := xxh3_64_intdigest(data[start : start + block_bytes], parent))
    return keys


def media_extras(spans: Sequence[MediaSpan], block_size: int, blocks: int) -> list[list[Any]]:
    """For each block, the items that it touches, each with its start less the block's."""
    extras: list[list[Any]] = [[] for _ in range(blocks)]
    for offset, length, identifier in spans:
        for block in range(offset // block_size, min(-(-(offset + length) // block_size), blocks)):
            extras[block].append((identifier, offset - block * block_size))
    return extras


def chain_with_media(
    data: bytes, block_bytes: int, parent: int, spans: Sequence[MediaSpan]
) -> list[int]:
    if not spans:
        return chain(data, block_bytes, parent)
    extras = media_extras(spans, block_bytes // TOKEN_BYTES, len(data) // block_bytes)
    return chain_with_extras(data, block_bytes, parent, extras)


def pack_keys(keys: list[int]) -> bytes:
    packed = array("Q")
    packed.fromlist(keys)
    return packed.tobytes()


def unpack_keys(packed: bytes) -> Sequence[int]:
    return memoryview(packed).cast("Q")


def landmarks(blocks: int) -> list[int]:
    """The depths at which a prompt of so many blocks may be filed, from the shallowest."""
    return _LANDMARKS[: bisect_right(_LANDMARKS, blocks)]


def shared_length(run: Sequence[int], keys: Sequence[int], start: int = 0) -> int:
    """How far `run` agrees with `keys[start:]`, given that their first keys do.

    Chains that have parted never meet again, so a binary search finds where they part.
    """
    length = min(len(run), len(keys) - start)
    if run[length - 1] == keys[start + length - 1]:
        return length
    return bisect_left(range(length), True, 1, key=lambda at: run[at] != keys[start + at])
