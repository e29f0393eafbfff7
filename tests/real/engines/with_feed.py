"""What holds before every engine that has a feed. Each engine's tests inherit these."""

import json

import anthropic
import openai
import pytest

from tests.real.engines import conversations
from tests.real.engines.clients import ResponseFailed
from tests.real.engines.isolation import ask, new_prompt, with_keys
from tests.real.engines.predictions import BLOCK_TOKENS, cached_as_predicted, is_live, routing
from tests.real.engines.servers import MODEL, MODEL_FOLDER, TEMPLATE, wait_until
from tests.real.engines.usage import check_usage

LOCAL_TOKENIZER = f"""
[models.{MODEL}]
tokenizer = {json.dumps(str(MODEL_FOLDER))}
chat_template = {json.dumps(str(TEMPLATE))}
"""
APIS = {"chat": "chat", "claude_code": "messages", "codex": "responses", "long_tool_loop": "chat"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class EngineWithFeed:
    """Needs a fixture `servers`: an engine that is ready, and its bridge."""

    drops_billing = True  # the line that opens Claude Code's system prompt

    def conversation(self, name):
        if name == "claude_code":
            return conversations.claude_code(steady_billing=not self.drops_billing)
        return getattr(conversations, name)()

    @pytest.mark.parametrize("models", ["", LOCAL_TOKENIZER], ids=["engine", "local"])
    @pytest.mark.parametrize("name", APIS)
    def test_predictions_equal_cached_tokens(self, tmp_path, servers, models, name):
        api = APIS[name]
        with routing(tmp_path, servers, models) as (router, clients):
            earlier_tokens = 0
            for number, body in enumerate(self.conversation(name)):
                answer = cached_as_predicted(clients, api, body, stream=number % 2 == 1)
                assert answer.cached_tokens > earlier_tokens - 2 * BLOCK_TOKENS
                earlier_tokens = answer.prompt_tokens
            assert router.workers()[0]["status"] == "ready"

        # A new router has routed nothing, so only the feed's blocks can match the whole prompt.
        with routing(tmp_path, servers, models) as (_, clients):
            answer = cached_as_predicted(clients, api, body)
            assert answer.cached_tokens >= answer.prompt_tokens - BLOCK_TOKENS

    def test_predictions_survive_the_death_of_the_bridge_and_of_the_engine(self, tmp_path, servers):
        engine, bridge = servers
        first, second, third, _ = self.conversation("claude_code")
        with routing(tmp_path, servers) as (router, clients):
            cached_as_predicted(clients, "messages", first)

            bridge.kill()
            wait_until(lambda: not is_live(router))
            unheard = clients.messages(second)
            bridge.start()
            wait_until(lambda: is_live(router))
            answer = cached_as_predicted(clients, "messages", third)
            assert answer.cached_tokens > unheard.prompt_tokens - 2 * BLOCK_TOKENS

            engine.kill()
            router.wait_for(available=False)
            with pytest.raises(openai.InternalServerError):
                clients.chat(next(conversations.chat()))
            engine.start()
            engine.wait_ready()
            wait_until(lambda: is_live(router))
            assert cached_as_predicted(clients, "messages", second).cached_tokens == 0
            assert cached_as_predicted(clients, "messages", third).cached_tokens > 0

    def test_usage_is_the_engines_own_and_streams_look_the_same(self, tmp_path, servers):
        check_usage(tmp_path, servers[0])

    @pytest.mark.parametrize(
        "path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    )
    def test_only_the_keys_of_one_group_find_each_others_prompts(self, tmp_path, servers, path):
        with with_keys(tmp_path, servers[0]) as router:
            secret = new_prompt()
            for key in ("c", "a", "b"):
                reply = ask(router, key, path, secret)
                assert (reply.cached, reply.predicted) == (0, 0)
            assert ask(router, "a2", path, secret).cached > 2 * BLOCK_TOKENS

    def test_every_api_answers_streamed_and_whole(self, tmp_path, servers):
        with routing(tmp_path, servers) as (_, clients):
            assert [model.id for model in clients.openai.models.list()] == [MODEL]
            for stream in (False, True):
                assert "Paris" in clients.chat({"messages": QUESTION}, stream).text
                assert "Paris" in clients.responses({"input": QUESTION}, stream).text
                answer = clients.messages({"messages": QUESTION}, stream)
                assert "Paris" in answer.text
            counted = clients.anthropic.messages.count_tokens(model=MODEL, messages=QUESTION)
            assert counted.input_tokens == answer.prompt_tokens

    def test_an_overlong_prompt_is_the_clients_error_in_every_api(self, tmp_path, servers):
        long = [{"role": "user", "content": "word " * 5000}]
        with routing(tmp_path, servers) as (router, clients):
            for stream in (False, True):
                with pytest.raises(openai.BadRequestError, match="context"):
                    clients.chat({"messages": long}, stream)
                with pytest.raises((openai.BadRequestError, ResponseFailed), match="context"):
                    clients.responses({"input": long}, stream)
                with pytest.raises(anthropic.APIStatusError, match="context"):
                    clients.messages({"messages": long}, stream)
            assert is_live(router) and router.workers()[0]["breaker"] == "closed"
