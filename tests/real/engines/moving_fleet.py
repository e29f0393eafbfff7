"""A router before two engines, each behind a `Cutter`."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

from tests.real.engines.clients import Clients
from tests.real.engines.cutter import Cutter, Tape
from tests.real.engines.listeners import listen
from tests.real.engines.servers import Router, wait_until

AT_ONCE = 4  # the sequences that each engine runs


class Fleet:
    def __init__(self, router, clients, engines, orders, log):
        self.router, self.clients = router, clients
        self.engines = engines  # by their cutters
        self._orders, self._log, self._asked = orders, log, []

    def ask(self, question, order=None, on_event=lambda count: None):
        self._asked.append(name := secrets.token_hex(8))
        self._orders[name] = order
        return listen(self.clients, *question, name, on_event)

    def take_moves(self):
        """The obstacle, or else the cause, of each try since the last call."""
        asked, self._asked = self._asked, []
        wait_until(lambda: all(map(self._log.read_text().__contains__, asked)))
        lines = map(json.loads, self._log.read_text().splitlines())
        moves = [move for line in lines if line["id"] in asked for move in line["moves"]]
        print("moves:", found := [move.get("obstacle") or move["cause"] for move in moves])
        return found

    def make_whole(self):
        for cutter, engine in self.engines.items():
            if not engine.pid:
                engine.start()
            wait_until(partial(self.router.change_worker, cutter.url, draining=False))

        def is_whole():
            assert all(server.is_running() for server in (self.router, *self.engines.values()))
            return all(worker["available"] for worker in self.router.workers())

        wait_until(is_whole, timeout=600)

    def interrupt(self, questions, places, act, stalls=False):
        """Their answers, which one engine begins.

        Once the client has so many events of each, `act` is given that engine's cutter. If it
        `stalls`, the streams get no further until then.
        """
        self.make_whole()
        first, spare = self.engines
        self.router.change_worker(spare.url, draining=True)
        counts = [0] * len(questions)

        def ask(number):
            order = Tape(places[number] + 1) if stalls else None
            return self.ask(questions[number], order, partial(counts.__setitem__, number))

        with ThreadPoolExecutor(AT_ONCE) as pool:
            answers = pool.map(ask, range(len(questions)))
            wait_until(lambda: all(counts), timeout=300)
            self.router.change_worker(spare.url, draining=False)
            wait_until(lambda: all(map(int.__ge__, counts, places)), timeout=300)
            act(first)
            return list(answers)


@contextmanager
def moving_fleet(start_engine, tmp_path_factory, scheme="http", settings=""):
    with ExitStack() as stack:
        engines, orders = {}, {}
        for _ in range(2):
            engine = stack.enter_context(start_engine(tmp_path_factory.mktemp("engine")))
            engines[stack.enter_context(Cutter(engine.url, orders, scheme))] = engine
        log = (folder := tmp_path_factory.mktemp("router")) / "access.jsonl"
        config = f"worker_urls = {json.dumps([cutter.url for cutter in engines])}\n"
        config += f'access_log = "{log}"\ncb_failure_threshold = 1000000\n{settings}'
        router = stack.enter_context(Router(folder, config))
        yield Fleet(router, stack.enter_context(Clients(router.url)), engines, orders, log)
