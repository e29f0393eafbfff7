from messages.config import Config
from router.admin.dashboard.usage import usage_summary
from router.process.metrics import family


def test_the_key_that_uses_most_over_all_models_comes_first():
    used = {("one", "a"): 500, ("spread", "a"): 300, ("spread", "b"): 400}
    series = {(key, model, "prompt"): tokens for (key, model), tokens in used.items()}
    tokens = family("counter", "tokens", "", series, "key", "model", "kind")
    rows = usage_summary(Config(count_usage=True), [tokens])["rows"]
    assert [(row["key"], row["model"], row["prompt"]) for row in rows] == [
        ("spread", None, 700),
        ("spread", "b", 400),
        ("spread", "a", 300),
        ("one", "a", 500),
    ]
