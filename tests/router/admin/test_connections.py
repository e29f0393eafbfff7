"""No client of the admin port takes the others' places."""

import pytest
import trio

from router.admin import connections, server
from router.admin.connections import AdminConnections
from tests.router.admin.sockets import connect, head, status
from tests.support.cluster import start_cluster
from tests.support.waiting import eventually

TOKEN = {"Authorization": "Bearer right"}
HALF_A_POST = b"POST /select HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900\r\n\r\n{"


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr(server, "AdminConnections", lambda limit: table)
    return (table := AdminConnections(8))


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /wor", head("/metrics", {}), HALF_A_POST, HALF_A_POST + b" " * 898 + b"}"],
    ids=["nothing", "half a head", "a get", "half a body", "a post"],
)
async def test_a_connection_that_its_client_closes_frees_its_place(nursery, table, sent):
    cluster = await start_cluster(nursery)
    async with await connect(cluster) as stream:
        await stream.send_all(sent)
        await eventually(lambda: table._open)
        if sent.endswith((b"\n", b"}")):
            await stream.receive_some()
            await eventually(lambda: not any(each.answering for each in table._open))
    await eventually(lambda: not table._open, timeout=10)


@pytest.mark.parametrize("sent", [b"", head("/workers", {}), head("/", {}), HALF_A_POST])
@pytest.mark.parametrize("token", ["right", None])
async def test_one_client_cannot_hold_every_place(nursery, table, sent, token):
    cluster = await start_cluster(nursery, admin_token=token)
    held = []
    for _ in range(24):
        held.append(await connect(cluster))
        await held[-1].send_all(sent)
    assert await status(cluster, TOKEN) == 200
    assert len(table._open) <= 8
    for stream in held:
        await stream.aclose()


async def test_strangers_do_not_displace_a_holder_of_the_token(nursery, table):
    cluster = await start_cluster(nursery, admin_token="right")
    async with await connect(cluster) as kept:
        for _ in range(2):
            await kept.send_all(head("/workers", TOKEN))
            reply = b""
            while not reply.endswith(b'{"workers":[]}'):
                reply += (part := await kept.receive_some())
                assert part
            strangers = [await connect(cluster) for _ in range(24)]
            with trio.fail_after(10):
                assert await strangers[15].receive_some() == b""
            for stream in strangers:
                await stream.aclose()


def test_requests_being_answered_keep_their_places_and_a_full_port_is_logged_seldom(monkeypatch):
    table = AdminConnections(2)
    for busy in (table.admit(0), table.admit(0)):
        busy.trusted, busy.answering = True, 1
    logged = []
    monkeypatch.setattr(connections.log, "warning", lambda _, **fields: logged.append(fields))
    assert not any(table.admit(now) for now in range(1, 16))
    assert [entry["closed"] for entry in logged] == [1, 10]
