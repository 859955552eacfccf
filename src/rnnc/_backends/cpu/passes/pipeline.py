"""The order of the passes on a CPU."""

from functools import partial

from rnnc._backends.cpu.passes.layouts import lay_out_scans
from rnnc._backends.cpu.passes.long_filters import shorten_long_filters
from rnnc._backends.cpu.passes.long_rows import loop_over_long_rows
from rnnc._backends.cpu.passes.products import reshape_products, spell_out_shallow_products
from rnnc._backends.cpu.passes.winograd import use_winograd
from rnnc._ir.graph import Graph
from rnnc._ir.program import Program
from rnnc._passes.absorbing import absorb
from rnnc._passes.hoisting import hoist
from rnnc._passes.levels import multiply_levels
from rnnc._passes.pipeline import COMMON_PASSES, Pass, run_passes
from rnnc._passes.precision import mark_products
from rnnc._passes.ragged import skip_finished_rows


def optimise(program: Program) -> Graph:
    passes: list[Pass] = [
        loop_over_long_rows,
        multiply_levels,
        *COMMON_PASSES,
        absorb,
        lay_out_scans,
        partial(use_winograd, is_narrow=program.precision is not None),
        spell_out_shallow_products,
        reshape_products,
        # A transform of a filter magnifies the rounding of narrow weights.
        *([] if program.precision else [shorten_long_filters]),
        partial(mark_products, program=program),
        # These keep each product's mark.
        partial(hoist, guards=program.guards, in_chunks=True),
        skip_finished_rows,
    ]
    return run_passes(program.graph, passes)
