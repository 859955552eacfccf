"""A call reads its inputs where they lie only if they are what the code takes, whatever came before it."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_close, program_of, tensor_type

import rnnc
from rnnc import _trace as t


@pytest.fixture(scope="module")
def engine():
    def model(x, count):
        return 2 * x, t.narrow(x, 0, 0, t.measure(count, x.shape[0], "count")) + 1

    engine = rnnc.Engine(program_of(model, tensor_type("n", 2), tensor_type(dtype=t.INT)), 1)
    engine(torch.ones(3, 2), torch.tensor(1))
    engine(np.ones((3, 2), "f4"), np.array(1))
    return engine


X = torch.arange(6.0).view(3, 2) - 2


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
def test_a_second_call_is_direct_and_its_results_are_its_own(engine, kind):
    with mock.patch.object(engine._executable, "run", side_effect=AssertionError):
        results = [engine(kind(X.numpy() * count), kind(count)) for count in (3, 1, 0)]
    for (y, head), count in zip(results, (3, 1, 0)):
        assert type(y) is type(head) is type(kind(0))
        assert_close(y, 2 * X * count)
        assert_close(head, X[:count] * count + 1)


@pytest.mark.parametrize(
    "x",
    [
        X.T.contiguous().T,
        X.double(),
        X.half(),
        torch._neg_view(X),
        torch._efficientzerotensor(3, 2),
        torch.frombuffer(bytearray(1) + X.numpy().tobytes(), dtype=torch.float32, offset=1).view(3, 2),
        torch.nn.Parameter(X, requires_grad=False),
        np.asfortranarray(X),
        X.numpy().astype(">f4"),
        np.frombuffer(b"\0" + X.numpy().tobytes(), "f4", offset=1).reshape(3, 2),
    ],
    ids=range(10),
)
def test_other_layouts_and_types_of_that_shape(engine, x):
    is_torch = isinstance(x, torch.Tensor)
    expected = 2 * np.asarray(torch.zeros(3, 2).copy_(x) if is_torch else x, "f4")
    for count in (torch.tensor(2), np.array(2), 2):
        assert_close(engine(x, count)[0], expected)


def test_tensors_that_cannot_be_read_or_need_a_gradient(engine):
    count = torch.tensor(2)
    with warnings.catch_warnings(action="ignore"):
        for x in (X.to("meta"), X.to_sparse(), X.to_sparse_csr()):
            with pytest.raises(rnnc.InputError, match="cannot be read"):
                engine(x, count)
    with pytest.raises(rnnc.InputError, match="must have size 2"):
        engine(X.T.contiguous(), count)
    with torch.enable_grad(), pytest.raises(rnnc.UnsupportedError, match="passes no gradient"):
        engine(X.clone().requires_grad_(), count)[0].sum().backward()


def test_a_stream_steps_directly_only_at_shapes_that_it_has_taken():
    def model(x):
        def step(state, items):
            return [state[0] + items[0], state[1] + 1], [state[0] * state[1]]

        return t.scan(step, [t.full(x.shape[1:], 0.5), t.full((), 2.0)], [x])[1][0]

    engine = rnnc.Engine(program_of(model, tensor_type("time", "batch", 2)), 1)
    x = np.random.default_rng(0).standard_normal((7, 3, 2), "f4")
    stream, narrow = engine.stream(3), engine.stream(1)
    chunks = [stream(x[:1])]
    with mock.patch.object(stream._stepper.executable, "run", side_effect=AssertionError):
        chunks += [stream(x[1:2]), stream(torch.tensor(x[2:3])), *stream.run({"x0": x[3:4]}).values()]
    saved = stream.state
    chunks += [stream(x[4:6]), stream(x[6:].astype("f8"))]
    assert_close(np.concatenate(chunks), engine(x))
    stream.state = saved
    assert_close(stream(x[4:5]), engine(x)[4:5])
    with pytest.raises(rnnc.InputError, match="this stream has batch=1"):
        narrow(x[:1])


def test_a_default_device_does_not_move_the_results(engine):
    count = torch.tensor(2)
    with torch.device("meta"):
        y, _ = engine(X, count)
    assert_close(y, 2 * X)
