"""Runs through a stream, which show lost state and drift."""

import numpy as np

from rnnc._errors import RnncError
from rnnc._ir import dims
from rnnc._ir.binding import evaluated
from rnnc._ir.types import Array
from rnnc._verify.distances import has_numbers
from rnnc._verify.frameworks import SourceError
from rnnc._verify.pair import LONG, Pair, Trial, time_axis

_CHUNKS = (1, 1, 5, 2, 16, 3, 64)


def run_wired(pair: Pair, sizes: dict[str, int]) -> Trial:
    """Many chunks through an engine compiled with `state=`. Each side is fed its own state back."""
    sampler, fed, names = pair.sampler, dict(pair.program.state), pair.engine._output_names
    takers = {giver: taker for taker, giver in fed.items()}
    failure: Exception | None = None
    for caution in range(4):
        state = {name: np.zeros_like(x) for name, x in sampler.feeds(sizes, 3).items() if name in fed}
        steps, expected, got = [], [], []
        try:
            size = pair.engine._steppers.get(None, None).streamed.batch
            stream = pair.engine.stream(dims.evaluate(size, sizes))
            for _ in range(LONG):
                steps.append(sampler.feeds(sizes, caution) | state)
                expected.append(pair.framework.run(steps[-1]))
                state = {taker: expected[-1][names.index(giver)] for taker, giver in fed.items()}
                chunk = {name: x for name, x in steps[-1].items() if name not in fed}
                results = stream.run(pair.with_required(chunk))
                held = stream.state
                got.append([held[takers[name]] if name in takers else results[name] for name in names])
            stacks = [[np.stack(column) for column in zip(*side)] for side in (expected, got)]
        except (SourceError, RnncError, ValueError) as error:
            failure = error
            continue
        if caution == 3 or all(map(has_numbers, stacks[0])):
            return Trial(f"stream of {LONG} chunks", steps[0], stacks[0], stacks[1], steps)
    return Trial("stream", steps[0] if steps else {}, [], f"it did not run: {failure}")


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
    stream, start = pair.engine.stream(dims.evaluate(streamed.batch, sizes)), 0
    results: list[list[Array]] = []
    unit = max(sizes[time] // (2 * LONG), 1)
    while start < sizes[time]:
        end = start + _CHUNKS[len(results) % len(_CHUNKS)] * unit
        chunk = {}
        for name, type in types.items():
            cuts = [[dims.evaluate(size, {**sizes, time: n}) for n in (start, end)] for size in type.shape]
            chunk[name] = whole.feeds[name][(*(slice(a, b) if a != b else slice(None) for a, b in cuts), ...)]
        results.append(list(stream.run(pair.with_required(chunk)).values()))
        start = end
    got = [ys[-1] if axis is None else np.concatenate(ys, axis) for ys, axis in zip(zip(*results), axes)]
    return Trial(f"{whole.name}, in {len(results)} chunks", whole.feeds, whole.expected, got)
