"""Block keys: XXH3 of a block's bytes, seeded with its parent's key.

The gateway and the normaliser must agree on these, so the scheme is part of the feed protocol.
"""

import sys
from array import array
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4
ROUGH_BLOCK_BYTES = 256  # 64 token ids, or about as many tokens of text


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
            key = xxh3_64_intdigest(tag + part.encode("utf-8", "surrogatepass"), key)
    return key


def chain(data: bytes, block_bytes: int, parent: int) -> list[int]:
    """The keys of the whole blocks in `data`."""
    blocks = np.frombuffer(data, f"V{block_bytes}", len(data) // block_bytes).tolist()
    keys = [parent]
    keys.extend(map(xxh3_64_intdigest, blocks, keys))  # each new key is read back as the next seed
    del keys[0]
    return keys
