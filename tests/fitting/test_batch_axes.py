"""`fit` and `evaluate` cut and shuffle each array along its batch axis, and never along time."""

import numpy as np
import pytest
import torch
from fitting.models import state_of
from nn.support import normal

from rnnc import InputError, nn


class Tagger(nn.Model):
    def __init__(self, layout):
        self.gru, self.out = nn.GRU(4, layout=layout), nn.Linear(2)

    def forward(self, lengths, x, state):
        return self.out(self.gru(x, state, lengths=lengths)[0])


@pytest.mark.parametrize("rows", [7, 40])  # as many as the steps, so that the shapes do not tell
def test_a_time_major_model_trains_as_its_batch_major_twin(rows):
    lengths, state = np.random.default_rng(0).integers(1, 41, rows), normal(1, rows, 4)
    x, targets = normal(rows, 40, 3), normal(rows, 40, 2, seed=1)
    found = []
    for layout, order in [("NTC", (0, 1, 2)), ("TNC", (1, 0, 2))]:
        nn.seed(0)
        model, data = Tagger(layout), (lengths, x.transpose(order), state, targets.transpose(order))
        model.compile(data[:3], nn.mean_squared_error, nn.SGD(0.1), threads=1)
        history = model.fit(data, epochs=2, batch_size=3, validation=data, progress=False)
        assert history["validation_loss"][-1] == pytest.approx(model.test_one_batch(*data), rel=1e-5)
        found.append(history["loss"])
    assert found[0] == pytest.approx(found[1], rel=1e-5)


class Outputs(torch.nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def imported(module, example, **options):
    model = nn.Imported(module, (example,), **options)
    model.compile([example], nn.mean_squared_error, nn.SGD(0.1), threads=1)
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Outputs(4, 4), {}),
        (lambda: Outputs(4, 4), {"shapes": {"x": (20, "batch", 4)}}),
        (lambda: torch.nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0), {}),
    ],
    ids=["recurrent", "fixed length", "attention"],
)
def test_an_imported_time_major_model_keeps_its_sequences_whole(make, options):
    module, x = make(), normal(20, 5, 4)
    wanted = module(torch.from_numpy(x)).detach().numpy()
    model = imported(module, x, **options)
    assert model.evaluate((x, wanted), batch_size=2)["loss"] < 1e-10
    assert model.fit((x, wanted), batch_size=2, progress=False)["loss"][0] < 1e-10
    shifted = [(x[:, :4], wanted[:, :4] + 1), (x[:, 4:], wanted[:, 4:])]
    assert model.evaluate(shifted)["loss"] == pytest.approx(0.8, rel=1e-4)


@pytest.mark.parametrize("shape", [(20, 4), (20, 5, 4)], ids=["one sequence", "fixed batch"])
def test_data_with_no_axis_to_cut_is_refused(shape):
    module, x = Outputs(4, 4), normal(*shape)
    model = imported(module, x, shapes={"x": ("time", *shape[1:])})
    data, before = (x, module(torch.from_numpy(x)).detach().numpy()), state_of(model)
    with pytest.raises(InputError, match=r"first axis.*list of batches"):
        model.fit(data)
    assert state_of(model) == before
    assert model.evaluate([data])["loss"] < 1e-10


def test_a_step_of_ones_own_is_batched_alike():
    class Own(Tagger):
        def train_step(self, x, targets):
            return nn.mean_squared_error(self(None, x, None), targets)

    model, data = Own("TNC"), (normal(50, 6, 3), normal(50, 6, 2))
    assert model.evaluate(data, batch_size=4)["loss"] == pytest.approx(model.test_one_batch(*data), rel=1e-5)
