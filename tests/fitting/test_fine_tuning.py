"""Imported models train as they do in their own framework."""

import copy
import io
import pickle

import frameworks
import numpy as np
import onnx
import pytest
import torch
from helpers import assert_close
from nn.support import normal, randomised
from torch.nn import functional
from torch.nn.utils import rnn

import rnnc
from rnnc import InputError, nn


class Tied(torch.nn.Module):
    """A tied embedding, a packed LSTM, and two norms whose weights are equal but not tied."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(23, 6)
        self.before, self.after = torch.nn.LayerNorm(6), torch.nn.LayerNorm(6)
        self.lstm = torch.nn.LSTM(6, 3, batch_first=True, bidirectional=True)
        self.out = torch.nn.Linear(6, 23)
        self.out.weight = self.embed.weight
        self.out.bias.requires_grad_(False)

    def forward(self, ids, lengths):
        packed = rnn.pack_padded_sequence(self.before(self.embed(ids)), lengths, True, enforce_sorted=False)
        return self.out(self.after(rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0]))


class Looped(torch.nn.Module):
    """A convolution, running statistics, and a cell of its own in a Python loop."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv1d(3, 4, 3, padding=1), torch.nn.BatchNorm1d(4)
        self.given, self.held = torch.nn.Linear(4, 5), torch.nn.Linear(5, 5, bias=False)
        self.start = torch.nn.Parameter(torch.zeros(5))

    def forward(self, x):
        x = self.norm(self.conv(x.transpose(1, 2)))
        h = self.start.expand(x.shape[0], 5)
        for time in range(x.shape[2]):
            h = torch.tanh(self.given(x[:, :, time]) + self.held(h))
        return h @ self.held.weight


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.gru, self.norm = torch.nn.GRU(3, 4, batch_first=True), torch.nn.LayerNorm(4)
        self.out = torch.nn.Linear(4, 1)

    def forward(self, x):
        return self.out(self.norm(self.gru(x)[0][:, -1]))


class Tuned(nn.Model):
    def __init__(self):
        self.body = nn.Imported(torch.nn.GRU(3, 4, batch_first=True), (torch.zeros(1, 2, 3),))
        self.head = nn.Linear(2)

    def forward(self, x):
        return self.head(self.body(x[:, 1:])[0][:, -1] + self.body(x)[1][0])


def text(batch, time):
    random = np.random.default_rng([batch, time])
    lengths = random.integers(1, time, batch)
    labels = np.where(np.arange(time) < lengths[:, None], random.integers(23, size=(batch, time)), -100)
    return random.integers(23, size=(batch, time)), lengths, labels[:, : lengths.max()]


def regression(width):
    return [(normal(b, t, 3), normal(b, width, seed=1)) for b, t in [(4, 7), (1, 2), (6, 9), (3, 1)]]


def follow(ours, theirs, batches, loss, their_loss):
    """Both take the same steps of SGD, with the same losses."""
    ours.compile(list(batches[0][:-1]), loss=loss, optimizer=nn.SGD(0.1))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for batch in batches:
        *inputs, targets = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        (wanted := their_loss(theirs(*inputs), targets)).backward()
        optimizer.step()
        assert ours.train_one_batch(*batch) == pytest.approx(wanted.item(), rel=1e-4)


def assert_same_weights(ours, theirs):
    wanted = dict(theirs.named_parameters(remove_duplicate=False))
    assert set(ours.parameters()) == set(wanted)
    for name, parameter in ours.parameters().items():
        assert_close(parameter.numpy(), wanted[name].detach().numpy(), 1e-4)


def test_ties_names_and_frozen_weights_carry_over():
    theirs, batches = Tied().eval(), [text(4, 7), text(1, 3), text(9, 5)]
    example = tuple(map(torch.from_numpy, batches[0][:2]))
    ours = nn.Imported(theirs, example)
    assert ours.parameters()["out.weight"] is ours.parameters()["embed.weight"]
    their_loss = lambda y, labels: functional.cross_entropy(y.transpose(1, 2), labels)  # noqa: E731
    follow(ours, theirs, batches, nn.softmax_cross_entropy, their_loss)
    assert_same_weights(ours, theirs)
    engine = rnnc.compile(ours)
    assert engine.inputs == rnnc.compile(theirs, example).inputs
    assert_close(engine(*batches[0][:2]), theirs(*example).detach().numpy(), 1e-4)


def test_weights_inside_a_loop_train_and_statistics_do_not():
    theirs = randomised(Looped()).requires_grad_()
    ours = nn.Imported(theirs, (torch.zeros(2, 5, 3),), always_eval=True)
    follow(ours, theirs, regression(5), nn.mean_squared_error, functional.mse_loss)
    assert_same_weights(ours, theirs)


@pytest.mark.filterwarnings("ignore")  # the exporter's
def test_an_onnx_model_trains():
    theirs, file = Plain().eval(), io.BytesIO()
    options = {"input_names": ["in:0"], "dynamic_axes": {"in:0": {0: "batch", 1: "time"}}, "dynamo": False}
    torch.onnx.export(theirs, (torch.zeros(1, 5, 3),), file, **options)
    ours = nn.Imported(onnx.load_from_string(file.getvalue()))
    follow(ours, theirs, regression(1), nn.mean_squared_error, functional.mse_loss)
    x = normal(2, 6, 3)
    (y,) = rnnc.compile(ours).run({"in:0": x}).values()
    assert_close(y, theirs(torch.from_numpy(x)).detach().numpy(), 1e-4)


def test_an_engine_file_trains_with_its_ties(tmp_path):
    theirs = randomised(Looped())
    theirs.conv, theirs.norm = torch.nn.Conv1d(3, 4, 3, padding=1), torch.nn.Identity()
    engine = rnnc.compile(theirs, (torch.zeros(2, 5, 3),))
    engine.save(tmp_path / "model.rnnc")
    before = engine(x := normal(2, 3, 3))
    for source in (engine, rnnc.load(tmp_path / "model.rnnc")):
        ours = nn.Imported(source)
        assert len(ours.parameters()) == len(list(theirs.parameters()))
        trained = copy.deepcopy(theirs).requires_grad_()
        follow(ours, trained, regression(5), nn.mean_squared_error, functional.mse_loss)
        np.testing.assert_array_equal(source(x), before)


def test_a_keras_model_trains():
    keras = frameworks.require("keras")
    keras.utils.set_random_seed(0)
    layers = [keras.layers.LSTM(4, name="lstm"), keras.layers.Dense(2, name="out", trainable=False)]
    theirs = keras.Sequential([keras.Input((None, 3)), *layers])
    ours = nn.Imported(theirs)
    theirs.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    ours.compile([normal(2, 3, 3)], loss=nn.mean_squared_error, optimizer=nn.SGD(0.1))
    for batch in regression(2)[:2]:
        ours.train_one_batch(*batch)
        theirs.train_on_batch(*batch)
    names = ["lstm/kernel", "lstm/recurrent_kernel", "lstm/bias", "out/kernel", "out/bias"]
    for name, wanted in zip(names, theirs.get_weights(), strict=True):
        assert_close(ours.parameters()[name].numpy(), wanted, 1e-4)


def test_it_is_a_layer_under_a_new_head():
    model, batch = Tuned(), regression(2)[0]
    model.body.freeze()
    model.compile([batch[0]], loss=nn.mean_squared_error, optimizer=nn.Adam(0.05))
    before = {name: item.numpy().copy() for name, item in model.parameters().items()}
    model.train_one_batch(*batch)
    changed = [name for name, item in model.parameters().items() if (item.numpy() != before[name]).any()]
    assert changed == ["head.weight", "head.bias"]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin(batch[0]), model(batch[0]))


class Timed(torch.nn.Module):
    """Takes Unix timestamps, whose gaps float32 would lose."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gru = torch.nn.GRU(3, 2, batch_first=True)
        self.rate = torch.nn.Parameter(torch.tensor(0.1, dtype=torch.float64), requires_grad=False)

    def forward(self, x, times):
        gaps = ((times - times[:, :1]) * self.rate).float()
        return (self.gru(x)[0] * gaps[..., None])[:, -1].double()


def timed(batch, time):
    return normal(batch, time, 3), 1.7e9 + np.random.default_rng(time).uniform(0, 3, (batch, time)).cumsum(1)


def test_float64_data_keeps_its_digits_beside_float32_weights():
    theirs = Timed()
    batches = [(*timed(b, t), normal(b, 2).astype(np.float64)) for b, t in [(4, 7), (2, 9)]]
    ours = nn.Imported(theirs, tuple(map(torch.from_numpy, timed(2, 3))))
    follow(ours, theirs, batches, nn.mean_squared_error, functional.mse_loss)
    x, times = timed(3, 5)
    wanted = theirs(torch.from_numpy(x), torch.from_numpy(times)).detach().numpy()

    class Outer(nn.Model):
        def __init__(self):
            self.body, self.lstm = ours, nn.LSTM(2)

        def forward(self, x, times):
            return self.body(x, times) + 0 * self.lstm(x)[0][:, -1]

    for model in (ours, rnnc.compile(ours), Outer()):
        assert_close(model(x, times), wanted, 1e-4)


def test_float64_weights_are_refused():
    theirs, x = Plain().double(), torch.zeros(1, 2, 3, dtype=torch.float64)
    for source in [(theirs, (x,)), (rnnc.compile(theirs, (x,)),)]:
        with pytest.raises(rnnc.UnsupportedError, match=r"float64.*model\.float\(\)"):
            nn.Imported(*source)
    assert nn.Imported(theirs.float(), (x.numpy(),))(x.numpy()).dtype == np.float32


def test_mistakes_are_explained():
    ours = nn.Imported(Plain().eval(), (torch.zeros(1, 2, 3),))
    with pytest.raises(InputError, match=r"input 'x'.*3"):
        ours(normal(2, 5, 4))
    with pytest.raises(InputError, match="input 'x' is int64"):
        ours(np.zeros((2, 5, 3), int))
    with pytest.raises(InputError, match="already"):
        nn.Imported(ours)
    with pytest.raises(InputError, match="takes no pin="):
        nn.Imported(rnnc.compile(ours), pin={"x": 1})
