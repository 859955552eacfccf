"""`rnnc compile`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from rnnc._cli import files, sources
from rnnc._cli.inspect import show_ports
from rnnc._cli.terminal import duration, progress, say
from rnnc._errors import InputError
from rnnc._importers.formats import Format, detect


def command(
    model: sources.Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: the model's path, ending in .rnnc."),
    ] = None,
    example: sources.Example = None,
    shapes: sources.Shapes = None,
    pins: sources.Pins = None,
    outputs: sources.Outputs = None,
    state: sources.State = None,
    plugins: sources.Plugins = None,
    precision: sources.Precision = None,
    threads: sources.Threads = None,
) -> None:
    """Compile a model and write an engine file."""
    source = sources.source(
        model,
        example=example,
        shapes=shapes,
        pins=pins,
        outputs=outputs,
        state=state,
        plugins=plugins,
        precision=precision,
    )
    output = output or default_output(model)
    source.check_untouched([output])
    files.check_writable(output)
    kind = detect(output) if output.is_file() and output.stat().st_size else None
    if kind is not None and kind is not Format.ENGINE:  # such as another model
        raise InputError(f"{output} is {kind.value}, which the engine would replace; choose another with -o")
    start = time.perf_counter()
    engine = source.engine(threads)
    seconds = time.perf_counter() - start
    with progress(f"Writing {output.name}"):
        engine.save(output)
    show_ports(engine._program)
    say(f"Compiled in {duration(seconds)}; wrote {output}")


def default_output(model: Path) -> Path:
    if not model.is_dir():
        return model.with_suffix(".rnnc")
    return Path(f"{model.resolve() if model.name in ('', '..') else model}.rnnc")
