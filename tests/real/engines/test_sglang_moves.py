"""Streams that move between two SGLang servers: `make test-sglang`."""

import pytest

from tests.real.engines import thinkers
from tests.real.engines.moves import Cuts, Interruptions
from tests.real.engines.moving_fleet import moving_fleet

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with moving_fleet(thinkers.sglang, tmp_path_factory) as fleet:
        yield fleet


class TestCuts(Cuts):
    stride = 2

    def as_moved(self, name, whole):
        """Its messages do not name a stop string, although its chats do."""
        return whole._replace(ending="you at") if name == "messages-stop" else whole


class TestInterruptions(Interruptions):
    pass
