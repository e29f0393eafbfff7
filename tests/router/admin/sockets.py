"""Speaks to the admin port over a bare socket."""

import trio
import trio.testing


async def connect(cluster):
    return await trio.open_tcp_stream("127.0.0.1", int(cluster.admin.url.rpartition(":")[2]))


def head(path, headers):
    lines = [f"{name}: {value}" for name, value in ({"Host": "localhost:1"} | headers).items()]
    return "\r\n".join([f"GET {path} HTTP/1.1", *lines, "", ""]).encode()


async def status(cluster, headers, path="/workers"):
    async with await connect(cluster) as stream:
        await stream.send_all(head(path, headers))
        return int((await stream.receive_some()).split()[1])
