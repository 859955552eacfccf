"""The names that a user's function mentions, read from its bytecode, and whose code is the user's."""

import dis
import sys
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_LIBRARIES = frozenset({"rnnc", "numpy", "torch", *sys.stdlib_module_names})


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]  # with every string constant, which may be given to getattr


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Those of the functions that are defined inside it too."""
    loaded = {x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    attributes, pending = set(code.co_names), list(code.co_consts)
    while pending:
        constant = pending.pop()
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            loaded, attributes = loaded | inner.globals, attributes | inner.attributes
        elif isinstance(constant, tuple | frozenset):
            pending += constant
        elif isinstance(constant, str):
            attributes.add(constant)
    return Names(frozenset(loaded), frozenset(attributes))


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_built_in(item: object) -> bool:
    """Whether its class is one of rnnc's, and no subclass of the user's."""
    return package_of(type(item).__module__) == "rnnc"


def is_library(module: Any) -> bool:
    """Whether a module of this name holds no setting of the user's."""
    return package_of(module) in _LIBRARIES
