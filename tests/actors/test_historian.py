from functools import partial

import numpy as np
import trio

from actors.historian import NOTABLE_KEPT, History, run_historian
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer, ask
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.history import InspectHistory, Recall
from messages.routing import Decision, Exclusion, Finished, FirstToken


def decision(request_id="r", **fields):
    """Strings stand for targets, which the historian never looks into."""
    booked = {
        "attempt": 1,
        "at": 0.0,
        "role": "regular",
        "targets": tuple(f"t{n}" for n in range(4000)),
        "candidates": np.array([7, 3]),
        "chosen": 3,
        "fact_names": ("cached_tokens",),
        "figures": np.array([80.0, 64.0]).tobytes(),
        "best_cached_tokens": 80,
        "cached_tokens": 64,
    }
    return Decision(
        request_id=request_id,
        model="m",
        prompt_tokens=100,
        queued_secs=0.5,
        basis="fastest",
        **booked | fields,
    )


def test_a_record_holds_only_the_targets_that_it_names():
    history = History()
    out = (Exclusion("overloaded", np.arange(10, 4000)), Exclusion("none", np.arange(0)))
    history.file(decision(excluded=out))
    [record] = history.recall(10)
    assert (record.decision.targets, record.decision.excluded) == ((), ())
    assert (record.candidates, record.targets) == (["t7", "t3"], 4000)
    assert record.excluded == [("overloaded", 3990, ["t10", "t11", "t12", "t13"])]


def test_the_oldest_are_forgotten_and_attempts_are_found_by_id():
    history = History(size=3)
    for name in "abcb":
        history.file(decision(name))
    assert [record.decision.request_id for record in history.recall(2)] == ["b", "c"]
    assert [len(history.recall(10, name)) for name in "abc"] == [0, 2, 1]


def test_a_hold_for_the_cache_is_no_wait_in_the_queue():
    history = History()
    history.file(decision(held_for="cache_pressure"))
    history.file(decision(held_for="overload"))
    totals = history.totals
    assert (totals.decisions, totals.queued_secs, totals.prompt_tokens) == (1, 0.5, 200)


def test_tokens_are_summed_only_for_attempts_that_prefill():
    history = History()
    history.file(decision())
    history.file(decision(role="decode"))
    history.file(decision(candidates=None, chosen=None))
    totals = history.totals
    assert (totals.decisions, totals.queued_secs, totals.prompt_tokens) == (3, 1.5, 100)
    assert (totals.best_cached_tokens, totals.chosen_cached_tokens) == (80, 64)


async def test_decisions_are_filed_unasked_and_before_any_answer(nursery, autojump_clock):
    selector, questions, sample, made = Mailbox(4), Mailbox(4), decision(), []

    async def hand_over():
        while True:
            answer((await selector.receive()).reply, made.copy())
            made.clear()

    nursery.start_soon(hand_over)
    nursery.start_soon(run_historian, questions, selector, Published(Config()))
    for _ in range(2):
        made += [sample] * 1000
        await trio.sleep(2)
        assert not made
    made.append(decision("last"))
    assert len(await ask(questions, partial(Recall, limit=5, request_id="last"))) == 1
    assert (await ask(questions, InspectHistory)).decisions == 2001


def attempt(history, name, number, outcome="ok", first_token_secs=0.1, secs=60.0):
    history.file(decision(name, attempt=number, at=float(number), targets=("t",) * 8))
    if first_token_secs:
        history.first_token(FirstToken(number, number + first_token_secs))
    if outcome:
        history.finished(Finished(number, outcome, number + secs))


def test_slow_failed_and_running_requests_outlast_the_others():
    history = History(size=2, slow_secs=5)
    attempt(history, "quick", 1)
    attempt(history, "slow with its wait", 2, first_token_secs=4.75)
    attempt(history, "gave up", 3, "cancelled", first_token_secs=None)
    attempt(history, "retried", 4, "failed")
    attempt(history, "retried", 5)
    attempt(history, "running", 6, None)
    history.file(decision("refused", at=7.0, candidates=None, chosen=None))
    for number in range(10, 20):
        attempt(history, "other", number)
    assert not history.recall(10, "quick")
    assert [record.end.outcome for record in history.recall(10, "retried")] == ["ok", "failed"]
    [running] = history.recall(10, "running")
    assert (running.first_token_at, running.end) == (6.1, None)
    notable = [record.decision.request_id for record in history.recall_notable(10)]
    assert notable == ["refused", "retried", "retried", "gave up", "slow with its wait"]


def test_a_flood_of_errors_pushes_out_only_errors():
    history = History(size=2, slow_secs=5)
    attempt(history, "slow", 1, first_token_secs=9)
    for number in range(2, NOTABLE_KEPT + 10):
        attempt(history, f"bad {number}", number, "declined")
    assert [len(history.recall(10, name)) for name in ("slow", "bad 2", "bad 20")] == [1, 0, 1]
    assert "slow" in {record.decision.request_id for record in history.recall_notable(15)}
