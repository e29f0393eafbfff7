"""The routes that only prefill: embeddings, classes and scores. Their numbers hash the prompt."""

from typing import Any

from xxhash import xxh3_64_digest

from router.sim.dialects import Dialect, Json, read_prompts


class EmbeddingsDialect(Dialect):
    id_prefix = "embd-"
    streams = False
    listed_as = "data"

    def prompts(self) -> list[bytes]:
        return read_prompts(self.body["input"])

    def max_tokens(self) -> Any:
        return 1

    def result(self, numbers: list[float]) -> Json:
        return {"object": "embedding", "embedding": numbers}

    def whole(self) -> Json:
        results = [
            {"index": index} | self.result([byte / 256 for byte in xxh3_64_digest(job.tokens)])
            for index, job in enumerate(self.jobs)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.counts()[0])
        head = {"id": self.id, "object": "list", "created": self.created, "model": self.model}
        return head | {self.listed_as: results, "usage": usage}


class Classify(EmbeddingsDialect):
    id_prefix = "classify-"

    def result(self, numbers: list[float]) -> Json:
        probs = [numbers[0], 1 - numbers[0]]
        return {"label": f"LABEL_{probs.index(max(probs))}", "probs": probs, "num_classes": 2}


class Score(EmbeddingsDialect):
    id_prefix = "score-"

    def prompts(self) -> list[bytes]:
        body = self.body
        first = body.get("text_1") or body.get("queries") or body["query"]
        second = body.get("text_2") or body.get("items") or body["documents"]
        return [read_prompts(first)[0] + document for document in read_prompts(second)]

    def result(self, numbers: list[float]) -> Json:
        return {"object": "score", "score": numbers[0]}


class Rerank(Score):
    id_prefix = "rerank-"
    listed_as = "results"

    def result(self, numbers: list[float]) -> Json:
        return {"relevance_score": numbers[0]}

    def whole(self) -> Json:
        reply = super().whole()
        reply["results"].sort(key=lambda result: -result["relevance_score"])
        return reply


POOLING: dict[str, type[Dialect]] = {
    "/v1/embeddings": EmbeddingsDialect,
    **dict.fromkeys(("/classify", "/v1/classify"), Classify),
    **dict.fromkeys(("/score", "/v1/score"), Score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), Rerank),
}
