from collections import Counter

import trio
import trio.testing

from actors.runtime.pacing import STEPS_A_TURN, take_turn

TASKS = 200


class Turns(trio.abc.Instrument):
    def __init__(self):
        self.number, self.steps = 0, Counter()
        trio.lowlevel.add_instrument(self)

    def after_io_wait(self, timeout):
        self.number += 1

    def step(self):
        self.steps[self.number] += 1

    def check(self):
        assert self.steps.total() == TASKS and max(self.steps.values()) <= 2 * STEPS_A_TURN


async def test_tasks_that_are_ready_together_work_a_few_at_a_time():
    turns = Turns()

    async def work():
        await take_turn()
        turns.step()

    async with trio.open_nursery() as nursery:
        for _ in range(TASKS):
            nursery.start_soon(work)
    turns.check()


async def test_tasks_that_stall_or_are_cancelled_hold_up_no_other(nursery, autojump_clock):
    async def stall(patience):
        with trio.move_on_after(patience):
            await take_turn()
            await trio.sleep_forever()

    for number in range(TASKS):
        nursery.start_soon(stall, number % 2 * 100)
    await trio.lowlevel.checkpoint()
    await take_turn()
    assert trio.current_time() == 0
