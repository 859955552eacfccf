"""How figures are written in the pages."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def duration(seconds: float) -> str:
    """Three digits, in the unit that suits them."""
    seconds = float(f"{seconds:.3g}")
    size, unit = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{seconds / size:#.3g}".rstrip(".") + f" {unit}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"


def ratio(value: float) -> str:
    return f"{value:.2f}x"
