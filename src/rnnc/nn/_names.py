"""The names that a user's function mentions, read from its bytecode, and whose code is the user's."""

import dis
import sys
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]  # with every string constant, which may be given to getattr
    modules: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """The names that this code uses, with those of the functions that are defined inside it."""
    instructions = list(dis.get_instructions(code))
    loaded = {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    modules = {x.argval for x in instructions if x.opname == "IMPORT_NAME"}
    attributes, pending = set(code.co_names), list(code.co_consts)
    while pending:
        constant = pending.pop()
        if isinstance(constant, CodeType):
            for names, inner in zip((loaded, attributes, modules), names_in(constant)):
                names.update(inner)
        elif isinstance(constant, tuple | frozenset):
            pending += constant
        elif isinstance(constant, str):
            attributes.add(constant)
    return Names(frozenset(loaded), frozenset(attributes), frozenset(modules))


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_built_in(item: object) -> bool:
    """Whether its class is one of rnnc's, and no subclass of the user's."""
    return package_of(type(item).__module__) == "rnnc"


def is_standard(module: Any) -> bool:
    """Whether the module of this name belongs to Python or to rnnc."""
    return package_of(module) in sys.stdlib_module_names or package_of(module) == "rnnc"


def is_installed(module: Any) -> bool:
    """Whether the module of this name lies among the installed packages."""
    folders = Path(getattr(sys.modules.get(package_of(module)), "__file__", None) or "").parts
    return "site-packages" in folders or "dist-packages" in folders
