"""Matrix products: the loops that cover a result with tiles.

The rows are all the row axes taken together. Their count picks the tile when the kernel runs:

    up to 3 rows    all of them, across several panels: each weight is read once, into many accumulators
    more            tiles of 6, 5 or 4 rows by one panel, so that no count of rows leaves a thin remainder

A matrix that is packed as the model runs is read where it lies if the rows are too few to repay that. Its
tiles then have 3, 2 or 1 rows.
"""

from collections.abc import Iterator
from dataclasses import replace

from rnnc._backends.cpu.kernels.elements import KernelCode, gathered_views, regrouped, with_views
from rnnc._backends.cpu.kernels.tiles import MOST_BLOCK_ROWS, Columns, DotTiles, Lookahead, Tiles
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.machine import Machine
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._schedule.formulas import cost
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Kernel, Product
from rnnc._schedule.views import merged_shape, reshaped

THIN_ROWS = 3


def generate_product(code: KernelCode, kernel: Kernel, machine: Machine, shares: bool) -> None:
    product = kernel.total
    assert isinstance(product, Product)
    # An image has many rows, so one height of tile will do. Each further one would repeat the epilogue.
    row_axes = sum(size != 1 for size in kernel.shape[product.batch : -1])
    one_kind = row_axes >= 3 and sum(cost(formula) for _, formula in kernel.stores) > 2
    machine = machine.holding(product.right.memory.dtype)
    full = machine.tile_rows
    tall = [full] if one_kind else [full, full - 2] if product.is_lean else [full, full - 1, full - 2]
    thin = 0 if one_kind or product.thin_in_place else 1 if product.is_lean and row_axes > 1 else THIN_ROWS
    rows = dims.product(kernel.shape[product.batch : -1])
    is_usual = product.is_filled * (ir.is_positive(rows - THIN_ROWS) if product.thin_in_place else 1)
    for _ in code.when(is_usual := code.let("packed", is_usual)):
        _Generator(code, _simplified(kernel), machine, shares, thin, tall).generate()
    for _ in code.when(1 - is_usual):
        assert product.unpacked is not None
        kernel = replace(kernel, total=replace(product, right=product.unpacked, packed=False))
        thin, tall = (1, [3, 2]) if product.thin_in_place else (0, [1])
        _Generator(code, _simplified(kernel), machine, shares, thin, tall).generate()


def _simplified(kernel: Kernel) -> Kernel:
    """With as few batch, row and depth axes as the views allow; at least one of rows and of depth."""
    product, rank = kernel.total, len(kernel.shape)
    assert isinstance(product, Product)
    tables = gathered_views(kernel)
    kernel = with_views(
        kernel, lambda v: v.rearranged(range(rank)) if v.is_movable and v not in tables else v
    )
    left, right = product.left, product.right
    views = [left, *kernel.results(), *kernel.loads()]
    batch = merged_shape(kernel.shape, [*views, right], range(product.batch))
    rows = merged_shape(kernel.shape, views, range(product.batch, rank - 1)) or (1,)
    both = [left] if product.packed else [left, right.insert(product.batch, kernel.shape[product.batch : -1])]
    depth = merged_shape(left.shape, both, range(rank - 1, len(left.shape))) or (1,)
    panels = right.shape[product.batch : product.batch + product.packed]
    left, right = (
        reshaped(left, batch + rows + depth),
        reshaped(right, batch + panels + depth + right.shape[-1:]),
    )
    product = replace(product, left=left, right=right, batch=len(batch), depth=len(depth))
    return replace(regrouped(kernel, range(rank), batch + rows + kernel.shape[-1:]), total=product)


class _Generator:
    def __init__(
        self, code: KernelCode, kernel: Kernel, machine: Machine, shares: bool, thin: int, tall: list[int]
    ) -> None:
        """Each count of rows up to `thin` has a tile. `tall` are the heights for more, the tallest first."""
        assert isinstance(kernel.total, Product)
        self.code, self.kernel, self.product, self.machine = code, kernel, kernel.total, machine
        self.thin, self.tall, self.columns, right = thin, tall, kernel.shape[-1], self.product.right
        in_rows = self.product.packed or right.strides[-1] in (0, 1)
        self.tiles = (Tiles if in_rows else DotTiles)(code, kernel, machine)
        self.matrix_bytes = right.memory.dtype.numpy.itemsize * nominal(
            dims.product(right.shape[self.product.batch :])
        )
        self.split = self._axis_to_split() if shares else None

    def _axis_to_split(self) -> str:
        if self.product.batch and nominal(self.kernel.shape[0]) >= 8:
            return "batch"
        # A thread that keeps to its own columns keeps their weights in its own cache.
        wide = nominal(self.columns) >= 8 * self.tiles.panel and self.matrix_bytes >= 2 * self.machine.l1
        return (
            "columns"
            if wide and not (len(self.tall) == 1 and self.matrix_bytes <= self.machine.l2)
            else "rows"
        )

    def generate(self) -> None:
        code = self.code
        ranges: list[tuple[Dim, Dim]] = [(0, size) for size in self.kernel.shape[: self.product.batch]]
        if self.split == "batch":
            ranges[0] = code.share(ranges[0][1])
        total = code.let("rows", dims.product(self.tiles.row_shape))
        start, stop = code.share(total) if self.split == "rows" else (0, total)
        rows = code.let("rows", stop - start)
        for self.tiles.batch in code.nest(ranges):
            others: Dim = dims.minimum(rows, 1)
            for count in self._thin_counts():
                exactly = code.let("is", ir.is_equal(rows, count))
                others -= exactly
                for _ in code.when(exactly):
                    self._thin(start, count)
            for _ in code.when(others):
                self._tall(start, stop, rows)

    def _thin_counts(self) -> list[int]:
        """The few counts of rows that can occur, and that are worth a tile of their own."""
        rows = dims.product(self.kernel.shape[self.product.batch : -1])
        return [n for n in range(1, self.thin + 1) if dims.equal(rows, n) is not False]

    def _thin(self, start: Dim, rows: int) -> None:
        self.tiles.begin_block(start, rows)
        ahead = Lookahead(0, 0, self.product.right.shape[-1]) if self._is_far() else None
        for columns, _ in self._column_groups(self.tiles.width(rows)):
            self.tiles.tile(list(range(rows)), columns, ahead)

    def _tall(self, start: Dim, stop: Dim, rows: Dim) -> None:
        code, full = self.code, self.tall[0]
        width = self.tiles.panel if self.product.packed else self.tiles.width(full)
        blocks = code.let("blocks", dims.ceildiv(rows, self._block_rows()), 1)
        block = code.let("block", dims.ceildiv(dims.ceildiv(rows, blocks), full) * full, 1)
        for first in code.loop(start, stop, block):
            count = code.let("count", dims.minimum(block, stop - first), 1)
            self.tiles.begin_block(first, count)
            tiles = code.let("tiles", dims.ceildiv(count, full), 1)
            runs = self._heights(count, tiles)
            pace = code.let("pace", dims.ceildiv(self.product.right.shape[-1], tiles))
            for columns, direction in self._column_groups(width):
                rows_done: Dim = 0
                tiles_done: Dim = 0
                for height, number in runs.items():
                    for tile in code.loop(0, number):
                        members = [rows_done + tile * height + offset for offset in range(height)]
                        if height - 1 not in runs:  # only then can it overhang, and it repeats a row
                            members = [dims.minimum(member, count - 1) for member in members]
                        ahead = Lookahead(direction, tiles_done + tile, pace) if self._is_streamed() else None
                        self.tiles.tile(members, columns, ahead)
                    rows_done, tiles_done = rows_done + number * height, tiles_done + number

    def _heights(self, rows: Dim, tiles: Dim) -> dict[int, Dim]:
        """How many tiles there are of each height."""
        full, counts, spare = self.tall[0], {}, tiles * self.tall[0] - rows
        for height in self.tall[:0:-1]:
            count = counts[height] = self.code.let("short", dims.minimum(spare // (full - height), tiles))
            spare, tiles = spare - (full - height) * count, tiles - count
        return {full: self.code.let("tall", tiles), **dict(reversed(counts.items()))}

    def _is_streamed(self) -> bool:
        """Whether the weights come from beyond the core's own cache."""
        batches = nominal(dims.product(self.kernel.shape[: self.product.batch]))
        room = 2 * self.machine.l1 if self.product.is_cold else self.machine.l2
        return self._is_far() or (self.product.packed and batches * self.matrix_bytes > room)

    def _is_far(self) -> bool:
        """Whether even a thin tile, which has few spare cycles for prefetching, gains by it."""
        return self.product.is_far or (self.product.packed and self.matrix_bytes >= self.machine.far_bytes)

    def _block_rows(self) -> int:
        """Rows that stay in cache while every panel passes over them."""
        if self.matrix_bytes <= self.machine.l1 // 2:
            return 24
        row_bytes = max(self.tiles.sum_type.numpy.itemsize * nominal(self.product.depth_shape[-1]), 1)
        return min(max(self.machine.l2 // 2 // row_bytes // 6 * 6, 48), MOST_BLOCK_ROWS)

    def _column_groups(self, width: int) -> Iterator[tuple[Columns, Dim]]:
        """Each group of `width` columns, and the walk's direction.

        Far weights are cut into a stretch for each panel of a group. Every stream of reads then runs on from
        one group into the next, and what has been fetched ahead of it is of use.
        """
        code, columns, lanes = self.code, self.columns, self.machine.lanes
        whole, count = columns // width, dims.ceildiv(columns, width)
        start, stop = code.share(count) if self.split == "columns" else (0, count)
        backwards = code.let("backwards", self.product.turn % 2 if count != 1 else 0)
        for turn in code.loop(start, stop):
            group = code.let("group", turn + backwards * (start + stop - 1 - 2 * turn))
            for _ in code.when(1 if whole == count else whole - group):
                first, apart = (group * self.tiles.panel, whole) if self._is_far() else (group * width, 1)
                yield Columns(first, self._vectors(width), apart), 1 - 2 * backwards
            for _ in code.when(0 if whole == count else group - whole + 1):
                if isinstance(columns, int):
                    yield Columns(whole * width, self._vectors(columns % width)), 1 - 2 * backwards
                    continue
                for column in code.loop(whole * width, columns // lanes * lanes, lanes):
                    yield Columns(column, [lanes]), 0
                for column in code.loop(columns // lanes * lanes, columns):
                    yield Columns(column, [1]), 0

    def _vectors(self, columns: int) -> list[int]:
        return [min(self.machine.lanes, columns - start) for start in range(0, columns, self.machine.lanes)]
