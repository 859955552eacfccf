"""The parameters and the mode of a model, and how a call of it is traced."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from rnnc import _trace as t
from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.options import Options
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._trace.builder import current_source, is_tracing
from rnnc._trace.tensor import copied
from rnnc.nn._names import is_built_in
from rnnc.nn._parameter import Parameter, Statistic
from rnnc.nn._programs import Method, program_for_options
from rnnc.nn._scope import Layer, layer_scope, members
from rnnc.nn._snapshot import ENGINES, KEPT_IN_EVAL, MODE, STEPS, TRAIN
from rnnc.nn._state import by_first_path
from rnnc.nn._variables import current_step
from rnnc.tensor._trees import flatten


class Module(Layer):
    """The part of a model that holds layers and parameters. `Trainable` runs it, and `Model` stores it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the model computes. It runs while compiling, on tensors that hold no data."""
        raise UnsupportedError("it has no `forward`; define one")

    @property
    def training(self) -> bool:
        """Whether dropout, zoneout and batch norm act as in training. `forward` may branch on it."""
        if not is_tracing():
            return vars(self).get(MODE) == TRAIN
        step = current_step.get()
        return step is not None and step.training and id(self) not in step.kept_in_eval

    @training.setter
    def training(self, mode: bool) -> None:
        self.train(mode)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of direct calls, for this model and all its layers. A model starts in eval mode."""
        for _, item in members(self):
            if isinstance(item, Layer):
                vars(item)[MODE] = TRAIN if mode else KEPT_IN_EVAL if item is self else None
        return self

    def eval(self) -> Self:
        """Undoes `train`. Called on a layer, it keeps that in eval mode while its parent trains."""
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
                raise InputError(
                    f"{first!r} and {name!r} are one parameter, but were given different values; give one"
                )
        if not partial and (missing := [name for name, item in held.items() if id(item) not in arrays]):
            raise InputError(f"the parameters {missing} are missing; give them, or pass partial=True")
        for name, array in arrays.values():
            held[name]._store(array)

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
        """Lets each model inside this one adapt to a file of parameters from an earlier release."""
        for path, model in by_first_path(self, Module).items():
            model._migrate(stored, path and f"{path}.")

    def _migrate(self, stored: Mapping[str, Array], prefix: str) -> None:
        pass

    def _program(self, options: Options) -> Program:
        return program_for_options(self._method(), options)

    def _method(self) -> Method:
        return Method.of(self, self._forward, self.forward)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._traced(lambda: self.forward(*args, **kwargs), (args, kwargs))

    def _traced(self, body: Callable[[], Any], inputs: Any) -> Any:
        """Runs `body` as this layer. Parameters of unknown size are made first, from the first input."""
        with layer_scope(self) as scope:
            waiting = [item for item in self._own_parameters() if item._array is None]
            if waiting:
                leaves: list[Any] = []
                flatten(inputs, leaves, fix_numbers=True)
                if not leaves:
                    raise InputError(
                        "it was given no tensor, so its input size cannot be inferred; pass it one"
                    )
                size = self._input_size(copied(leaves[0]))
                for item in waiting:
                    item._initialise(size)
            result = scope.results[current_source()] = body()
            return result

    def _own_parameters(self) -> list[Parameter]:
        """The parameters that belong to this layer itself, and to no layer inside it."""
        found = [(path, item) for path, item in members(self) if item is not self]
        layers = tuple(f"{path}." for path, item in found if isinstance(item, Layer))
        own = (x for path, x in found if isinstance(x, Parameter) and not path.startswith(layers))
        return list({id(x): x for x in own}.values())

    def _input_size(self, x: t.Tensor) -> int:
        """What None stands for in the shapes of this layer's parameters."""
        return t.fix(x.shape[t.axis_of(-1, x.ndim)], "the input's last axis sizes the layer's weights")
