"""`rnnc verify`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from rnnc._cli import files, sources
from rnnc._cli.terminal import progress, say
from rnnc._errors import InputError
from rnnc._importers.formats import Format
from rnnc._verify import verify


def command(
    model: sources.Model,
    engine: Annotated[
        Path | None, typer.Argument(metavar="[ENGINE]", help="Its engine file. Default: compile MODEL now.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--inputs", metavar="FILE.npz", help="The inputs of one run. May be repeated. Default: generated."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="The error allowed, over each element's variation. Default: by precision."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    example: sources.Example = None,
    shapes: sources.Shapes = None,
    pins: sources.Pins = None,
    outputs: sources.Outputs = None,
    state: sources.State = None,
    plugins: sources.Plugins = None,
    precision: sources.Precision = None,
    threads: sources.Threads = None,
) -> None:
    """Compare an engine with the framework of its model.

    Exits with 1 if they differ. The framework must be installed.
    """
    runs: list[Any] = [files.read_arrays(path) for path in inputs or ()]
    source = sources.source(
        engine or model,
        example=example,
        shapes=shapes,
        pins=pins,
        outputs=outputs,
        state=state,
        plugins=plugins,
        precision=precision,
    )
    if (source.format is Format.ENGINE) != (engine is not None):
        raise InputError("give the source model first, as in `rnnc verify model.onnx model.rnnc`")
    if engine is None and example is None and runs:
        source = source.with_options(example=runs[0])
    compiled = source.engine(threads)
    with progress("Verifying"):
        report = verify(model, compiled, runs or None, tolerance=tolerance)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        for line in report.lines():
            say(line)
    raise typer.Exit(0 if report.ok else 1)
