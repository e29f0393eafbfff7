"""The twin of select_ours.py, in Dynamo's own environment: `python FILE WORKERS PREFIX_JSON`.

Each KV-event listener of Dynamo takes 11 descriptors, so 4,000 do not fit in a limit of 20,000.
It therefore runs without events, and learns the prefix from a booking on each worker. In that mode
it also records every prompt that it books.
"""

import asyncio
import json
import sys
import time
from itertools import count

from dynamo.llm import SelectionService

MODEL, BLOCK_SIZE = "bench", 16

_AT_ONCE = 32
_numbers = count()


async def select(service, prefix, until):
    done = 0
    while time.monotonic() < until:
        number = next(_numbers)
        tokens = [*prefix, number, *prefix[1:]]
        request = {"selection_id": str(number), "model_name": MODEL, "token_ids": tokens}
        chosen = await service.select_and_reserve(request)
        assert chosen["overlap"]["gpu"] == len(prefix), chosen["overlap"]
        await service.free_reservation(str(number))
        done += 1
    return done


async def holders(service, prefix):
    scores = await service.overlap_scores({"model_name": MODEL, "token_ids": prefix})
    return sum(row["device_blocks"] * BLOCK_SIZE == len(prefix) for row in scores["workers"])


async def main(size, prefix):
    service = SelectionService()
    for number in range(1, size + 1):
        worker = {
            "worker_id": number,
            "endpoint": f"http://127.0.0.1/{number}",  # never called
            "model_name": MODEL,
            "block_size": BLOCK_SIZE,
            "max_num_batched_tokens": 8192,
            "total_kv_blocks": 76_800,
        }
        await service.upsert_worker(worker)
    for number in range(1, size + 1):
        booking = {"selection_id": "seed", "model_name": MODEL, "token_ids": prefix}
        await service.create_reservation(booking | {"worker_id": number, "dp_rank": 0})
        await service.free_reservation("seed")
    while await holders(service, prefix) < size:
        await asyncio.sleep(0.2)
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        until = time.monotonic() + float(line)
        done = await asyncio.gather(*(select(service, prefix, until) for _ in range(_AT_ONCE)))
        print(sum(done), flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), json.loads(sys.argv[2])))
