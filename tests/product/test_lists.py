"""Results that are Python numbers, lists of varying length, and padded tensors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import program_of, tensor_type
from product.commands import command
from torch import nn

import rnnc
from rnnc import _archive
from rnnc import _trace as t
from rnnc._importers.options import Options
from rnnc._ir.program import Branch, Cut, Fixed, Listed, Number
from rnnc._verify.selfcheck import CaptureCheck

RESULTS = Branch(
    "tuple",
    (
        Listed(Listed(Number(0), 1), 2),
        Listed(Branch("dict", (Cut(3, (1,)), 4, Fixed("row")), ("head", "total", "kind")), 2),
        Number(2),
    ),
)


class Heads(nn.Module):
    """Each row keeps as many steps as it has positive ones. The last row is left out."""

    def __init__(self, gain=2):
        super().__init__()
        self.gain = gain

    def forward(self, x0):
        heads = [row[: (row > 0).sum()] for row in x0[:-1]]
        rows = [{"head": y * self.gain, "total": row.sum(), "kind": "row"} for y, row in zip(heads, x0)]
        return [(y + 1).tolist() for y in heads], rows, len(heads)


def heads(x):
    return x + 1, t.sum(t.cast(x > 0, t.INT), 1), t.as_tensor(x.shape[0] - 1), x * 2, t.sum(x, 1)


@pytest.fixture(scope="module")
def engine():
    program = replace(program_of(heads, tensor_type("batch", "time")), results=RESULTS)
    return rnnc.Engine(_archive.from_bytes(_archive.to_bytes(program), "the test's file"), 1)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_lists_end_where_their_counts_say(engine, kind):
    numbers, rows, count = engine(kind([[1.0, -2, 3], [-1, -1, -1], [4, 5, 6], [7, 8, 9]]))
    assert (numbers, count) == ([[2, -1], [], [5, 6, 7]], 3)
    assert (type(numbers[0][0]), type(count)) == (float, int)
    assert [row["head"].tolist() for row in rows] == [[2, -4], [], [8, 10, 12]]
    assert [(row["total"].item(), row["kind"]) for row in rows] == [(2, "row"), (-3, "row"), (15, "row")]
    assert type(rows[0]["total"]) is type(kind([0.0]))
    assert engine(kind([[1.0]])) == ([], [], 0)


def test_verify_and_the_check_ignore_the_padding_and_nothing_else(engine):
    options = Options((torch.randn(3, 5),))
    assert rnnc.verify(Heads(), engine).ok
    CaptureCheck(Heads(), options, engine._program).judge(engine)
    assert {row.output for row in rnnc.verify(Heads(3), engine, options.example).rows if not row.ok} == {"y3"}
    with pytest.raises(rnnc.UnsupportedError, match="output 'y3'"):
        CaptureCheck(Heads(3), options, engine._program).judge(engine)


def test_what_cannot_give_a_list_says_so(engine):
    with pytest.raises(rnnc.UnsupportedError, match="'y0' is part of a list"):
        engine.stream()
    with pytest.raises(rnnc.UnsupportedError, match="'y0' is part of a list"):
        engine.map([np.ones(3)])
    with pytest.raises(rnnc.RnncError, match="'y3', which is part of a list"):
        _archive.to_bytes(replace(engine._program, state=(("x0", "y3"),)))


def test_a_stream_that_feeds_state_back_gives_lists():
    def step(x, total):
        return total + x, total + x, t.as_tensor(2)

    program = program_of(step, tensor_type(3), tensor_type(3))
    program = replace(program, results=Branch("tuple", (0, Listed(Number(1), 2))), state=(("x1", "y0"),))
    stream = rnnc.Engine(program, 1).stream(3)
    assert [stream(np.arange(3.0)) for _ in range(2)] == [[0, 1], [0, 2]]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (Number(1), "'y1' needs 0 axes"),
        (Listed(2, 2), "'y2' needs 1 axes"),
        (Listed(0, 1), "'y1' needs 0 axes"),
        (Listed(Listed(0, 4), 2), "'y4' is no integer"),
        (Cut(0, (2,)), "'y0' needs 1 axes"),
        (Listed(0, 5), "is no output"),
        (Cut(0, (None, -1)), "is no output"),
    ],
)
def test_a_file_whose_lists_do_not_fit_its_graph_is_refused(engine, results, message):
    with pytest.raises(rnnc.RnncError, match=message):
        _archive.to_bytes(replace(engine._program, results=results))


def test_inspect_shows_where_the_sizes_are(engine, tmp_path, capsys):
    engine.save(tmp_path / "lists.rnnc")
    lines = [line.split() for line in command(capsys, ["inspect", tmp_path / "lists.rnnc"]).splitlines()]
    assert ["y3", "y2,", "y1"] in lines
