"""Each operator against MXNet: at two sizes, in float64, at extreme values and on integers."""

import runpy
from pathlib import Path

import pytest
from edge_values import differences
from helpers import assert_close
from mxnet_runs import imported, interpreted, runs

import rnnc

LISTS = runpy.run_path(str(Path(__file__).with_name("operator_cases.py")))
CASES = LISTS["CASES"]
# MXNet has float32 constants or steps in these, whatever the tensors hold.
PARTLY_FLOAT32 = ("F.LeakyReLU", "F.degrees", "F.radians")


@pytest.mark.parametrize("case", CASES)
def test_operators(recorded, case):
    program, wrong = imported(recorded / case), {}
    for inputs, expected in runs(recorded / case):
        results = zip(CASES[case], program.outputs, interpreted(program, inputs), expected, strict=True)
        for text, port, got, answer in results:
            try:
                assert port.dtype == answer.dtype.name
                assert_close(got, answer)
            except AssertionError as error:
                wrong[text] = " ".join(str(error).split())[:200]
    assert not wrong, "\n".join(f"{text}: {error}" for text, error in wrong.items())


def wrong_results(folder, texts, native=False, floor=0.0):
    ((inputs, expected),), program = runs(folder), imported(folder)
    if native:
        results = rnnc.Engine(program, 1).run(inputs).values()
    else:
        results = [y.astype(port.dtype) for y, port in zip(interpreted(program, inputs), program.outputs)]
    found = {
        text: differences(
            got, answer, tolerance=1e-6 if text.startswith(PARTLY_FLOAT32) else None, floor=floor
        )
        for text, got, answer in zip(texts, results, expected, strict=True)
    }
    return {text: lines for text, lines in found.items() if lines}


@pytest.mark.parametrize("case", CASES)
def test_operators_in_float64(recorded, case):
    assert not wrong_results(recorded / f"{case} in float64", LISTS["IN_FLOAT64"][case], floor=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_at_extreme_values(recorded, dtype):
    assert not wrong_results(recorded / f"edges in {dtype}", LISTS["AT_EDGES"], native=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_integers_wrap_round(recorded, dtype):
    assert not wrong_results(recorded / dtype, LISTS["OF_INTEGERS"])


def test_a_gluon_block_in_float64_takes_float64(recorded):
    assert not wrong_results(recorded / "float64", ["y", "h"], native=True, floor=1e-13)
