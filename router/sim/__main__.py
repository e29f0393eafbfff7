"""`python -m router.sim` runs a fleet until it is signalled, and prints its URLs as JSON."""

import argparse
import signal
import sys
from typing import get_args

import msgspec
import structlog
import trio

from router.sim.fleet import Feed, SimWorker, open_fleet
from router.sim.settings import EngineSettings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m router.sim", description=__doc__)
    parser.add_argument("--engines", type=int, default=8, help="how many engines")
    parser.add_argument("--feed", choices=get_args(Feed), default="zmq", help="their KV events")
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["{}"],
        metavar="JSON",
        help=f"objects, taken in turn, with any of: {', '.join(EngineSettings.__struct_fields__)}",
    )
    arguments = parser.parse_args()
    if arguments.engines < 1:
        parser.error("--engines must be at least 1")
    try:
        kinds = [msgspec.json.decode(text, type=EngineSettings) for text in arguments.settings]
    except msgspec.MsgspecError as error:
        parser.error(f"--settings: {error}")
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    trio.run(_run, [kinds[n % len(kinds)] for n in range(arguments.engines)], arguments.feed)


async def _run(engines: list[EngineSettings], feed: Feed) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with open_fleet(engines, feed) as workers:
            listing = {"workers": [_describe(worker) for worker in workers]}
            print(msgspec.json.encode(listing).decode(), flush=True)
            await anext(signals)


def _describe(worker: SimWorker) -> dict[str, str | None]:
    published = worker.feed != "none"
    return {
        "url": worker.url,
        "kv_events": worker.spec.kv_events,
        "kv_p2p": worker.spec.kv_p2p,
        "publisher": worker.events if published else None,
        "replay": worker.replay if published else None,
    }


if __name__ == "__main__":
    main()
