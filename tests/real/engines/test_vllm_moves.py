"""Streams that move between two vLLM servers, over HTTP and over gRPC: `make test-vllm`."""

import json
import os
import signal
from functools import partial

import pytest

from tests.real.engines import thinkers
from tests.real.engines.moves import Cuts, Interruptions
from tests.real.engines.moving_fleet import moving_fleet
from tests.real.engines.questions import QUESTIONS, refrain, story
from tests.real.engines.servers import MODEL, core_of

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]


class TestOverHttp(Interruptions, Cuts):
    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        with moving_fleet(thinkers.vllm, tmp_path_factory) as fleet:
            yield fleet

    def test_the_death_of_its_core_alone_changes_nothing(self, fleet, expected):
        def kill_core(cutter):
            os.kill(core_of(fleet.engines[cutter].pid), signal.SIGKILL)

        fleet.take_moves()
        assert fleet.interrupt(self.questions, self.killed_at, kill_core) == expected
        assert fleet.take_moves()


class GrpcCuts:
    @pytest.mark.parametrize("name", ["chat", "limit", "stop", "completion", "completion-stop"])
    def test_a_cut_changes_nothing(self, fleet, name):
        def cut_at(place, count):
            if count == place:
                next(each for each in fleet.engines if each.url == fleet.clients.worker).hang_up()

        fleet.make_whole()
        whole = fleet.ask(QUESTIONS[name], on_event=(counts := []).append)
        for place in counts[:-2:2]:
            fleet.make_whole()
            assert fleet.ask(QUESTIONS[name], on_event=partial(cut_at, place)) == whole, place
        assert fleet.take_moves()


class TestOverGrpc(Interruptions, GrpcCuts):
    # A cutter cannot stall these, so they are long enough for a drain to begin.
    questions = (story(200), refrain(200))
    drained_at = killed_at = (4, 9)

    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        template = f"models.{MODEL}.chat_template = {json.dumps(str(thinkers.TEMPLATE))}"
        with moving_fleet(thinkers.vllm_over_grpc, tmp_path_factory, "grpc", template) as fleet:
            yield fleet
