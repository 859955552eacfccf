"""A large model's weights exist once, and nothing that happens to their source can reach an engine."""

import gc
import os
import pickle
import weakref

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers import assert_close, executable_of, program_of, tensor_type
from torch import nn

import rnnc
from rnnc import _archive
from rnnc import _trace as t
from rnnc._api import import_program
from rnnc._backends.cpu.backend import backend_named
from rnnc._backends.cpu.weights import Panels
from rnnc._host.narrow_weights import NarrowWeights
from rnnc._ir.types import FLOAT, INT
from rnnc._ops import Constant
from rnnc._ops.sources import stores_of
from rnnc._reference import interpret
from rnnc._schedule.narrow import Narrow

RANDOM = np.random.default_rng(0)


class Tied(nn.Module):
    """The table is large enough to be read from the head's panels, and does not fill its last panel."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.inner = nn.Embedding(4099, 259), nn.Linear(259, 259)

    def forward(self, ids):
        return self.inner(self.table(ids).cumsum(1).tanh()) @ self.table.weight.T * 0.5


IDS = torch.tensor([[0, 4098, 15, 16, 17], [4097, 4096, 4095, 1, 2048]])


def resident(engine):
    return sum(store.bytes for store in stores_of(engine._stored.graph) if store._memory is not None)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    model = Tied()
    engine, path = rnnc.compile(model, (IDS,)), tmp_path_factory.mktemp("tied") / "tied.rnnc"
    engine.save(path)
    return model, engine, path


def test_tied_weights_are_held_once(tied):
    model, engine, _ = tied
    assert_close(engine(IDS), model(IDS).detach())
    assert resident(engine) == 0
    assert len(engine._executable._weights) < 1.1 * model.table.weight.nbytes
    with pytest.raises(rnnc.InputError, match="4099 is out of range"):
        engine(IDS + 1)


def test_what_needs_the_weights_gets_them_back_and_lets_them_go(tied, tmp_path):
    model, engine, path = tied
    assert path.read_bytes() == _archive.to_bytes(import_program(model, (IDS,)))
    stream = engine.stream(2)
    assert_close(torch.cat([stream(IDS[:, :2]), stream(IDS[:, 2:])], 1), engine(IDS))
    assert_close(engine.map([IDS[0], IDS[1, :3]])[1], engine(IDS)[1, :3])
    assert torch.equal(pickle.loads(pickle.dumps(engine))(IDS), engine(IDS))
    assert resident(engine) == 0


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_stream_reads_the_panels_of_its_engine(tmp_path, monkeypatch, precision):
    monkeypatch.setattr("rnnc._backends.cpu.weights.MOST_CACHED_WEIGHTS", 0)
    model, x = Summed(), torch.randn(2, 5, 300)
    rnnc.compile(model, (x,), precision=precision, check=False).save(tmp_path / "model.rnnc")
    for is_first in (True, False):  # the engine's image then comes from the cache, and lends nothing
        engine = rnnc.load(tmp_path / "model.rnnc")
        expected, stream = engine(x), engine.stream(2)
        assert (len(stream._stepper.executable._weights) < 10_000) == is_first
        assert backend_named().lowered(engine._program, 1).weights.bytes > 90_000  # as for a C library
        del engine
        assert_close(torch.cat([stream(x[:, :2]), stream(x[:, 2:])], 1), expected, 1e-3)


class Summed(nn.Linear):
    def __init__(self):
        super().__init__(300, 301)

    def forward(self, x):
        return super().forward(x).cumsum(1)


class Kinds(nn.Module):
    """A packed matrix, a plain table, one that is read in halves, one in part, and one that a pass scales."""

    def __init__(self):
        super().__init__()
        self.table, self.matrix = nn.Embedding(300, 256), nn.Linear(256, 512)
        self.halves, self.scaled = nn.Parameter(torch.randn(512, 256) / 16), nn.Linear(256, 300)
        self.rows = nn.Parameter(torch.randn(300, 300))

    def forward(self, ids):
        x = self.matrix(self.table(ids).tanh()).tanh()
        return self.scaled((x[..., :256] @ self.halves[:256]).tanh() @ self.halves[256:].T) * self.rows[7]


@pytest.mark.parametrize("precision", [None, "int8"])
def test_an_engine_outlives_changes_to_its_model(precision):
    model, ids = Kinds(), IDS % 300
    engine = rnnc.compile(model, (ids,), precision=precision, check=False)
    answer, file = engine(ids), _archive.to_bytes(import_program(model, (ids,), precision=precision))
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    assert torch.equal(engine(ids), answer)
    assert _archive.to_bytes(engine._stored) == file


@pytest.mark.parametrize("precision", ["int8", "float16", "bfloat16"])
def test_rounded_weights_are_widened_one_at_a_time(tmp_path, monkeypatch, precision):
    widened, most, restore = weakref.WeakValueDictionary(), [], NarrowWeights._restored

    def counted(self):
        most.append(len(widened))
        return widened.setdefault(len(most), restore(self))

    monkeypatch.setattr(NarrowWeights, "_restored", counted)
    monkeypatch.setattr("rnnc._ir.stores._MOST_RESTORED", 0)
    model, x = nn.Sequential(*(nn.Linear(300, 300) for _ in range(5))), torch.randn(3, 300)
    engine = rnnc.compile(model, (x,), precision=precision, check=False)
    assert max(most) <= 1
    assert_close(engine(x), model(x).detach(), 0.1)
    engine.save(tmp_path / "model.rnnc")
    most.clear()
    assert torch.equal(rnnc.load(tmp_path / "model.rnnc")(x), engine(x))
    assert max(most) <= 1
    most.clear()
    assert torch.equal(rnnc.load(tmp_path / "model.rnnc")(x), engine(x))  # its image is in the cache
    assert not most


@pytest.mark.parametrize("damage", ["replace", "truncate", "overwrite", "delete"])
def test_an_engine_outlives_changes_to_its_file(tied, tmp_path, damage):
    _, engine, original = tied
    (path := tmp_path / "copy.rnnc").write_bytes(data := original.read_bytes())
    loaded = rnnc.load(path)
    if damage == "replace":
        (tmp_path / "other").write_bytes(bytes(len(data)))
        os.replace(tmp_path / "other", path)
    elif damage == "delete":
        path.unlink()
    else:
        with path.open("r+b") as file:
            file.truncate(0) if damage == "truncate" else file.write(b"\xff" * len(data))
    assert torch.equal(loaded(IDS), engine(IDS))
    loaded.save(path)
    assert path.read_bytes() == data


def test_the_file_is_what_the_safetensors_library_writes(tied):
    with safetensors.safe_open(tied[2], "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        assert safetensors.numpy.save(tensors, file.metadata()) == tied[2].read_bytes()


def test_packing_frees_the_source_with_no_collection_of_garbage():
    matrix = RANDOM.normal(size=(300, 301)).astype(np.float32)
    program = program_of(lambda x: x @ t.as_tensor(matrix).T, tensor_type("rows", 301))
    x, source = RANDOM.normal(size=(5, 301)).astype(np.float32), weakref.ref(matrix)
    expected, matrix = x @ matrix.T.astype(float), None
    gc.disable()
    try:
        executable = executable_of(program)
        assert source() is None
    finally:
        gc.enable()
    assert_close(executable.run([x])[0], expected)
    assert_close(interpret(program, x)[0], expected)


def test_an_array_that_has_changed_is_not_taken_for_its_old_self():
    table, ids = RANDOM.normal(size=(300, 256)).astype(np.float32), np.array([3, 299])
    kept, look_up = [], lambda rows: t.take(t.as_tensor(table), rows, 0)
    for _ in range(2):
        kept.append(executable_of(program_of(look_up, tensor_type("rows", dtype=INT))))
        np.testing.assert_array_equal(kept[-1].run([ids])[0], table[ids])
        table[...] += 1


def test_views_of_one_weight_are_equal_only_if_they_show_the_same():
    matrix = RANDOM.normal(size=(300, 300)).astype(np.float32)
    views = [matrix, matrix.T, matrix[::-1], matrix[1:], matrix[:-1], matrix[:, ::2], matrix[0, :3]]
    constants = [Constant(view) for view in views]
    assert len(set(constants)) == len(views)
    for constant, view in zip(constants, views):
        assert constant == Constant(view[...])
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(constant)).array, view)


@pytest.mark.parametrize("shape", [(7, 37), (2, 3, 5, 16), (9000, 50)])
@pytest.mark.parametrize(
    ("element", "group"), [(FLOAT, 1), (Narrow.HALF, 1), (Narrow.BFLOAT, 2), (Narrow.INT8, 4)]
)
def test_panels_give_back_what_they_hold_exactly_and_say_when_they_do_not(shape, element, group):
    scales = 2.0 ** RANDOM.integers(-3, 3, shape[-1]).astype(np.float32) if element == Narrow.INT8 else None
    matrix = RANDOM.integers(-127, 128, shape).astype(np.float32) * (1 if scales is None else scales)
    panels = Panels(len(shape) // 4, 16, group, element, scales)
    memory, back = np.ones(panels.shape(matrix), element.numpy), np.empty_like(matrix, order="F")
    assert panels.write(matrix, memory.reshape(-1))
    assert np.count_nonzero(memory) == np.count_nonzero(matrix)
    panels.read(back, memory.reshape(-1))
    np.testing.assert_array_equal(back, matrix)
    matrix.flat[-1] = 1.0001
    assert panels.write(matrix, memory.reshape(-1)) == (element == FLOAT)


def test_a_thread_may_compile_after_the_main_thread_has_ended(monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    monkeypatch.setattr("rnnc._backends.cpu.backend._LEAST_BYTES_FOR_A_THREAD", 0)
    x, matrix = RANDOM.normal(size=(2, 9, 9)).astype("f4")
    assert_close(executable_of(program_of(lambda x: x @ matrix, tensor_type(9, 9))).run([x])[0], x @ matrix)
