"""Finding the sizes that a function of the loop IR must be passed."""

from dataclasses import fields, is_dataclass

from rnnc._backends.cpu.loops import ir
from rnnc._ir import dims
from rnnc._ir.dims import Expr, Symbol


def free_symbols(body: list[ir.Statement]) -> list[Expr]:
    """The symbols that are used but not defined, in order of first use."""
    used: dict[Symbol, None] = {}
    defined = set(dims.symbols(ir.PART, ir.PARTS))

    def visit(item: object) -> None:
        if isinstance(item, Expr):
            used.update(dict.fromkeys(sorted(item.symbols, key=lambda symbol: symbol.name)))
        elif isinstance(item, list | tuple):
            for member in item:
                visit(member)
        elif isinstance(item, ir.Address):
            visit(item.offset)
        elif is_dataclass(item) and not isinstance(item, ir.Function | ir.Register | ir.Number):
            if isinstance(item, ir.Let | ir.For):
                defined.update((item.symbol if isinstance(item, ir.Let) else item.counter).symbols)
            for field in fields(item):
                visit(getattr(item, field.name))

    visit(body)
    return [dims.from_atom(symbol) for symbol in used if symbol not in defined]
