"""The remote index's actor, on a mock clock, against a link that the test controls."""

import numpy as np
import pytest
import trio

from actors.remote_index import RemoteIndex
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import Answers
from actors.runtime.snapshots import Published
from messages.remote_index import MAX_KEYS, IndexAnswer, IndexFeeds, Layout, RemoteIndexStatus
from messages.routing import Leg, Overlaps, Request, Route
from tests.actors.indexer.builders import fleet_of, prompt_of, worker

FLEET = fleet_of([worker(1, ranks=2), worker(2)])
TIMEOUT = 0.1


class Rig:
    def __init__(self, nursery):
        self.delay, self.tokens, self.queries = 0.01, [5, 7], []
        self.inbox, self.selector = Mailbox(1000), Mailbox(1000)
        self.status = Published(RemoteIndexStatus(url="u", state="connecting"))
        parts = (self.inbox, Published(FLEET), self.selector, Mailbox(10))
        nursery.start_soon(RemoteIndex(self, "f", TIMEOUT, *parts).run)

    async def feeds(self):
        return IndexFeeds(1, "f", [])

    async def overlaps(self, query):
        self.queries.append(query)
        await trio.sleep(self.delay)
        layout = Layout("l", [(worker(2).url, 0), (worker(1).url, 1)])
        column = {"device": np.array(self.tokens, "<u4").tobytes()}
        return IndexAnswer({} if query.layouts else {"m": layout}, [column] * len(query.prompts))

    async def route(self, count=1, keys=8):
        """The last route as the selector gets it, and how long that took."""
        began = trio.current_time()
        request = Request(id="r", model="m", prompt=prompt_of(list(range(keys))))
        for _ in range(count):
            overlaps = Overlaps(FLEET.models["m"].targets)
            self.inbox.offer(Route(1, request, Leg(), Answers(), overlaps))
        routes = [await self.selector.receive() for _ in range(count)]
        return routes[-1], trio.current_time() - began


@pytest.fixture
async def rig(nursery):
    rig = Rig(nursery)
    await trio.sleep(0.1)
    return rig


async def test_columns_are_matched_by_url_and_rank(rig, autojump_clock):
    for _ in range(4):  # the later ones reuse the layout
        route, _ = await rig.route()
        assert (route.overlaps.device.tolist(), route.index_fallback) == ([0, 7, 5], False)
    assert rig.queries[-1].layouts == {"m": "l"}


async def test_routes_share_queries_of_a_bounded_size(rig, autojump_clock):
    rig.queries.clear()
    await rig.route(count=100)
    assert [len(query.prompts) for query in rig.queries] == [64, 36]
    await rig.route(count=2, keys=MAX_KEYS + 5)
    sent = [[len(each.chains[1]) for each in query.prompts] for query in rig.queries[2:]]
    assert sent == [[8 * MAX_KEYS]] * 2


async def test_an_index_that_hangs_delays_three_queries_and_then_none(rig, autojump_clock):
    rig.delay, waits = 1000, []
    for _ in range(50):
        route, waited = await rig.route()
        assert route.index_fallback
        waits.append(waited)
        await trio.sleep(0.2)
    assert waits == pytest.approx([TIMEOUT] * 3 + [0] * 47)
    assert [each.cause for each in rig.status.value.findings] == ["index_slow"]
    rig.delay = 0.01
    await trio.sleep(1.2)
    rig.delay = 1000  # the count of failures starts again
    assert (await rig.route())[0].index_fallback
    rig.delay = 0.01
    assert not (await rig.route())[0].index_fallback


async def test_no_route_waits_beyond_the_deadline_behind_others(rig, autojump_clock):
    rig.delay = 0.08
    route, waited = await rig.route(count=500)
    assert route.index_fallback and waited == pytest.approx(TIMEOUT)


async def test_a_column_of_the_wrong_length_is_not_used(rig, autojump_clock):
    rig.tokens = [1, 2, 3]
    route, _ = await rig.route()
    assert route.index_fallback and route.overlaps.device is None
