"""Greedy answers that move between two engines of a kind must equal those that do not."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.real.engines.cutter import Tape, first_events
from tests.real.engines.moving_fleet import AT_ONCE
from tests.real.engines.questions import QUESTIONS, STORY_PROMPT, refrain, story


class Interruptions:
    """Needs a fixture `fleet`. The last test leaves an engine dead."""

    questions = (*map(QUESTIONS.get, ("chat", "messages", "responses")), refrain(40))
    drained_at = (16, 6, 21, 9)  # events
    killed_at = (4, 9, 8, 5)

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls, fleet):
        fleet.make_whole()
        with ThreadPoolExecutor(AT_ONCE) as pool:
            return list(pool.map(fleet.ask, cls.questions))

    def test_a_drain_changes_nothing(self, fleet, expected):
        def drain(cutter):
            fleet.router.command("drain", cutter.url, "--move")

        fleet.take_moves()
        assert fleet.interrupt(self.questions, self.drained_at, drain, stalls=True) == expected
        assert fleet.take_moves() == ["drain"] * len(expected)

    def test_a_kill_changes_nothing(self, fleet, expected):
        def kill(cutter):
            fleet.engines[cutter].kill()

        fleet.take_moves()
        assert fleet.interrupt(self.questions, self.killed_at, kill) == expected
        assert fleet.take_moves()  # on a busy machine, one answer may end before another begins


class Cuts:
    """Needs a fixture `fleet`, of HTTP workers."""

    stride = 1  # events from one cut to the next
    goes_on_after_space = True  # although its template trims that

    def as_moved(self, name, whole):
        """What a moved answer is, if the engine itself is less exact."""
        return whole

    @pytest.mark.parametrize("name", QUESTIONS)
    def test_a_cut_changes_nothing(self, fleet, name):
        fleet.make_whole()
        whole = fleet.ask(QUESTIONS[name], tape := Tape())
        assert whole.reasoning or "completion" in name
        # After the finish reason, only the engine knows how many tokens a stop string took.
        last = tape.response.count(b"\n\n") - (3 if "stop" in name else 1)
        places = range(last, 0, -min(self.stride, last // 2))
        starts = [first_events(tape.response, count) for count in places]
        fleet.take_moves()
        with ThreadPoolExecutor(AT_ONCE) as pool:
            answers = list(pool.map(lambda start: fleet.ask(QUESTIONS[name], start), starts))
        moves = fleet.take_moves()
        assert [each for each in answers if each not in (whole, self.as_moved(name, whole))] == []
        assert set(moves) == {"worker_failed"}

    def test_what_the_template_would_trim_goes_on_exactly_or_not_at_all(self, fleet):
        """As if by chance, the first engine said what the second would not."""
        fleet.make_whole()
        fleet.ask(story(8), tape := Tape())
        before, _, after = tape.response.partition(b" story")
        more, after = after.split(b'"', 1)  # SGLang sends several tokens at once
        spaces = " " * (1 + len(more))  # so that the HTTP chunk keeps its length
        start = before + rf' ox{spaces}\n"'.encode() + first_events(after, 1)
        fleet.take_moves()
        if self.goes_on_after_space:
            answer, sent = fleet.ask(story(8), start), f"The ox{spaces}\n"
            prompt = {"prompt": STORY_PROMPT + sent}
            tokens, _ = fleet.ask(("completion", prompt | {"max_tokens": 1})).tokens
            rest = fleet.ask(("completion", prompt | {"max_tokens": 8 + answer.tokens[0] - tokens}))
            assert (answer.text, answer.tokens[1]) == (sent + rest.text, 8)
        else:
            with pytest.raises(openai.APIError, match="failed"):
                fleet.ask(story(8), start)
            assert fleet.take_moves() == ["unproven"]
