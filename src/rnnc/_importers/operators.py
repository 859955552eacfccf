"""What the importers of operator graphs share: calling a converter, and saying which ones are missing."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rnnc import _trace as t
from rnnc._errors import FormatError, RnncError, UnsupportedError
from rnnc._importers.reading import MISFITS

_MOST_RESULTS = 1 << 14  # of one node, which is the longest that a file may unroll a sequence


@dataclass(frozen=True)
class Checked:
    """A function of a node's inputs, by position, and its attributes, by name. It must take them all."""

    function: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def float32_defaults(self) -> dict[str, float]:
        """The defaults of its float attributes, as a file of ONNX or TensorFlow would hold them."""
        attributes = (item for item in self.signature.parameters.values() if item.kind is item.KEYWORD_ONLY)
        return {x.name: float(np.float32(x.default)) for x in attributes if isinstance(x.default, float)}

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        try:
            self.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise UnsupportedError(
                f"its converter cannot take its inputs and attributes ({error}); "
                "register one that does with rnnc.converter"
            ) from None
        return self.function(*inputs, **attributes)


@contextmanager
def converting(op: str, name: str, remedy: str) -> Iterator[None]:
    """What is traced inside comes from this node. An error names the innermost node that it arose in."""
    try:
        with t.layer(name):
            yield
    except RnncError as error:
        if re.match(r"\w+ node '", str(error)):
            raise
        raise type(error)(f"{op} node {name!r}: {error}") from error.__cause__
    except MISFITS as error:
        raise FormatError(
            f"{op} node {name!r}: its inputs and attributes do not fit the operator ({error}); {remedy}"
        ) from error


def choice(attribute: str, value: Any, *allowed: Any) -> Any:
    if value not in allowed:
        raise UnsupportedError(f"{attribute}={value!r} is not supported; use one of {list(allowed)}")
    return value


def result_count(count: int) -> int:
    """The number of parts that an attribute asks for."""
    if not isinstance(count, int) or count < 0:
        raise FormatError(f"it cannot give {count!r} results; save the model again")
    if count > _MOST_RESULTS:
        raise UnsupportedError(
            f"it gives {count:,} results, and the limit is {_MOST_RESULTS:,}; write repeated steps as a loop"
        )
    return count


def unsupported(
    framework: str, missing: Mapping[str, Sequence[str]], cut: str, inputs: int, attributes: Iterable[str]
) -> UnsupportedError:
    """`missing` has the names of each operator's nodes. The first's `inputs` and `attributes` make a stub."""
    lines = [
        f"  {key}: node {nodes[0]!r}" + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
        for key, nodes in missing.items()
    ]
    key, names = next(iter(missing)), list(attributes)
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        names = ["**attributes"]
    tensors = ["x"] if inputs == 1 else [f"x{index}" for index in range(inputs)]
    stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", key).lower().strip("_")
    return UnsupportedError(
        f"these {framework} operators are not supported:\n" + "\n".join(lines) + "\n"
        f"Cut the graph {cut}, or say what each computes, with rnnc.tensor:\n\n"
        f'    @rnnc.converter("{framework.lower()}:{key}")\n'
        f"    def convert_{stem}({', '.join([*tensors, *names])}):\n"
        "        ..."
    )
