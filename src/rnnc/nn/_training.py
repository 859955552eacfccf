"""What a model's `compile`, `train_one_batch` and `test_one_batch` run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from rnnc import _trace as t
from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.custom import advice_on
from rnnc._runtime.nesting import nester
from rnnc._trace.builder import is_tracing
from rnnc.nn import _checks, _engines
from rnnc.nn._optimizers import Optimizer, scalar_loss
from rnnc.nn._programs import Method, program_of
from rnnc.nn._scope import inside
from rnnc.nn._snapshot import STEPS
from rnnc.nn._state import setup_of
from rnnc.nn._steps import Step
from rnnc.tensor._trees import flatten

if TYPE_CHECKING:
    from rnnc.nn._model import Model

_Kind = inspect.Parameter
_FRAMEWORKS = ("torch", "keras", "tf_keras", "tensorflow", "mxnet")


def prepare(model: Model, inputs: Sequence[Any], loss: Any, optimizer: Any, threads: int | None) -> None:
    is_foreign = str(getattr(loss, "__module__", "")).partition(".")[0] in _FRAMEWORKS
    if loss is not None and (isinstance(loss, type) or not callable(loss) or is_foreign):
        raise InputError(
            f"loss= takes a function in rnnc.tensor, such as nn.softmax_cross_entropy, not {loss!r:.80}"
        )
    if not isinstance(optimizer, Optimizer | None):
        raise InputError(f"optimizer= takes an optimizer, such as nn.Adam(1e-3), not {optimizer!r:.80}")
    threads = None if threads is None else _checks.count("threads", threads)
    has_own_step = hasattr(model, "train_step")
    has_forward = sum("forward" in vars(kind) for kind in type(model).__mro__) > 1  # besides Model's
    if loss is None and optimizer is None and threads is None and not has_own_step:
        _engines.engine_for(model._method(), inputs, {})
    elif has_forward or not has_own_step:
        program_of(model._method(), model._method().by_name(inputs, {}), {}, {})
    vars(model).update({name: x for name, x in (("loss", loss), ("optimizer", optimizer)) if x is not None})
    setup = setup_of(model)
    setup.inputs, setup.threads = len(inputs), threads or setup.threads


def run_step(
    method: Method, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool, kind: Any = None
) -> Any:
    """Calls `method` with the weights as inputs. `kind` tells apart methods of one name."""
    return _step_for(method, args, kwargs, training, kind)(*args, **kwargs)


def evaluation_step(model: Model, batch: Sequence[Any]) -> Step:
    """The step of `test_one_batch`, with the outputs where it can give them."""
    count, outputs = setup_of(model).inputs, not hasattr(model, "train_step")
    method = _built_in_step(model, count, len(batch), False, True) if outputs else _own_step(model)
    return _step_for(method, batch, {}, False, (count, outputs))


def _step_for(
    method: Method, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool, kind: Any
) -> Step:
    setup = setup_of(method.model)

    def build() -> Step:
        return Step(method, method.by_name(args, kwargs), training, setup.random, setup.threads)

    return cast(
        Step, _engines.compiled_for(method, args, kwargs, build, STEPS, (training, kind, setup.threads))
    )


def run_batch(
    model: Model, batch: Sequence[Any], named: Mapping[str, Any], training: bool, outputs: bool
) -> Any:
    if is_tracing():
        raise UnsupportedError(
            "a batch cannot be run inside a model; in `train_step`, call optimizer.minimize"
        )
    own, count = getattr(model, "train_step", None), setup_of(model).inputs
    if own is not None and outputs:
        raise InputError(
            "outputs=True is for the built-in step; return the outputs from `train_step` instead"
        )
    method = (
        _own_step(model) if own is not None else _built_in_step(model, count, len(batch), training, outputs)
    )
    result = run_step(method, batch, named, training, (count, outputs))
    if own is None:
        return (result[0].item(), result[1]) if outputs else result.item()
    leaves: list[Any] = []
    return nester(flatten(result, leaves))([x.item() if x.ndim == 0 else x for x in leaves])


def _own_step(model: Any) -> Method:
    def train_step(*args: Any, **kwargs: Any) -> Any:
        result = model._traced(lambda: model.train_step(*args, **kwargs), (args, kwargs))
        if result is None:
            raise UnsupportedError(f"{type(model).__name__}.train_step returns None; return the loss")
        return result

    return Method.of(model, train_step, model.train_step)


def _built_in_step(model: Model, count: int | None, given: int, training: bool, outputs: bool) -> Method:
    loss, optimizer = model.loss, model.optimizer
    if count is None or loss is None or (training and optimizer is None):
        raise InputError("call model.compile(inputs, loss=..., optimizer=...) first, or define `train_step`")
    if given < count:
        raise InputError(
            f"a batch is the model's {count} inputs and then the loss's targets, but {given} came"
        )
    forward = model._method()

    def step(*batch: Any, **named: Any) -> Any:
        result = forward.function(*batch[:count], **named)
        with t.layer("loss"):
            value = scalar_loss(_called(loss, result, batch[count:]))
        if training and optimizer is not None:
            with inside(model):
                optimizer.minimize(value)
        return (value, result) if outputs else value

    return Method(model, step, lambda: _batch_parameters(forward, count, given - count))


def _batch_parameters(forward: Method, inputs: int, targets: int) -> list[inspect.Parameter]:
    """The first `inputs` of `forward`, then the targets. Its other parameters can only be given by name."""
    names, own = forward.positions(inputs)[:inputs], forward.parameters()
    rest = [
        item if item.kind == _Kind.VAR_KEYWORD else item.replace(kind=_Kind.KEYWORD_ONLY)
        for item in own
        if item.name not in names and item.kind != _Kind.VAR_POSITIONAL
    ]
    for index in range(targets):
        name = f"target_{index}" if targets > 1 else "target"
        names.append(f"loss_{name}" if any(item.name == name for item in own) else name)
    return [*(_Kind(name, _Kind.POSITIONAL_OR_KEYWORD) for name in names), *rest]


def _called(loss: Callable[..., Any], outputs: Any, targets: Sequence[Any]) -> Any:
    try:
        inspect.signature(loss.forward if hasattr(loss, "forward") else loss).bind(outputs, *targets)
    except TypeError as error:
        raise InputError(
            f"the loss cannot take the model's outputs and {len(targets)} targets ({error}); "
            "a batch is the inputs that compile was given, and then the targets"
        ) from None
    try:
        return loss(outputs, *targets)
    except TypeError as error:
        if (advice := advice_on(error)) is None:
            raise
        raise UnsupportedError(f"the loss: {advice}") from error
