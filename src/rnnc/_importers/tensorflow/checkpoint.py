"""Reading variables from a checkpoint. Only TensorFlow itself has a maintained reader for them.

PREFIX.index is an uncompressed LevelDB table from each tensor's name to a `BundleEntry`, which points into
one of the files PREFIX.data-*. Table blocks and tensors both have checksums.
"""

from collections.abc import Iterator
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any

from rnnc._errors import FormatError, UnsupportedError
from rnnc._importers.reading import inside, most_unpacked
from rnnc._importers.tensorflow.arrays import element_of, from_bytes
from rnnc._importers.tensorflow.protos import BundleEntry, crc32c, reading
from rnnc._ir.types import Array

_FOOTER = 48
_LONGEST_ENTRY = 1 << 16
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")


class Checkpoint:
    def __init__(self, prefix: Path, model: Path) -> None:
        """No file is read from outside the folder of `model`."""
        self.prefix, self._model = prefix, model
        self._arrays: dict[tuple[str, str], Array] = {}

    def read(self, name: str, part: str) -> Array:
        """`part` is empty, or names a partition as in "10 4 0,5:-": the whole shape, then each range."""
        if (name, part) not in self._arrays:
            with reading(f"the checkpoint {self.prefix}"):
                self._arrays[name, part] = self._read(name, part)
        return self._arrays[name, part]

    def _read(self, name: str, part: str) -> Array:
        if name.encode() not in self._entries:
            raise FormatError(f"the checkpoint {self.prefix} lacks {name!r}; it belongs to another model")
        entry = self._entries[name.encode()]
        ranges = [_range(text) for text in part.split()[-1].split(":")] if part else []
        if not entry.slices:
            whole = self._tensor(name, entry)
            return whole[(*(slice(start, start + n if n >= 0 else None) for start, n in ranges), ...)]
        if (key := _slice_key(name, ranges)) not in self._entries:
            raise UnsupportedError(f"{name!r} was saved in other partitions; restore and save it again")
        return self._tensor(name, self._entries[key])

    def _tensor(self, name: str, entry: Any) -> Array:
        path = self._file(f"data-{entry.shard:05}-of-{self._entries[b''].dtype:05}")
        if not 0 <= entry.offset <= entry.offset + entry.size <= path.stat().st_size:
            raise ValueError(f"{path.name} is cut short")
        with path.open("rb") as file:
            file.seek(entry.offset)
            data = file.read(entry.size)
        if _checksum(data) != entry.checksum:
            raise ValueError(f"{name!r} fails its checksum")
        return from_bytes(data, element_of(entry.dtype)).reshape([dim.size for dim in entry.shape.dim])

    def _file(self, suffix: str) -> Path:
        return inside(self._model, Path(f"{self.prefix}.{suffix}"))

    @cached_property
    def _entries(self) -> dict[bytes, Any]:
        table = self._file("index").read_bytes()
        if not table.endswith(_MAGIC):
            raise ValueError("its index is cut short")
        footer = BytesIO(table[-_FOOTER:])
        _place(footer)  # of a block of statistics
        entries, end, room = {}, 0, most_unpacked(len(table))
        for _, place in _block(table, *_place(footer)):
            offset, size = _place(BytesIO(place))
            if offset < end:
                raise ValueError("the blocks of its index overlap")
            end = offset + size
            for key, value in _block(table, offset, size):
                if (room := room - len(key)) < 0:
                    raise ValueError("the names in its index are too long")
                entries[key] = BundleEntry.FromString(value)
        return entries


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each key shares a prefix with the one before. Offsets for binary search end the block."""
    end = offset + size
    if _checksum(table[offset : end + 1]) != int.from_bytes(table[end + 1 : end + 5], "little") or table[end]:
        raise ValueError("its index fails its checksum")
    length = size - 4 * (1 + int.from_bytes(table[end - 4 : end], "little"))
    stream, key = BytesIO(table[offset:end]), b""
    while stream.tell() < length:
        shared, fresh, value_size = (_varint(stream) for _ in range(3))
        if max(shared, fresh, value_size) > min(size, _LONGEST_ENTRY):
            raise ValueError("an entry of its index is too long")
        key = key[:shared] + stream.read(fresh)
        yield key, stream.read(value_size)


def _place(stream: BytesIO) -> tuple[int, int]:
    return _varint(stream), _varint(stream)


def _varint(stream: BytesIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        (byte,) = stream.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a number in its index is too long")


def _checksum(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def _range(text: str) -> tuple[int, int]:
    """A start and a length, which is -1 for a whole axis."""
    start, length = ("0", "-1") if text == "-" else text.split(",")
    return int(start), int(length)


def _slice_key(name: str, ranges: list[tuple[int, int]]) -> bytes:
    """Numbers are written so that they sort as bytes: n leading ones, then the rest of n bytes."""
    key = b"\0" + name.encode() + b"\0\1" + bytes([1, len(ranges)])
    for number in (number for pair in ranges for number in pair):
        count = max(number, ~number).bit_length() // 7 + 1
        key += (number % 256**count ^ (2**count - 1) << 7 * count).to_bytes(count, "big")
    return key
