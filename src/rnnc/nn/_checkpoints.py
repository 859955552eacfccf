"""The checkpoint file: safetensors, with a version, a checksum and a JSON record in its metadata.

docs/training.md describes it. It is a released format: every name that goes into it must stay.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from rnnc._archive.atomic import as_path, replacing
from rnnc._errors import FormatError, InputError
from rnnc._ir.types import Array
from rnnc.nn._module import Module
from rnnc.nn._optimizers import Optimizer
from rnnc.nn._parameter import Parameter
from rnnc.nn._state import by_first_path, set_training_state, training_state

VERSION = 1
KEY = "rnnc_checkpoint"

_PARAMETERS, _TRAINING = "parameters/", "training/"


class Checkpoint(NamedTuple):
    parameters: dict[str, Array]
    training: dict[str, Array]  # the optimizers' state and the random state
    frozen: list[str]
    optimizers: dict[str, str]  # the class of each, by its path
    notes: Any  # the user's
    run: dict[str, Any] | None  # how far `fit` has come


def save(model: Module, path: str | os.PathLike[str], notes: Any = None, run: Any = None) -> None:
    held = by_first_path(model, Parameter)
    tensors = {_TRAINING + name: x for name, x in training_state(model).items()}
    tensors |= {_PARAMETERS + name: item._values() for name, item in held.items() if item._array is not None}
    tensors = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    frozen = sorted(name for name, item in held.items() if not item.trainable)
    try:
        entries = {"frozen": frozen, "optimizers": _optimizers(model), "notes": notes, "run": run}
        record = json.dumps(entries, default=_plain)
    except (TypeError, ValueError) as error:
        raise InputError(f"the notes cannot be saved: {error}; use numbers, text, lists and dicts") from None
    envelope = {"version": VERSION, "sha256": _checksum(record, tensors), "record": record}
    with replacing(path) as file:
        file.write(safetensors.numpy.save(tensors, {KEY: json.dumps(envelope)}))


def read(path: str | os.PathLike[str]) -> Checkpoint:
    path = as_path(path)
    if not path.is_file():
        raise FormatError(f"cannot read {path}: there is no such file; check the path")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            envelope = _envelope(file.metadata() or {}, str(path))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        if _checksum(envelope["record"], tensors) != envelope["sha256"]:
            raise ValueError("its checksum does not match")
        record = json.loads(envelope["record"])
        parts = [
            {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
            for prefix in (_PARAMETERS, _TRAINING)
        ]
        frozen, optimizers = list(map(str, record["frozen"])), dict(record["optimizers"])
        return Checkpoint(parts[0], parts[1], frozen, optimizers, record["notes"], record["run"])
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}; check the path") from None
    except (SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"{path} is damaged, cut short or no checkpoint ({error}); copy it again, or use an earlier one"
        ) from None


def restore(model: Module, checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Restores all of the checkpoint, or none of it if a part does not fit."""
    model._migrate_all(checkpoint.parameters)
    held = model.parameters()
    before = {item: dict(vars(item)) for item in held.values()}
    try:
        if checkpoint.optimizers != (optimizers := _optimizers(model)):
            raise InputError(f"its optimizers are {checkpoint.optimizers}, but the model has {optimizers}")
        set_weights(model, checkpoint)
        frozen = {id(held[name]) for name in checkpoint.frozen if name in held}
        for item in held.values():
            item.trainable = id(item) not in frozen
        set_training_state(model, checkpoint.training)
    except InputError as error:
        for item, state in before.items():
            vars(item).update(state)
        raise InputError(
            f"{path} does not fit this model: {error}. Build and compile the model as it was when saved, "
            "or take the weights alone with model.load"
        ) from None


def set_weights(model: Module, checkpoint: Checkpoint, partial: bool = False) -> None:
    """Takes the weights alone. A layer that has never been used has none, and needs none."""
    model._migrate_all(checkpoint.parameters)
    held = model.parameters()
    saved = {id(held[name]) for name in checkpoint.parameters if name in held}
    missing = [name for name, item in held.items() if id(item) not in saved and item._array is not None]
    if missing and not partial:
        raise InputError(f"the checkpoint lacks the parameters {missing}; model.load takes partial=True")
    model.set_parameters(checkpoint.parameters, partial=True)


def _optimizers(model: Module) -> dict[str, str]:
    return {path: type(item).__name__ for path, item in by_first_path(model, Optimizer).items()}


def _envelope(metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    if KEY not in metadata:
        other = "an engine; open it with rnnc.load" if "rnnc" in metadata else "weights alone; use model.load"
        raise FormatError(f"{name} is no checkpoint, but holds {other}")
    envelope = dict(json.loads(metadata[KEY]))
    if envelope["version"] > VERSION:
        raise FormatError(
            f"{name} has checkpoint version {envelope['version']}, and this rnnc reads up to {VERSION}; "
            "upgrade rnnc"
        )
    if envelope["version"] != VERSION:
        raise ValueError(f"there is no version {envelope['version']}")
    return envelope


def _checksum(record: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(record.encode())
    for name, x in sorted(tensors.items()):
        digest.update(json.dumps([name, x.dtype.name, x.shape]).encode())
        digest.update(x.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"JSON has no form for a {type(value).__name__}")
