"""What a model's classes do, read from their code. No flag of transformers tells any of this."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from tokenize import TokenError
from types import FunctionType
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

_OWN_ATTENTION = {
    "softmax",
    "Softmax",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
}
_MASK = re.compile(r"(\w*(attention|attn)_|causal_)?mask")
_MAKES_A_MASK = re.compile(r"create_\w*mask")
# These give the same for a bool and an additive mask, or belong to a dict of masks.
_NEUTRAL = {"shape", "size", "ndim", "dim", "device", "to", "get", "items", "keys", "values"}


def own_bases(kind: type) -> list[type]:
    """The class and its bases, less those that every model has."""
    return [x for x in kind.__mro__ if x not in (*PreTrainedModel.__mro__, GenerationMixin)]


def _methods(kind: type) -> Iterator[FunctionType]:
    for base in own_bases(kind):
        for method in filter(inspect.isfunction, vars(base).values()):
            if inspect.isfunction(inner := inspect.unwrap(method)):
                yield inner


@cache
def _names_in(kind: type) -> set[str]:
    return {name for method in _methods(kind) for name in method.__code__.co_names}


def has_own_attention(kind: type) -> bool:
    is_attention = "Attention" in kind.__name__ or "Attn" in kind.__name__
    names = _names_in(kind)
    return is_attention and "ALL_ATTENTION_FUNCTIONS" not in names and bool(names & _OWN_ATTENTION)


def _is_a_mask(node: Any) -> bool:
    while isinstance(node, ast.Subscript):
        node = node.value
    return isinstance(node, ast.Name) and bool(_MASK.fullmatch(node.id))


def _nodes_with_masks(kind: type) -> Iterator[ast.AST]:
    """The code that may hold an attention mask: all of a layer's, and a model's from where it makes
    one. Before that, and in an embedding, `attention_mask` is the caller's padding mask."""
    is_model = issubclass(kind, PreTrainedModel)
    for method in () if "Embedding" in kind.__name__ else _methods(kind):
        code = method.__code__
        variables = code.co_varnames + code.co_cellvars
        if not is_model:  # a layer is given its mask
            variables = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if not any(map(_MASK.fullmatch, variables)):
            continue
        try:
            nodes: list[Any] = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
        except (OSError, SyntaxError, TokenError):  # code that was typed in has no source
            continue
        made_at = [
            node.end_lineno or 0
            for node in nodes
            if isinstance(node, ast.Call) and _MAKES_A_MASK.fullmatch(getattr(node.func, "id", ""))
        ]
        if made_at or not is_model:
            first = min(made_at) if is_model else 0
            yield from (node for node in nodes if getattr(node, "lineno", 0) > first)


def _operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Attribute(value, name) if name not in _NEUTRAL:
            return [value]
        case ast.BinOp(left, operator, right) | ast.AugAssign(left, operator, right):
            return [] if isinstance(operator, ast.Add) else [left, right]
        case ast.UnaryOp(ast.Invert(), operand):
            return [operand]
        case ast.Compare(left, [test], [right]) if not isinstance(test, ast.Is | ast.IsNot):
            return [left, right]
        case ast.Call(ast.Attribute(_, name), operands) if re.match("where|masked_|logical_", name):
            return operands
        case ast.Subscript(value, _, ast.Store()):
            return [value]
    return []


@cache
def computes_with_a_mask(kind: type) -> bool:
    """Whether the code does more with a mask than pass it on or add it, as eager attention does."""
    return any(_is_a_mask(x) for node in _nodes_with_masks(kind) for x in _operands(node))


@cache
def assigns_to_a_mask(kind: type) -> bool:
    return computes_with_a_mask(kind) and any(
        isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and _is_a_mask(node)
        for node in _nodes_with_masks(kind)
    )
