"""The base of every model, layer and cell."""

import os
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError

from rnnc._archive.atomic import as_path, replacing
from rnnc._errors import FormatError, InputError
from rnnc.nn import _checkpoints, _fit
from rnnc.nn._training import Trainable


class Model(Trainable):
    """Keep layers and parameters in attributes, and write `forward` with them and `rnnc.tensor`.

    Calling a model with arrays compiles it and runs it. It compiles again only when a weight or a setting
    has changed, or for arguments of another kind. Inside another model's `forward` it becomes part of that.
    """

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
