from functools import partial

import pytest
import trio
from msgspec.structs import replace

from actors.probe import ProbeFailed
from actors.registry.roster import Roster
from actors.registry.sources import WorkerSource
from actors.runtime.replies import ask
from actors.runtime.snapshots import Published
from actors.selector import CacheReaders
from messages.config import Config, WorkerSpec
from messages.discovery import Listing
from messages.fleet import (
    AddWorker,
    EventSource,
    Fleet,
    Identities,
    Identity,
    RemoveWorker,
    StoredWorker,
    UpdateWorker,
    WorkerFacts,
)
from messages.routing import Booking, Prompt, Request
from messages.supervision import RestartChild, StartIndexer, StartSubscriber, StopChild
from router.storage.state_file import StateFile
from router.tree import Core
from tests.actors.rosters import configure
from tests.support.waiting import eventually

VLLM = WorkerFacts(framework="vllm", models=("m",), block_size=16)


def roster_for(**config):
    return Roster(Fleet(), CacheReaders(Published(Config(**config))))


def source(origin, latest, run):
    made = WorkerSource("somewhere")
    made.origin, made.latest, made.run = origin, latest, run
    return made


def join(roster, name, facts=VLLM, **spec):
    worker = roster.add(WorkerSpec(url=f"http://{name}", **spec), "api")
    roster.discovered(worker.id, facts)
    return worker.id


def names(orders):
    def name(order):
        if isinstance(order, StopChild):
            return f"-{order.name}"
        if isinstance(order, StartIndexer):
            return f"+indexer:{order.model}"
        kind = "subscriber" if isinstance(order, StartSubscriber) else "load_tracker"
        return f"+{kind}:{order.worker.id}"

    return list(map(name, orders))


def test_workers_pool_by_model_framework_and_role_and_emptied_pools_go():
    roster = roster_for()
    join(roster, "a", replace(VLLM, ranks=2))
    prefill = join(roster, "b", role="prefill", framework="sglang")
    other = join(roster, "c", WorkerFacts(models=("n",)))
    before, _ = roster.commit()
    roster.remove(prefill)
    roster.remove(other)
    after, orders = roster.commit()
    assert before.models["m"].pools == {"vllm": {"regular": (0, 1)}, "sglang": {"prefill": (2,)}}
    assert before.models["n"].pools == {"anonymous": {"regular": (0,)}}
    assert {name: m.pools for name, m in after.models.items()} == {
        "m": {"vllm": {"regular": (0, 1)}}
    }
    assert "-indexer:n" in names(orders)


def test_an_update_keeps_the_framework_the_feed_and_other_models():
    roster = roster_for()
    worker_id = join(roster, "a", kv_events="ws://a")
    join(roster, "b", WorkerFacts(models=("n",)))
    before, _ = roster.commit()
    updated = roster.update(worker_id, {"labels": {"pool": "long"}}, None)
    after, orders = roster.commit()
    assert (updated.facts.framework, orders) == ("vllm", [])
    assert updated.incarnation == before.workers[worker_id].incarnation
    assert after.models["n"] is before.models["n"]
    moved = roster.update(worker_id, {"kv_events": "ws://b"}, None)
    assert moved.incarnation == updated.incarnation + 1


def test_a_feed_opens_only_where_there_is_one_and_a_policy_reads_it():
    told = replace(VLLM, event_sources=(EventSource(0, "tcp://a:5557"),))
    for policy, kv_events, opens in [
        ("fastest", None, True),
        ("fastest", "off", False),
        ("round_robin", "ws://a", False),
    ]:
        roster = roster_for(policy=policy)
        join(roster, "a", told, kv_events=kv_events)
        fleet, orders = roster.commit()
        assert ("+subscriber:1" in names(orders)) == opens
        assert fleet.models["m"].block_sizes == ((16,) if opens else ())


def test_adapters_resolve_to_their_model():
    roster = roster_for()
    join(roster, "a", replace(VLLM, adapters={"sql": "m"}))
    join(roster, "b", replace(VLLM, adapters={"law": "m"}, prefixes_adapters=True))
    assert roster.commit()[0].adapters == {"sql": ("m", "sql"), "m:law": ("m", "law")}


def test_ids_have_no_cap_and_are_never_reused():
    roster = roster_for()
    ids = [join(roster, f"w{number}") for number in range(2500)]
    for number, worker_id in enumerate(ids[:2000]):
        roster.remove(worker_id)
        ids.append(join(roster, f"w{number}"))
    fleet, _ = roster.commit()
    assert ids == list(range(1, 4501))
    assert [target.worker.id for target in fleet.models["m"].targets] == ids[2000:]
    assert roster.add(WorkerSpec(url="http://w1"), "api").code == "worker_exists"


def test_a_reload_replaces_configured_workers_and_keeps_added_ones():
    roster = roster_for()
    configure(roster, WorkerSpec(url="http://old"), WorkerSpec(url="http://kept"))
    join(roster, "added")
    configure(roster, WorkerSpec(url="http://kept"), WorkerSpec(url="http://new"))
    urls = {worker.id: worker.url for worker in roster.commit()[0].workers.values()}
    assert urls == {2: "http://kept", 3: "http://added", 4: "http://new"}


class Down:
    async def discover(self):
        raise ProbeFailed("down")


class FullDisk:
    identities = Identities()

    async def load(self):
        return [StoredWorker(WorkerSpec(url="http://stored"), draining=True)]

    async def save(self, workers, identities):
        raise OSError("No space left on device")


async def test_an_edit_that_cannot_be_saved_is_refused_whole(nursery, autojump_clock):
    core = Core(Published(Config()), lambda spec: Down(), store=FullDisk())
    nursery.start_soon(core.run)
    refusal = await ask(core.registry, partial(AddWorker, WorkerSpec(url="http://new")))
    await trio.sleep(1)
    assert (refusal.code, "No space" in refusal.message) == ("state_not_saved", True)
    assert [(w.url, w.draining) for w in core.fleet.value.workers.values()] == [
        ("http://stored", True)
    ]


OLD, NEW = WorkerSpec(url="http://old"), WorkerSpec(url="http://new")


def urls(core):
    return [worker.url for worker in core.fleet.value.workers.values()]


async def test_draining_a_configured_worker_needs_no_disk(nursery, autojump_clock):
    core = Core(Published(Config(workers=(OLD,))), lambda spec: Down(), store=FullDisk())
    nursery.start_soon(core.run)
    drained = await ask(core.registry, partial(UpdateWorker, 1, draining=True))
    assert (drained.url, drained.draining) == (OLD.url, True)


@pytest.mark.parametrize("at_start", [True, False])
async def test_a_worker_that_the_file_takes_over_is_no_longer_stored(nursery, tmp_path, at_start):
    store = StateFile(tmp_path)
    await store.save([StoredWorker(OLD)], Identities())
    core = Core(Published(Config(workers=(OLD,) * at_start)), lambda spec: Down(), store=store)
    nursery.start_soon(core.run)
    if not at_start:
        await eventually(lambda: urls(core))
        core.config.publish(Config(workers=(OLD,)))
    await eventually(lambda: '"spec"' not in store.path.read_text())
    await eventually(lambda: urls(core) == [OLD.url])


class Slow:
    def __init__(self, secs):
        self.secs = secs

    async def discover(self):
        await trio.sleep(self.secs)
        return VLLM

    restarts = 0

    async def check_health(self, stalled=False):
        pass

    async def read_load(self):
        return ()


@pytest.mark.parametrize(("answers_after", "gone_after"), [(1, 1), (600, 5)])
async def test_a_dropped_worker_serves_until_its_successor_answers_or_a_deadline(
    nursery, autojump_clock, answers_after, gone_after
):
    core = Core(
        Published(Config(workers=(OLD,))), lambda spec: Slow(answers_after if spec == NEW else 0)
    )
    nursery.start_soon(core.run)
    await trio.sleep(1)
    core.config.publish(Config(workers=(NEW,)))
    began = trio.current_time()
    while OLD.url in urls(core):
        with core.attempt() as attempt:
            request = Request(id="r", model="m", prompt=Prompt(tokens=5))
            assert isinstance(await attempt.select(request), Booking)
        await trio.sleep(0.03)
    assert trio.current_time() - began == pytest.approx(gone_after, abs=0.1)
    assert urls(core) == [NEW.url]


async def test_a_further_source_shares_the_fleet_with_the_file(nursery, autojump_clock):
    found, runs = Published(Listing()), []

    async def discover():
        if not runs:
            found.publish(Listing((OLD, NEW), state="live"))
        runs.append(trio.current_time())
        raise OSError("its server is down")

    async def origins():
        await trio.sleep(10)
        return {worker.url: worker.origin for worker in core.fleet.value.workers.values()}

    core = Core(Published(Config(workers=(OLD,))), lambda spec: Slow(0))
    core.use_sources([source("dns", found, discover)])
    nursery.start_soon(core.run)
    assert await origins() == {OLD.url: "config", NEW.url: "dns"}
    await ask(core.supervisor, partial(RestartChild, "registry", "drill"))
    assert await origins() == {OLD.url: "config", NEW.url: "dns"} and len(runs) > 2

    await ask(core.registry, partial(RemoveWorker, 2))
    core.config.publish(Config())
    assert await origins() == {OLD.url: "dns"}  # a reload brings back only the file's workers
    assert list(core.fleet.value.workers) == [1]
    found.publish(Listing((replace(NEW, ranks=2),), state="live"))  # its own entry has changed
    assert await origins() == {NEW.url: "dns"}


def discovering(nursery, store=None):
    found = Published(Listing())
    core = Core(Published(Config()), lambda spec: Slow(600 if spec == NEW else 0), store=store)
    core.use_sources([source("kubernetes", found, trio.sleep_forever)])
    nursery.start_soon(core.run)

    async def after(*workers, withdrawn=(), secs=2):
        found.publish(Listing(workers, dict.fromkeys(withdrawn), "live"))
        await trio.sleep(secs)
        return {w.url: (w.id, w.draining) for w in core.fleet.value.workers.values()}

    return core, after


async def test_a_busy_source_drops_a_worker_soon_though_another_is_silent(nursery, autojump_clock):
    _, after = discovering(nursery)
    await after(OLD, NEW)
    for number in range(4):
        fleet = await after(NEW, WorkerSpec(url=f"http://w{number}"), secs=0.3)
    assert OLD.url not in fleet


async def test_a_source_and_an_operator_each_end_only_their_own_drain(nursery, autojump_clock):
    core, after = discovering(nursery)
    assert await after(OLD, withdrawn=[OLD.url]) == {OLD.url: (1, True)}
    assert (await ask(core.registry, partial(UpdateWorker, 1, draining=False))).draining
    assert await after(OLD) == {OLD.url: (1, False)}
    await ask(core.registry, partial(UpdateWorker, 1, draining=True))
    await after(OLD, withdrawn=[OLD.url])
    assert await after(OLD) == {OLD.url: (1, True)}


async def test_no_id_is_dealt_while_a_successor_may_deal_it(nursery, autojump_clock):
    core, after = discovering(nursery)
    await after(OLD, removed := WorkerSpec(url="http://removed"))
    await ask(core.registry, partial(RemoveWorker, 2))
    core.handing_over = True
    assert await after(OLD, NEW, removed) == {OLD.url: (1, False)}
    core.handing_over = False
    await trio.sleep(1)
    assert urls(core) == [OLD.url, NEW.url]


async def test_an_identity_waits_for_its_source_and_then_lapses(nursery, autojump_clock):
    store = FullDisk()
    store.identities = Identities(9, {OLD.url: Identity(7, True), NEW.url: Identity(8, True)})
    _, after = discovering(nursery, store)
    await trio.sleep(600)
    assert (await after(OLD))[OLD.url] == (7, True)
    assert (await after(OLD, NEW))[NEW.url] == (10, False)


def test_a_model_that_lost_its_last_worker_is_remembered_for_a_while():
    roster = roster_for()
    facts = replace(VLLM, adapters={"sql": "m"})
    first, last = join(roster, "a"), join(roster, "b", facts)
    roster.remove(first)
    assert not roster.commit(0)[0].departed
    roster.remove(last)
    fleet, _ = roster.commit(0)
    assert fleet.has_just_lost("m", 60) and fleet.has_just_lost("sql", 60)
    assert not fleet.has_just_lost("m", 3600)


async def test_news_of_one_worker_leaves_the_others_untouched(nursery, autojump_clock):
    core, after = discovering(nursery)
    await after(OLD)
    before = core.fleet.value.workers[1]
    await after(OLD, NEW)
    assert core.fleet.value.workers[1] is before
