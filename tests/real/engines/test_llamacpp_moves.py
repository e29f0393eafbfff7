"""Streams that move between two llama.cpp servers: `make test-llamacpp`."""

import pytest

from router.engines import engine_for
from router.engines.chat_format import Traits
from tests.real.engines import thinkers
from tests.real.engines.clients import Clients
from tests.real.engines.moves import Cuts, Interruptions
from tests.real.engines.moving_fleet import moving_fleet
from tests.real.engines.questions import QUESTIONS

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with moving_fleet(thinkers.llamacpp, tmp_path_factory) as fleet:
        yield fleet


class TestCuts(Cuts):
    stride = 10
    goes_on_after_space = False  # it would add an empty reasoning, and takes no token ids

    def as_moved(self, name, whole):
        """Its chats do not name a stop string, and it calls a response at its limit complete."""
        endings = {"messages-stop": "end_turn", "codex": "incomplete"}
        return whole._replace(ending=endings.get(name, whole.ending))

    @pytest.mark.parametrize("name", ["claude-code", "codex"])
    def test_the_chat_that_goes_on_has_the_very_same_prompt(self, fleet, name):
        fleet.make_whole()
        api, body = QUESTIONS[name]
        chat = engine_for("llamacpp").chat_format.restate(api, body, Traits())
        with Clients(next(iter(fleet.engines.values())).url) as direct:
            tokens = getattr(direct, api)(body).prompt_tokens
            again = direct.chat(chat | {"max_tokens": 1})
        assert (again.prompt_tokens, again.cached_tokens) == (tokens, tokens - 1)


class TestInterruptions(Interruptions):
    pass
