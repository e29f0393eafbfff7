from random import Random

import pytest
from xxhash import xxh3_64_intdigest

from actors.blockkeys import chain


@pytest.mark.parametrize("block_bytes", [4, 64, 256])
@pytest.mark.parametrize("length", [0, 3, 64, 1000, 70_000])
def test_a_chain_equals_the_plain_loop(length, block_bytes):
    data = bytes(Random(length).choices(b"\0\0\0ab", k=length))
    expected, parent = [], 7
    for end in range(block_bytes, length + 1, block_bytes):
        expected.append(parent := xxh3_64_intdigest(data[end - block_bytes : end], parent))
    assert chain(data, block_bytes, 7) == expected
