"""A resumed run equals an unbroken one, and a file that does not fit changes nothing."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from fitting.models import Classifier, compiled, examples, state_of
from torch.utils.data import DataLoader, TensorDataset

import rnnc
from rnnc import FormatError, InputError, nn
from rnnc.nn import _checkpoints

IDS, LABELS = DATA = examples()
BATCHES = [(IDS[start : start + 16], LABELS[start : start + 16]) for start in range(0, 50, 16)]
# Never regenerated: `compiled()` with out.bias frozen, stopped in the second of three epochs on DATA.
FIXTURE = Path(__file__).with_name("version-1.safetensors")


@pytest.fixture(scope="module")
def model():
    model = compiled()
    model.train_one_batch(*DATA)
    return model


@pytest.mark.parametrize(
    ("data", "options", "steps"),
    [(DATA, {"batch_size": 16}, 9), (DATA, {"batch_size": 16, "checkpoint_every": 1}, 6),
     (BATCHES, {"checkpoint_every": 2}, 11)],
)  # fmt: skip
def test_an_interrupted_fit_goes_on_bit_for_bit(data, options, steps, tmp_path):
    def run(model, limit=None, **saving):
        taken = []

        def counted(outputs, labels):
            if len(taken) == limit:
                raise KeyboardInterrupt
            taken.append(None)
            return outputs.mean()

        def decay(epoch, figures):
            model.optimizer.learning_rate *= 0.7

        return model.fit(data, epochs=4, metrics=[counted], on_epoch=decay, **options, **saving), len(taken)

    unbroken, path = compiled(), tmp_path / "run.safetensors"
    history, _ = run(unbroken, checkpoint=tmp_path / "other")
    with pytest.raises(KeyboardInterrupt):
        run(compiled(), steps, checkpoint=path, resume=True)
    resumed = compiled(seed=5)
    saved = steps - steps % options.get("checkpoint_every", 4)
    assert run(resumed, checkpoint=path, resume=True) == (history, 16 - saved)
    assert state_of(resumed) == state_of(unbroken)
    assert run(resumed, checkpoint=path, resume=True) == (history, 0)


def test_an_own_loop_keeps_its_notes_momentum_and_frozen_layers(tmp_path):
    first, second = (compiled(seed, nn.SGD(0.1, momentum=0.9)) for seed in (0, 1))
    first.train_one_batch(*DATA)
    first.embed.freeze()
    first.train_one_batch(*DATA)
    first.save_checkpoint(tmp_path / "run", {"step": np.int64(2), "best": float("inf")})
    assert second.load_checkpoint(tmp_path / "run") == {"step": 2, "best": float("inf")}
    assert first.fit(DATA, batch_size=16) == second.fit(DATA, batch_size=16)  # shuffled alike, too
    assert state_of(first) == state_of(second)


def test_the_weights_alone_load_into_a_model_that_is_not_compiled(model, tmp_path):
    model.save_checkpoint(tmp_path / "run")
    (fresh := Classifier()).load(tmp_path / "run")
    for name, item in model.parameters().items():
        np.testing.assert_array_equal(fresh.parameters()[name].numpy(), item.numpy())


def test_version_1_still_resumes(tmp_path):
    model, path = compiled(seed=3), shutil.copy(FIXTURE, tmp_path)
    history = model.fit(DATA, epochs=3, batch_size=16, checkpoint=path, resume=True)
    assert history == {"loss": pytest.approx([1.087174, 0.898266, 0.756963], rel=1e-4)}
    assert model.out.weight.numpy()[0] == pytest.approx(
        [0.409652, 0.46453, -0.25305, -0.390346, -0.507024], rel=1e-4
    )
    assert (model.optimizer.learning_rate, model.out.bias.trainable) == (0.03, False)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_version_1_checkpoint_of_a_pt2_model_goes_on_as_it_did():
    """Never regenerated. It holds constants by layer and number, and a buffer that was trained among them."""

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = torch.nn.GRU(3, 4, batch_first=True), torch.nn.Linear(4, 2)
            self.register_buffer("mean", torch.randn(3))

        def forward(self, x):
            return self.head(self.gru(x - self.mean)[0])

    x, path = np.ones((2, 5, 3), "f4"), FIXTURE.with_name("version-1-pt2.safetensors")
    source = torch.export.export(Tagger().eval(), (torch.from_numpy(x),))
    weights, model = nn.Imported(source), nn.Imported(source)
    weights.load(path)
    model.compile([x], loss=nn.mean_squared_error, optimizer=nn.Adam(0.5))
    model.load_checkpoint(path)
    for each in (weights, model):
        assert each(x)[0, 4] == pytest.approx([-0.37429276, -0.40851712], abs=1e-5)
    model.train_one_batch(x, x[..., :2])
    assert model(x)[0, 4] == pytest.approx([0.3329063, -0.11742374], abs=1e-5)


def test_a_new_file_is_laid_out_as_version_1_and_its_page_say(tmp_path):
    def layout(path):
        with safetensors.safe_open(path, "numpy") as file:
            envelope = json.loads(file.metadata()["rnnc_checkpoint"])
        tensors, record = safetensors.numpy.load_file(path), json.loads(envelope["record"])
        digest = hashlib.sha256(envelope["record"].encode())
        for name, x in sorted(tensors.items()):
            digest.update(f'["{name}", "{x.dtype}", {list(x.shape)}]'.encode() + x.tobytes())
        assert (envelope["version"], envelope["sha256"]) == (1, digest.hexdigest())
        return {name: (x.dtype, x.shape) for name, x in tensors.items()}, set(record), set(record["run"])

    model = compiled()
    model.out.bias.trainable = False
    model.fit(DATA, checkpoint=tmp_path / "run")
    assert layout(tmp_path / "run") == layout(FIXTURE)


def test_damage_anywhere_is_refused(model, tmp_path):
    model.save_checkpoint(path := tmp_path / "run", {"step": 1})
    data, before = path.read_bytes(), state_of(model)
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 7)]
    for damaged in [*flipped, *(data[:at] for at in range(0, len(data), 97)), data + b"\n", b"text"]:
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match="run"):
            model.load_checkpoint(path)
    assert state_of(model) == before


def test_other_files_are_named(model, tmp_path, monkeypatch):
    model.save(tmp_path / "weights")
    rnnc.compile(model, (IDS,)).save(tmp_path / "engine")
    with monkeypatch.context() as patch:
        patch.setattr(_checkpoints, "VERSION", 2)
        model.save_checkpoint(tmp_path / "newer")
    np.savez(tmp_path / "arrays.npz", x=IDS)
    cases = {"weights": "model.load", "engine": "rnnc.load", "newer": "upgrade", "absent": "no such file"}
    before = state_of(model)
    for name, message in {**cases, "arrays.npz": "no checkpoint"}.items():
        with pytest.raises(FormatError, match=message):
            model.load_checkpoint(tmp_path / name)
        if name != "absent":  # from which a run begins
            with pytest.raises(FormatError, match=message):
                model.fit(DATA, checkpoint=tmp_path / name, resume=True)
    assert state_of(model) == before


@pytest.mark.parametrize(
    "other",
    [{"hidden": 6}, {"optimizer": nn.SGD(0.1)}, {"optimizer": nn.AdamW()}],
    ids=["size", "SGD", "AdamW"],
)
def test_another_model_is_refused_whole(model, other, tmp_path):
    model.save_checkpoint(tmp_path / "run")
    stranger = compiled(1, **other)
    stranger.out.freeze()
    before = state_of(stranger)
    with pytest.raises(InputError, match="does not fit this model"):
        stranger.load_checkpoint(tmp_path / "run")
    assert state_of(stranger) == before
    assert not stranger.out.weight.trainable


def test_a_refusal_after_the_weights_are_read_takes_them_back(tmp_path):
    saved, stranger = compiled(0, nn.SGD(0.1, momentum=0.5)), compiled(1, nn.SGD(0.2))
    saved.train_one_batch(*DATA)
    saved.save_checkpoint(tmp_path / "run")
    before = state_of(stranger.freeze())
    with pytest.raises(InputError, match="velocity"):
        stranger.load_checkpoint(tmp_path / "run")
    assert state_of(stranger) == before
    assert not stranger.out.weight.trainable


def test_resuming_on_other_batches_is_refused(model, tmp_path):
    model.fit(DATA, checkpoint=tmp_path / "run")
    with pytest.raises(InputError, match=r"'batch_size': 32.*'batch_size': 8"):
        model.fit(DATA, epochs=2, batch_size=8, checkpoint=tmp_path / "run", resume=True)


def loader(labels=LABELS):
    return DataLoader(TensorDataset(torch.from_numpy(IDS), torch.from_numpy(labels)), 16, shuffle=True)


def batched(labels):
    return [(IDS[start : start + 16], labels[start : start + 16]) for start in range(0, 50, 16)]


OTHER_LABELS = np.append(LABELS[:-1], (LABELS[-1] + 1) % 3)


@pytest.mark.parametrize("form", [lambda labels: (IDS, labels), batched, loader])
def test_resuming_on_other_data_is_refused(form, tmp_path):
    model, path = compiled(), tmp_path / "run"
    model.fit(form(LABELS), checkpoint=path)
    saved, stranger = path.read_bytes(), compiled(1)
    before = state_of(stranger)
    for epochs in (1, 2):
        with pytest.raises(InputError, match="other data"):
            stranger.fit(form(OTHER_LABELS), epochs=epochs, checkpoint=path, resume=True)
    assert (path.read_bytes(), state_of(stranger)) == (saved, before)
    assert len(model.fit(form(LABELS), epochs=2, checkpoint=path, resume=True)["loss"]) == 2
    model.load_checkpoint(path)
    assert model.fit(form(OTHER_LABELS), checkpoint=tmp_path / "next")


def test_a_generator_must_give_the_batches_that_are_done_again(tmp_path):
    def interrupted():
        yield from BATCHES[:2]
        raise KeyboardInterrupt

    options, unbroken = {"checkpoint": tmp_path / "run", "checkpoint_every": 1, "resume": True}, compiled()
    with pytest.raises(KeyboardInterrupt):
        compiled().fit(interrupted(), **options)
    with pytest.raises(InputError, match="other data"):
        compiled().fit(iter(BATCHES[1:]), **options)
    assert compiled(4).fit(iter(BATCHES), **options) == unbroken.fit(BATCHES)


def test_data_that_is_new_in_every_epoch_resumes(model, tmp_path):
    class Augmented:
        random = np.random.default_rng(0)

        def __iter__(self):
            yield self.random.permuted(IDS, axis=1), LABELS

    for epochs in (1, 2, 3):
        assert (
            len(model.fit(Augmented(), epochs=epochs, checkpoint=tmp_path / "run", resume=True)["loss"])
            == epochs
        )


def test_an_earlier_run_is_never_replaced(model, tmp_path):
    (path := tmp_path / "run").touch()
    model.fit(DATA, checkpoint=path)
    saved, before = path.read_bytes(), state_of(model)
    with pytest.raises(InputError, match=r"exists already.*resume=True"):
        model.fit(DATA, checkpoint=path)
    assert (path.read_bytes(), state_of(model)) == (saved, before)
    rival = tmp_path / "rival"
    with pytest.raises(InputError, match="exists already"):
        model.fit(DATA, checkpoint=rival, resume=True, on_epoch=lambda *_: shutil.copy(path, rival))
    assert rival.read_bytes() == saved


def test_a_failed_write_leaves_the_old_file(model, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    model.save_checkpoint(path := tmp_path / "run", "old")
    with pytest.raises(InputError, match="notes cannot be saved"):
        model.save_checkpoint(path, object())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FormatError, match="No space"):
        model.save_checkpoint(path, "new")
    assert model.load_checkpoint(path) == "old"
    assert list(tmp_path.iterdir()) == [path]
    assert "parameters/out.bias" in safetensors.numpy.load_file(path)
