"""Optimizers. Their arithmetic is PyTorch's, and becomes part of the compiled step."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any, ClassVar

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._autodiff import Cotangent, Rows
from rnnc._errors import InputError, UnsupportedError
from rnnc._ir.types import Array
from rnnc._trace import Tensor
from rnnc._trace.tensor import emit
from rnnc.nn import _checks
from rnnc.nn._names import is_built_in
from rnnc.nn._parameter import Parameter, held_ids
from rnnc.nn._scope import Layer, members
from rnnc.nn._variables import StepTrace, Variable, current_step

_LARGEST = float(np.finfo(np.float32).max)
_RATE = ("learning_rate", "lr")


def _betas(name: str, given: Any) -> tuple[float, ...]:
    pair = given if isinstance(given, tuple | list) else ()
    betas = tuple(_checks.number(f"each of {name}", beta, 0, 1) for beta in pair)
    if len(betas) != 2 or 1 in betas:
        raise InputError(f"{name} must be two numbers below 1, not {given!r:.80}")
    return betas


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "weight_decay": partial(_checks.number, low=0, high=_LARGEST),
    "clip_norm": _checks.limit,
    "momentum": partial(_checks.number, low=0, high=1),
    "nesterov": _checks.flag,
    "betas": _betas,
    "eps": partial(_checks.number, low=1e-37, high=_LARGEST),
}


class _Gradient:
    """The gradient of one parameter. That of an embedding stays sparse, and is never stored whole."""

    def __init__(self, total: Cotangent) -> None:
        self.rows: Rows | None = None
        if total.without_rows() is not None:
            self.whole = distinct = total.dense()
        else:
            positions = t.concatenate([part.positions for part in total.rows])
            self.rows = Rows(positions, t.concatenate([part.values for part in total.rows]))
            # Equal positions add up in one slot. The rows that were not looked up share a last slot of zeros.
            count = positions.shape[0]
            slots = emit(ops.Scatter("set"), t.full(total.shape[:1], count), positions, t.arange(count))
            merged = Cotangent((count + 1, *total.shape[1:]))
            merged.add(Rows(emit(ops.Take(0), slots, positions), self.rows.values))
            distinct = merged.dense()
            self.whole = emit(ops.Take(0), distinct, slots)
        self.square = t.sum(distinct * distinct)

    def scale(self, factor: Tensor) -> None:
        self.whole = self.whole * factor
        self.rows = self.rows and Rows(self.rows.positions, self.rows.values * factor)


class Slots:
    """The optimizer's state for each parameter. It is not a dict, so that `members` does not walk it."""

    def __init__(self) -> None:
        self.held: dict[Parameter, dict[str, Variable]] = {}


class Optimizer(Layer):
    """A subclass gives the first state of a parameter, and its update."""

    _settings: ClassVar[tuple[str, ...]] = ("weight_decay", "clip_norm")

    def __init__(self, learning_rate: float, weight_decay: float, clip_norm: float | None) -> None:
        self._rate = Variable(None)
        self._slots = Slots()
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.clip_norm = clip_norm

    def __setattr__(self, name: str, value: Any) -> None:
        """Settings are checked whenever they are set, and a misspelt one is refused."""
        if name in self._settings:
            value = _CHECKS[name](name, value)
        elif name not in _RATE and not name.startswith("_") and is_built_in(self):
            known = [*_RATE, *self._settings]
            raise InputError(f"{type(self).__name__} has no setting {name!r}; it has {known}")
        super().__setattr__(name, value)

    @property
    def learning_rate(self) -> float:
        """It may be set at any time, and nothing is compiled again."""
        _require_no_step()
        return float(str(self._rate._values()))  # the shortest decimal, so that 0.001 reads as it was given

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        _require_no_step()
        self._rate._store(np.array(_checks.number("learning_rate", value, 0, _LARGEST), np.float32))

    lr = learning_rate  # PyTorch's name

    def minimize(self, loss: Tensor, parameters: Any = None) -> None:
        """In a model's `train_step`: updates the trainable parameters that `loss` depends on.

        `parameters` narrows them to those of a layer, or of a list or dict of layers and parameters.
        What follows in the step sees the new weights. In `test_one_batch` it does nothing.
        """
        step = current_step.get()
        if step is None:
            raise UnsupportedError("minimize is for a model's `train_step`; run that with train_one_batch")
        step.require_top_level("an optimizer cannot be called", "call it after that")
        if id(self) not in (held_ids.get() or ()):
            raise UnsupportedError("the model does not hold this optimizer; keep it in an attribute")
        loss = scalar_loss(loss)
        if not step.training:
            return
        gradients = _gradients(step, loss, parameters)
        norm = t.sqrt(reduce(add, (gradient.square for gradient in gradients.values())))
        step.must_be_finite += loss, norm
        for parameter, gradient in gradients.items():
            if self.clip_norm is not None:
                gradient.scale(t.minimum(self.clip_norm / (norm + 1e-6), 1))
            slots = self._slots_of(parameter)
            state = {name: step.read(variable) for name, variable in slots.items()}
            step.write(parameter, self._updated(step.read(parameter), gradient, step.read(self._rate), state))
            for name, variable in slots.items():
                step.write(variable, state[name])

    def _slots_of(self, parameter: Parameter) -> dict[str, Variable]:
        held = self._slots.held.setdefault(parameter, {})
        return {name: held.setdefault(name, Variable(x)) for name, x in self._first_state(parameter).items()}

    def _first_state(self, parameter: Parameter) -> dict[str, Array]:
        raise NotImplementedError

    def _updated(self, weight: Tensor, gradient: _Gradient, rate: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Gives the next weight, and leaves the next state in `state`."""
        raise NotImplementedError

    def _with_decay(self, gradient: _Gradient, weight: Tensor) -> Tensor:
        return gradient.whole + self.weight_decay * weight if self.weight_decay else gradient.whole


class SGD(Optimizer):
    """Stochastic gradient descent. `clip_norm` bounds the norm of all the gradients taken together."""

    _settings = (*Optimizer._settings, "momentum", "nesterov")

    def __init__(
        self,
        learning_rate: float,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(learning_rate, weight_decay, clip_norm)
        self.momentum = momentum
        if nesterov and not momentum:
            raise InputError("nesterov=True needs a momentum above 0")
        self.nesterov = nesterov

    def _first_state(self, parameter: Parameter) -> dict[str, Array]:
        return {"velocity": np.zeros(parameter.shape, np.float32)} if self.momentum else {}

    def _updated(self, weight: Tensor, gradient: _Gradient, rate: Tensor, state: dict[str, Tensor]) -> Tensor:
        if gradient.rows is not None and not (self.momentum or self.weight_decay):
            return emit(ops.Scatter("add"), weight, gradient.rows.positions, -rate * gradient.rows.values)
        change = self._with_decay(gradient, weight)
        if self.momentum:
            velocity = state["velocity"] = self.momentum * state["velocity"] + change
            change = change + self.momentum * velocity if self.nesterov else velocity
        return weight - rate * change


class Adam(Optimizer):
    """Adam. Its `weight_decay` is added to the gradient; `clip_norm` is as in `SGD`."""

    _settings = (*Optimizer._settings, "betas", "eps")

    def __init__(
        self,
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(learning_rate, weight_decay, clip_norm)
        self.betas = betas
        self.eps = eps

    def _first_state(self, parameter: Parameter) -> dict[str, Array]:
        moments = {name: np.zeros(parameter.shape, np.float32) for name in ("mean", "square")}
        return {**moments, "steps": np.zeros((), np.int64)}

    def _updated(self, weight: Tensor, gradient: _Gradient, rate: Tensor, state: dict[str, Tensor]) -> Tensor:
        return weight - self._change(self._with_decay(gradient, weight), rate, state)

    def _change(self, gradient: Tensor, rate: Tensor, state: dict[str, Tensor]) -> Tensor:
        first, second = self.betas
        steps = state["steps"] = state["steps"] + 1
        mean = state["mean"] = first * state["mean"] + (1 - first) * gradient
        square = state["square"] = second * state["square"] + (1 - second) * gradient * gradient
        mean_share, square_share = (-t.expm1(steps * (math.log(b) if b else -math.inf)) for b in self.betas)
        return rate / mean_share * mean / (t.sqrt(square) * (1 / t.sqrt(square_share)) + self.eps)


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the weights directly."""

    def __init__(
        self,
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(learning_rate, betas=betas, eps=eps, weight_decay=weight_decay, clip_norm=clip_norm)

    def _updated(self, weight: Tensor, gradient: _Gradient, rate: Tensor, state: dict[str, Tensor]) -> Tensor:
        return weight * (1 - rate * self.weight_decay) - self._change(gradient.whole, rate, state)


def _require_no_step() -> None:
    if current_step.get() is not None:
        raise UnsupportedError(
            "a step's Python runs only while it is compiled, so it cannot make an optimizer, or read or set "
            "a learning rate; do that in __init__ or between batches"
        )


def scalar_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.dtype.is_float or loss.ndim:
        found = loss.type if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise InputError(f"a loss must be one float, not {found}; take its .mean() or .sum()")
    return loss


def _gradients(step: StepTrace, loss: Tensor, chosen: Any) -> dict[Parameter, _Gradient]:
    weights = {item: versions for item, versions in step.versions.items() if isinstance(item, Parameter)}
    allowed = {id(item) for _, item in members(list(weights) if chosen is None else _listed(chosen))}
    # A loss may have been computed before an earlier update, so it may depend on any version.
    every = [(item, x) for item, versions in weights.items() for x in versions]
    wanted = [(item, x) for item, x in every if id(item) in allowed and item.trainable]
    finite = [x for _, x in every]
    totals: dict[Parameter, Cotangent] = {}
    for (item, x), found in zip(wanted, step.differentiator.gradients(loss, [x for _, x in wanted], finite)):
        if found is not None:
            totals.setdefault(item, Cotangent(x.shape)).add(found)
    if not totals:
        raise InputError(
            "the loss depends on none of the parameters that may be trained; "
            "unfreeze some, and see that no argmax, comparison or stop_gradient stands in between"
        )
    return {item: _Gradient(total) for item, total in totals.items()}


def _listed(chosen: Any) -> list[Any]:
    items = [chosen] if isinstance(chosen, Layer | Parameter | str) else chosen
    items = list(items.values() if hasattr(items, "values") else items)
    if strange := [item for item in items if not isinstance(item, Layer | Parameter)]:
        raise InputError(f"parameters= takes layers and parameters, not {strange[0]!r:.80}")
    return items
