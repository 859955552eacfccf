"""What the importers of operator graphs share: calling a converter, and saying which ones are missing."""

import difflib
import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rnnc import _trace as t
from rnnc._errors import FormatError, InputError, RnncError, UnsupportedError
from rnnc._importers.reading import MISFITS

Callback = TypeVar("Callback", bound=Callable[..., Any])

_MOST_RESULTS = 1 << 14  # of one node, which is the longest that a file may unroll a sequence


@dataclass(frozen=True)
class Checked:
    """A function of a node's inputs, by position, and its attributes, by name.

    It must take them all, so an attribute that it does not name is refused, never dropped.
    """

    function: Callable[..., Any]
    note: str = ""  # for the table of operators in the docs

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


def registrar(table: dict[str, Any], kind: type[Checked]) -> Callable[..., Callable[[Callback], Callback]]:
    """The decorator that adds a converter to `table` under some names. Its keywords are fields of `kind`."""

    def operator(*names: str, **fields: Any) -> Callable[[Callback], Callback]:
        def register(function: Callback) -> Callback:
            assert table.keys().isdisjoint(names), names
            table.update(dict.fromkeys(names, kind(function, **fields)))
            return function

        return register

    return operator


@contextmanager
def converting(op: str, name: str, remedy: str) -> Iterator[None]:
    """What is traced inside comes from this node. An error names the innermost node that it arose in.

    `remedy` is for a node that breaks the format's rules.
    """
    try:
        with t.layer(name):
            yield
    except RnncError as error:
        if re.match(r"\w+ node '", str(error)):
            raise
        advice = f"; {remedy}" if isinstance(error, FormatError) and ";" not in str(error) else ""
        raise type(error)(f"{op} node {name!r}: {error}{advice}") from error.__cause__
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


def unknown_output(name: str, known: Iterable[str], usual: Callable[[], Iterable[str]]) -> InputError:
    """`usual` gives the outputs that the model has without outputs=."""
    near = difflib.get_close_matches(name, sorted(known))
    return InputError(
        f"outputs= names {name!r}, which is no tensor or node of the main graph; "
        + (f"similar names are {near}" if near else f"the model's outputs are {list(usual())[:20]}")
    )


class Missing(NamedTuple):
    """A node that has no converter."""

    key: str
    name: str
    inputs: int
    attributes: Iterable[str]


def unsupported(framework: str, missing: Sequence[Missing], cut: str = "") -> UnsupportedError:
    """Lists every operator, and begins a converter for the first. `cut` is another way to cut the graph."""
    nodes: dict[str, list[str]] = {}
    for node in missing:
        nodes.setdefault(node.key, []).append(node.name)
    lines = [
        f"  {key}: node {first!r}" + (f" and {len(others)} more" if others else "")
        for key, (first, *others) in nodes.items()
    ]
    key, inputs, names = missing[0].key, missing[0].inputs, list(missing[0].attributes)
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        names = ["**attributes"]
    tensors = ["x"] if inputs == 1 else [f"x{index}" for index in range(inputs)]
    stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", key).lower().strip("_")
    return UnsupportedError(
        f"these {framework} operators are not supported:\n" + "\n".join(lines) + "\n"
        f"Cut the graph before them with outputs={cut}, or say what each computes, with rnnc.tensor:\n\n"
        f'    @rnnc.converter("{framework.lower()}:{key}")\n'
        f"    def convert_{stem}({', '.join([*tensors, *names])}):\n"
        "        ..."
    )
