"""The block keys of a prompt's tokens."""

from array import array
from collections.abc import Sequence

from xxhash import xxh3_128_digest

from actors.blockkeys import TOKEN_BYTES, chain, chain_with_media
from messages.media import MediaSpan
from router.prompts.turn_cache import Memo

Chains = dict[int, list[int]]  # by block size

_MAX_BLOCKS = 2**20  # in one chain


def chains_of(
    tokens: bytes, block_sizes: Sequence[int], root: int, spans: Sequence[MediaSpan] = ()
) -> Chains:
    def keys(block_bytes: int) -> list[int]:
        return chain_with_media(tokens[: _MAX_BLOCKS * block_bytes], block_bytes, root, spans)

    return {size: keys(size * TOKEN_BYTES) for size in block_sizes}


def chain_of_pieces(pieces: list[bytes], block_size: int, root: int, memo: Memo) -> list[int]:
    """The same keys as for the whole, with one hash for each piece that is known in its place."""
    keys, left_over, block_bytes = array("Q", [root]), b"", block_size * TOKEN_BYTES
    for piece in pieces:
        room = (_MAX_BLOCKS + 1 - len(keys)) * block_bytes
        data, parent = (left_over + piece)[:room], keys[-1]
        entry = block_bytes, xxh3_128_digest(data, parent)
        added, left_over = memo.get(entry, chain_onward, data, block_bytes, parent)
        keys.frombytes(added)
    return keys[1:].tolist()


def chain_onward(data: bytes, block_bytes: int, parent: int) -> tuple[bytes, bytes]:
    """The keys of its whole blocks, packed, and what is left over for the next block."""
    keys = array("Q", chain(data, block_bytes, parent))
    return keys.tobytes(), data[len(keys) * block_bytes :]
