import trio

from actors.runtime.mailbox import Mailbox
from actors.runtime.pacing import STEPS_A_TURN, take_turn
from actors.subscriber.backlog import MOST_SENDING, Backlog, portions
from messages.cache import MAX_KEYS_PER_EVENT, Cleared, Stored


async def test_feeds_wait_undecoded_for_their_own_indexer_only(nursery, autojump_clock):
    indexer, decoded = Mailbox(0), []

    async def feed(number):
        backlog = Backlog.of(("busy",))
        await take_turn()
        await backlog.line.join()
        decoded.append(number)
        with backlog.sending():
            await indexer.send(number)

    for number in range(300):
        nursery.start_soon(feed, number)
    await trio.sleep(1)
    await Backlog.of(("other",)).line.join()
    for taken in range(300):
        assert len(decoded) - taken <= MOST_SENDING + 2 * STEPS_A_TURN
        await indexer.receive()
    assert sorted(decoded) == list(range(300))


def test_a_large_update_reaches_the_indexer_whole_and_in_small_messages():
    full = [Stored(0, "device", [number] * MAX_KEYS_PER_EVENT) for number in range(3)]
    assert list(portions([Cleared(), *full])) == [[Cleared(), full[0]], [full[1]], [full[2]]]
    assert [len(each) for each in portions([Cleared()] * 2500)] == [1024, 1024, 452]
