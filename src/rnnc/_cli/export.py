"""`rnnc export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rnnc._cli import files, sources
from rnnc._cli.terminal import progress, say
from rnnc._export import export_program


def _option(flag: str, form: str, text: str) -> Any:
    return typer.Option(flag, metavar=form, help=text)


def command(
    model: sources.ModelOrEngine,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="The file to write; for c, a folder.")
    ],
    to: Annotated[str, _option("--to", "TARGET", "onnx, tensorrt, tvm or c.")] = "onnx",
    stream: Annotated[
        bool, typer.Option("--stream", help="Run one chunk, with the state as inputs and outputs.")
    ] = False,
    time_axis: Annotated[str | None, _option("--time-axis", "AXIS", "With --stream: the time axis.")] = None,
    batch_axis: Annotated[
        str | None, _option("--batch-axis", "AXIS", "With --stream: the batch axis.")
    ] = None,
    sizes: Annotated[
        sources.Texts,
        _option("--size", "NAME=MIN,USUAL,MAX", "tensorrt: the range of a dynamic size. May be repeated."),
    ] = None,
    workspace: Annotated[
        int | None, _option("--workspace", "BYTES", "tensorrt: the most scratch memory.")
    ] = None,
    package: Annotated[
        str | None, _option("--package", "NAME", "tensorrt: tensorrt or tensorrt_rtx.")
    ] = None,
    target: Annotated[str | None, _option("--target", "NAME", "c, tvm: the processor to build for.")] = None,
    name: Annotated[str | None, _option("--name", "NAME", "c: the prefix of files and functions.")] = None,
    threads: Annotated[int | None, _option("--threads", "N", "c: the most threads for a call.")] = None,
    example: sources.Example = None,
    shapes: sources.Shapes = None,
    pins: sources.Pins = None,
    outputs: sources.Outputs = None,
    state: sources.State = None,
    plugins: sources.Plugins = None,
    precision: sources.Precision = None,
) -> None:
    """Write a model for ONNX, TensorRT, TVM or C."""
    source = sources.source(
        model,
        example=example,
        shapes=shapes,
        pins=pins,
        outputs=outputs,
        state=state,
        plugins=plugins,
        precision=None if to == "tensorrt" else precision,
    )
    source.check_untouched(_library_files(output, name or "model") if to == "c" else [output])
    if to != "c":
        files.check_writable(output)
    options = {
        "stream": stream or None,
        "time_axis": _axis(time_axis),
        "batch_axis": _axis(batch_axis),
        "precision": precision if to == "tensorrt" else None,
        "shapes": sources.parse_ranges(sizes) or None,
        "workspace": workspace,
        "package": package,
        "target": target,
        "name": name,
        "threads": threads,
    }
    program = source.program()
    with progress(f"Writing {output.name}"):
        export_program(program, output, to, {key: x for key, x in options.items() if x is not None})
    say(f"Wrote {output}")


def _library_files(folder: Path, name: str) -> list[Path]:
    """Those that a C export writes or removes, for any processor."""
    names = (f"{name}.o", f"{name}.h", "example.c", f"lib{name}.so", f"{name}.wasm")
    return [folder / file for file in names]


def _axis(text: str | None) -> int | str | None:
    """A position, or the name of a size."""
    return int(text) if text is not None and text.removeprefix("-").isdecimal() else text
