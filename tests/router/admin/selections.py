"""Calls the selection API."""

TOKENS = list(range(1000, 1160))


async def post(cluster, path, status=200, **body):
    reply = await cluster.admin.post(path, body)
    assert reply.status == status, reply
    return reply.json if status < 400 else reply.json["error"]["code"]


async def free(cluster, name):
    return (await cluster.admin.request("DELETE", f"/reservations/{name}")).status


async def loads(cluster):
    """Prefill tokens, decode blocks and requests of each rank."""
    (partition,) = (await cluster.admin.get("/loads")).json
    return [tuple(row.values())[2:] for row in partition["loads"]]
