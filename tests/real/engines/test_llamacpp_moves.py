"""Streams that move between two llama.cpp servers: `make test-llamacpp`."""

import pytest

from tests.real.engines import thinkers
from tests.real.engines.moves import Cuts, Interruptions
from tests.real.engines.moving_fleet import moving_fleet

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with moving_fleet(thinkers.llamacpp, tmp_path_factory) as fleet:
        yield fleet


class TestCuts(Cuts):
    stride = 10
    goes_on_after_space = False  # it would add an empty reasoning, and takes no token ids

    def as_moved(self, name, whole):
        """Its chats do not name a stop string, and it calls a response at its limit complete."""
        endings = {"messages-stop": "end_turn", "codex": "incomplete"}
        return whole._replace(ending=endings.get(name, whole.ending))


class TestInterruptions(Interruptions):
    pass
