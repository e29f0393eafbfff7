"""The least proxy around Dynamo's SelectionService, which chooses but forwards nothing.

Runs in Dynamo's own environment, on asyncio because its calls need that:
`python dynamo_relay.py PORT WORKERS_JSON`. Each connection carries one request.
"""

import asyncio
import json
import re
import sys
from functools import partial
from itertools import count
from urllib.parse import urlsplit

from dynamo.llm import SelectionService

_ids = count()


async def relay(service, client_reader, client):
    try:
        head = await client_reader.readuntil(b"\r\n\r\n")
        if head.startswith(b"GET"):
            status = 200 if service.ready()["ready"] else 503
            client.write(
                b"HTTP/1.1 %d -\r\ncontent-length: 0\r\nconnection: close\r\n\r\n" % status
            )
        else:
            length = int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
            await forward(service, head, await client_reader.readexactly(length), client)
    finally:
        client.close()


async def forward(service, head, body, client):
    request, selection = json.loads(body), str(next(_ids))
    chosen = await service.select_and_reserve(
        {"selection_id": selection, "model_name": request["model"], "token_ids": request["prompt"]}
    )
    try:
        place = urlsplit(chosen["endpoint"])
        engine_reader, engine = await asyncio.open_connection(place.hostname, place.port)
        engine.write(head[:-2] + b"connection: close\r\n\r\n" + body)
        prefilling = True
        while data := await engine_reader.read(65536):
            client.write(data)
            if prefilling and b"data:" in data:
                prefilling = False
                await service.prefill_complete(selection)
        engine.close()
    finally:
        await service.free_reservation(selection)


async def main(port, workers):
    service = SelectionService()
    for worker in workers:
        ranks = dict(enumerate(worker["kv_events_endpoints"]))  # JSON has no integer keys
        await service.upsert_worker(worker | {"kv_events_endpoints": ranks})
    server = await asyncio.start_server(partial(relay, service), "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), json.loads(sys.argv[2])))
