"""The base of every model, layer and cell."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import safetensors.numpy
from safetensors import SafetensorError

from rnnc import _trace as t
from rnnc._archive.atomic import as_path, replacing
from rnnc._errors import FormatError, InputError, UnsupportedError
from rnnc._importers.options import Options
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._trace.builder import current_source, is_tracing
from rnnc._trace.tensor import copied
from rnnc.nn import _checkpoints, _engines, _fit, _modes, _training
from rnnc.nn._names import is_built_in
from rnnc.nn._optimizers import Optimizer
from rnnc.nn._parameter import Parameter, Statistic
from rnnc.nn._programs import Method, program_for_options
from rnnc.nn._scope import Layer, inside, members
from rnnc.nn._snapshot import ENGINES, STEPS
from rnnc.nn._state import by_first_path
from rnnc.tensor._trees import flatten


class Model(Layer):
    """Keep layers and parameters in attributes, and write `forward` with them and `rnnc.tensor`.

    Calling a model with arrays compiles it and runs it. It compiles again only when a weight or a setting
    has changed, or for arguments of another kind. Inside another model's `forward` it becomes part of that.
    """

    loss: Callable[..., t.Tensor] | None = None
    optimizer: Optimizer | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the model computes. It runs while compiling, on tensors that hold no data."""
        raise UnsupportedError("it has no `forward`; define one")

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
        _training.prepare(self, inputs, loss, optimizer, threads)

    def train_one_batch(self, *batch: Any, outputs: bool = False, **named: Any) -> Any:
        """Runs forward, loss, backward and update in train mode, as one native call. Gives the loss.

        With `outputs` it gives `(loss, outputs)`. Arguments by name go to `forward`. If the model defines
        `train_step(self, *batch)`, that is compiled and run instead, and its result is given.

        Raises:
            InputError: An id, label or length is out of range, or the loss or its gradient is not finite.
                Nothing has then changed.
        """
        return _training.run_batch(self, batch, named, True, bool(outputs))

    def test_one_batch(self, *batch: Any, outputs: bool = False, **named: Any) -> Any:
        """As `train_one_batch`, but in eval mode, and it changes nothing."""
        return _training.run_batch(self, batch, named, False, bool(outputs))

    @property
    def training(self) -> bool:
        """Whether dropout, zoneout and batch norm act as in training. `forward` may branch on it."""
        return _modes.is_training(self)

    @training.setter
    def training(self, mode: bool) -> None:
        self.train(mode)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of direct calls, for this model and all its layers. A model starts in eval mode."""
        _modes.set_mode(self, bool(mode))
        return self

    def eval(self) -> Self:
        """Undoes `train`. Called on a layer, it keeps that in eval mode while the model round it trains."""
        return self.train(False)

    def freeze(self) -> Self:
        """Keeps optimizers from changing the parameters. `eval` holds a batch norm's statistics too."""
        for item in self.parameters().values():
            item.trainable = False
        return self

    def unfreeze(self) -> Self:
        """Undoes `freeze`."""
        for item in self.parameters().values():
            item.trainable = not isinstance(item, Statistic)
        return self

    def parameters(self) -> dict[str, Parameter]:
        """Every parameter by its attribute path, as in "lstm.weight_ih_l0". A shared one has several."""
        return {path: item for path, item in members(self) if isinstance(item, Parameter)}

    def set_parameters(self, values: Mapping[str, Any], *, partial: bool = False) -> None:
        """Copies arrays into the parameters by name: all of them, or if one does not fit, none.

        Built-in layers have PyTorch's names and shapes, so `values` may be a `state_dict()`.
        Unless `partial`, every parameter must be given.
        """
        if not isinstance(values, Mapping):
            raise InputError(f"set_parameters takes a dict by name, not a {type(values).__name__}")
        held = self.parameters()
        if unknown := [name for name in values if name not in held]:
            raise InputError(f"there are no parameters {unknown}; the model has {list(held)}")
        arrays: dict[int, tuple[str, Array]] = {}
        for name, value in values.items():
            array = held[name]._checked(value, f"parameter {name!r}")
            first, earlier = arrays.setdefault(id(held[name]), (name, array))
            if earlier is not array and earlier.tobytes() != array.tobytes():
                raise InputError(f"{first!r} and {name!r} are one parameter, but were given different values")
        if not partial and (missing := [name for name, item in held.items() if id(item) not in arrays]):
            raise InputError(f"the parameters {missing} are missing; give them, or pass partial=True")
        for name, array in arrays.values():
            held[name]._store(array)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the parameters as safetensors. It replaces `path` whole or not at all."""
        held = self.parameters()
        if empty := [name for name, item in held.items() if item._array is None]:
            raise InputError(
                f"the parameters {empty} have no values until their layers are used; "
                "call the model, or model.compile(inputs), or remove layers that it does not use"
            )
        with replacing(path) as file:
            file.write(safetensors.numpy.save({name: item._values() for name, item in held.items()}))

    def load(self, path: str | os.PathLike[str], *, partial: bool = False) -> None:
        """Sets the parameters from a safetensors file, as `set_parameters` does."""
        path = as_path(path)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                if "rnnc" in (file.metadata() or {}):
                    raise FormatError(f"{path} is an engine file; open it with rnnc.load")
                if _checkpoints.KEY in (file.metadata() or {}):
                    return _checkpoints.set_weights(self, _checkpoints.read(path), partial)
                values = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        except (OSError, SafetensorError, TypeError, AttributeError) as error:  # the last two: unknown types
            raise FormatError(f"cannot read parameters from {path}: {error}; pass a file from save") from None
        self._migrate_all(values)
        return self.set_parameters(values, partial=partial)

    def save_checkpoint(self, path: str | os.PathLike[str], notes: Any = None) -> None:
        """Writes all that training needs to go on, and `notes`, which is anything that JSON holds."""
        _checkpoints.save(self, path, notes)

    def load_checkpoint(self, path: str | os.PathLike[str]) -> Any:
        """Puts a compiled model back as it was at `save_checkpoint`, and gives the notes."""
        checkpoint = _checkpoints.read(path)
        _checkpoints.restore(self, checkpoint, path)
        return checkpoint.notes

    fit = _fit.fit
    evaluate = _fit.evaluate

    def __setattr__(self, name: str, value: Any) -> None:
        """An array that is put in a parameter's place becomes its value."""
        held = vars(self).get(name)
        if name in ("trainable", "requires_grad") and is_built_in(self):
            raise InputError(f"a layer has no setting {name!r}; call its freeze() or unfreeze()")
        if isinstance(held, Parameter) and not isinstance(value, Parameter | None):
            held._store(held._checked(value, f"parameter {name!r}"))
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in (ENGINES, STEPS)}

    def __repr__(self) -> str:
        lines = [f"  {name}: {list(item.shape)}\n" for name, item in self.parameters().items()]
        return f"{type(self).__name__}(\n{''.join(lines)})" if lines else f"{type(self).__name__}()"

    def _migrate_all(self, stored: Mapping[str, Array]) -> None:
        """Lets each model within this one take the form that an older file of parameters was saved from."""
        for path, model in by_first_path(self, Model).items():
            model._migrate(stored, path and f"{path}.")

    def _migrate(self, stored: Mapping[str, Array], prefix: str) -> None:
        pass

    def _program(self, options: Options) -> Program:
        return program_for_options(self._method(), options)

    def _method(self) -> Method:
        return Method.of(self, self._forward, self.forward)

    def _run(self, method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_tracing():
            return method.function(*args, **kwargs)
        if self.training or STEPS in vars(self):  # weights that keep changing are better not compiled in
            return _training.run_step(method, args, kwargs, self.training)
        return _engines.engine_for(method, args, kwargs)(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._traced(lambda: self.forward(*args, **kwargs), (args, kwargs))

    def _traced(self, body: Callable[[], Any], inputs: Any) -> Any:
        """Runs `body` as this layer, once its parameters have values. Its input leads `inputs`."""
        with inside(self) as scope:
            waiting = [item for item in self._own_parameters() if item._array is None]
            if waiting:
                leaves: list[Any] = []
                flatten(inputs, leaves, fix_numbers=True)
                if not leaves:
                    raise InputError("it was given no tensor, so its input size cannot be inferred")
                size = self._input_size(copied(leaves[0]))
                for item in waiting:
                    item._initialise(size)
            result = scope.results[current_source()] = body()
            return result

    def _own_parameters(self) -> list[Parameter]:
        found = [(path, item) for path, item in members(self) if item is not self]
        layers = tuple(f"{path}." for path, item in found if isinstance(item, Layer))
        return list(
            {
                id(x): x for path, x in found if isinstance(x, Parameter) and not path.startswith(layers)
            }.values()
        )

    def _input_size(self, x: t.Tensor) -> int:
        """What None stands for in the shapes of this layer's parameters."""
        return t.fix(x.shape[t.axis_of(-1, x.ndim)], "the input's last axis sizes the layer's weights")
