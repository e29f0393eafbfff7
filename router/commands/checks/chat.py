"""Sends a worker one chat, with the code that the gateway sends its requests with."""

import secrets
from typing import TYPE_CHECKING

import msgspec
import trio

from actors.findings import Cause
from actors.runtime.mailbox import Mailbox
from actors.runtime.snapshots import Published
from messages.config import Config, ModelSettings, WorkerSpec
from messages.fleet import Fleet, ModelPools, Target, Worker, WorkerFacts
from messages.routing import Booking, Prompt, Request
from router.apis import find_endpoint
from router.apis.body import DecodedBody, decoded_body
from router.commands.checks.report import CheckReport
from router.commands.checks.trial import ANSWER_SECS
from router.gateway.dispatch.send import Sender, Silence
from router.gateway.dispatch.transports import Transports
from router.gateway.plan.plan import Plan
from router.http.client import HttpClient
from router.http.wire import JSON, RefusalError
from router.prompts.turn_cache import TurnCache

if TYPE_CHECKING:
    from router.grpc.requests.preparer import Prepared
    from router.prompts.exact.local import LocalTokenizer

_PATH = "/v1/chat/completions"
_NO_SUCH_ROUTE = (404, 405, 501)
_SHOWN_BYTES = 300


async def check_chat(
    client: HttpClient,
    config: Config,
    spec: WorkerSpec,
    facts: WorkerFacts,
    local: "LocalTokenizer | None",
    found: CheckReport,
) -> None:
    """`local` makes the tokens of a gRPC worker."""
    worker = Worker(
        id=0, incarnation=0, spec=spec, origin="config", facts=facts, tracker=Mailbox(1)
    )
    status, said = 504, f"no answer in {ANSWER_SECS:g} s"
    try:
        with trio.move_on_after(ANSWER_SECS):
            status, said = await _send(client, config, worker, local)
    except RefusalError as refusal:
        status, said = refusal.status, f"the router refuses it: {refusal}"
    if status == 200:
        found.ok("chat", f"{facts.models[0]} answered a chat.")
    elif status in _NO_SUCH_ROUTE and not local:
        found.ok("chat", "The engine takes no chats.")
    else:  # over HTTP, a base model refuses chats by design
        level = found.warning if status == 400 and not local else found.error
        level("chat", Cause.chat_failed(f"A plain chat got {status}: {said}"))


async def _send(
    client: HttpClient, config: Config, worker: Worker, local: "LocalTokenizer | None"
) -> tuple[int, str]:
    model = worker.facts.models[0]
    chat = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    body = decoded_body(find_endpoint("POST", _PATH)[0], msgspec.json.encode(chat), chat)
    plan = Plan(
        endpoint=body.endpoint,
        method="POST",
        target=_PATH,
        headers=dict(JSON),
        body=body.raw,
        fields=body.fields,
        routing=Request(id=f"check-{secrets.token_hex(8)}", model=model, prompt=Prompt(tokens=1)),
        answers_soon=False,
        tokenized=_tokenized(body, config, worker, local) if local else None,
    )
    booking = Booking(attempt=0, worker=worker, rank=0, cached_tokens=0, credited_tokens=0)
    sender = Sender(Transports(client, Published(Fleet())), config, plan, 0, None)
    if isinstance(result := await sender.send(booking, whole=True), Silence):
        return 502, result.message
    said = result.response.peek()[:_SHOWN_BYTES].decode(errors="replace")
    result.response.release()
    return result.status, said


def _tokenized(
    body: DecodedBody, config: Config, worker: Worker, local: "LocalTokenizer"
) -> "Prepared":
    from router.grpc.requests.preparer import Prepared  # these need the extra
    from router.grpc.requests.tokenized import Tokenizing
    from router.grpc.services.pool import grpc_pool

    model, framework = worker.facts.models[0], worker.facts.framework
    pool = grpc_pool(ModelPools(name=model, targets=(Target(worker, 0),), pools={}))
    settings = config.models.get(model, ModelSettings())
    with TurnCache().memo() as memo:
        tokenized, _ = Tokenizing("chat", pool, framework, settings, local, memo).run(body)
    return Prepared({None: tokenized}, None)
