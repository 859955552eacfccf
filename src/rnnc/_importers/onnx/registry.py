"""The table of converters.

A converter takes the node's inputs by position and its attributes by name. One whose first parameter is
`call` is also told about the node.
"""

from dataclasses import dataclass

from rnnc._importers.operators import Checked, registrar

NEWEST_OPSET = 29  # the last whose changes the converters follow


@dataclass(frozen=True)
class Converter(Checked):
    takes_lists: bool = False


CONVERTERS: dict[str, Converter] = {}  # by "Name", or "domain.Name"
operator = registrar(CONVERTERS, Converter)
