"""Part of `make test-vllm`."""

import pytest

from tests.real.engines.remembering import check_remembering
from tests.real.engines.servers import vllm_and_bridge

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]


def test_a_new_router_tells_whether_the_engine_has_restarted(tmp_path):
    with vllm_and_bridge(tmp_path)[0] as engine:
        check_remembering(tmp_path, engine)
