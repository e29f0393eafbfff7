"""Bounds a render. Some templates take time, or write text, by the square of a chat's length."""

from collections.abc import Iterable

from jinja2 import Environment, nodes

from router.process.threads import TooMuchWork, checkpoint

MAX_CHARACTERS = 32 * 2**20  # twice the largest prompt that is tokenized


def with_limits(tree: nodes.Template, environment: Environment) -> nodes.Template:
    """Each round of a loop, and each call of a macro, then starts at a checkpoint."""
    environment.concat = _joined  # type: ignore[method-assign]
    environment.filters["_checkpoint"] = lambda _: checkpoint()
    for block in list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock))):
        assert isinstance(block, nodes.For | nodes.Macro | nodes.CallBlock)
        # A filter is called past the sandbox. On a constant, it would run only when compiled.
        call = nodes.Filter(nodes.ContextReference(), "_checkpoint", [], [], None, None)
        block.body.insert(0, nodes.ExprStmt(call).set_lineno(block.lineno))
    tree.set_environment(environment)
    return tree


def _joined(parts: Iterable[str]) -> str:
    kept, characters = [], 0
    for part in parts:
        if (characters := characters + len(part)) > MAX_CHARACTERS:
            raise TooMuchWork(f"it comes to over {MAX_CHARACTERS} characters")
        kept.append(part)
    return "".join(kept)
