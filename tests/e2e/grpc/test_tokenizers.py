"""Which tokenizer and chat template a gRPC worker gets its tokens from."""

from io import BytesIO
from zipfile import ZipFile

import pytest

from messages.config import ModelSettings
from tests.support.grpc import last_request, route, shown, start_grpc_worker
from tests.support.sim.engine import Fault
from tests.support.sim.grpc_tokenizer import archive
from tests.support.waiting import eventually


async def test_a_configured_tokenizer_is_used_in_place_of_the_workers(nursery, tmp_path):
    worker = await start_grpc_worker(nursery)
    ZipFile(BytesIO(worker.engine.archive)).extractall(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    worker.engine.archive = b"no archive"

    client = (await route(nursery, worker)).client
    error = (await client.post("/v1/completions", {"prompt": "a"})).json["error"]
    assert error["code"] == "tokenizer_unavailable" and "not a zip file" in error["message"]

    models = {"sim": ModelSettings(tokenizer=str(tmp_path))}
    await (await route(nursery, worker, models=models)).client.chat("Hi")
    assert bytes(last_request(worker)["tokenized"]["input_ids"]) == b"Q: Hi"


async def with_template(nursery, template):
    worker = await start_grpc_worker(nursery)
    worker.engine.archive = archive(template)
    return worker


async def prompts_of(cluster, *workers):
    """What each is sent for the same chat, once all of them get requests."""

    async def all_serve():
        for worker in workers:
            worker.engine.received.clear()
        for _ in range(2 * len(cluster.workers)):
            await cluster.client.post("/v1/chat/completions", cluster.client.chat_body("Hi"))
        return all(worker.engine.received for worker in workers)

    await eventually(all_serve)
    sent = ([each.body["tokenized"]["input_ids"] for each in w.engine.received] for w in workers)
    return [{bytes(ids) for ids in its_own} for its_own in sent]


async def test_a_canary_gets_the_tokens_of_its_own_template_also_on_a_retry(nursery):
    workers = [await with_template(nursery, template) for template in ("v2", "v1", "v1")]
    cluster = await route(nursery, *workers, policy="round_robin")
    assert await prompts_of(cluster, *workers) == [{b"v2"}, {b"v1"}, {b"v1"}]
    for worker in workers[1:]:
        worker.engine.faults += [Fault(status=503)] * 3
    assert await prompts_of(cluster, workers[0]) == [{b"v2"}]


async def test_a_canary_whose_prompts_are_not_the_predicted_ones_is_named(nursery):
    workers = [await with_template(nursery, template) for template in ("longer", "v1", "v1")]
    cluster = await route(nursery, *workers, allow_pin_headers=True)
    pin = {"x-warmroute-pin-worker": str(cluster.registered(workers[0]).id)}

    async def is_named():
        await cluster.client.post("/v1/chat/completions", cluster.client.chat_body("Hi"), pin)
        return "uncommon_tokenizer" in str((await shown(cluster))[0])

    await eventually(is_named)


async def test_a_rolling_upgrade_keeps_every_worker_in_use_with_its_own_files(nursery):
    workers = [await with_template(nursery, "v1") for _ in range(2)]
    cluster = await route(nursery, *workers, policy="round_robin")
    for worker, expected in zip(workers, ([{b"v2"}, {b"v1"}], [{b"v2"}, {b"v2"}]), strict=True):
        await worker.server.stop()

        async def has_left():
            return not all(each["available"] for each in await shown(cluster))

        await eventually(has_left)
        worker.engine.archive = archive("v2")
        await worker.server.start()
        await cluster.settled()
        assert await prompts_of(cluster, *workers) == expected


async def test_a_chat_that_one_template_refuses_goes_to_the_others(nursery):
    strict = await with_template(nursery, "{{ raise_exception('no') }}")
    lenient = await with_template(nursery, "v2")
    cluster = await route(nursery, strict, lenient, policy="round_robin")
    assert await prompts_of(cluster, lenient) == [{b"v2"}]
    assert not strict.engine.received


@pytest.mark.parametrize("cause", ["gave none that loads", "have over 1"])
async def test_a_worker_whose_tokenizer_is_not_loaded_gets_no_others(nursery, monkeypatch, cause):
    usual, odd = await with_template(nursery, "v1"), await with_template(nursery, "v2")
    if cause == "have over 1":
        monkeypatch.setattr("router.prompts.exact.tokenizers._MOST_OF_A_MODEL", 1)
    else:
        odd.engine.archive = b""
    cluster = await route(nursery, usual, odd, policy="round_robin")
    await prompts_of(cluster, usual)  # the other may have been found first, and served meanwhile
    odd.engine.received.clear()
    assert await prompts_of(cluster, usual) == [{b"v1"}]
    assert not odd.engine.received

    async def is_told():
        return cause in str((await cluster.admin.get("/status")).json["findings"])

    await eventually(is_told)
