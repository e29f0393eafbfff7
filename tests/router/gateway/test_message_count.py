"""What one request costs in messages between actors, answers included."""

from collections import Counter

import trio.testing

from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import Answers
from messages.history import CollectDecisions
from messages.routing import Prompt
from tests.router.gateway.rig import DONE, TOKEN, Worker, running, streams


async def test_a_streamed_chat_takes_seven_messages(monkeypatch):
    sent = []

    def noting(send):
        return lambda self, message: sent.append(message) or send(self, message)

    async def read(body, pools, **others):
        return Prompt(tokens=200, rough=[1, 2, 3])

    usage = b'data: {"usage":{"prompt_tokens":200,"cached_tokens":192}}\n\n'
    worker = Worker(streams(TOKEN, usage, DONE))
    async with running(worker, policy="fastest", health_check_interval_secs=600) as rig:
        rig.prompts.read = read
        for _ in range(40):  # at first, every few requests change what is known of its speed
            await rig.post(stream=True)
        monkeypatch.setattr(Mailbox, "_put", noting(Mailbox._put))
        monkeypatch.setattr(Answers, "send_nowait", noting(Answers.send_nowait))
        chats = Counter()
        for _ in range(21):
            sent.clear()
            assert (await rig.post(stream=True)).status == 200
            await trio.testing.wait_all_tasks_blocked(0.03)
            # The historian collects decisions once a second, however many requests there were.
            own = (each for each in sent if not isinstance(each, CollectDecisions | list))
            chats[tuple(sorted(type(each).__name__ for each in own))] += 1
    # The others met a probe or a poll, or changed the worker's speed, which is then published.
    seven = ("Activity", "Booking", "Finished", "FirstToken", "Route", "Route", "Routed")
    assert chats[seven] > 10, chats
