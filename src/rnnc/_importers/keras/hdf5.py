"""The arrays and names in an HDF5 file. Nothing is followed out of it."""

import math
import mmap
import re
import struct
from typing import Any

import numpy as np

from rnnc._errors import FormatError
from rnnc._importers.reading import AGAIN, from_bfloat16, most_unpacked
from rnnc._ir.types import Array, DType

_FILTERS = {1, 2, 3, 32000}  # gzip, shuffle, a checksum and lzf. For any other, HDF5 would load a plug-in.
_DEEPEST = 128  # groups; a nested model takes two


def check_heaps(data: bytes | mmap.mmap) -> None:
    """Refuses a damaged global heap with an item of no size, on which the HDF5 library would loop forever.

    A heap has 16 bytes that end with its size, and then items. Each has its number, its size at byte 8, and
    its text, padded to 8 bytes. Number 0 is the free space, whose size includes those first 16 bytes.
    """
    steps = len(data) // 16  # sound heaps do not overlap
    for found in re.finditer(rb"GCOL\x01", data):
        at = found.start() + 16
        end = min(found.start() + int.from_bytes(data[at - 8 : at], "little"), len(data))
        while at + 16 <= end:
            number, size = struct.unpack_from("<H6xQ", data, at)
            steps -= 1
            if number == size == 0 or size >= 2**63 or steps < 0:
                raise FormatError(f"its heap of text is damaged; {AGAIN}")
            at += 16 + (size + 7) // 8 * 8 if number else size


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def normalised(path: str) -> str:
    """Keras on Windows wrote backslashes."""
    return "/".join(filter(None, path.replace("\\", "/").split("/")))


def names(group: Any, key: str) -> list[str]:
    """A list that is too long for one attribute continues in numbered ones."""
    if key in group.attrs:
        return [text(name) for name in group.attrs[key]]
    parts = [f"{key}{number}" for number in range(len(group.attrs))]
    return [text(name) for part in parts if part in group.attrs for name in group.attrs[part]]


def child(group: Any, name: str) -> Any:
    import h5py

    link = group.get(name, getlink=True)
    if link is None:
        raise FormatError(f"it lacks {name!r}; {AGAIN}")
    if not isinstance(link, h5py.HardLink):
        raise FormatError(f"{name!r} is a link, which could lead out of the file; {AGAIN}")
    return group[name]


def contents(root: Any, stored: int) -> tuple[dict[str, Array], set[str]]:
    """Every array below a group by its path, and the paths of the groups. The file has `stored` bytes."""
    import h5py

    datasets = {}
    groups, pending = {root.id: ""}, [("", root)]
    for prefix, group in pending:
        for name in group:
            item, path = child(group, name), normalised(f"{prefix}/{name}")
            if not isinstance(item, h5py.Group):
                datasets[path] = item
            elif item.id in groups or path.count("/") > _DEEPEST:
                raise FormatError(f"the group {path!r:.200} is there twice or lies too deep; {AGAIN}")
            else:
                groups[item.id] = path
                pending.append((path, item))
    if sum(map(_room_needed, datasets.values())) > most_unpacked(stored):
        raise FormatError(f"its weights claim to be far larger than the file; {AGAIN}, without compression")
    return {path: _array(dataset, path) for path, dataset in datasets.items()}, set(groups.values())


def _room_needed(dataset: Any) -> int:
    """A chunk is unpacked whole, however little of it is used."""
    return max(dataset.nbytes, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize)


def _array(dataset: Any, path: str) -> Array:
    if dataset.external or dataset.is_virtual:
        raise FormatError(f"the data of {path!r} is kept outside the file; {AGAIN}")
    plan = dataset.id.get_create_plist()
    if {plan.get_filter(index)[0] for index in range(plan.get_nfilters())} - _FILTERS:
        raise FormatError(f"{path!r} is compressed in an unknown way; {AGAIN}, without compression")
    if not _is_written(dataset):  # HDF5 would give zeros
        raise FormatError(f"the data of {path!r} is missing; {AGAIN}")
    if dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2:
        return from_bfloat16(np.asarray(dataset[()]).view(np.uint16))
    if dataset.dtype.kind not in "biuf":  # such as a vocabulary, which no layer here takes
        return np.empty(0, object)
    array = np.asarray(dataset[()])
    with np.errstate(all="ignore"):
        return array.astype(DType.of(array.dtype).numpy, copy=False) if array.dtype.kind == "f" else array


def _is_written(dataset: Any) -> bool:
    if dataset.chunks is None:
        return dataset.id.get_storage_size() >= dataset.nbytes
    counts = (-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks))
    return dataset.id.get_num_chunks() >= math.prod(counts)
