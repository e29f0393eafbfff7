import pytest

from tests.router.engines.canned import Canned
from tests.router.engines.probing import probe_of


@pytest.fixture
def start(nursery):
    async def start(routes, **spec):
        server = await Canned(routes).start(nursery)
        return server, probe_of(server.url, **spec)

    return start
