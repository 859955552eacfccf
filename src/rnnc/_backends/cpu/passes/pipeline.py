"""The order of the passes."""

from collections.abc import Callable
from functools import partial

from rnnc._backends.cpu.passes.long_rows import loop_over_long_rows
from rnnc._backends.cpu.passes.winograd import use_winograd
from rnnc._ir.graph import Graph
from rnnc._ir.program import Program
from rnnc._passes.embeddings import fold_embeddings
from rnnc._passes.hoisting import hoist
from rnnc._passes.precision import mark_products
from rnnc._passes.products import (
    merge_sibling_products,
    reshape_products,
    spell_out_shallow_products,
    split_joined_products,
)
from rnnc._passes.ragged import skip_finished_rows
from rnnc._passes.scales import fold_scales
from rnnc._passes.simplify import inline_composites, simplify

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    loop_over_long_rows,
    inline_composites,
    simplify,
    fold_scales,
    merge_sibling_products,
    split_joined_products,
    fold_embeddings,
    use_winograd,
    spell_out_shallow_products,
    reshape_products,
)
# These follow the marking of precisions, and keep each product's mark.
LATE_PASSES: tuple[Callable[[Graph], Graph], ...] = (hoist, skip_finished_rows)


def optimise(program: Program) -> Graph:
    graph = program.graph
    mark: Callable[[Graph], Graph] = partial(mark_products, program=program)
    for run in (*PASSES, mark, *LATE_PASSES):
        result = run(graph)
        assert (result.input_types, result.output_types) == (graph.input_types, graph.output_types), run
        graph = result
    return graph
