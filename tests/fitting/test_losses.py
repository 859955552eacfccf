"""Values and gradients of the losses, in native code, against PyTorch in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_close
from nn.support import Function, gradients, normal
from torch.nn import functional

from rnnc import InputError, UnsupportedError, nn

LENGTHS = np.array([5, 2, 0, 4])
LIVE = np.arange(5) < LENGTHS[:, None]


def with_gradient(loss, **options):
    def both(outputs, *targets):
        value = loss(outputs, *targets, **options)
        return value, gradients(value.sum(), [outputs])[0]

    return Function(both)


def check(got, theirs, outputs):
    x = torch.from_numpy(outputs).double().requires_grad_()
    value = theirs(x)
    value.sum().backward()
    assert_close(got[0], value.detach().numpy())
    # A sure class has the gradient p - 1, which keeps the rounding of p.
    assert_close(got[1], x.grad.numpy(), terms=x.grad.abs().max().item())


def with_junk(x, junk=np.nan):
    x = x.copy()
    x[~LIVE] = junk
    return x


def ids(*shape, classes):
    return np.random.default_rng(shape).integers(classes, size=shape)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "reduction": "sum"}, {"reduction": "none"}])
def test_cross_entropy_ignores_padding(options):
    logits, labels = 30 * normal(4, 5, 7), with_junk(ids(4, 5, classes=7), -100)
    theirs = partial(functional.cross_entropy, target=torch.from_numpy(labels), **options)
    got = with_gradient(nn.softmax_cross_entropy, **options)(with_junk(logits), labels)
    check(got, lambda x: theirs(x.transpose(1, 2)), logits)


@pytest.mark.parametrize("mask", [LENGTHS, LIVE], ids=["lengths", "booleans"])
def test_cross_entropy_takes_a_mask_and_another_padding_id(mask):
    logits, labels = normal(4, 5, 3), ids(4, 5, classes=3)
    got = with_gradient(nn.softmax_cross_entropy, ignore_index=0)(
        with_junk(logits), with_junk(labels, 99), mask
    )
    wanted = torch.from_numpy(labels[LIVE])
    check(got, lambda x: functional.cross_entropy(x[LIVE], wanted, ignore_index=0), logits)


def test_cross_entropy_takes_probabilities():
    logits, wanted = normal(4, 5, 6), torch.from_numpy(normal(4, 5, 6, seed=1)).softmax(-1)
    loss = with_gradient(nn.softmax_cross_entropy, label_smoothing=0.1)
    got = loss(with_junk(logits), with_junk(wanted.numpy()), LENGTHS)
    check(
        got, lambda x: functional.cross_entropy(x[LIVE], wanted[LIVE].double(), label_smoothing=0.1), logits
    )


@pytest.mark.parametrize("targets", [np.array([2, 0]), np.float32([[0, 0, 1], [1, 0, 0]])])
def test_a_class_may_be_ruled_out(targets):
    logits = np.float32([[1, -np.inf, 2], [0, -np.inf, 3]])
    got = with_gradient(nn.softmax_cross_entropy)(logits, targets)
    check(got, lambda x: functional.cross_entropy(x, torch.tensor([2, 0])), logits)


def test_padding_alone_costs_nothing():
    value, slope = with_gradient(nn.softmax_cross_entropy)(normal(3, 4), np.full(3, -100))
    assert value == 0
    assert not slope.any()


def test_binary_cross_entropy_is_right_at_zero_and_far_from_it():
    logits, wanted = 3 * normal(4, 5, 3), np.abs(np.sin(normal(4, 5, 3, seed=1)))
    logits[0, :2], wanted[0, 1] = [[0, 0, 0], [200, -200, 200]], [0, 1, 1]
    weight = np.float32([0.5, 2, 3])
    got = with_gradient(nn.binary_cross_entropy, positive_weight=weight)(
        with_junk(logits), with_junk(wanted), LENGTHS
    )
    theirs = partial(functional.binary_cross_entropy_with_logits, pos_weight=torch.from_numpy(weight))
    check(got, lambda x: theirs(x[LIVE], torch.from_numpy(wanted[LIVE]).double()), logits)


def test_a_single_score_takes_a_vector_of_labels():
    logits, labels = normal(6, 1), ids(6, classes=2)
    wanted = torch.from_numpy(labels).double()
    got = with_gradient(nn.binary_cross_entropy)(logits, labels)
    check(got, lambda x: functional.binary_cross_entropy_with_logits(x[:, 0], wanted), logits)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_mean_squared_error(reduction):
    outputs, wanted = normal(4, 5, 3), normal(4, 5, 3, seed=1)
    got = with_gradient(nn.mean_squared_error, reduction=reduction)(
        with_junk(outputs), with_junk(wanted), LIVE
    )
    kept = torch.from_numpy(wanted[LIVE]).double()
    check(got, lambda x: functional.mse_loss(x[LIVE], kept, reduction=reduction), outputs)


def their_ctc(labels, lengths, counts, **options):
    arrays = [torch.from_numpy(x) for x in (labels.clip(0), lengths, counts)]
    return lambda x: functional.ctc_loss(x.log_softmax(-1).transpose(0, 1), *arrays, **options)


@pytest.mark.parametrize("options", [{}, {"blank": 3, "reduction": "none"}])
def test_ctc_with_repeats_ragged_rows_and_impossible_alignments(options):
    loss = with_gradient(nn.ctc_loss, zero_infinity=True, **options)
    impossible = 0
    for seed, (batch, frames, longest) in enumerate(
        [(9, 7, 5), (1, 1, 1), (17, 12, 3), (3, 150, 40), (8, 2, 6)]
    ):
        random = np.random.default_rng(seed)
        logits, labels = 2 * normal(batch, frames, 4), random.integers(1, 3, (batch, longest))
        lengths, counts = random.integers(1, frames + 1, batch), random.integers(0, longest + 1, batch)
        junk_logits = np.where((np.arange(frames) < lengths[:, None])[..., None], logits, np.nan)
        junk_labels = np.where(np.arange(longest) < counts[:, None], labels, 77)
        got = loss(junk_logits, junk_labels, lengths, counts)
        check(got, their_ctc(labels, lengths, counts, zero_infinity=True, **options), logits)
        impossible += (counts > lengths).sum()
    assert impossible


def test_ctc_finds_label_lengths_from_the_padding():
    logits, labels = normal(3, 5, 6), np.array([[0, 0, 0], [4, -1, -1], [-1, -1, -1]])  # the first just fits
    value, slope = with_gradient(nn.ctc_loss, blank=-1, layout="TNC")(logits.swapaxes(0, 1), labels)
    check(
        (value, slope.swapaxes(0, 1)), their_ctc(labels, np.full(3, 5), np.array([3, 1, 0]), blank=5), logits
    )


def test_the_greedy_decoder_drops_repeats_and_blanks():
    best = np.array([[1, 1, 0, 1, 2, 2], [0, 0, 0, 0, 0, 0], [2, 0, 0, 2, 1, 1]])
    scores = np.eye(3)[best]
    assert nn.ctc_greedy_decode(scores) == [[1, 1, 2], [], [2, 2, 1]]
    scores[2, 4:] = np.nan
    found = nn.ctc_greedy_decode(scores.swapaxes(0, 1), [6, 2, 4], blank=-1, layout="TNC")
    assert found == [[1, 0, 1], [0], [0]]
    with pytest.raises(InputError, match="NaN"):
        nn.ctc_greedy_decode(scores)
    with pytest.raises(InputError, match="from 0 to 6"):
        nn.ctc_greedy_decode(scores, [7, 1, 1])


@pytest.mark.parametrize(
    ("loss", "shape", "targets", "message"),
    [
        (nn.softmax_cross_entropy, (2, 3), [[1, 3]], "label 3 is out of range; it must be from 0 to 2"),
        (nn.softmax_cross_entropy, (2, 3), [[-1, 2]], "label -1 is out of range"),
        (nn.softmax_cross_entropy, (2, 3), [[1.0, 2.0]], "pass integer ids"),
        (nn.softmax_cross_entropy, (2, 3), [[[1], [0]]], "one for each class"),
        (nn.softmax_cross_entropy, (2, 3), [[1, 2, 0]], "each position has one label"),
        (nn.softmax_cross_entropy, (2, 3), [[1, 2], [0.5, 1]], "pass booleans"),
        (nn.binary_cross_entropy, (2,), [[0, 2]], "target near 2 is out of range"),
        (nn.binary_cross_entropy, (2,), [[-0.5, 1]], "target near -1 is out of range"),
        (nn.mean_squared_error, (2, 2), [[0.5, 1]], "must be shaped as"),
        (nn.ctc_loss, (1, 3, 4), [[[1, 4]]], "label 4 is out of range"),
        (nn.ctc_loss, (1, 3, 4), [[[-1, 2]]], "label -1 is out of range"),
        (nn.ctc_loss, (1, 3, 4), [[[1, 0]]], "class 0 is the blank"),
        (nn.ctc_loss, (1, 3, 4), [[[1, 1, 2]]], "too few frames.*zero_infinity"),
        (nn.ctc_loss, (1, 3, 4), [[[1]], [4]], "length 4 is out of range"),
    ],
)
def test_bad_targets_are_refused(loss, shape, targets, message):
    with pytest.raises(InputError, match=f"{loss.__name__}: .*{message}"):
        Function(loss)(normal(*shape), *map(np.array, targets))


def test_other_mistakes_are_explained():
    with pytest.raises(UnsupportedError, match="cannot be called on arrays"):
        nn.mean_squared_error(normal(2), normal(2))
    with pytest.raises(InputError, match="one tensor, not a tuple"):
        Function(lambda x: nn.mean_squared_error((x, x), x))(normal(2))
    with pytest.raises(InputError, match="use binary_cross_entropy"):
        Function(lambda x, y: nn.softmax_cross_entropy(x[:, :1], y))(normal(2, 3), np.array([0, 1]))


def test_a_mean_over_a_million_positions_is_accurate():
    logits = 3 + normal(1_000_000, 2) / 10
    wide, labels = torch.from_numpy(logits).double(), ids(1_000_000, classes=2)
    for ours, theirs, targets in [
        (nn.mean_squared_error, functional.mse_loss, np.zeros(logits.shape)),
        (nn.binary_cross_entropy, functional.binary_cross_entropy_with_logits, np.ones(logits.shape)),
        (nn.softmax_cross_entropy, functional.cross_entropy, labels),
    ]:
        wanted = theirs(wide, torch.from_numpy(targets)).item()
        assert Function(ours)(logits, targets) == pytest.approx(wanted, rel=1e-6)


def test_binary_cross_entropy_keeps_its_tails():
    logits = np.array([20, 40, -30], np.float32)
    losses, slopes = with_gradient(nn.binary_cross_entropy, reduction="none")(logits, logits > 0)
    np.testing.assert_allclose(losses, np.exp(-abs(logits)), rtol=1e-5)
    np.testing.assert_allclose(slopes, -np.sign(logits) * np.exp(-abs(logits)), rtol=1e-5)
