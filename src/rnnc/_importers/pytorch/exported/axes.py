"""The sizes at which an archive's graph is the model.

torch.export records what it assumed about each dynamic axis, and those assumptions become guards. About an
axis that it froze it records nothing: Python may have branched or computed with the number. Such an axis is
opened only if the whole model is made of layers known not to do that, or if the user names it.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from rnnc import _trace as t
from rnnc._importers.pytorch.exported.archive import Archive, variant
from rnnc._importers.pytorch.numbers import dim_of, number
from rnnc._importers.pytorch.proxy import proxy_of
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._trace.builder import current

_SIZE_BLIND = re.compile(r"torch\.nn\.modules\.rnn\.(LSTM|GRU|RNN)(Cell)?")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Integer": int,
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "max": lambda *sizes: number(reduce(dims.maximum, map(_dim, sizes))),
    "min": lambda *sizes: number(reduce(dims.minimum, map(_dim, sizes))),
}


def example_size(size: Mapping[str, Any]) -> int:
    kind, value = variant(dict(size))
    return int(value if kind == "as_int" else value["hint"]["as_int"])


def constrain(
    archive: Archive, inputs: Mapping[str, torch.Tensor], arguments: Mapping[str, Any], named: Collection[str]
) -> dict[str, int]:
    """Guards the inputs' sizes. Gives the symbols of the frozen axes that stay open, with their old sizes."""
    owners = (node["metadata"].get("nn_module_stack", "").split(";")[0] for node in archive.graph["nodes"])
    is_blind = all(_SIZE_BLIND.fullmatch(owner.rpartition(",")[2]) for owner in owners if _is_layer(owner))
    is_blind = is_blind and _has_recurrent_operator(archive)
    opened: dict[str, int] = {}
    symbols: dict[str, Any] = {}
    for name, x in inputs.items():
        recorded, shape = archive.graph["tensor_values"][name]["sizes"], proxy_of(x).form.shape
        if len(recorded) != len(shape):
            raise ValueError(f"{name!r} has {len(shape)} axes, but the archive takes {len(recorded)}")
        for size, dim in zip(recorded, shape):
            if "as_expr" in size:
                _bind(archive, size, dim, symbols)
            elif not isinstance(dim, int) and (is_blind or str(dim) in named):
                opened[str(dim)] = size["as_int"]
            else:
                t.require_equal(dim, size["as_int"], f"the archive fixes this axis of {name!r}")
    for text in archive.program.get("guards_code", ()):
        try:
            test = ast.parse(text, mode="eval").body
            if not _freezes(test, arguments, opened) and not _value(test, arguments, symbols):
                raise ValueError(f"the archive needs {text}")
        except (SyntaxError, NotImplementedError):
            for dim in (dim for x in inputs.values() for dim in proxy_of(x).form.shape):
                t.fix(dim, f"the archive needs {text}")
    current().sizes.opened |= opened
    return opened


def _is_layer(owner: str) -> bool:
    """Nodes that export adds to read sizes belong to no layer."""
    return "_empty_nn_module_stack" not in owner


def _has_recurrent_operator(archive: Archive) -> bool:
    """After `run_decompositions` the layer is unrolled instead."""
    return any(re.search(r"aten\.(lstm|gru|rnn_)", node["target"]) for node in archive.graph["nodes"])


def _bind(archive: Archive, size: Mapping[str, Any], dim: Dim, symbols: dict[str, Any]) -> None:
    """`size` is a symbol of the archive, or a * symbol + b."""
    text = size["as_expr"]["expr_str"]
    try:
        formula = ast.parse(text, mode="eval").body
        (name,) = set(re.findall(r"Symbol\('(\w+)'", text))
        offset, next_value = (_value(formula, {}, {name: value}) for value in (0, 1))
        root = symbols.setdefault(name, number((dim - offset) // (next_value - offset)))
        expected = _dim(_value(formula, {}, symbols))
    except (SyntaxError, NotImplementedError, ValueError, ZeroDivisionError):
        t.require_equal(dim, example_size(size), "the archive ties this axis to others")
        return
    t.require_equal(dim, expected, "the archive ties this axis to others")
    limits = archive.program["range_constraints"].get(name, {})
    if (limits.get("min_val") or 0) > 2:  # 2 only says that export skipped 0 and 1, which PyTorch lets pass
        t.require_at_least(_dim(root), limits["min_val"], "the archive has a least size for this axis")
    if limits.get("max_val") is not None:
        t.require_at_least(limits["max_val"], _dim(root), "the archive has a greatest size for this axis")


def _freezes(test: ast.expr, arguments: Mapping[str, Any], opened: Mapping[str, int]) -> bool:
    """Whether this is the note that an axis, now open, has its old size."""
    match test:
        case ast.Compare(ast.Subscript() as left, [ast.Eq()], [ast.Constant(size)]):
            return opened.get(str(_value(left, arguments, {}))) == size
    return False


def _value(node: ast.expr, arguments: Mapping[str, Any], symbols: Mapping[str, Any]) -> Any:
    """Arithmetic on sizes, as in `L['x'].size()[1] % 2 == 0`. Anything else is a NotImplementedError."""

    def of(child: ast.expr) -> Any:
        return _value(child, arguments, symbols)

    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Name("L"):
            return arguments
        case ast.Subscript(container, ast.Constant(int(key) | str(key))):
            try:
                return of(container)[key]
            except (LookupError, TypeError):
                raise NotImplementedError from None
        case ast.Call(ast.Attribute(x, "size"), []) if isinstance(of(x), torch.Tensor):
            return of(x).shape
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if name in symbols:
            return symbols[name]
        case ast.Call(ast.Name(name), operands) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*_numbers([of(operand) for operand in operands]))
        case ast.Call(ast.Attribute(ast.Name("torch"), "sym_max" | "sym_min" as name), operands):
            return _FUNCTIONS[name.removeprefix("sym_")](*map(of, operands))
        case ast.UnaryOp(ast.USub(), x):
            return -_numbers([of(x)])[0]
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](*_numbers([of(a), of(b)]))
        case ast.BoolOp(op, tests):
            return (all if isinstance(op, ast.And) else any)(map(of, tests))
    raise NotImplementedError


def _numbers(values: Sequence[Any]) -> Sequence[Any]:
    for value in values:
        _dim(value)
    return values


def _dim(value: Any) -> Dim:
    if (dim := dim_of(value)) is None:
        raise NotImplementedError
    return dim
