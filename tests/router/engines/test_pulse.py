"""What counts as a sign that an engine computes."""

import pytest
import trio

from actors.probe import ProbeFailed
from router.engines.pulse import pulse_of


async def answers():
    pass


async def fails():
    raise ProbeFailed("it answered 500")


@pytest.mark.parametrize(
    ("trial", "signs", "expected"),
    [
        (answers, [[1], [1]], "alive"),
        (fails, [[1], [1]], "alive"),
        (trio.sleep_forever, [[1], [2]], "alive"),
        (trio.sleep_forever, [[1], [1]], "stopped"),
        (trio.sleep_forever, [[], []], "unknown"),
        (trio.sleep_forever, [[1], None], "unknown"),
    ],
)
async def test_only_silence_beside_still_signs_is_a_stop(autojump_clock, trial, signs, expected):
    async def read_signs():
        return await fails() if (read := signs.pop(0)) is None else read

    assert await pulse_of(trial, read_signs) == expected
