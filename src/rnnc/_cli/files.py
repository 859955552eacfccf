"""Arrays in .npy and .npz files. Nothing is unpickled."""

import io
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rnnc._archive.atomic import replacing
from rnnc._errors import FormatError, InputError
from rnnc._ir.types import Array


def read_arrays(path: Path) -> dict[str, Array] | tuple[Array, ...]:
    """A dict for arrays with names; a tuple for a .npy file, or a .npz file written without names."""
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return (content,)
            named = {name: content[name] for name in content}
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}; check the path") from None
    except Exception:  # NumPy passes on whatever zipfile, zlib and its header parser raise
        raise _no_arrays(path) from None
    if not all(isinstance(array, np.ndarray) for array in named.values()):
        raise _no_arrays(path)
    return tuple(named.values()) if list(named) == [f"arr_{i}" for i in range(len(named))] else named


def read_array(path: Path) -> Array:
    content = read_arrays(path)
    if len(content) != 1:
        raise InputError(f"{path} holds {len(content)} arrays where one is needed; pass a .npy file")
    return next(iter(content.values() if isinstance(content, dict) else content))


def named_path(item: str) -> tuple[str | None, Path]:
    """From FILE or NAME=FILE."""
    name, separator, rest = item.partition("=")
    return (name, Path(rest)) if separator and not os.path.exists(item) else (None, Path(item))


def read_inputs(items: Sequence[str]) -> tuple[list[Array], dict[str, Array]]:
    """The arrays without names and those with, from items of the form FILE or NAME=FILE."""
    unnamed: list[Array] = []
    named: dict[str, Array] = {}
    for item in items:
        name, path = named_path(item)
        content = read_arrays(path) if name is None else {name: read_array(path)}
        if isinstance(content, tuple):
            unnamed.extend(content)
        elif repeated := sorted(named.keys() & content.keys()):
            raise InputError(f"input {repeated[0]!r} is given twice")
        else:
            named.update(content)
    return unnamed, named


def by_name(names: Sequence[str], unnamed: Sequence[Array], named: Mapping[str, Array]) -> dict[str, Array]:
    """Arrays without names go, in order, to the inputs that have none yet."""
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        raise InputError(f"{len(unnamed) + len(named)} arrays were given, but the inputs are {list(names)}")
    return {**dict(zip(free, unnamed)), **named}


def check_writable(output: Path) -> None:
    """Finds a mistaken -o before the work is done."""
    if output.is_dir():
        raise FormatError(f"cannot write {output}: it is a folder; give -o the path of a file")
    if not output.parent.is_dir():
        raise FormatError(f"cannot write {output}: there is no folder {output.parent}; create it first")


def check_array_names(path: Path, names: Sequence[str]) -> None:
    if path.suffix not in (".npy", ".npz"):
        raise InputError(f"the output file {path} must end in .npy or .npz")
    if path.suffix == ".npy" and len(names) != 1:
        raise InputError(f"a .npy file holds one array, but the outputs are {list(names)}; write a .npz file")
    for name in names if path.suffix == ".npz" else ():
        if re.search("[\0\ud800-\udfff]", name):  # a zip archive ends a name at NUL, and holds UTF-8
            raise InputError(f"a .npz file cannot hold the name {name!r}; write each output to a .npy file")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    check_array_names(path, list(arrays))
    with replacing(path) as file:
        if path.suffix == ".npy":
            content = io.BytesIO()  # given a real file, NumPy writes by itself and can miss a full disk
            np.save(content, next(iter(arrays.values())))
            file.write(content.getbuffer())
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez cannot take an output named "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _no_arrays(path: Path) -> FormatError:
    return FormatError(
        f"{path} is not a sound .npy or .npz file of numbers; write it with numpy.save or savez"
    )
