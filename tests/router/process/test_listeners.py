import errno
import socket

import pytest
import trio
import trio.testing

from router.process.listeners import Port
from tests.support.waiting import eventually


async def accepting(nursery, port):
    accepted = []

    async def note(stream):
        accepted.append(stream)
        await trio.sleep_forever()

    await nursery.start(trio.serve_listeners, note, port.listeners)
    await trio.testing.wait_all_tasks_blocked()
    return accepted


@pytest.mark.parametrize("turns", range(4))
async def test_a_port_can_close_under_an_accept_that_has_woken(nursery, turns):
    for _ in range(20):  # trio runs the tasks that are ready in a random order
        port = await Port.open("127.0.0.1", 0, (), None)
        await accepting(nursery, port)
        with socket.create_connection(("127.0.0.1", port.number)):
            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            port.close()
            await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port.number))


async def test_leaving_a_shared_port_serves_those_who_were_waiting(nursery):
    port = await Port.open("127.0.0.1", 0, (), None, shared=True)
    accepted = await accepting(nursery, port)
    clients = [socket.create_connection(("127.0.0.1", port.number)) for _ in range(5)]
    port.leave_to_others()
    await trio.testing.wait_all_tasks_blocked()
    assert len(accepted) == 5
    for client in clients:
        client.close()


async def test_a_shared_port_can_be_left_after_an_upgrade_has_closed_it(nursery):
    port = await Port.open("127.0.0.1", 0, (), None, shared=True)
    accepted = await accepting(nursery, port)
    port.close()
    port.leave_to_others()
    await trio.testing.wait_all_tasks_blocked()
    assert not accepted


@pytest.mark.parametrize("shared", [False, True])
async def test_a_star_is_every_address_of_both_families(nursery, shared):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6")
    port = await Port.open("*", 0, (), None, shared)
    accepted = await accepting(nursery, port)
    for host in ("127.0.0.1", "::1"):
        socket.create_connection((host, port.number)).close()
    await eventually(lambda: len(accepted) == 2)


async def test_a_star_needs_no_ipv6(monkeypatch):
    def without_ipv6(address, *, family, create=socket.create_server, **options):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
        return create(address, family=family, **options)

    monkeypatch.setattr(socket, "create_server", without_ipv6)
    port = await Port.open("*", 0, (), None)
    port.close()
    assert port.url == f"http://127.0.0.1:{port.number}"
    with pytest.raises(OSError, match="cannot listen on ::1:0: Address family"):
        await Port.open("::1", 0, (), None)
