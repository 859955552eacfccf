"""Giving each layer its stored weights. A weight that no layer takes is an error."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from rnnc._errors import FormatError
from rnnc._importers.keras.model import Layer, Version
from rnnc._importers.keras.registry import built_in
from rnnc._importers.reading import AGAIN
from rnnc._ir.types import Array

Named: TypeAlias = list[tuple[str, Array]]

_NEVER_TRAINED = ("moving_mean", "moving_variance", "mean", "variance", "count")
_GROUPS = {
    "Bidirectional": ("forward_layer", "backward_layer"),
    "TimeDistributed": ("layer",),
    "RNN": ("cell",),
}
_ATTENTION_ORDER = ("query_dense", "key_dense", "gate_dense", "value_dense", "output_dense")


def assign_by_layer(model: Layer, stored: Mapping[str, Named]) -> None:
    """An .h5 file has one flat list for each layer of the outermost model."""
    if model.network is None:
        model.set_weights(pair for named in stored.values() for pair in named)
        return
    for name, named in stored.items():
        owners = [layer for layer in model.parts if layer.name == name]  # a Sequential may repeat a layer
        for layer in owners:
            _share_out(layer, named)
        if named and not owners:
            raise FormatError(f"the weight {named[0][0]!r} belongs to no layer of the model; {AGAIN}")


def _share_out(layer: Layer, named: Named) -> None:
    """Divides a flat list of weights among the layers inside `layer`."""
    parts = [part for part in layer.parts if part.kind != "InputLayer"]
    if not parts:
        layer.set_weights(named)
    elif len(parts) == 1:
        _share_out(parts[0], named)
    elif (shares := _by_name(parts, named) or _by_halves(layer, named)) is not None:
        for part, share in zip(parts, shares):
            _share_out(part, share)
    else:
        _by_position(layer, named)


def _by_name(parts: list[Layer], named: Named) -> list[Named] | None:
    """Each part's weights, by their paths. Keras renames scopes freely, so every count must fit."""
    shares: list[Named] = [[] for _ in parts]
    for pair in named:
        owners = [index for index, part in enumerate(parts) if f"/{part.name}/" in f"/{pair[0]}"]
        if len(owners) != 1:
            return None
        shares[owners[0]].append(pair)
    for part, share in zip(parts, shares):
        slots = list(_slots(part))
        if all(name is not None for _, name, _ in slots) and len(slots) != len(share):
            return None
    return shares


def _by_halves(layer: Layer, named: Named) -> list[Named] | None:
    """The forward and backward weights of a Bidirectional over custom layers, told by their paths."""
    if layer.kind != "Bidirectional" or all(name is not None for _, name, _ in _slots(layer)):
        return None
    backward = [pair for pair in named if "/backward_" in f"/{pair[0]}"]
    forward = [pair for pair in named if "/forward_" in f"/{pair[0]}"]
    return [forward, backward] if len(forward) + len(backward) == len(named) else None


def _by_position(layer: Layer, named: Named) -> None:
    """Keras lists the trainable weights of all the parts first; a few releases went part by part."""
    slots = list(_slots(layer))
    unknown = sum(name is None for _, name, _ in slots)
    spare = len(named) - len(slots) + unknown
    if spare == 0 or (spare > 0 and unknown == 1):
        slots = [slot for slot in slots for _ in range(spare if slot[1] is None else 1)]
        for order in (sorted(slots, key=lambda slot: not slot[2]), slots):
            if all(_may_be(stored, name) for (stored, _), (_, name, _) in zip(named, order)):
                for leaf in {leaf for leaf, _, _ in order}:
                    leaf.set_weights(pair for pair, slot in zip(named, order) if slot[0] is leaf)
                return
    raise FormatError(
        f"the {len(named)} weights stored for {layer.name!r} cannot be matched to the layers inside it; "
        "load the model in Keras, and pass it to rnnc.compile or save it as .keras"
    )


def _may_be(stored: str, name: str | None) -> bool:
    """Keras 2 on backends with nameless variables wrote param_0, param_1 and so on."""
    return name is None or name.rpartition("/")[2] in stored or "param_" in stored


def _slots(layer: Layer, trainable: bool = True) -> Iterator[tuple[Layer, str | None, bool]]:
    """(owner, name, is trainable) for each weight. One slot with no name stands for any number."""
    trainable = trainable and bool(layer.config.get("trainable", True))
    if layer.parts:
        for part in layer.parts:
            yield from _slots(part, trainable)
    elif (entry := built_in(layer)) is not None:
        for name in entry.weight_names(layer.config):
            yield layer, name, trainable and name not in _NEVER_TRAINED
    elif not (layer.is_operation or layer.kind in ("InputLayer", "Lambda")):
        yield layer, None, trainable


def assign_by_path(model: Layer, version: Version, arrays: dict[str, Array], groups: set[str]) -> None:
    """A .keras file has a group for each layer, named after its class and nested as the layers are."""
    store = _Store(version, arrays, groups)
    store.fill(model, "")
    if store.arrays:
        raise FormatError(f"the weight {min(store.arrays)!r} belongs to no layer of the model; {AGAIN}")


class _Store:
    def __init__(self, version: Version, arrays: dict[str, Array], groups: set[str]) -> None:
        def usual(path: str) -> str:  # Keras 2.13 reached the layers through another attribute
            return "/" + path.replace("_layer_checkpoint_dependencies", "layers")

        self.version = version
        self.arrays = {usual(path): array for path, array in arrays.items()}
        self.groups = {usual(path) for path in groups}
        self.filled: list[Layer] = []

    def fill(self, layer: Layer, path: str) -> None:
        if not self._holds(path) and (earlier := self._shared_twin(layer)) is not None:
            for mine, theirs in zip(layer.walk(), earlier.walk()):  # a shared layer is stored only once
                mine.set_weights(zip(theirs.weight_names, theirs.weights))
        elif layer.network is not None:
            self._fill_list(layer.parts, f"{path}/layers")
            for key in self._below(path):
                if key.split("/")[0] not in ("layers", "vars"):  # its optimiser and metrics
                    del self.arrays[f"{path}/{key}"]
        elif layer.parts and layer.kind in _GROUPS:
            for part, group in zip(layer.parts, _GROUPS[layer.kind]):
                self.fill(part, f"{path}/{group}")
        elif layer.parts:
            self._fill_list(layer.parts, f"{path}/cells")
        else:
            keys = sorted(self._below(path), key=_storage_order)
            layer.set_weights((key, self.arrays.pop(f"{path}/{key}")) for key in keys)
        self.filled.append(layer)

    def _fill_list(self, layers: list[Layer], path: str) -> None:
        by_stem: dict[str, list[Layer]] = defaultdict(list)
        for layer in layers:
            if not (layer.is_operation and self.version.since(3)):
                by_stem[_snake_case(layer.kind)].append(layer)
        groups = {stem: self._groups_for(f"{path}/{stem}", len(found)) for stem, found in by_stem.items()}
        for layer in layers:
            if layer in (waiting := by_stem[stem := _snake_case(layer.kind)]):
                # Keras 2 gives no group to a layer that it has stored already.
                is_short = len(groups[stem]) < len(waiting)
                is_absent = not groups[stem] or (is_short and self._shared_twin(layer) is not None)
                self.fill(layer, f"{path}/" if is_absent else groups[stem].pop(0))
                waiting.remove(layer)

    def _groups_for(self, stem: str, count: int) -> list[str]:
        """Layers of one class are numbered. Keras 2.13 left gaps between the numbers."""
        if self.version.since(3):
            return [stem, *(f"{stem}_{number}" for number in range(1, count))]
        found = [path for path in self.groups if re.fullmatch(rf"{re.escape(stem)}(_\d+)?", path)]
        return sorted(found, key=lambda path: (len(path), path))

    def _below(self, path: str) -> list[str]:
        return [key[len(path) + 1 :] for key in self.arrays if key.startswith(f"{path}/")]

    def _holds(self, path: str) -> bool:
        return f"{path}/vars" in self.groups or bool(self._below(path))

    def _shared_twin(self, layer: Layer) -> Layer | None:
        """The layer of the same class and name that has its weights already."""
        twins = [x for x in self.filled if (x.kind, x.name) == (layer.kind, layer.name)]
        if len({tuple(id(array) for part in x.walk() for array in part.weights) for x in twins}) > 1:
            raise FormatError(f"a shared layer and another are both called {layer.name!r}; rename one")
        return twins[0] if twins else None


def _storage_order(key: str) -> tuple[int, list[str]]:
    """A layer's own variables come first, and numbers sort as numbers."""
    head = key.split("/")[0].lstrip("_")
    rank = -1 if head == "vars" else _ATTENTION_ORDER.index(head) if head in _ATTENTION_ORDER else 9
    return rank, [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", key)]


def _snake_case(name: str) -> str:
    """The name of a class as Keras turns it into that of a group: Conv1DTranspose is conv1d_transpose."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", re.sub(r"\W", "", name)).lower()
