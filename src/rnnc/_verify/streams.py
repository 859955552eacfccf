"""Runs through a stream, which show lost state and drift."""

from collections.abc import Sequence

import numpy as np

from rnnc._errors import RnncError
from rnnc._ir import dims
from rnnc._ir.binding import broken_guard, evaluated
from rnnc._ir.state import open_sizes
from rnnc._ir.types import Array
from rnnc._verify.distances import has_numbers
from rnnc._verify.frameworks import SourceError
from rnnc._verify.pair import LONG, Pair, Trial, time_axis
from rnnc._verify.samples import Feeds

_CHUNKS = (1, 1, 5, 2, 16, 3, 64)


def run_wired(pair: Pair, sizes: dict[str, int]) -> Trial:
    """Many generated chunks through an engine that has `state`."""
    sizes = {**sizes, **dict(open_sizes(pair.engine._program))}
    for caution in range(4):
        trial = run_chunks(pair, [pair.sampler.feeds(sizes, caution) for _ in range(LONG)])
        if not isinstance(trial.got, str) and all(map(has_numbers, trial.expected)):
            break
    return trial


def run_chunks(pair: Pair, chunks: Sequence[Feeds]) -> Trial:
    """Chunks of one shape through a stream. The state starts at zero, and each side is fed its own back."""
    fed, names = dict(pair.program.state), pair.engine._output_names
    takers = {giver: taker for taker, giver in fed.items()}
    state = {name: np.zeros_like(x) for name, x in chunks[0].items() if name in fed}
    steps, expected, got = [], [], []
    try:
        size = pair.engine._steppers.get(None, None).streamed.batch
        stream = pair.engine.stream(dims.evaluate(size, pair.sizes_of(chunks[0])))
        for feeds in chunks:
            steps.append(feeds | state)
            expected.append(pair.framework.run(steps[-1]))
            state = {taker: expected[-1][names.index(giver)] for taker, giver in fed.items()}
            results = stream.run(
                pair.with_required({name: x for name, x in feeds.items() if name not in fed})
            )
            held = stream.state
            got.append(pair.without_memory([held[takers[x]] if x in takers else results[x] for x in names]))
        stacks = [[np.stack(column) for column in zip(*side)] for side in (expected, got)]
    except (SourceError, RnncError, ValueError) as error:
        return Trial("stream", steps[0] if steps else {}, [], f"it did not run: {error}")
    return Trial(f"stream of {len(chunks)} chunks", steps[0], stacks[0], stacks[1], steps)


def run_chunked(pair: Pair, whole: Trial) -> Trial | str:
    """The inputs of `whole` through a stream, in chunks of many sizes; or why they cannot be streamed."""
    try:
        streamed = pair.engine._steppers.get(None, None).streamed
    except RnncError as error:
        return str(error).split(". ")[0]
    sizes, time = pair.sizes_of(whole.feeds), str(streamed.time)
    types = dict(zip(whole.feeds, streamed.program.graph.input_types))
    if any(whole.feeds[name].shape != evaluated(x.shape, sizes) for name, x in types.items()):
        return "the inputs differ in length"
    axes = [time_axis(y.shape, time) for y in pair.program.graph.output_types]
    lengths = [y.shape[a] for y, a in zip(pair.program.graph.output_types, axes) if a is not None]
    if any(len(dims.symbols(length)) > 1 for length in lengths):
        return "an output merges time with another axis"
    try:
        stream, start = pair.engine.stream(dims.evaluate(streamed.batch, sizes)), 0
    except RnncError as error:
        return str(error).split(". ")[0]
    side = stream._stepper.streamed.side
    if guard := broken_guard(side, sizes):
        return f"the model tests a size, and its stream needs {guard}"
    results: list[list[Array]] = []
    unit = max(sizes[time] // (2 * LONG), 1)
    while start < sizes[time]:
        end = start + _CHUNKS[len(results) % len(_CHUNKS)] * unit
        while end < sizes[time] and broken_guard(side, {time: end}):
            end += 1
        chunk = {}
        for name, type in types.items():
            cuts = [[dims.evaluate(size, {**sizes, time: n}) for n in (start, end)] for size in type.shape]
            chunk[name] = whole.feeds[name][(*(slice(a, b) if a != b else slice(None) for a, b in cuts), ...)]
        results.append(list(stream.run(pair.with_required(chunk)).values()))
        start = end
    got = [ys[-1] if axis is None else np.concatenate(ys, axis) for ys, axis in zip(zip(*results), axes)]
    return Trial(f"{whole.name}, in {len(results)} chunks", whole.feeds, whole.expected, got)
