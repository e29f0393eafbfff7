import pytest

from tests.router.engines.canned import MODEL


@pytest.fixture(scope="session")
def folder():
    """The captured engines' tokenizer."""
    from huggingface_hub import snapshot_download

    files = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    try:
        return snapshot_download(MODEL, allow_patterns=files)
    except Exception as error:
        pytest.skip(f"cannot fetch the tokenizer of {MODEL}: {error}")


@pytest.fixture(scope="session")
def local(folder):
    from router.prompts.exact.local import LocalTokenizer

    return LocalTokenizer(folder)
