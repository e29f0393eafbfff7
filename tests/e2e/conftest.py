from tests.router.prompts.conftest import folder
from tests.support.faults import real_tokenizer, wrong_template

__all__ = ["folder", "real_tokenizer", "wrong_template"]
