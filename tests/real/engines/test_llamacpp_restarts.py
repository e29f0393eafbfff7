"""Part of `make test-llamacpp`."""

import pytest

from tests.real.engines.remembering import check_remembering
from tests.real.engines.servers import llamacpp

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(600)]


def test_a_new_router_tells_whether_the_engine_has_restarted(tmp_path):
    with llamacpp(tmp_path) as engine:
        check_remembering(tmp_path, engine)
