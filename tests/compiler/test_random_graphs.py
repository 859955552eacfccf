"""RNNC_RANDOM_GRAPHS=FIRST:END runs other seeds than the usual ones. Every fifth graph is a gated cell."""

import os
import random
from dataclasses import replace

import pytest
from compiler.cells import random_cell
from compiler.graphs import random_function
from compiler.native import check
from helpers import tensor_type

from rnnc._backends.cpu import targets
from rnnc._ir.types import BOOL, DOUBLE

SEEDS = range(*map(int, os.environ.get("RNNC_RANDOM_GRAPHS", "0:150").split(":")))


def random_target(generator):
    """Any vector width that runs here. With tiny caches, small weights take the paths of large ones."""
    target = targets.named(generator.choice(targets.runnable_names()))
    caches = generator.choice([{}, {"l1": 256, "l2": 4096}, {"l1": 256}])
    return replace(target, machine=replace(target.machine, **caches))


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_graphs_of_doubles_agree_with_the_interpreter(seed):
    generator = random.Random(-seed)
    width, batch = generator.choice([1, 3, 8, 18, 40]), generator.choice(["B", "B", 1, 4])
    sizes = [{"T": generator.randint(1, top), "B": generator.randint(1, top)} for top in (2, 14)]
    types = tensor_type("T", batch, width, dtype=DOUBLE), tensor_type(batch, width, dtype=DOUBLE)
    options = {"threads": generator.choice([1, 3]), "target": random_target(generator), "tolerance": 1e-11}
    check(random_function(seed), *types, sizes=sizes, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_native_code_agrees_with_the_interpreter(seed):
    generator = random.Random(-seed)
    width, batch = generator.choice([1, 3, 8, 18, 40]), generator.choice(["B", "B", 1, 4])
    sizes = [{"T": generator.randint(1, top), "B": generator.randint(1, top)} for top in (2, 7, 14)]
    function, second = random_function(seed), tensor_type(batch, width)
    if seed % 5 == 4:
        function, second = random_cell(seed), tensor_type("T", batch, dtype=BOOL)
        steps = generator.randint(4, 30)
        sizes += [{"T": steps, "B": 1}, {"T": steps, "B": 2}]
    options = {"threads": generator.choice([1, 3]), "target": random_target(generator), "tolerance": 1e-4}
    check(function, tensor_type("T", batch, width), second, sizes=sizes, **options)
