"""The router's predictions against SGLang's own `cached_tokens`: `make test-sglang`."""

import pytest

from tests.real.engines.remembering import check_remembering
from tests.real.engines.servers import sglang_and_bridge
from tests.real.engines.with_feed import EngineWithFeed

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    engine, bridge = sglang_and_bridge(tmp_path_factory.mktemp("sglang"))
    with engine, bridge:
        engine.wait_ready()
        yield engine, bridge


class TestSglang(EngineWithFeed):
    drops_billing = False


def test_a_new_router_tells_whether_the_engine_has_restarted(tmp_path, servers):
    check_remembering(tmp_path, servers[0])
