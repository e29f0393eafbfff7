"""The router's token counts, and the streams that it edits, against an engine's own."""

import json
from urllib.request import ProxyHandler, Request, build_opener

from tests.real.engines.servers import MODEL, Router, wait_until

_QUESTION = [{"role": "user", "content": "Tell a long story about a bicycle. " * 8}]
_BODIES = {
    "/v1/chat/completions": {"messages": _QUESTION, "max_tokens": 6},
    "/v1/completions": {"prompt": "Once upon a time, " * 12, "max_tokens": 6},
    "/v1/responses": {"input": _QUESTION, "max_output_tokens": 16},
    "/v1/messages": {"messages": _QUESTION, "max_tokens": 6},
}
_KINDS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def _post(url, body):
    headers = {"content-type": "application/json", "authorization": "Bearer k"}
    data = json.dumps({"model": MODEL, "temperature": 0} | body).encode()
    return build_opener(ProxyHandler({})).open(Request(url, data, headers), timeout=300)


def _fields_of_events(url, body):
    with _post(url, body | {"stream": True}) as reply:
        events = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
    return [event.keys() - {"system_fingerprint"} for event in events]


def _reported(url, body):
    with _post(url, body) as reply:
        usage = json.load(reply)["usage"]
    if "prompt_tokens" in usage:
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return [usage["prompt_tokens"], cached, usage["completion_tokens"]]
    if details := usage.get("input_tokens_details"):
        return [usage["input_tokens"], details["cached_tokens"], usage["output_tokens"]]
    cached = usage["cache_read_input_tokens"]
    return [usage["input_tokens"] + cached, cached, usage["output_tokens"]]


def check_usage(folder, engine):
    log, seen = folder / "access.jsonl", []
    config = f'worker_urls = ["{engine.url}"]\naccess_log = {json.dumps(str(log))}\n'

    def last_counts(estimated=False):
        wait_until(lambda: len(log.read_text().splitlines()) > len(seen))
        seen.append(line := json.loads(log.read_text().splitlines()[-1]))
        print(line)
        assert line["estimated"] == estimated
        return [line[kind] for kind in _KINDS]

    with Router(folder, config + '[[client_keys]]\nname = "team"\nkey = "k"') as router:
        router.wait_ready("/readiness")
        for path, body in _BODIES.items():
            _post(engine.url + path, body).read()  # so that the rest find the same cache
            direct = _fields_of_events(engine.url + path, body)
            expected = _reported(router.url + path, body)
            assert last_counts() == expected and expected[1] > 0
            through = _fields_of_events(router.url + path, body)
            assert last_counts() == expected
            # An engine that is behind puts several tokens in one chunk.
            assert set(map(frozenset, through)) == set(map(frozenset, direct))
            assert through[-1] == direct[-1]

        path = "/v1/chat/completions"
        endless = _BODIES[path] | {"max_tokens": 2000, "ignore_eos": True, "stream": True}
        with _post(router.url + path, endless) as reply:
            for _ in range(2 * 21):  # an opening event and 20 tokens, each with its blank line
                reply.readline()
        prompt, _, completion = last_counts(estimated=True)
        assert 0.7 < prompt / seen[0]["prompt_tokens"] < 1.3 and 18 <= completion < 40
