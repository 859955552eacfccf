"""Sizes and shapes in refusals, in words that a user can act on. A guard's formula is seldom readable."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations, groupby, islice, pairwise
from typing import Any

from rnnc._ir import dims
from rnnc._ir.dims import Call, Dim, Symbol

_FAR = sorted({base**power for base in (2, 3) for power in range(40) if base**power < 1 << 40})
_MOST_WORK = 1 << 17  # terms evaluated to describe one guard, since a file may hold any formula
# Quoted code, which is left alone; a shape; or a size or a position.
_FORMULAS = re.compile(
    r"`[^`]*`|\[[^][]*\]|((?<=size )|(?<=position )|(?<=positions )|(?<= to ))([-*/\w()]| [-+] |, (?!at ))+"
)
_ARITHMETIC: dict[Any, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    "min": min,
    "max": max,
}


@lru_cache(maxsize=256)
def condition(left: Dim, right: Dim, exact: bool) -> str:
    """`left == right`, or `left >= right`, as the words after "needs": "time to be at least 3"."""
    difference, verb = left - right, "equal" if exact else "be at least"
    if isinstance(difference, int):
        return f"{left} to {verb} {right}"
    symbol, *others = difference.symbols
    if not others and (allowed := _allowed(symbol, difference, exact)):
        return f"{symbol.name} to be {allowed}"
    match dims.terms(difference + 1):
        case (((Call("max", a, b),), 1),) if a == -b and not exact:  # which is how a guard says "a != 0"
            difference, verb = a, "differ from"
    for call in (x for monomial, _ in dims.terms(difference) for x in monomial if isinstance(x, Call)):
        remainder = call.left - call.right * dims.from_atom(call)
        if exact and call.function == "floordiv" and dims.exact_quotient(remainder, difference) is not None:
            return f"{call.left} to be a multiple of {call.right}"
    larger = dims.from_terms(term for term in dims.terms(difference) if term[1] > 0)
    if isinstance(larger, int):
        return f"{larger - difference} to {verb.replace('least', 'most')} {larger}"
    return f"{larger} to {verb} {larger - difference}"


def _allowed(symbol: Symbol, difference: dims.Expr, exact: bool) -> str:
    """The sizes that satisfy a guard on one symbol. Empty if all those tried do, or none.

    Every size is tried up to a few times the formula's constants, which shows its steps and periods.
    Beyond that, a few are, and each change between them is found by bisection.
    """

    def holds(size: int) -> bool:
        value = dims.evaluate(difference, {symbol.name: size})
        return value == 0 if exact else value >= 0

    constants = [int(digits) for digits in re.findall(r"\b\d+", str(difference)) if len(digits) < 12]
    count = min(64 + 4 * max(constants, default=0), _MOST_WORK // difference.parts)
    tried = {*range(symbol.low, symbol.low + count), *_FAR, *constants}
    verdicts = {size: holds(size) for size in sorted(tried) if size >= symbol.low}
    for low, high in list(pairwise(verdicts)):
        while high - low > 1 and verdicts[low] != verdicts[high]:
            middle = (low + high) // 2
            verdicts[middle] = holds(middle)
            low, high = (middle, high) if verdicts[middle] == verdicts[low] else (low, middle)
    runs = [list(run) for held, run in groupby(sorted(verdicts), verdicts.get) if held]
    if (exact or len(runs) > 1) and "//" in str(difference) and count < 4 * max(constants, default=0):
        return ""  # its period may be longer than the sizes that were tried
    refused = sorted(size for size in verdicts if not verdicts[size])
    if len(runs) > 3:  # it repeats, so list the rarer kind
        allowed = [size for run in runs for size in run]
        is_rare = allowed[3] >= refused[min(3, len(refused) - 1)]
        sizes = allowed[:4] if is_rare else refused[:4]
        step = sizes[1] - sizes[0]
        if all(held == (is_rare == (size % step == 0)) for size, held in verdicts.items()):
            return f"{'a' if is_rare else 'no'} multiple of {step}"
        return f"{'one' if is_rare else 'none'} of {', '.join(map(str, sizes))} and so on"
    if len(refused) == 1 < len(runs):
        return f"other than {refused[0]}"
    spans = []
    for run in runs if refused else ():
        if run[-1] == max(verdicts) or len(run) == 1:
            spans.append(f"at least {run[0]}" if run[-1] == max(verdicts) else str(run[0]))
        else:
            spans.append(f"at most {run[-1]}" if run[0] == symbol.low else f"from {run[0]} to {run[-1]}")
    return ", or ".join(spans)


def filled_in(text: str, sizes: Mapping[str, int]) -> str:
    """`text` with numbers in place of the formulas that it holds. Files keep a guard's reason only as text.

    The name of a size may be an English word too, so a lone one is replaced only in a shape or after "size".
    """

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.BinOp(a, op, b):
                return _ARITHMETIC[type(op)](value(a), value(b))
            case ast.UnaryOp(op, a):
                return _ARITHMETIC[type(op)](value(a))
            case ast.Call(ast.Name(name), [a, b]):
                return _ARITHMETIC[name](value(a), value(b))
        raise KeyError(node)

    def replaced(found: re.Match[str]) -> str:
        try:
            parsed = ast.parse(found[0], mode="eval").body
            if isinstance(parsed, ast.List):
                return str([value(size) for size in parsed.elts])
            return str(value(parsed))
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
            return found[0]

    return _FORMULAS.sub(replaced, text)


def without_source(text: str) -> str:
    """`text` without the lines of the user's code that it quotes. Files get shipped, so they hold none."""
    return re.sub(r"(?<=\d) \(`[^`]*`\)", "", text)


def with_other_rank(shape: Sequence[int], wanted: Sequence[object]) -> str:
    """How to give an array of `shape` as many axes as `wanted`, in which all but the numbers may vary."""
    count = len(wanted) - len(shape)
    choices = islice(combinations(range(max(len(shape), len(wanted))), abs(count)), 256)
    found = []
    for places in choices:
        if count > 0:
            rest = iter(shape)
            new = [1 if axis in places else next(rest) for axis in range(len(wanted))]
        else:
            new = [size for axis, size in enumerate(shape) if axis not in places or size != 1]
        if fits(new, wanted):
            adds_batch = count > 0 and any("batch" in str(wanted[axis]).lower() for axis in places)
            found.append((adds_batch, str(new)))
    # Of several ways, one that adds a batch is surely meant. Otherwise only the user can choose.
    best = dict.fromkeys(new for is_batch, new in found if is_batch == max(found)[0])
    axes = "axis" if abs(count) == 1 else "axes"
    remedy = f"add the missing {axes}" if count > 0 else f"drop the extra {axes}"
    if best:
        return f"{remedy}, by reshaping it to {' or '.join(best)}"
    return remedy if count > 0 else f"{remedy}, or pass its items one at a time"


def or_swap(remedy: str, shape: Sequence[int], wanted: Sequence[object]) -> str:
    """`remedy`, which may be empty, and the swap of two axes if one would make `shape` fit."""
    for a, b in () if fits(shape, wanted) else combinations(range(len(shape)), 2):
        if fits([shape[{a: b, b: a}.get(axis, axis)] for axis in range(len(shape))], wanted):
            return f"{remedy and f'{remedy}; or, '}if its axes are in another order, swap axes {a} and {b}"
    return remedy


def fits(shape: Sequence[int], wanted: Sequence[object]) -> bool:
    return len(shape) == len(wanted) and all(a == b or not isinstance(b, int) for a, b in zip(shape, wanted))
