"""Lets a template's loop over messages, or over tools, be rendered a passage at a time.

A passage's digest covers all that its text can depend on: its template and place, its items and
their two neighbours, and each variable that the loop reads. So an earlier turn that a later one
changes, as when its reasoning is dropped, gets a new digest. A loop that could do more is left as
it is.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
from jinja2 import Undefined, nodes
from jinja2.runtime import Macro
from jinja2.utils import Namespace
from xxhash import xxh3_128_digest

_PASSAGE_ITEMS = 16
_POSITIONS = frozenset({"index0", "index", "first", "last", "previtem", "nextitem"})
_PURE_FUNCTIONS = frozenset({"raise_exception", "range", "dict", "namespace"})
_MACROS_OWN_NAMES = frozenset({"caller", "varargs", "kwargs"})
_UNSAFE = (nodes.NSRef, nodes.Break, nodes.Continue, nodes.Macro, nodes.Block)
_ITEMS = "_warmroute_items"


class Passage(NamedTuple):
    digest: bytes
    render: Callable[[], str]  # valid until the template's next part is asked for


def passages(
    seed: int,
    place: int,
    looks_at: list[str],
    items: Any,
    variables: list[Any],
    caller: Callable[..., str],
) -> Iterator[Passage | str]:
    """What a rewritten loop yields. `caller` renders one item; see `_lookups` for `looks_at`."""
    for_all = None
    if type(items) is list:  # an index into anything else need not find a neighbour
        for_all = _digest([place, variables, items[:1] if "first" in looks_at else None], seed)
    items = list(items)
    for start in range(0, len(items), _PASSAGE_ITEMS):
        end = min(start + _PASSAGE_ITEMS, len(items))
        render = partial(_render, items, range(start, end), caller)
        # Before the first item, `messages[loop.index0 - 1]` finds the last.
        before = items[start - 1] if start or "neighbour" in looks_at else None
        digest = for_all and _digest([for_all, start, end, before, items[start : end + 1]], seed)
        yield Passage(digest, render) if digest else render()


def _render(items: list[Any], places: range, caller: Callable[..., str]) -> str:
    texts, last = [], len(items) - 1
    for at in places:
        loop = {"index0": at, "index": at + 1, "first": at == 0, "last": at == last}
        if at > 0:
            loop["previtem"] = items[at - 1]
        if at < last:
            loop["nextitem"] = items[at + 1]
        texts.append(caller(items[at], loop))
    return "".join(texts)


def _digest(value: Any, seed: int) -> bytes | None:
    try:
        return xxh3_128_digest(_encode(value), seed)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None  # it is more than data, as a clock or a cycler is


def _as_data(value: Any) -> msgspec.msgpack.Ext:
    if type(value) is Undefined:
        return msgspec.msgpack.Ext(0, b"")
    if type(value) is Macro:
        return msgspec.msgpack.Ext(1, value.name.encode())
    if type(value) is Namespace:
        return msgspec.msgpack.Ext(2, _encode(value._Namespace__attrs))
    raise TypeError


_encode = partial(msgspec.msgpack.encode, enc_hook=_as_data)


def rewrite_loops(tree: nodes.Template) -> None:
    """Each loop that allows it becomes a call of the environment's `passages`."""
    macros = [node for node in tree.body if isinstance(node, nodes.Macro)]
    if len({macro.name for macro in macros}) < len(list(tree.find_all(nodes.Macro))):
        return  # a name would not tell which macro it is, nor what that reads
    in_macros = [node for macro in macros for node in _within(macro)]
    rebound = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    constant = _PURE_FUNCTIONS - rebound
    for place, (block, at) in enumerate(list(_outer_loops(tree.body))):
        loop = block[at]
        assert isinstance(loop, nodes.For)
        if (names := _variables(loop, in_macros)) is not None:
            block[at] = _as_call(loop, place, sorted(names - constant))


def _outer_loops(block: list[nodes.Node]) -> Iterator[tuple[list[nodes.Node], int]]:
    for at, node in enumerate(block):
        if isinstance(node, nodes.For):
            yield block, at
        elif isinstance(node, nodes.If):
            for inner in (node.body, *(branch.body for branch in node.elif_), node.else_):
                yield from _outer_loops(inner)


def _variables(loop: nodes.For, in_macros: list[nodes.Node]) -> set[str] | None:
    """The names that it may read, or None if its rounds can affect each other."""
    if loop.recursive or loop.test or loop.else_ or not isinstance(loop.target, nodes.Name):
        return None
    inside = [node for statement in loop.body for node in (statement, *_within(statement))]
    inside += in_macros
    if any(isinstance(node, _UNSAFE) or _is_random(node) for node in inside):
        return None
    covered = [node.node for node in inside if isinstance(node, nodes.Getattr) and _position(node)]
    covered += (name for _, name in _lookups(loop))
    others = {
        node.name
        for node in inside
        if isinstance(node, nodes.Name) and not any(node is each for each in covered)
    }
    return others if others.isdisjoint({"loop", _looped(loop), *_MACROS_OWN_NAMES}) else None


def _within(node: nodes.Node) -> Iterator[nodes.Node]:
    return node.find_all(nodes.Node)


def _is_random(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Filter) and node.name == "random"


def _position(node: nodes.Node) -> str | None:
    match node:
        case nodes.Getattr(node=nodes.Name(name="loop"), attr=attr) if attr in _POSITIONS:
            return attr
    return None


def _looped(loop: nodes.For) -> str | None:
    return loop.iter.name if isinstance(loop.iter, nodes.Name) else None


def _lookups(loop: nodes.For, parent: nodes.Node | None = None) -> Iterator[tuple[str, nodes.Expr]]:
    """Each `messages` in `messages[0]`, or in `messages[loop.index0 ± 1]`, with what it finds."""
    for node in parent.iter_child_nodes() if parent else loop.body:
        match node:
            case nodes.For():
                continue  # `loop` is another one there
            case nodes.Getitem(node=nodes.Name(name=name) as items) if name == _looped(loop):
                if found := _found_by(node.arg):
                    yield found, items
        yield from _lookups(loop, node)


def _found_by(index: nodes.Expr) -> str | None:
    match index:
        case nodes.Const(value=0):
            return "first"
        case nodes.Add(right=nodes.Const(value=1)) | nodes.Sub(right=nodes.Const(value=1)):
            return "neighbour" if _position(index.left) == "index0" else None
    return None


def _as_call(loop: nodes.For, place: int, names: list[str]) -> nodes.Node:
    """`With` reads the items in the loop's own scope, and the variables in one within it."""
    assert isinstance(loop.target, nodes.Name)
    variables = nodes.List([nodes.Name(name, "load") for name in names])
    looks_at = nodes.Const([found for found, _ in _lookups(loop)])
    given = [nodes.Const(place), looks_at, nodes.Name(_ITEMS, "load"), variables]
    call = nodes.Call(nodes.EnvironmentAttribute("passages"), given, [], None, None)
    each = [nodes.Name(loop.target.name, "param"), nodes.Name("loop", "param")]
    block = nodes.CallBlock(call, each, [], loop.body)
    return nodes.With([nodes.Name(_ITEMS, "param")], [loop.iter], [block]).set_lineno(loop.lineno)
