"""Cache routing cannot stop working in silence: status and the dashboard both say why."""

from msgspec.structs import replace

from messages.config import ModelSettings
from tests.support.browser import needs_chromium, open_browser
from tests.support.cluster import Cluster, start_worker
from tests.support.faults import cause, pin, view
from tests.support.prefixes import ROOMY, fresh
from tests.support.status import status
from tests.support.waiting import eventually


@needs_chromium
async def test_a_block_size_a_template_and_no_publisher(
    nursery, real_tokenizer, wrong_template, tmp_path
):
    sized, templated = [await start_worker(nursery, "bridge", **ROOMY) for _ in "ab"]
    mute, gone = [await start_worker(nursery, feed, **ROOMY) for feed in ("none", "zmq")]
    await gone.server.stop()
    causes = {sized: "block_size_mismatch", templated: "template_mismatch", mute: "feed_down"}
    cluster = Cluster(
        nursery,
        list(causes),
        workers=(
            replace(sized.spec, block_size=32),
            templated.spec,
            replace(mute.spec, kv_events=gone.events),
        ),
        models={"sim": ModelSettings(tokenizer=real_tokenizer, chat_template=wrong_template)},
        allow_pin_headers=True,
    )
    await cluster.start_router()
    await cluster.settled()

    async def are_named():
        for worker in causes:
            for text in [fresh()] * 2:
                await cluster.client.chat(text, pin(cluster, worker))
        return causes == {worker: await cause(cluster, worker) for worker in causes}

    await eventually(are_named)
    await cluster.settled([])
    code, output = await status("--url", cluster.daemon.admin_url)
    assert code == 3
    rows = [line.split() for line in output.splitlines()]
    async with open_browser(tmp_path / "browser") as browser:
        await browser.go(cluster.daemon.admin_url)
        for worker, expected in causes.items():
            shown = await view(cluster, worker)
            assert f"is degraded: {expected.replace('_', ' ')}: {worker.url}" in output
            [row] = [row for row in rows if row[1:3] == [worker.url, "degraded"]]
            counts = [shown["predicted_cached_tokens"], shown["reported_cached_tokens"]]
            assert row[-2:] == list(map(str, counts)) and counts[1] > 900
            await browser.sees("#findings", expected.replace("_", " "))
            await browser.sees("#findings", shown["degraded"]["remedy"])
            await browser.sees(f"#workers [data-key='{worker.url}']", "degraded")
            await browser.sees(f"#workers [data-key='{worker.url}']", "{:,} / {:,}".format(*counts))
