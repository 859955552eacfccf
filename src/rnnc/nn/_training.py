"""Compiling a model, and running one batch through it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rnnc import _trace as t
from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.custom import advice_on
from rnnc._trace.builder import is_tracing
from rnnc.nn import _checks
from rnnc.nn._engines import engine_for, step_for
from rnnc.nn._module import Module
from rnnc.nn._names import package_of
from rnnc.nn._optimizers import Optimizer, scalar_loss
from rnnc.nn._programs import Method, mapped, program_of
from rnnc.nn._scope import layer_scope
from rnnc.nn._snapshot import STEPS
from rnnc.nn._state import setup_of
from rnnc.nn._steps import Step

_Kind = inspect.Parameter
_FRAMEWORKS = ("torch", "keras", "tf_keras", "tensorflow", "mxnet")


class Trainable(Module):
    """The part of a model that compiles and runs it: a direct call, a training step or a test step."""

    loss: Callable[..., t.Tensor] | None = None
    optimizer: Optimizer | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._method(), args, kwargs)

    def compile(
        self,
        inputs: Sequence[Any],
        loss: Callable[..., t.Tensor] | None = None,
        optimizer: Optimizer | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        """Makes the parameters for a list of arguments, of which it reads only the shapes and types.

        Args:
            inputs: Arguments for `forward`. A batch is such arguments, and then the loss's targets.
            loss: `loss(outputs, *targets)` gives one float. None keeps the model's present loss.
            optimizer: Such as `nn.Adam(1e-3)`. None keeps the present one.
            threads: For training steps. The default is every core.
        """
        if not isinstance(inputs, list | tuple):
            raise InputError(f"compile takes a list of arguments, as in [x], not a {type(inputs).__name__}")
        is_foreign = package_of(getattr(loss, "__module__", "")) in _FRAMEWORKS
        if loss is not None and (isinstance(loss, type) or not callable(loss) or is_foreign):
            raise InputError(
                f"loss= takes a function in rnnc.tensor, such as nn.softmax_cross_entropy, not {loss!r:.80}"
            )
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(f"optimizer= takes an optimizer, such as nn.Adam(1e-3), not {optimizer!r:.80}")
        threads, method = _checks.optional_count("threads", threads), self._method()
        has_own_step = hasattr(self, "train_step")
        has_forward = sum("forward" in vars(kind) for kind in type(self).__mro__) > 1  # besides Module's
        if loss is None and optimizer is None and threads is None and not has_own_step:
            engine_for(method, inputs, {})
        elif has_forward or not has_own_step:
            program_of(method, method.by_name(inputs, {}))
        vars(self).update({key: x for key, x in (("loss", loss), ("optimizer", optimizer)) if x is not None})
        setup = setup_of(self)
        setup.inputs, setup.threads = len(inputs), threads or setup.threads

    def train_one_batch(self, *batch: Any, outputs: bool = False, **named: Any) -> Any:
        """Runs forward, loss, backward and update in train mode, as one native call. Gives the loss.

        With `outputs` it gives `(loss, outputs)`. Arguments by name go to `forward`. If the model defines
        `train_step(self, *batch)`, that is compiled and run instead, and its result is given.

        Raises:
            InputError: An id, label or length is out of range, or the loss or its gradient is not finite.
                Nothing has then changed.
        """
        return _run_batch(self, batch, named, True, bool(outputs))

    def test_one_batch(self, *batch: Any, outputs: bool = False, **named: Any) -> Any:
        """As `train_one_batch`, but in eval mode, and it changes nothing."""
        return _run_batch(self, batch, named, False, bool(outputs))

    def _run(self, method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_tracing():
            return method.function(*args, **kwargs)
        if self.training or STEPS in vars(self):  # weights that keep changing are better not compiled in
            return step_for(method, args, kwargs, self.training)(*args, **kwargs)
        return engine_for(method, args, kwargs)(*args, **kwargs)


def _run_batch(
    model: Trainable, batch: Sequence[Any], named: dict[str, Any], training: bool, outputs: bool
) -> Any:
    if is_tracing():
        raise UnsupportedError(
            "a batch cannot be run inside a model; in `train_step`, call optimizer.minimize"
        )
    result = batch_step(model, batch, named, training, outputs)(*batch, **named)
    if has_own_step(model):
        return mapped(lambda x: x.item() if x.ndim == 0 else x, result)
    return (result[0].item(), result[1]) if outputs else result.item()


def has_own_step(model: Trainable) -> bool:
    return getattr(model, "train_step", None) is not None


def batch_step(
    model: Trainable, batch: Sequence[Any], named: Mapping[str, Any], training: bool, outputs: bool
) -> Step:
    """The compiled step that `train_one_batch` or `test_one_batch` runs for a batch like this one."""
    count, is_own = setup_of(model).inputs, has_own_step(model)
    if is_own and outputs:
        raise InputError("outputs=True is for the built-in step; make `train_step` return them instead")
    method = _own_step(model) if is_own else _built_in_step(model, count, len(batch), training, outputs)
    return step_for(method, batch, named, training, (count, outputs))


def _own_step(model: Any) -> Method:
    def train_step(*args: Any, **kwargs: Any) -> Any:
        result = model._traced(lambda: model.train_step(*args, **kwargs), (args, kwargs))
        if result is None:
            raise UnsupportedError(f"{type(model).__name__}.train_step returns None; return the loss")
        return result

    return Method.of(model, train_step, model.train_step)


def _built_in_step(model: Trainable, count: int | None, given: int, training: bool, outputs: bool) -> Method:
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
            with layer_scope(model):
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
