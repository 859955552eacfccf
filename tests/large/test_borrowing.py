"""`compile` reads large parameters where they lie. Afterwards the model and the engine are independent."""

import copy
import gc
import multiprocessing
import pickle
import weakref

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_close
from torch import nn

import rnnc
from rnnc._importers.pytorch import sharing
from rnnc._ops.sources import stores_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Model(nn.Module):
    """Its weights are packed, swept, looked up, added, read in part, and cut from one buffer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.gru = nn.Embedding(300, 256), nn.GRU(256, 160, batch_first=True)
        both = torch.randn(2, 420, 160) / 13
        self.up, self.down = nn.Parameter(both[0].T), nn.Parameter(both[1])
        self.rows = nn.Parameter(torch.randn(500, 160))

    def forward(self, ids):
        y = self.gru(self.table(ids))[0] + self.rows[3]
        return (y @ self.up).tanh() @ self.down + self.rows[100:400][ids]


IDS = torch.tensor([[0, 299, 15, 16, 17], [7, 200, 100, 1, 2]])


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 10.0)
    model(IDS).square().sum().backward()
    optimizer.step()


def facts(model):
    storages = [(x, x.untyped_storage()) for x in model.parameters()]
    return [(x.data_ptr(), x._version, x.stride(), x.grad, memory.resizable()) for x, memory in storages]


@pytest.fixture(scope="module")
def orphan():
    """An engine whose model has been trained, spoilt and freed, and an untouched twin of that model."""
    model = Model()
    twin, before = copy.deepcopy(model), facts(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "_LEAST_MODEL_BYTES", 0)
        engine = rnnc.compile(model, (IDS,), threads=1)
    assert facts(model) == before
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    train(model)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    storages = [weakref.ref(x.untyped_storage()) for x in model.parameters()]
    del model, parameter
    gc.collect()
    assert not any(storage() is not None for storage in storages)
    assert given_up(engine) >= 3
    return engine, twin


def given_up(engine):
    return sum(store.is_given_up for store in stores_of(engine._stored.graph))


def streamed(engine, folder):
    stream = engine.stream(2)
    return torch.cat([stream(IDS[:, :2]), stream(IDS[:, 2:])], 1)


def loaded(engine, folder):
    engine.save(folder / "first.rnnc")
    (again := rnnc.load(folder / "first.rnnc", threads=1)).save(folder / "second.rnnc")
    assert (folder / "first.rnnc").read_bytes() == (folder / "second.rnnc").read_bytes()
    return again(IDS)


def exported(engine, folder):
    rnnc.export(engine, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {engine.inputs[0].name: IDS.numpy()})[0]


def forked(engine, folder):
    def child():
        np.save(folder / "answer.npy", engine(IDS.numpy()))
        engine.save(folder / "child.rnnc")

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(120)
    engine.save(folder / "parent.rnnc")
    assert (folder / "child.rnnc").read_bytes() == (folder / "parent.rnnc").read_bytes()
    return np.load(folder / "answer.npy")


def pickled(engine, folder):
    return pickle.loads(pickle.dumps(engine))(IDS)


def called(engine, folder):
    return engine(IDS)


CANNOT_FORK = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")


@pytest.mark.parametrize(
    "use", [called, streamed, loaded, exported, pickled, pytest.param(forked, marks=CANNOT_FORK)]
)
def test_an_engine_gets_back_the_weights_that_it_gave_up(orphan, use, tmp_path):
    engine, twin = orphan
    before = given_up(engine)
    assert_close(use(engine, tmp_path), twin(IDS).detach())
    assert given_up(engine) == before


def test_verify_gets_them_back_too(orphan):
    engine, twin = orphan
    before = given_up(engine)
    assert rnnc.verify(twin, engine, (IDS,)).ok
    assert given_up(engine) == before


def test_a_pinned_array_may_change_afterwards():
    class Product(nn.Module):
        def forward(self, x, matrix):
            return x @ matrix[:200]

    x, matrix = torch.randn(2, 200), nn.Parameter(torch.randn(300, 300))
    engine = rnnc.compile(Product(), (x, matrix), pin={"matrix": matrix}, check=False)
    before = pickle.dumps(engine)
    matrix.data.zero_()
    assert pickle.dumps(engine) == before


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_stream_of_a_large_model_gets_no_weight_back(monkeypatch, precision):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(300, 512)
            self.first, self.second, self.last = (nn.Linear(512, 512) for _ in range(3))

        def forward(self, ids):
            x = self.table(ids).tanh()
            return self.last((self.first(x) * self.second(x).sigmoid()).cumsum(1)) * 0.5

    monkeypatch.setattr("rnnc._backends.cpu.weights.MOST_CACHED_WEIGHTS", 0)
    engine = rnnc.compile(model := Layers(), (IDS,), threads=1, precision=precision, check=False)
    for store in stores_of(engine._stored.graph):
        store._restore = lambda: pytest.fail("a weight was restored")
    assert_close(streamed(engine, None), engine(IDS) if precision else model(IDS).detach())
